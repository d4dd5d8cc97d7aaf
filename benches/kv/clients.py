"""How gets and puts scale with the number of client processes, beside as many running memcpy."""

import ctypes
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy
import tierio

from .. import common
from ..common import KIB, MIB

# What each client moves in a round.
CLIENT_BYTES = 256 * MIB
SIZES = (4 * KIB, 64 * KIB, MIB)
Spans = dict[str, tuple[float, float]]


class Client:
    """The state of one client process."""

    only: "Client"

    def __init__(self, cache_dir: Path, barrier: Barrier) -> None:
        self.kv, self.barrier = tierio.connect(cache_dir, start=False).kv("bench"), barrier
        self.source = common.random_bytes(CLIENT_BYTES)
        self.target = memoryview(bytearray(CLIENT_BYTES))
        Client.only = self

    def together(self, work: Callable[[], object]) -> tuple[float, float]:
        self.barrier.wait()
        began = time.monotonic()
        work()
        span = began, time.monotonic()
        self.barrier.wait()
        return span


def one_round(size: int, first_key: int) -> Spans:
    client = Client.only
    kv, source, target = client.kv, client.source, client.target
    values, buffers = common.cut(source, size), common.cut(target, size)
    keys, parts = common.make_keys(first_key, len(values)), common.batches(len(values), 128)
    into, start = (numpy.asarray(view).ctypes.data for view in (target, source))
    offsets = range(0, CLIENT_BYTES, MIB)
    copy = client.together(lambda: [ctypes.memmove(into + at, start + at, MIB) for at in offsets])
    put = client.together(lambda: [kv.put_many(keys[part], values[part]) for part in parts])
    kv.flush()
    numpy.asarray(target).fill(0)
    get = client.together(lambda: [kv.get_many_into(keys[part], buffers[part]) for part in parts])
    common.require_equal(target, source)
    # Or the next round's values would be evicted in favour of these, which have been read.
    kv.delete_many(keys)
    return {"memcpy": copy, "get": get, "put": put}


def rates(
    pool: ProcessPoolExecutor, count: int, size: int, key_starts: Iterator[int]
) -> dict[str, float]:
    """Bytes a second, from the first client's start to the last one's end."""
    rounds = list(pool.map(partial(one_round, size), itertools.islice(key_starts, count)))

    def seconds(call: str) -> float:
        return max(one[call][1] for one in rounds) - min(one[call][0] for one in rounds)

    return {call: count * CLIENT_BYTES / seconds(call) for call in rounds[0]}


def run(folder: Path, rounds: int) -> None:
    cores, context = len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
    counts = [1 << power for power in range(cores.bit_length())]
    key_starts = itertools.count(0, CLIENT_BYTES)
    memory_bytes = 2 * max(counts) * CLIENT_BYTES
    common.print_head(
        "Clients", "memcpy", *(f"{common.size_name(one)}, get / put" for one in SIZES)
    )
    # Without a disk, whose speed would be the limit of puts.
    with common.served(folder, f"--memory={memory_bytes}", "--disk=0") as node:
        for count in reversed(counts):
            arguments = node.cache_dir, context.Barrier(count)
            with ProcessPoolExecutor(count, context, Client, arguments) as pool:
                turns = {str(one): partial(rates, pool, count, one, key_starts) for one in SIZES}
                # The first touch of memory is the host's time, not tierio's.
                common.take_turns(turns, 1)
                medians = common.take_turns(turns, rounds)
            cells = (f"{one['get'] / 1e9:.1f} / {one['put'] / 1e9:.1f}" for one in medians.values())
            common.print_row(str(count), f"{medians[str(MIB)]['memcpy'] / 1e9:.0f} GB/s", *cells)
