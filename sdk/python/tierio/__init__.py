"""The client of a tierio node: a KV cache at the speed of memory that survives restarts.

kv = tierio.connect().kv("llama-8b")
kv.put("key", b"value")
kv.get("key")
"""

import importlib
import os
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from . import _native
from ._errors import (
    BufferTooSmall,
    DeviceError,
    DiskError,
    Error,
    InvalidArgument,
    TooLarge,
    Unavailable,
)
from ._native import KV, Completion, File, Node, Queue, SharedBuffer, allocate, import_buffer
from ._native import open as open

__version__ = _native.VERSION
__all__ = [
    "KV",
    "BufferTooSmall",
    "Completion",
    "DeviceError",
    "DiskError",
    "Error",
    "File",
    "InvalidArgument",
    "Node",
    "Queue",
    "SharedBuffer",
    "TooLarge",
    "Unavailable",
    "allocate",
    "connect",
    "import_buffer",
]  # `open` is left out, or `import *` would hide the built-in.

# Errors claim this module, so that tracebacks and pickles have their public names.
for _error in (Error, *Error.__subclasses__(), *InvalidArgument.__subclasses__()):
    _error.__module__ = __name__

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        """`tierio.torch` is imported when it is first used, and torch with it."""
        if name != "torch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".torch", __name__)


def connect(
    cache_dir: str | os.PathLike[str] | None = None,
    *,
    socket: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    start: bool = True,
    timeout: float = 60.0,
) -> Node:
    """Reach the node in `cache_dir`, by default the one that the `tierio` command would use.

    If none is running and `start` is true, one is started with the settings of the `TIERIO_*`
    variables and the file `config`. A call gives up on a node that is silent for `timeout` seconds.

    A tenant gives its `socket` instead, or sets `TIERIO_SOCKET`. It starts no node.
    """
    return _native.connect(cache_dir, socket, config, start, timeout, _program())


def _program() -> Path | None:
    """The command that was installed with this package, which need not be on PATH."""
    site = Path(__file__).parent.parent
    # The first is where `pip install --target` puts it, then a prefix, a venv or `--user`.
    folders = [site / "bin", site.parent.parent.parent / "bin", Path(sysconfig.get_path("scripts"))]
    return next((folder / "tierio" for folder in folders if (folder / "tierio").is_file()), None)
