"""What a key costs among millions: memory, time, and time to restart."""

import random
import shutil
import statistics
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from . import common
from .common import KEY_BYTES

CHAIN_KEYS, LOOKUPS = 128, 2000
OPTIONS = ("--memory", "8G", "--disk", "16G")


def fill(node: common.Served, count: int) -> float:
    """Returns the seconds spent in puts."""
    kv, seconds = node.node.kv("bench"), 0.0
    for start in range(0, count, CHAIN_KEYS):
        keys = common.make_keys(start, min(CHAIN_KEYS, count - start))
        seconds += common.timed(partial(kv.put_many, keys, [key[-16:] for key in keys]))
    kv.flush()
    return seconds


def look_up(node: common.Served, count: int) -> float:
    kv = node.node.kv("bench")
    starts = random.choices(range(0, count - CHAIN_KEYS, CHAIN_KEYS), k=LOOKUPS)
    chains = [common.make_keys(start, CHAIN_KEYS) for start in starts]
    found: list[int] = []
    seconds = common.timed(lambda: found.extend(map(kv.longest_prefix, chains)))
    if set(found) != {CHAIN_KEYS} or kv.get(chains[0][0]) != chains[0][0][-16:]:
        raise SystemExit("a key was lost")
    return seconds / LOOKUPS / CHAIN_KEYS


def run(folder: Path, counts: Sequence[int], rounds: int) -> None:
    titles = ("Memory a key, filled", "Restarted", "Put", "Lookup", "Ready after `kill -9`")
    common.print_head("Keys", *titles)
    for count in counts:
        with common.served(folder, *OPTIONS) as node:
            empty_bytes = node.resident_bytes()
            put_seconds = fill(node, count)
            filled_bytes = node.resident_bytes()
        restarts, lookups = [], []
        for _ in range(rounds):
            began = time.perf_counter()
            with common.served(folder, *OPTIONS) as node:
                restarts.append(time.perf_counter() - began)
                lookups.append(look_up(node, count))
                restarted_bytes = node.resident_bytes()
        shutil.rmtree(node.cache_dir)
        ready = statistics.median(restarts)
        common.print_row(
            f"{count:,}",
            *(
                f"{(b - empty_bytes) / count - KEY_BYTES:.0f} B"
                for b in (filled_bytes, restarted_bytes)
            ),
            f"{put_seconds / count * 1e6:.2f} µs",
            f"{statistics.median(lookups) * 1e6:.2f} µs",
            f"{ready:.2f} s",
        )
