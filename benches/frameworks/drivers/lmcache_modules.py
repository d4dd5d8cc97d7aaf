"""The modules that run only inside an engine, which LMCache 0.5.7 has moved."""

import importlib
import importlib.util
from typing import Any


def in_engine(name: str) -> Any:
    package = "lmcache.inprocess" if importlib.util.find_spec("lmcache.inprocess") else "lmcache"
    return importlib.import_module(f"{package}.v1.{name}")
