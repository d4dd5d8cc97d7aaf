"""KV files written and read as vLLM's `fs` backend does, on a kv:// mount and on ext4."""

import hashlib
import mmap
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy

from .. import common
from ..common import GIB, MIB
from .mounts import mounted

FILE_BYTES, TOTAL_BYTES = 2 * MIB, GIB
THREADS = (1, 32)


def store(path: str, value: memoryview) -> None:
    if os.path.exists(path):
        raise SystemExit(f"{path} is there already")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = f"{path}.tmp"
    file = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_DIRECT, 0o644)
    written = os.write(file, value)
    os.close(file)
    os.replace(temporary, path)
    if written != len(value):
        raise SystemExit("a write was short")


def load(path: str, buffer: memoryview) -> None:
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)
    os.readv(file, [buffer])
    os.close(file)


def measure(
    root: Path, flush: Callable[[], None], threads: int, source: memoryview, target: memoryview
) -> dict[str, float]:
    values, buffers = common.cut(source, FILE_BYTES), common.cut(target, FILE_BYTES)
    hashes = [hashlib.sha256(b"%d" % number).hexdigest() for number in range(len(values))]
    paths = [f"{root}/model_r0/{name[:3]}/{name[3:5]}_g0/{name}.bin" for name in hashes]
    numpy.asarray(target).fill(0)

    def each(call: Callable[[str, memoryview], None], views: list[memoryview]) -> None:
        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if threads > 1 else map)(call, paths, views))

    began = time.perf_counter()
    each(store, values)
    stored = time.perf_counter() - began
    flush()
    flushed = time.perf_counter() - began
    loaded = common.timed(partial(each, load, buffers))
    common.require_equal(target, source)
    shutil.rmtree(root / "model_r0")
    os.sync()
    return {"Write": stored, "Write and flush": flushed, "Read": loaded}


def run(folder: Path, rounds: int) -> None:
    source, target = (memoryview(mmap.mmap(-1, TOTAL_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
    source[:] = common.random_bytes(TOTAL_BYTES)
    common.print_head("2 MiB KV files", "Threads", "ext4", "tierio", "Ratio")
    with (
        common.served(folder, "--memory", "2G", "--disk", "8G") as node,
        mounted(node, "kv://bench") as mountpoint,
    ):
        for threads in THREADS:
            work = (threads, source, target)
            turns: dict[str, Callable[[], dict[str, float]]] = {
                "ext4": partial(measure, folder, os.sync, *work),
                "tierio": partial(measure, mountpoint, node.node.kv("bench").flush, *work),
            }
            times = common.take_turns(turns, rounds)
            for figure, seconds in times["ext4"].items():
                own = times["tierio"][figure]
                rates = (f"{TOTAL_BYTES / time / 1e9:.2f} GB/s" for time in (seconds, own))
                common.print_row(figure, str(threads), *rates, f"{seconds / own:.2f}")
