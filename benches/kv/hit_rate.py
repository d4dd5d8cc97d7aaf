"""A trace replayed through a node, beside LRU.

A block is a hit only while every block before it in the request is one. After the lookup, the
request's blocks are all stored.
"""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

from .. import common

CAPACITIES = (2048, 4096, 8192, 16384, 32768)
BLOCK = bytes(64)
Trace = list[list[int]]


def lru_hits(trace: Trace, capacity: int) -> int:
    cache: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for request in trace:
        hits += next((n for n, block in enumerate(request) if block not in cache), len(request))
        for block in request:
            cache[block] = None
            cache.move_to_end(block)
            if len(cache) > capacity:
                cache.popitem(last=False)
    return hits


def node_hits(folder: Path, trace: Trace, capacity: int) -> int:
    hits = 0
    with common.served(folder) as node:
        kv = node.node.kv("bench")
        kv.set_quota(capacity * len(BLOCK))
        for request in trace:
            keys = [b"%0*d" % (common.KEY_BYTES, block) for block in request]
            found = kv.longest_prefix(keys)
            lengths = kv.get_many_into(keys[:found], [bytearray(BLOCK) for _ in range(found)])
            hits += lengths.count(len(BLOCK))
            kv.put_many(keys, [BLOCK] * len(keys), if_absent=True)
    shutil.rmtree(node.cache_dir)
    return hits


def run(folder: Path, path: Path) -> None:
    trace: Trace = [json.loads(line)["hash_ids"] for line in path.read_text().splitlines()]
    blocks = sum(map(len, trace))
    common.print_head("Capacity in blocks", "LRU", "tierio", "Ratio")
    for capacity in CAPACITIES:
        lru, ours = lru_hits(trace, capacity), node_hits(folder, trace, capacity)
        rates = (f"{hits / blocks:.2%}" for hits in (lru, ours))
        common.print_row(f"{capacity:,}", *rates, f"{ours / lru:.3f}")
