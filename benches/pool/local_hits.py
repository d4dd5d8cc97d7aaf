"""Hits on a member's own copies, beside the same hits on a node without a pool."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy
import tierio

from .. import common
from ..common import KIB, MIB
from .members import started_members

TARGET = 1.1
# The size of a value, and how many one call gets.
SHAPES = ((4 * KIB, 1), (64 * KIB, 128), (MIB, 128))
MOST_KEYS = 8192
TOTAL_BYTES = 512 * MIB
OPTIONS = ("--memory", "1G", "--disk", "0")
ALONE, IMMUTABLE, ORDINARY = "Alone", "In a pool, immutable", "In a pool, ordinary"


def time_gets(
    kv: tierio.KV, keys: list[bytes], source: memoryview, batch_keys: int
) -> dict[str, float]:
    target = numpy.ones(len(source), "u1").data
    buffers = common.cut(target, len(source) // len(keys))
    calls = [(keys[part], buffers[part]) for part in common.batches(len(keys), batch_keys)]
    seconds = common.timed(lambda: [kv.get_many_into(*call) for call in calls])
    common.require_equal(target, source)
    return {"call": seconds / len(calls)}


def run(folder: Path, rounds: int) -> None:
    rows = []
    with ExitStack() as stack:
        alone = stack.enter_context(common.served(folder / "alone", *OPTIONS)).node
        member = started_members(stack, folder, 2, "--replicas", "2", *OPTIONS)[0].node
        for value_bytes, batch_keys in SHAPES:
            keys = common.make_keys(0, min(MOST_KEYS, TOTAL_BYTES // value_bytes))
            source, name = common.random_bytes(len(keys) * value_bytes), str(value_bytes)
            handles = {
                ALONE: alone.kv(name),
                IMMUTABLE: member.kv(name, immutable=True),
                ORDINARY: member.kv(name),
            }
            for kv in (handles[ALONE], handles[IMMUTABLE]):
                kv.put_many(keys, common.cut(source, value_bytes), chain=False)
            turns: dict[str, Callable[[], dict[str, float]]] = {
                who: partial(time_gets, kv, keys, source, batch_keys) for who, kv in handles.items()
            }
            times = {who: got["call"] for who, got in common.take_turns(turns, rounds).items()}
            rows.append((f"{batch_keys} of {common.size_name(value_bytes)}", times))
            for kv in handles.values():
                kv.clear()

    common.print_head("Local hits, in each call", ALONE, IMMUTABLE, ORDINARY)
    for shape, times in rows:
        ratios = (f"{times[who] / times[ALONE]:.2f}" for who in (IMMUTABLE, ORDINARY))
        common.print_row(shape, f"{times[ALONE] * 1e6:,.0f} µs", *ratios)
    print()
    is_met = all(times[IMMUTABLE] <= TARGET * times[ALONE] for _, times in rows)
    common.print_target(f"an immutable hit within {TARGET} times a lone node's", is_met)
