"""A node is two processes: a supervisor, and the child that serves."""

import os
import select
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def child_of(pid: int) -> int:
    """The process's oldest child, or the process itself if it has none."""
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return next((int(child) for text in lists for child in text.split()), pid)


@contextmanager
def awaiting_exit(pid: int) -> Iterator[None]:
    """The block ends once the process has, which need not be a child of this one."""
    pidfd = os.pidfd_open(pid)
    try:
        yield
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        poller.poll()
    finally:
        os.close(pidfd)
