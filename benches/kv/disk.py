"""Batched gets of values that only the disk has, beside fio on the store's own file."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy

from .. import common
from ..common import BATCHES, GIB, MIB

TOTAL_BYTES = 2 * GIB
STORE_DATA_AT = MIB


def fio(store: Path, size: int) -> dict[str, float]:
    """With as much in flight as the node keeps."""
    block = min(size, MIB)
    depth = min(64, 32 * MIB // block)
    job = f"--readonly --bs={block} --iodepth={depth} --offset={STORE_DATA_AT} --size={TOTAL_BYTES}"
    return {"rate": common.fio_rate([store], job)}


def measure(folder: Path, source: memoryview, target: memoryview, size: int, rounds: int) -> None:
    values, buffers = common.cut(source, size), common.cut(target, size)
    keys, batches = common.make_keys(0, len(values)), common.batches(len(values), BATCHES[size])
    with common.served(folder, "--memory", "512M", "--disk", "8G") as node:
        kv = node.node.kv("bench")
        for part in batches:
            kv.put_many(keys[part], values[part])
        kv.flush()

        def blocking() -> None:
            for part in batches:
                kv.get_many_into(keys[part], buffers[part])

        def queued() -> None:
            with kv.queue() as queue:
                for part in batches:
                    queue.submit_get(keys[part], buffers[part])

        def rate(get: Callable[[], None]) -> dict[str, float]:
            numpy.asarray(target).fill(0)
            before = node.stats()["read_bytes"]
            seconds = common.timed(get)
            common.require_equal(target, source)
            # Any value that memory still had counts for nothing.
            return {"rate": (node.stats()["read_bytes"] - before) / seconds}

        turns = {
            "blocking": partial(rate, blocking),
            "fio": partial(fio, node.cache_dir / "kv/store", size),
            "queued": partial(rate, queued),
        }
        rates = {name: got["rate"] for name, got in common.take_turns(turns, rounds).items()}
    shutil.rmtree(node.cache_dir)
    ratios = (f"{rates[name] / rates['fio']:.2f}" for name in ("blocking", "queued"))
    common.print_row(common.size_name(size), f"{rates['fio'] / 1e9:.2f} GB/s", *ratios)


def run(folder: Path, rounds: int) -> None:
    source, target = common.random_bytes(TOTAL_BYTES), memoryview(bytearray(TOTAL_BYTES))
    common.print_head("Get from disk, of fio", "fio", "One batch at a time", "On a queue")
    for size in BATCHES:
        measure(folder, source, target, size, rounds)
