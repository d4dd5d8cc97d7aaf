"""What a key costs among millions: memory, time, and time to restart."""

import random
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .. import common
from ..common import KEY_BYTES

CHAIN_KEYS, LOOKUPS, TIMED_PUTS = 128, 2000, 102_400
OPTIONS = ("--memory", "8G", "--disk", "16G")


def put(node: common.Served, first: int, count: int) -> float:
    """Returns the seconds that a key took."""
    kv, seconds = node.node.kv("bench"), 0.0
    for start in range(first, first + count, CHAIN_KEYS):
        keys = common.make_keys(start, min(CHAIN_KEYS, first + count - start))
        seconds += common.timed(partial(kv.put_many, keys, [key[-16:] for key in keys]))
    kv.flush()
    return seconds / count


def look_up(node: common.Served, count: int) -> float:
    kv = node.node.kv("bench")
    starts = random.choices(range(0, count - CHAIN_KEYS, CHAIN_KEYS), k=LOOKUPS)
    chains = [common.make_keys(start, CHAIN_KEYS) for start in starts]
    found: list[int] = []
    seconds = common.timed(lambda: found.extend(map(kv.longest_prefix, chains)))
    if set(found) != {CHAIN_KEYS} or kv.get(chains[0][0]) != chains[0][0][-16:]:
        raise SystemExit("a key was lost")
    return seconds / LOOKUPS / CHAIN_KEYS


def restart(folder: Path, count: int) -> dict[str, float]:
    began = time.perf_counter()
    with common.served(folder, *OPTIONS) as node:
        figures = {"ready": time.perf_counter() - began, "lookup": look_up(node, count)}
        figures |= {"resident": node.resident_bytes(), "put": put(node, count, TIMED_PUTS)}
        node.node.kv("bench").delete_many(common.make_keys(count, TIMED_PUTS))
    return figures


def run(folder: Path, counts: Sequence[int], rounds: int) -> None:
    filled_bytes = {}
    for count in counts:
        with common.served(folder / str(count), *OPTIONS) as node:
            empty_bytes = node.resident_bytes()
            put(node, 0, count)
            filled_bytes[count] = node.resident_bytes()
    turns = {str(count): partial(restart, folder / str(count), count) for count in counts}
    medians = common.take_turns(turns, rounds)
    titles = ("Memory a key, filled", "Restarted", "Put", "Lookup", "Ready after `kill -9`")
    common.print_head("Keys", *titles)
    for count in counts:
        figures = medians[str(count)]
        resident = (filled_bytes[count], figures["resident"])
        common.print_row(
            f"{count:,}",
            *(f"{(total - empty_bytes) / count - KEY_BYTES:.0f} B" for total in resident),
            *(f"{figures[name] * 1e6:.2f} µs" for name in ("put", "lookup")),
            f"{figures['ready']:.2f} s",
        )
