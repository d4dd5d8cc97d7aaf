"""Many small files of a directory origin: walked, read, cached, listed, and read again."""

import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from ..common import GIB, KIB, Served
from ..pattern import require_same
from .meter import Meter

FILES_PER_DIRECTORY, WORKERS = 1000, 16
# A pinned file takes a page of data and one of its map. Others take about 100 bytes of a pack.
MIRROR_BYTES = 8 * KIB
CONTENTS = 997
STALL_SECONDS = 120
# Or names would expire only in the longer run.
TTL = "--ttl=1d"


def content_of(name: str) -> bytes:
    return b"%08d" % (int(name.split("/")[1]) % CONTENTS)


def make_origin(meter: Meter, per_directory: int) -> tuple[str, list[str]]:
    """Files with the same content are hard links, which a mount takes for so many files."""
    root = meter.folder / "origin"
    names = [f"{number // per_directory:04}/{number:08}" for number in range(meter.size)]
    for name in names[::per_directory]:
        (root / name).parent.mkdir(parents=True)
    for number, name in enumerate(names):
        if number < CONTENTS:
            (root / name).write_bytes(content_of(name))
        else:
            os.link(f"{root}/{names[number % CONTENTS]}", f"{root}/{name}")
    return str(root), names


def stat(folder: Path, name: str) -> None:
    require_count(f"bytes of {name}", os.stat(f"{folder}/{name}").st_size, len(content_of(name)))


def read(folder: Path, name: str) -> None:
    handle = os.open(f"{folder}/{name}", os.O_RDONLY)
    require_same(os.read(handle, KIB), content_of(name), name)
    os.close(handle)


def to_each(act: Callable[[Path, str], None], folder: Path, names: Sequence[str]) -> None:
    """By several processes, as a data loader does it."""
    with ProcessPoolExecutor(WORKERS) as workers:
        list(workers.map(partial(act, folder), names, chunksize=250))


def require_count(what: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise SystemExit(f"{what}: {actual:,}, and not {expected:,}")


def await_written(node: Served, size: int) -> None:
    written, deadline = -1, 0.0
    while (now := node.stats("disk")["written_bytes"]) < size:
        if now > written:
            written, deadline = now, time.monotonic() + STALL_SECONDS
        if time.monotonic() > deadline:
            require_count("bytes cached", written, size)
        time.sleep(0.1)


def go_through(meter: Meter, per_directory: int) -> None:
    origin, names = make_origin(meter, per_directory)
    size = sum(len(content_of(name)) for name in names)
    options = "--memory=128M", f"--disk={GIB + meter.size * MIRROR_BYTES}"
    with meter.node(*options) as node:
        with meter.mounted(node, origin, TTL) as folder, meter.step("Walk", node):
            found = sum(len(files) for _, _, files in os.walk(folder))
        require_count("files found", found, meter.size)
        # On a new mount, whose names the kernel does not have from the walk.
        with meter.mounted(node, origin, TTL) as folder:
            with meter.step("`stat`", node):
                to_each(stat, folder, names)
            with meter.step("Read and cache", node):
                to_each(read, folder, names)
                await_written(node, size)
        with meter.step("`tierio ls`", node):
            listing = node.command("ls", "--json")
        require_count("files listed", len(json.loads(listing)), meter.size)
    with (
        meter.node(*options, step="Restart after `kill -9`") as node,
        meter.mounted(node, origin, TTL) as folder,
    ):
        with meter.step("Read from the cache", node):
            to_each(read, folder, names)
        (mount,) = node.stats("mounts")
        require_count("bytes fetched again", mount["origin"]["fetched_bytes"], 0)


def in_tree(meter: Meter) -> None:
    go_through(meter, FILES_PER_DIRECTORY)


def in_one_directory(meter: Meter) -> None:
    go_through(meter, meter.size)


def beside_pins(meter: Meter) -> None:
    """Half of the files are pinned, and the others evict one another from what is left."""
    origin, names = make_origin(meter, meter.size // 2)
    options = "--memory=128M", f"--disk={meter.size * (MIRROR_BYTES + 64) // 2}"
    with meter.node(*options) as node, meter.mounted(node, origin, TTL) as folder:
        with meter.step("Pin half", node):
            node.command("pin", (folder / names[0]).parent)
        with meter.step("Read the others", node):
            to_each(read, folder, names[meter.size // 2 :])
        if not node.stats("disk")["evicted_files"]:
            raise SystemExit("nothing was evicted")
