"""Many small files of a directory origin: walked, read, cached, listed, and read again."""

import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .. import common
from ..common import GIB, KIB, Served
from ..devices.loops import loop_device
from ..pattern import require_same
from ..pool.network import detach
from .meter import Meter

FILES_PER_DIRECTORY, THREADS = 1000, 4
# A page of data and one of its map.
MIRROR_BYTES = 8 * KIB
STALL_SECONDS = 120


@contextmanager
def own_file_system(meter: Meter) -> Iterator[None]:
    """It has inodes enough, keeps tiny files in them, and is quicker to drop than to empty."""
    size = GIB + meter.size * (MIRROR_BYTES + 4 * KIB)
    with loop_device(meter.folder.with_suffix(".img"), size) as device:
        layout = ["-b4096", "-I256", "-Oinline_data", f"-N{4 * meter.size + 10_000}"]
        subprocess.run(["mkfs.ext4", "-q", *layout, device], check=True)
        subprocess.run(["mount", "-o", "noinit_itable", device, meter.folder], check=True)
        try:
            yield
        finally:
            detach(meter.folder)


def make_origin(meter: Meter, per_directory: int) -> tuple[str, list[str]]:
    """Each file holds its own name."""
    root = meter.folder / "origin"
    names = [f"{number // per_directory:04}/{number:08}" for number in range(meter.size)]
    for name in names[::per_directory]:
        (root / name).parent.mkdir(parents=True)
    for name in names:
        with open(f"{root}/{name}", "wb", buffering=0) as file:
            file.write(name.encode())
    return str(root), names


def read_all(folder: Path, names: Sequence[str]) -> None:
    def read(part: slice) -> None:
        for name in names[part]:
            handle = os.open(f"{folder}/{name}", os.O_RDONLY)
            require_same(os.read(handle, KIB), name.encode(), name)
            os.close(handle)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(read, common.batches(len(names), 250)))


def require_count(what: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise SystemExit(f"{what}: {actual:,}, and not {expected:,}")


def await_verified(node: Served, size: int) -> None:
    verified, deadline = -1, 0.0
    while (now := node.stats("disk")["verified_bytes"]) < size:
        if now > verified:
            verified, deadline = now, time.monotonic() + STALL_SECONDS
        if time.monotonic() > deadline:
            require_count("bytes cached and verified", verified, size)
        time.sleep(0.1)


def go_through(meter: Meter, per_directory: int) -> None:
    with own_file_system(meter):
        origin, names = make_origin(meter, per_directory)
        size = sum(map(len, names))
        options = "--memory=128M", f"--disk={GIB + meter.size * MIRROR_BYTES}"
        with meter.node(*options) as node, meter.mounted(node, origin) as folder:
            with meter.step("Walk", node):
                found = sum(len(files) for _, _, files in os.walk(folder))
            require_count("files found", found, meter.size)
            with meter.step("`stat`", node):
                found = sum(os.stat(f"{folder}/{name}").st_size for name in names)
            require_count("bytes by stat", found, size)
            with meter.step("Read and cache", node):
                read_all(folder, names)
                await_verified(node, size)
            with meter.step("`tierio ls`", node):
                listing = node.command("ls", "--json")
            require_count("files listed", len(json.loads(listing)), meter.size)
        with (
            meter.node(*options, step="Restart after `kill -9`") as node,
            meter.mounted(node, origin) as folder,
        ):
            with meter.step("Read from the cache", node):
                read_all(folder, names)
            (mount,) = node.stats("mounts")
            require_count("bytes fetched again", mount["origin"]["fetched_bytes"], 0)


def in_tree(meter: Meter) -> None:
    go_through(meter, FILES_PER_DIRECTORY)


def in_one_directory(meter: Meter) -> None:
    go_through(meter, meter.size)


def beside_pins(meter: Meter) -> None:
    """Half of the files are pinned, and the others evict one another from what is left."""
    with own_file_system(meter):
        origin, names = make_origin(meter, meter.size // 2)
        options = "--memory=128M", f"--disk={meter.size * MIRROR_BYTES * 6 // 10}"
        with meter.node(*options) as node, meter.mounted(node, origin) as folder:
            with meter.step("Pin half", node):
                node.command("pin", (folder / names[0]).parent)
            with meter.step("Read the others", node):
                read_all(folder, names[meter.size // 2 :])
            if not node.stats("disk")["evicted_files"]:
                raise SystemExit("nothing was evicted")
