import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, Self, TypeAlias, final, type_check_only

from typing_extensions import Buffer

class _Tensor(Protocol):
    def data_ptr(self) -> int: ...

class _Array(Protocol):
    """NumPy's types declare the buffer protocol only from Python 3.12 on."""

    @property
    def __array_interface__(self) -> Any: ...

class _CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

_Key: TypeAlias = str | bytes | bytearray
_Part: TypeAlias = Buffer | _Array | _Tensor | _CudaArray
_Buffer: TypeAlias = _Part | Sequence[_Part]
_Path: TypeAlias = str | os.PathLike[str]

__all__ = [
    "KV",
    "VERSION",
    "Completion",
    "File",
    "FileVersion",
    "Node",
    "Queue",
    "SharedBuffer",
    "Watch",
    "allocate",
    "connect",
    "import_buffer",
    "open",
]

VERSION: str

def connect(
    cache_dir: _Path | None,
    socket: _Path | None,
    config: _Path | None,
    start: bool,
    timeout: float,
    program: _Path | None,
) -> Node: ...
def open(path: _Path, mode: Literal["r", "w"] = "r") -> File:
    """Open a file for direct storage. In a mount it finds the node by itself, and starts none.

    "w" replaces any file that is there. Failures are `OSError`, as those of the built-in are.
    """

def allocate(size: int) -> SharedBuffer:
    """Memory that the pool's bytes land in with no copy. It is zeroed, and starts on a page."""

def import_buffer(fd: int) -> SharedBuffer:
    """As `allocate`, of a dma-buf or of a memfd sealed against shrinking. `fd` is copied."""

@final
class SharedBuffer:
    """Take parts of it with `memoryview` or `torch.frombuffer`. Keep a few large ones."""

    def __len__(self) -> int: ...
    @type_check_only  # Python 3.11 has the protocol, but not the method.
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def fileno(self) -> int: ...

@final
class File:
    """One version of a file, read straight into the caller's memory or written from it.

    It works across threads and forks, and its calls release the GIL. From a disk, a page is not
    copied if its address and its offset in the file are equal modulo 4096.
    """

    @property
    def size(self) -> int:
        """When it was opened for reading, or as far as it has been written."""

    def read_into(self, buffer: _Buffer, offset: int = 0) -> int:
        """Fill the buffer as far as the file goes, and give how many bytes that was."""

    def read_many_into(self, buffers: Iterable[_Buffer], offsets: Sequence[int]) -> list[int]:
        """As `read_into` for each, all at once. Ranges may overlap, and may be many and small."""

    def write_from(self, buffer: _Buffer, offset: int = 0) -> None: ...
    def write_many_from(self, buffers: Iterable[_Buffer], offsets: Sequence[int]) -> None: ...
    def sync(self) -> None:
        """Make what has been written survive a crash. A mount publishes it."""

    def close(self) -> None:
        """Wait for its writes, and close it. A mount publishes what has been written."""

    def discard(self) -> None:
        """Close it, and keep a mount from publishing what has been written since the last sync."""

    def _interrupt(self) -> None:
        """End its reads on all threads, now and from now on."""

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, *_exception: object) -> None:
        """Close it, or after an exception discard it."""

@final
class Node:
    """A client of one node. It and its namespaces work across threads, forks and restarts."""

    @property
    def cache_dir(self) -> Path: ...
    def kv(self, namespace: str, *, immutable: bool = False) -> KV:
        """The keys under one name. A namespace needs no making.

        `immutable` says that a key always stands for the same bytes, as a hash of its content does.
        In a pool, a hit on the node itself then asks no other node.
        """

    def namespaces(self) -> list[str]:
        """The namespaces that have keys on the node or in its pool, sorted."""

    def read_into(self, path: _Path, buffer: _Buffer, offset: int = 0) -> int:
        """Open the file, and read as `File.read_into` does."""

    def write_from(self, path: _Path, buffer: _Buffer) -> None:
        """Make the buffer the whole of the file. If that fails, a mount keeps the file it had."""

@final
class KV:
    """The keys of one namespace. A call on many keys has a result for each, in their order.

    A buffer is contiguous: anything with the buffer protocol, a tensor, a CUDA array, or a list of
    those whose bytes are the value end to end. A call's buffers are all on one device. Calls
    release the GIL.
    """

    @property
    def namespace(self) -> str: ...
    def put(
        self,
        key: _Key,
        buffer: _Buffer,
        after: _Key | None = None,
        ttl: float | None = None,
        if_absent: bool = False,
    ) -> bool:
        """As `put_many`, for one key."""

    def put_many(
        self,
        keys: Iterable[_Key],
        buffers: Iterable[_Buffer],
        after: _Key | None = None,
        chain: bool = True,
        ttl: float | None = None,
        if_absent: bool = False,
    ) -> list[bool]:
        """Store a value for each key, atomically, to last at most `ttl` seconds.

        The keys continue a prefix chain in order, from the key `after`. With `chain=False` they
        are unrelated. A key gives False, and keeps any value that it had, if there was no room or
        if `if_absent` found it present.
        """

    def get(self, key: _Key, offset: int = 0, length: int | None = None) -> bytes | None:
        """The value, or a range of it as far as it goes. None is a miss."""

    def get_into(
        self, key: _Key, buffer: _Buffer, offset: int | None = None, *, direct: bool = False
    ) -> int | None:
        """As `get_many_into`, for one key."""

    def get_many_into(
        self,
        keys: Iterable[_Key],
        buffers: Iterable[_Buffer],
        offsets: Sequence[int] | None = None,
        *,
        direct: bool = False,
    ) -> list[int | None]:
        """Copy each value to its buffer. A key gives the bytes copied, or None for a miss.

        If any buffer is too small, none is written. With `offsets`, each buffer is instead filled
        from its offset in the value on, as far as the value goes.

        With `direct`, values on the disk or in the pool do not pass through the node's memory, and
        the buffer of a key that gives None may have been written to.
        """

    def exists(self, key: _Key) -> bool: ...
    def exists_many(self, keys: Iterable[_Key]) -> list[bool]:
        """Like every lookup, it holds the keys that it finds for a few seconds, until loaded."""

    def lengths(self, keys: Iterable[_Key]) -> list[int | None]:
        """A lookup that gives each value's length."""

    def longest_prefix(self, keys: Iterable[_Key]) -> int:
        """A lookup that gives how many keys, from the first on, have a value."""

    def delete(self, key: _Key) -> bool:
        """Whether the key had a value."""

    def delete_many(self, keys: Iterable[_Key]) -> list[bool]: ...
    def pin(self, key: _Key) -> bool:
        """Keep a key from eviction until as many unpins, or until the client or the node ends."""

    def pin_many(self, keys: Iterable[_Key]) -> list[bool]: ...
    def unpin(self, key: _Key) -> bool:
        """Whether this client had a pin on the key."""

    def unpin_many(self, keys: Iterable[_Key]) -> list[bool]: ...
    def keys(self, prefix: _Key | None = None) -> list[bytes]:
        """The keys that start with `prefix`, sorted. It reads the node's whole index."""

    def clear(self) -> None:
        """Delete every key of the namespace, on every node of the pool."""

    def set_quota(self, size_bytes: int | None) -> None:
        """Limit the bytes of the namespace's values. The node remembers it. None lifts it."""

    def flush(self) -> None:
        """Wait until all that the node has taken so far is written to its disk and synced."""

    def queue(self, threads: int = 4) -> Queue:
        """For calls that must not block. `threads` of them run at once."""

@final
class Completion:
    @property
    def ticket(self) -> int:
        """What the `submit_*` call returned."""

    @property
    def result(self) -> Any:
        """What the blocking call would have returned."""

    @property
    def error(self) -> Exception | None:
        """What the blocking call would have raised."""

@final
class Queue:
    """Starts calls in order, on its own threads. It belongs to the process that made it.

    Leave a call's buffers alone until its completion has been polled.
    """

    def __new__(cls, threads: int = 4) -> Self:
        """For files alone. One from `KV.queue` takes that namespace's calls too."""

    def submit_read(
        self, file: File, buffers: Iterable[_Buffer], offsets: Sequence[int]
    ) -> int: ...
    def submit_write(
        self, file: File, buffers: Iterable[_Buffer], offsets: Sequence[int]
    ) -> int: ...
    def fileno(self) -> int:
        """An eventfd that is readable while completions wait."""

    def submit_put(
        self,
        keys: Iterable[_Key],
        buffers: Iterable[_Buffer],
        after: _Key | None = None,
        chain: bool = True,
        ttl: float | None = None,
        if_absent: bool = False,
    ) -> int: ...
    def submit_get(
        self,
        keys: Iterable[_Key],
        buffers: Iterable[_Buffer],
        offsets: Sequence[int] | None = None,
        *,
        direct: bool = False,
    ) -> int: ...
    def submit_exists(self, keys: Iterable[_Key]) -> int: ...
    def submit_longest_prefix(self, keys: Iterable[_Key]) -> int: ...
    def submit_delete(self, keys: Iterable[_Key]) -> int: ...
    def submit_flush(self) -> int:
        """It starts once all calls before it have finished, and so covers them."""

    def poll(self, timeout: float | None = 0.0) -> list[Completion]:
        """Take all completions, waiting up to `timeout` seconds for the first. None is for ever."""

    def close(self) -> None:
        """Wait for every call, and drop their completions."""

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, *_exception: object) -> None:
        """Close it. After an exception, reads of files are given up."""

@final
class FileVersion:
    """What a path held at one moment. It is for tierio's own adapters."""

    def __new__(cls, path: _Path) -> Self: ...
    def is_current(self) -> bool: ...
    def digest(self, cache_dir: _Path | None, program: _Path | None) -> bytes | None:
        """It is equal only for equal bytes, on any machine. None if the file has changed since."""

@final
class Watch:
    """The keys that a namespace loses on this node. It is for tierio's own adapters."""

    def __new__(cls, kv: KV) -> Self: ...
    def losses(self) -> list[bytes] | None:
        """Those since the last call, which it waits a moment for. None if any may have gone."""
