"""Namespaces in which a node or an engine can reach nothing and leave nothing behind."""

import contextlib
import ctypes
import itertools
import os
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)
# Below those that the kernel hands out, one of which an engine might take before its server binds.
_PORTS = itertools.count(20000)


def free_port() -> int:
    """In an `isolated` network, where nobody else listens."""
    return next(_PORTS)


def this_thread() -> Path:
    """Its directory in /proc, for another process to `join`."""
    return Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}")


def join(thread: Path) -> None:
    """Moves this process into the network and the mounts of that thread."""
    for kind in ("net", "mnt"):
        with (thread / "ns" / kind).open("rb") as namespace:
            _check(_LIBC.setns(namespace.fileno(), 0), "join a namespace")


def enter_mount_namespace() -> None:
    """For this thread, and the threads and processes that it starts from now on."""
    _check(_LIBC.unshare(_CLONE_NEWNS), "make a mount namespace")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


def isolate() -> None:
    """From here on there is only loopback, and mounts end with the process."""
    enter_mount_namespace()
    _check(_LIBC.unshare(_CLONE_NEWNET), "make a network namespace")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Gives this thread, and what it starts, a loopback and a /dev/shm of their own.

    Engines listen on all addresses and on usual ports, and leave shared memory when killed.
    """
    with Path("/proc/thread-self/ns/net").open("rb") as outer:
        isolate()
        try:
            subprocess.run(["mount", "--types=tmpfs", "tmpfs", "/dev/shm"], check=True)
            yield
        finally:
            _check(_LIBC.setns(outer.fileno(), 0), "leave a network namespace")
            subprocess.run(["umount", "--lazy", "/dev/shm"], check=True)


def _check(status: int, what: str) -> None:
    if status:
        raise PermissionError(f"cannot {what}: {os.strerror(ctypes.get_errno())}; that takes root")
