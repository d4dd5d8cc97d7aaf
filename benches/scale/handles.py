"""Files that are all open at once, and take turns at being read or written."""

import os
import resource
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..common import KIB, MIB
from ..pattern import pattern, require_same
from . import origin
from .meter import Meter

FILE_BYTES, PIECE_BYTES, THREADS = 2 * MIB, 128 * KIB, 8
# A file, and where its handle's share of it starts.
Share = tuple[Path, int]


def read(fd: int, path: Path, offset: int) -> None:
    expected = pattern(path.name, PIECE_BYTES, offset)
    require_same(os.pread(fd, PIECE_BYTES, offset), expected, str(path))


def write(fd: int, path: Path, offset: int) -> None:
    if os.pwrite(fd, pattern(path.name, PIECE_BYTES, offset), offset) < PIECE_BYTES:
        raise SystemExit(f"a write to {path} was cut short")


def take_turns(shares: Sequence[Share], flags: int, act: Callable[[int, Path, int], None]) -> None:
    paths, handles = [path for path, _ in shares], [os.open(path, flags) for path, _ in shares]
    with ThreadPoolExecutor(THREADS) as threads:
        for offset in range(0, FILE_BYTES, PIECE_BYTES):
            list(threads.map(act, handles, paths, [start + offset for _, start in shares]))
    for handle in handles:
        os.close(handle)


def run(meter: Meter) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    names = [f"file-{number}" for number in range(meter.size)]
    bucket, target = meter.folder / "origin/files", meter.folder / "written"
    bucket.mkdir(parents=True)
    target.mkdir()
    for name, size in {**dict.fromkeys(names, FILE_BYTES), "all": meter.size * FILE_BYTES}.items():
        with (bucket / name).open("wb") as file:
            file.truncate(size)
    options = "--memory=128M", f"--disk={4 * meter.size * FILE_BYTES}"
    with origin.serving(bucket.parent) as url, meter.node(*options) as node:
        for state in ("cold", "cached"):
            with meter.mounted(node, "s3://files", url=url) as folder:
                with meter.step(f"Read a file each, {state}", node):
                    take_turns([(folder / name, 0) for name in names], os.O_RDONLY, read)
                with meter.step(f"Read parts of one file, {state}", node):
                    parts = [(folder / "all", n * FILE_BYTES) for n in range(meter.size)]
                    take_turns(parts, os.O_RDONLY, read)
        with (
            meter.mounted(node, str(target), "--write=back") as folder,
            meter.step("Write a file each, and upload", node),
        ):
            take_turns([(folder / name, 0) for name in names], os.O_WRONLY | os.O_CREAT, write)
            node.command("unmount", folder)
    for name in names:
        require_same((target / name).read_bytes(), pattern(name, FILE_BYTES), name)
