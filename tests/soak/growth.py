"""What a node holds while its clients rest, and whether that grows."""

import contextlib
import os
import statistics
from pathlib import Path
from typing import NamedTuple

from benches.common import KIB, MIB

from .nodes import MOUNTS, PORT

# Fewer rests than this show warming up, not a trend.
RESTS_FOR_TREND = 12


class Footprint(NamedTuple):
    # Beside the arena, whose size is fixed.
    heap_bytes: int
    cached_file_descriptors: int
    sockets: int
    other_descriptors: int
    threads: int

    def __str__(self):
        return (
            f"{self.heap_bytes / MIB:.1f} MiB, {self.cached_file_descriptors:.0f}"
            f"+{self.sockets:.0f}+{self.other_descriptors:.0f} descriptors, "
            f"{self.threads:.0f} threads"
        )


# The first is the manual's limit. The second is two descriptors for each of 128 open mirrors, since
# no client here borrows a third.
LIMITS = Footprint(100 * MIB, 256, 192, 64, 128)
# How far the medians of a node that does not grow may lie apart. From one rest to the next, its
# heap varies by 10 MiB, its idle connections by 50, and cached files come and go. `check_release`
# finds even one connection to an origin or a client that has leaked.
NOISE = Footprint(8 * MIB, 64, 32, 4, 8)


def descriptors(node):
    targets = []
    for path in Path(f"/proc/{node.served.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(path))
    return targets


def passing_descriptors(node):
    """Without those that a node opens on demand and keeps: for its cache, and to other members."""
    table = Path(f"/proc/{node.served.pid}/net/tcp").read_text().splitlines()[1:]
    rows = (line.split() for line in table if f":{PORT:04X} " in line)
    pooled = {f"socket:[{row[9]}]" for row in rows}
    kept = tuple(f"{node.home.cache_dir}/{folder}/" for folder in ("mirrors", "kv"))
    # One descriptor watches all the cached files whose checked pages the kernel may have.
    kept += ("anon_inode:inotify",)
    return sorted(
        one for one in descriptors(node) if one not in pooled and not one.startswith(kept)
    )


def footprint(node):
    lines = Path(f"/proc/{node.served.pid}/status").read_text().splitlines()
    status = {name: value.split() for name, value in (line.split(":", 1) for line in lines)}
    heap_bytes = (int(status["RssAnon"][0]) + int(status["VmSwap"][0])) * KIB
    held = descriptors(node)
    cached = sum("/mirrors/" in target for target in held)
    sockets = sum(target.startswith("socket:") for target in held)
    others = len(held) - cached - sockets
    return Footprint(heap_bytes, cached, sockets, others, int(status["Threads"][0]))


def median(footprints):
    return Footprint(*map(statistics.median, zip(*footprints, strict=True)))


class History:
    def __init__(self, node):
        self.node, self.unused = node, len(passing_descriptors(node))
        self.pid, self.rests = None, []

    def record(self):
        if self.node.served.pid != self.pid:
            self.pid, self.rests = self.node.served.pid, []
        self.rests.append(now := footprint(self.node))
        for name, value, limit in zip(Footprint._fields, now, LIMITS, strict=True):
            assert value <= limit, f"{self.node} is beyond its limit of {name}: {now}"
        return now

    def check_trend(self):
        """Compares the second quarter of its life with the last. The first is for warming up."""
        if len(self.rests) < RESTS_FOR_TREND:
            return f"{self.node} has had too few rests for a trend: {len(self.rests)}"
        quarter = len(self.rests) // 4
        early, late = median(self.rests[quarter : 2 * quarter]), median(self.rests[-quarter:])
        trend = f"{self.node} went from {early} to {late} in {len(self.rests)} rests"
        for name, before, after, noise in zip(Footprint._fields, early, late, NOISE, strict=True):
            assert after <= before + noise, f"{name} grew: {trend}"
        return trend

    def check_release(self, cluster):
        """Without clients and mounts it holds what it began with, however short the soak was."""
        node = self.node
        for mount in MOUNTS:
            node.command("unmount", node.home.mountpoint(mount))
        try:
            cluster.until(
                f"{node} is back at its {self.unused} descriptors",
                lambda: len(passing_descriptors(node)) <= self.unused,
            )
        except AssertionError as error:
            error.add_note(f"It holds {passing_descriptors(node)}")
            raise
        cluster.until(f"{node} has nothing on loan", lambda: not node.stats()["kv"]["lent_bytes"])
