"""LMCache's connectors for vLLM, made to say which model a request runs on.

docs/lmcache.md has their configuration. They keep LMCache's names, which vLLM looks for.
"""

import importlib

import lmcache
import vllm

from ._versions import require_supported

require_supported("vLLM", vllm.__version__)
require_supported("LMCache", lmcache.__version__)

_MODULES = {"LMCacheConnectorV1": "lmcache_engine", "LMCacheMPConnector": "lmcache_server"}


def __getattr__(name: str) -> object:
    """Each is imported by itself, since a release of LMCache may fit vLLM with only one."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"._vllm.{_MODULES[name]}", __package__), name)
