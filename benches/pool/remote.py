"""Values that one node put in a pool, and timed gets of them through another."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy
import tierio

from .. import common
from ..common import BATCHES, GIB, MIB, Served
from .members import await_members

# Far more than a processor's caches hold.
TOTAL_BYTES = GIB
VALUE_BYTES = MIB
BATCH_KEYS = BATCHES[VALUE_BYTES]
KEYS = common.make_keys(0, TOTAL_BYTES // VALUE_BYTES)
PARTS = common.batches(len(KEYS), BATCH_KEYS)
NODE_OPTIONS = ("--memory", "2G", "--disk", "0")
# In case a benchmark is killed, and leaves its values on a server that goes on.
TTL_SECONDS = 3600


class Reader:
    def __init__(self, node: Served, namespace: str, source: memoryview) -> None:
        self.node, self.kv, self.source = node, node.node.kv(namespace), source
        self.private = numpy.zeros(TOTAL_BYTES, "u1").data
        self.shared = memoryview(tierio.allocate(TOTAL_BYTES))

    def in_batches(self, buffers: list[memoryview], direct: bool) -> None:
        for part in PARTS:
            self.kv.get_many_into(KEYS[part], buffers[part], direct=direct)

    def on_queue(self, buffers: list[memoryview], direct: bool) -> None:
        with self.kv.queue() as queue:
            for part in PARTS:
                queue.submit_get(KEYS[part], buffers[part], direct=direct)

    def quick_seconds(self) -> float:
        """Without the clearing and the checks, during which the nodes would be idle."""
        buffers = common.cut(self.private, VALUE_BYTES)
        return common.timed(lambda: self.in_batches(buffers, direct=False))

    def seconds(self, queued: bool = False, direct: bool = False) -> float:
        target = self.shared if direct else self.private
        numpy.asarray(target).fill(0)
        get, buffers = self.on_queue if queued else self.in_batches, common.cut(target, VALUE_BYTES)
        before = self.node.stats("pool")
        seconds = common.timed(lambda: get(buffers, direct))
        after = self.node.stats("pool")
        hits, received = (after[name] - before[name] for name in ("kv_hits", "received_bytes"))
        if hits < len(KEYS) or received < TOTAL_BYTES:
            raise SystemExit(f"only {hits} of {len(KEYS)} values ({received} B) came from the pool")
        common.require_equal(target, self.source)
        return seconds


@contextmanager
def stored(folder: Path, pool: str, source: memoryview, *options: str) -> Iterator[Reader]:
    namespace, values = f"bench-{uuid.uuid4().hex}", common.cut(source, VALUE_BYTES)
    with common.served(folder / "writer", "--pool", pool, *NODE_OPTIONS, *options) as writer:
        await_members(writer)
        kv = writer.node.kv(namespace)
        for part in PARTS:
            if not all(kv.put_many(KEYS[part], values[part], chain=False, ttl=TTL_SECONDS)):
                raise SystemExit("a put was refused")
        kv.flush()
    with common.served(folder / "reader", "--pool", pool, *NODE_OPTIONS, *options) as node:
        await_members(node)
        reader = Reader(node, namespace, source)
        yield reader
        reader.kv.delete_many(KEYS)
        reader.kv.flush()


def rate(seconds: float) -> str:
    return f"{TOTAL_BYTES / seconds / 1e9:.2f} GB/s"
