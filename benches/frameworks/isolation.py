"""Namespaces in which an engine can reach nothing and leave nothing behind. They take root."""

import contextlib
import ctypes
import itertools
import os
import subprocess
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


def join(namespace: int) -> None:
    """Moves this thread into the namespace of that descriptor."""
    _check(_LIBC.setns(namespace, 0), "join a namespace")


def enter_mount_namespace() -> None:
    """For this thread, and the threads and processes that it starts from now on."""
    _check(_LIBC.unshare(_CLONE_NEWNS), "make a mount namespace without root")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Gives this thread, and what it starts, a loopback and a /dev/shm of their own.

    Engines listen on all addresses and on usual ports, and leave shared memory when killed.
    """
    enter_mount_namespace()
    with Path("/proc/thread-self/ns/net").open("rb") as outer:
        _check(_LIBC.unshare(_CLONE_NEWNET), "make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            subprocess.run(["mount", "--types=tmpfs", "tmpfs", "/dev/shm"], check=True)
            yield
        finally:
            join(outer.fileno())
            subprocess.run(["umount", "--lazy", "/dev/shm"], check=True)


def _check(status: int, what: str) -> None:
    if status:
        raise OSError(ctypes.get_errno(), f"cannot {what}: {os.strerror(ctypes.get_errno())}")
