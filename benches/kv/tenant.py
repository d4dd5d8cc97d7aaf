"""A tenant's batched puts and gets, beside those of the node's owner with the same budgets."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tierio

from .. import common
from ..common import BATCHES
from .memory import TOTAL_BYTES, Workload

# With less memory than a round has values, most gets come from the disk.
MEMORIES = {"Memory": "2G", "Disk": "256M"}


@contextmanager
def owner_and_tenant(folder: Path, memory: str) -> Iterator[dict[str, tierio.KV]]:
    """Each has a node to itself, so that neither makes room for the other."""
    budgets, socket = ("--memory", memory, "--disk", "8G"), folder / "tenant.sock"
    with (
        common.served(folder / "owner", *budgets) as own,
        common.served(folder / "tenant", *budgets) as other,
    ):
        other.command("tenant", "add", "bench", "--socket", socket, *budgets)
        yield {"owner": own.node.kv("bench"), "tenant": tierio.connect(socket=socket).kv("bench")}
    shutil.rmtree(folder)


def run(folder: Path, rounds: int) -> None:
    source, target = common.random_bytes(TOTAL_BYTES), memoryview(bytearray(TOTAL_BYTES))
    common.print_head("Gets from", "Value size", "The owner's get / put", "A tenant's, of that")
    for tier, memory in MEMORIES.items():
        with owner_and_tenant(folder / tier, memory) as clients:
            for size in BATCHES:
                work = Workload(source, target, size)
                turns = {
                    name: partial(work.measure, kv.put_many, kv.get_many_into, kv.flush, list)
                    for name, kv in clients.items()
                }
                # The first touch of a node's memory is the host's time, not tierio's.
                common.take_turns(turns, 2 if size == min(BATCHES) else 0)
                own, tenant = common.take_turns(turns, rounds).values()
                rates = " / ".join(
                    f"{TOTAL_BYTES / own[call] / 1e9:.1f}" for call in ("get", "put")
                )
                ratios = " / ".join(f"{own[call] / tenant[call]:.2f}" for call in ("get", "put"))
                common.print_row(tier, common.size_name(size), f"{rates} GB/s", ratios)
