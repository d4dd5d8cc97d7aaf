"""The cost of each step of a case, and the table that compares two sizes."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .. import common
from ..bucket import bucket_environment
from ..common import MIB, Served
from ..load import peak_resident_bytes
from ..pool.network import detach

# What caches, a fuller file system and the machine's noise may add. A quadratic cost gives 10.
TOLERATED_RATIO = 1.5
# A shorter time says nothing, and may be zero.
TICK_SECONDS = 0.01


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float


def cpu_seconds(node: Served) -> float:
    """By the process's own clock, which also counts threads that have ended."""
    return time.clock_gettime(~node.pid << 3 | 2)


@dataclass
class Meter:
    folder: Path
    size: int
    costs: dict[str, Cost] = field(default_factory=dict)
    peak_bytes: int = 0

    def note(self, step: str, cost: Cost, node: Served) -> None:
        self.costs[step] = cost
        self.peak_bytes = max(self.peak_bytes, peak := peak_resident_bytes(node.pid))
        print(f"{self.size:,}: {step}: {cost}, {peak // MIB} MiB", file=sys.stderr, flush=True)

    @contextmanager
    def step(self, name: str, node: Served) -> Iterator[None]:
        began, cpu_before = time.perf_counter(), cpu_seconds(node)
        yield
        self.note(name, Cost(time.perf_counter() - began, cpu_seconds(node) - cpu_before), node)

    @contextmanager
    def node(self, *options: str, step: str = "") -> Iterator[Served]:
        """With a `step`, its start is measured."""
        began = time.perf_counter()
        with common.served(self.folder, *options) as node:
            if step:
                self.note(step, Cost(time.perf_counter() - began, cpu_seconds(node)), node)
            yield node

    @contextmanager
    def mounted(self, node: Served, origin: str, *options: str, url: str = "") -> Iterator[Path]:
        mountpoint = self.folder / "mnt"
        environment = bucket_environment(url, self.folder) if url else None
        node.command("mount", origin, mountpoint, *options, env=environment)
        try:
            yield mountpoint
        finally:
            detach(mountpoint)


def report(unit: str, usual: Meter, large: Meter) -> None:
    growth = large.size / usual.size
    sizes = (f"{meter.size:,} {unit}" for meter in (usual, large))
    common.print_head("Time (the node's CPU)", *sizes, "Ratio for each unit")
    slower = []
    for step, small in usual.costs.items():
        big = large.costs[step]
        pairs = zip(small, big, strict=True)
        ratio = Cost(*(after / max(before, TICK_SECONDS) / growth for before, after in pairs))
        times = (f"{cost.seconds:.2f} s ({cost.cpu_seconds:.2f} s)" for cost in (small, big))
        common.print_row(step, *times, f"{ratio.seconds:.2f} ({ratio.cpu_seconds:.2f})")
        slower += [step] if max(ratio) > TOLERATED_RATIO else []
    memory_ratio = large.peak_bytes / usual.peak_bytes / growth
    peaks = (f"{meter.peak_bytes // MIB} MiB" for meter in (usual, large))
    common.print_row("Peak memory", *peaks, f"{memory_ratio:.2f}")
    print()
    target = f"no time for each unit grows more than {TOLERATED_RATIO} times"
    common.print_target(f"{target} ({', '.join(slower)})" if slower else target, not slower)
    common.print_target("memory grows no faster than the work", memory_ratio <= 1)
