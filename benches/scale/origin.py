"""A bucket of hollow files. What their holes hold is made up as it is sent, so it takes no disk."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tools import slow_s3

from ..common import MIB
from ..pattern import pattern


class Handler(slow_s3.Handler):
    def send_paced(self, fd: int, start: int, end: int) -> None:
        name = self.locate(self.path)[1]
        header = header_of(name, fd)
        self.wfile.write(header[start:end])
        for at in range(max(start, len(header)), end, MIB):
            self.wfile.write(pattern(name, min(MIB, end - at), at))


def header_of(name: str, fd: int) -> bytes:
    """The part of a file that is really there."""
    if name.endswith(".safetensors"):
        return os.pread(fd, 8 + int.from_bytes(os.pread(fd, 8, 0), "little"), 0)
    return os.pread(fd, os.fstat(fd).st_size, 0) if name.endswith(".json") else b""


@contextmanager
def serving(root: Path) -> Iterator[str]:
    """In a process of its own, since a page fault in a mount holds the interpreter's lock."""
    with slow_s3.Server(slow_s3.parse([str(root), "--latency", "1"]), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server.url
        finally:
            process.kill()
            process.join()
