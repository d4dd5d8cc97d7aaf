"""Batched puts and gets of values that fit in memory."""

import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy

from .. import common
from ..common import BATCHES, GIB, timed
from .valkey import command, valkey

TOTAL_BYTES = GIB
Move = Callable[[Sequence[bytes], Sequence[memoryview]], object]


class Workload:
    def __init__(self, source: memoryview, target: memoryview, size: int) -> None:
        self.source, self.target, self.size = source, target, size
        self.values, self.buffers = common.cut(source, size), common.cut(target, size)
        self.batches = common.batches(len(self.values), BATCHES[size])
        self.key_starts = itertools.count(size * GIB, len(self.values))

    def memcpy(self) -> dict[str, float]:
        into, start = (numpy.asarray(view).ctypes.data for view in (self.target, self.source))
        offsets = range(0, TOTAL_BYTES, self.size)
        seconds = timed(lambda: [ctypes.memmove(into + o, start + o, self.size) for o in offsets])
        return {"put": seconds, "get": seconds}

    def measure(
        self, put: Move, get: Move, settle: Callable[[], object], clear: Callable[[], object]
    ) -> dict[str, float]:
        """Every round has new keys, and nothing of it goes on into the next contender's turn."""
        keys = common.make_keys(next(self.key_starts), len(self.values))
        clear()
        put_seconds = timed(lambda: [put(keys[part], self.values[part]) for part in self.batches])
        settle()
        numpy.asarray(self.target).fill(0)
        get_seconds = timed(lambda: [get(keys[part], self.buffers[part]) for part in self.batches])
        common.require_equal(self.target, self.source)
        return {"put": put_seconds, "get": get_seconds}


class Files:
    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = os.fsencode(folder) + b"/"

    def put_many(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        for key, value in zip(keys, values, strict=True):
            file = os.open(self.folder + key, os.O_WRONLY | os.O_CREAT)
            os.write(file, value)
            os.close(file)

    def get_many_into(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> None:
        for key, buffer in zip(keys, buffers, strict=True):
            file = os.open(self.folder + key, os.O_RDONLY)
            os.readv(file, [buffer])
            os.close(file)

    def clear(self) -> None:
        for name in os.listdir(self.folder):
            os.unlink(self.folder + name)


def run(folder: Path, rounds: int) -> None:
    source, target = common.random_bytes(TOTAL_BYTES), memoryview(bytearray(TOTAL_BYTES))
    files = Files(folder / "files")
    common.print_head("Get / put, of memcpy", "memcpy", "tierio", "Files on ext4", "Valkey")
    with common.served(folder, "--memory", "2G", "--disk", "8G") as node, valkey(folder) as peer:
        kv = node.node.kv("bench")
        # The node keeps its older values, so that its puts include making room.
        stores: dict[str, tuple[Move, Move, Callable[[], object], Callable[[], object]]] = {
            "tierio": (kv.put_many, kv.get_many_into, kv.flush, lambda: None),
            "files": (files.put_many, files.get_many_into, os.sync, files.clear),
            "valkey": (
                peer.put_many,
                peer.get_many_into,
                lambda: None,
                lambda: peer.ask(command(b"FLUSHALL", b"SYNC")),
            ),
        }
        first_seconds = None
        for size in BATCHES:
            work = Workload(source, target, size)
            turns = {name: partial(work.measure, *calls) for name, calls in stores.items()}
            first_seconds = first_seconds or turns["tierio"]()["put"]
            times = common.take_turns({"memcpy": work.memcpy, **turns}, rounds)
            limit = times["memcpy"]["get"]
            cells = [
                f"{limit / times[n]['get']:.2f} / {limit / times[n]['put']:.2f}" for n in stores
            ]
            common.print_row(
                common.size_name(size), f"{TOTAL_BYTES / limit / 1e9:.1f} GB/s", *cells
            )
        if first_seconds:
            rate = TOTAL_BYTES / first_seconds / 1e9
            print(f"\nThe first puts into a new node's memory: {rate:.1f} GB/s")
        print(f"Gets that came from the disk: {node.stats()['disk_hits']}")
