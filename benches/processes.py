"""A node is two processes: a supervisor, and the child that serves."""

import time
from contextlib import suppress
from pathlib import Path


def child_of(pid: int) -> int:
    """The process's oldest child, or the process itself if it has none."""
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return next((int(child) for text in lists for child in text.split()), pid)


def await_exit(pid: int) -> None:
    """Waits for a process that need not be a child of this one, until its last thread has gone."""
    status = Path(f"/proc/{pid}/status")
    with suppress(FileNotFoundError, ProcessLookupError):
        while "(zombie)" not in (text := status.read_text()) or "Threads:\t1\n" not in text:
            time.sleep(0.001)
