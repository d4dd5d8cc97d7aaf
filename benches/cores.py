"""Measure the serial share of a put, a get and a cold block, and model the ceiling on 64 cores.

Only one core at a time is under a lock that the whole node shares. So the busiest lock bounds the
rate, however many cores there are, and so does the CPU time that each operation takes in all. The
model knows nothing of memory bandwidth, or of what a lock costs once cores contend for it.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from . import common, load
from .common import GIB, KIB, MIB, Served
from .links.scenes import LINKS, bucket_behind, cold_mount
from .scale.meter import cpu_seconds

CORES = 64
Figures = dict[str, float]


def cost_of(node: Served, work: Callable[[], object]) -> Figures:
    """The seconds under each lock, and as `cpu` those of the node and its client together."""

    def so_far() -> Figures:
        clients = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        cpu = cpu_seconds(node) + sum(one.ru_utime + one.ru_stime for one in clients)
        return {"cpu": cpu, **node.stats("node")["lock_seconds"]}

    before = so_far()
    work()
    return {name: seconds - before[name] for name, seconds in so_far().items()}


def print_cost(title: str, cost: Figures, count: float, size: int) -> None:
    cpu = cost.pop("cpu") / count
    lock = max(cost, key=cost.__getitem__)
    held, serial = cost[lock] / count, sum(cost.values()) / count
    rate = min(CORES / cpu, 1 / held)
    times = f"{cpu * 1e6:.1f} µs", f"{serial / cpu:.1%}", f"`{lock}`, {held * 1e6:.2f} µs"
    common.print_row(title, *times, f"{rate * size / 1e9:.0f} GB/s", f"{rate * cpu:.0f}")


def measure_kv(folder: Path, size: int, rounds: int, on_devices: bool = True) -> None:
    devices = [folder / name for name in ("a", "b") if on_devices]
    for path in devices:
        path.touch()
        os.truncate(path, 3 * GIB // 2)
    disks = ["--disk=0", *(f"--device={path}" for path in devices)] if devices else ["--disk=3G"]
    values = common.cut(common.random_bytes(GIB), size)
    buffers, parts = common.cut(memoryview(bytearray(GIB)), size), common.batches(len(values), 128)
    with common.served(folder, "--memory=2G", *disks) as node:
        kv, keys = node.node.kv("bench"), common.make_keys(0, 0)

        def put() -> None:
            keys[:] = common.make_keys(int(keys[-1]) + 1 if keys else 0, len(values))
            if not all(all(kv.put_many(keys[part], values[part])) for part in parts):
                sys.exit("a put was refused")
            kv.flush()

        def get() -> None:
            if any(None in kv.get_many_into(keys[part], buffers[part]) for part in parts):
                sys.exit("a get has missed")

        # Both tiers are full from here on, so each put evicts.
        for _ in range(4):
            put()
        get()
        turns = {"Put": partial(cost_of, node, put), "Get": partial(cost_of, node, get)}
        for name, cost in common.take_turns(turns, rounds).items():
            title = f"{name} of {common.size_name(size)}{'' if devices else ', without devices'}"
            print_cost(title, cost, len(values), size)


def measure_blocks(folder: Path, rounds: int) -> None:
    with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir="/dev/shm") as origin:
        model = Path(origin) / "model"
        subprocess.run([sys.executable, load.WEIGHTS, "make", model], check=True)
        _, model_bytes, truth = load.load(model, "mmap")
        with bucket_behind(LINKS["fast"], Path(origin), folder) as environment:

            def cold() -> Figures:
                with cold_mount("s3://model", folder, environment) as (node, mount):
                    return cost_of(node, partial(load.timed, mount, "mmap", truth))

            cost = common.take_turns({"cold": cold}, rounds)["cold"]
    print_cost("Cold block of 1 MiB", cost, model_bytes / MIB, MIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    common.forget_settings()
    ceiling = f"Ceiling on {CORES} cores", "Cores in use there"
    common.print_head("Operation", "CPU", "Serial share", "Busiest lock", *ceiling)
    parts = [partial(measure_kv, size=size) for size in (4 * KIB, 64 * KIB, MIB)]
    parts.append(partial(measure_kv, size=MIB, on_devices=False))
    for measure in (*parts, partial(measure_blocks)):
        with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
            measure(Path(name), rounds=options.rounds)


if __name__ == "__main__":
    main()
