"""Workloads several times the size of a device, beside an LRU that has every byte of it for values.

A block is a hit only while every block before it in the request is one. After the lookup, the
request's blocks are all stored.
"""

import json
import random
import shutil
from itertools import count
from pathlib import Path

import numpy

from .. import common
from ..common import KIB, MIB
from ..kv.hit_rate import Trace, lru_hits
from . import loops

BLOCK_BYTES = 128 * KIB


def conversations(requests: int) -> Trace:
    """Each request begins one, or adds a turn to one that was last seen a while ago."""
    chance, blocks = random.Random(1), count()
    trace: Trace = []
    for _ in range(requests):
        age = 1 + int(chance.lognormvariate(5.5, 1.2))
        is_new = age > len(trace) or chance.random() < 0.45
        turn = [next(blocks) for _ in range(chance.randint(2, 16))]
        trace.append(turn if is_new else trace[-age] + turn)
    return trace


def skewed(requests: int, keys: int) -> Trace:
    """Unrelated blocks, by Zipf's law. Lasting and brief ones share segments."""
    weights = numpy.arange(1, keys + 1) ** -0.9
    chosen = numpy.random.default_rng(1).choice(keys, requests, p=weights / weights.sum())
    return [[int(block)] for block in chosen]


def replay(folder: Path, trace: Trace, blocks: int) -> tuple[int, float, float]:
    """The hits, the write amplification once the device is full, and how full it ends."""
    hits, full_at, size = 0, None, blocks * BLOCK_BYTES
    value = common.random_bytes(BLOCK_BYTES)
    buffers = common.cut(memoryview(bytearray(max(map(len, trace)) * BLOCK_BYTES)), BLOCK_BYTES)
    with (
        loops.loop_device(folder / "device", size + 2 * MIB) as device,
        common.served(folder, *loops.only([device], "64M")) as node,
    ):
        kv, stored = node.node.kv("bench"), 0

        def totals() -> tuple[int, int]:
            kv.flush()
            return node.stats("devices")[0]["written_bytes"], node.stats()["puts"] * BLOCK_BYTES

        for request in trace:
            keys = [b"%0*d" % (common.KEY_BYTES, block) for block in request]
            found = kv.longest_prefix(keys)
            hits += kv.get_many_into(keys[:found], buffers[:found]).count(BLOCK_BYTES)
            kv.put_many(keys, [value] * len(keys), if_absent=True)
            stored += len(keys) - found
            if full_at is None and stored > 2 * blocks:
                full_at = totals()
        if full_at is None:
            raise SystemExit("the workload does not fill the device")
        written, put = (now - then for now, then in zip(totals(), full_at, strict=True))
        share = node.stats()["value_bytes"] / size
    shutil.rmtree(node.cache_dir)
    return hits, written / put, share


def run(folder: Path, path: Path | None) -> None:
    workloads = [
        ("Conversations", conversations(6000), 8192),
        ("Zipf", skewed(200_000, 200_000), 8192),
    ]
    if path:
        trace = [json.loads(line)["hash_ids"] for line in path.read_text().splitlines()]
        workloads += [("The trace", trace, blocks) for blocks in (4096, 8192, 16384)]
    else:
        print("\nONLY SEEDED WORKLOADS: a real one needs --trace FILE")
    titles = ("LRU", "tierio", "Ratio", "Write amplification", "Values, of the device")
    common.print_head("Workload", "Device", *titles)
    amplifications, ratios = [], []
    for name, trace, blocks in workloads:
        lru, (ours, amplification, share) = lru_hits(trace, blocks), replay(folder, trace, blocks)
        rates = (f"{hits / sum(map(len, trace)):.2%}" for hits in (lru, ours))
        figures = (f"{ours / lru:.3f}", f"{amplification:.2f}", f"{share:.0%}")
        common.print_row(name, common.size_name(blocks * BLOCK_BYTES), *rates, *figures)
        amplifications.append(amplification)
        ratios.append(ours / lru)
    common.print_target("write amplification under 1.3", max(amplifications) < 1.3)
    common.print_target("a hit rate no lower than LRU's", min(ratios) >= 1)
