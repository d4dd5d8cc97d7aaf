"""Four pooled nodes load one model, and one fails meanwhile. The others' reads are timed."""

import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .. import common
from ..common import MIB
from ..load import WEIGHTS
from .fleet import NODES, Fleet, Loader, fleet

TARGET_DELAY_SECONDS = 2
# By then the victim holds blocks that others want, and leases on more.
STRIKE_AT_SHARE_OF_MODEL = 1 / 3
NO_FAULT = "None"
FAULTS: dict[str, Callable[[Loader], None]] = {
    NO_FAULT: lambda victim: None,
    "Killed": lambda victim: victim.node.kill(),
    "Frozen": lambda victim: os.kill(victim.node.pid, signal.SIGSTOP),
    "Cut off": lambda victim: victim.host.cut_off(),
}


@dataclass
class Reads:
    failed: int = 0
    longest_seconds: float = 0
    all_seconds: float = 0

    def add(self, other: "Reads") -> None:
        self.failed += other.failed
        self.longest_seconds = max(self.longest_seconds, other.longest_seconds)
        self.all_seconds = max(self.all_seconds, other.all_seconds)


def read_model(model: Path, mountpoint: Path) -> Reads:
    """An open counts as a read, and wrong bytes as a failure."""
    reads = Reads()
    for path in sorted(model.glob("*.safetensors")):
        with path.open("rb") as source:
            file = None
            for offset in range(0, path.stat().st_size, MIB):
                began = time.perf_counter()
                try:
                    file = file or (mountpoint / path.name).open("rb", buffering=0)
                    data = os.pread(file.fileno(), MIB, offset)
                except OSError:
                    data = None
                seconds = time.perf_counter() - began
                reads.failed += data != source.read(MIB)
                reads.longest_seconds = max(reads.longest_seconds, seconds)
                reads.all_seconds += seconds
            if file:
                file.close()
    return reads


def measure(hosts: Fleet, fault: Callable[[Loader], None], worst: Reads) -> None:
    strike_at = hosts.bucket.sent_bytes() + STRIKE_AT_SHARE_OF_MODEL * hosts.model_bytes
    with hosts.cold_nodes(pooled=True) as (victim, *others), ThreadPoolExecutor(NODES) as threads:
        # In a process that can be killed, since its reads may never return.
        with common.running([sys.executable, WEIGHTS, "load", victim.mountpoint, "read"]):
            try:
                loads = [threads.submit(read_model, hosts.model, o.mountpoint) for o in others]
                while hosts.bucket.sent_bytes() < strike_at:
                    if any(each.done() for each in loads):
                        raise SystemExit("a load ended before the fault")
                    time.sleep(0.02)
                fault(victim)
                for each in loads:
                    worst.add(each.result())
            finally:
                # Its reader cannot end while it is frozen.
                victim.node.kill()
        if not all(each.node.stats("pool")["received_bytes"] for each in others):
            raise SystemExit("a node got nothing from the pool")
    victim.host.connect()


def run(folder: Path, layers: int, rounds: int) -> None:
    worst = {name: Reads() for name in FAULTS}
    with fleet(folder, layers) as hosts:
        for number in range(rounds):
            for name in list(FAULTS)[:: -1 if number % 2 else 1]:
                measure(hosts, FAULTS[name], worst[name])
    common.print_head("A member's fault", "Failed reads", "Longest read", "Longest load")
    for name, reads in worst.items():
        times = (f"{seconds:.2f} s" for seconds in (reads.longest_seconds, reads.all_seconds))
        common.print_row(name, str(reads.failed), *times)
    print()
    common.print_target("no read fails", not any(reads.failed for reads in worst.values()))
    delay = max(reads.longest_seconds for reads in worst.values()) - worst[NO_FAULT].longest_seconds
    common.print_target(
        f"no read is delayed by more than {TARGET_DELAY_SECONDS} s", delay <= TARGET_DELAY_SECONDS
    )
