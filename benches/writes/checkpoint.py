"""A checkpoint written and synced: on the cache's disk, and to a distant bucket."""

import mmap
import os
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .. import common
from ..bucket import LINK_BYTES_PER_SECOND, bucket_environment, slow_bucket
from ..common import GIB, MIB
from ..host import back_free_memory
from .mounts import mounted

TOTAL_BYTES = 2000 * 1000 * 1000
# As `torch.save` writes: a small header, then a whole tensor.
HEADER_BYTES, TENSOR_BYTES = 192, 32 * MIB


def save(path: Path, source: memoryview) -> None:
    with path.open("wb") as file:
        for tensor in common.cut(source, TENSOR_BYTES):
            file.write(tensor[:HEADER_BYTES])
            file.write(tensor[HEADER_BYTES:])
        file.flush()
        os.fsync(file.fileno())


def check_and_remove(path: Path, source: memoryview) -> None:
    with path.open("rb") as file:
        common.require_equal(memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)), source)
    path.unlink()
    os.sync()


def run(folder: Path, rounds: int) -> None:
    source, bucket = common.random_bytes(TOTAL_BYTES), folder / "buckets/b"
    bucket.mkdir(parents=True)

    def on_disk() -> dict[str, float]:
        back_free_memory(3 * GIB)
        seconds = common.timed(partial(save, folder / "checkpoint", source))
        check_and_remove(folder / "checkpoint", source)
        return {"saved": seconds}

    def in_mount(mode: str) -> dict[str, float]:
        with common.served(folder, "--disk", "8G") as node:
            with mounted(node, "s3://b", "--write", mode, environment=environment) as mountpoint:
                back_free_memory(3 * GIB)
                began = time.perf_counter()
                save(mountpoint / "checkpoint", source)
                saved = time.perf_counter() - began
            uploaded = time.perf_counter() - began
            evict: list[str | Path] = ["evict", "s3://b", "--cache-dir", node.cache_dir]
            subprocess.run([common.PROGRAM, *evict], stdout=subprocess.DEVNULL, check=True)
        check_and_remove(bucket / "checkpoint", source)
        return {"saved": saved, "uploaded": uploaded}

    with slow_bucket(bucket.parent) as server:
        environment = bucket_environment(server.url, folder)
        turns: dict[str, Callable[[], dict[str, float]]] = {
            "The cache's disk": on_disk,
            "`--write back`": partial(in_mount, "back"),
        }
        times = common.take_turns(turns, rounds)
        times["`--write through`"] = in_mount("through")
    common.print_head("2 GB checkpoint", "Synced", "Of the disk's speed", "In the bucket")
    for name, figures in times.items():
        ratio = times["The cache's disk"]["saved"] / figures["saved"]
        uploaded = f"{figures['uploaded']:.2f} s" if "uploaded" in figures else ""
        common.print_row(name, f"{figures['saved']:.2f} s", f"{ratio:.2f}", uploaded)
    print(f"\nThe link needs {TOTAL_BYTES / LINK_BYTES_PER_SECOND:.2f} s.")
