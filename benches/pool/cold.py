"""Four nodes load one model at once, with empty caches or after `warm --all-members`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .. import common, load
from ..bucket import bucket_environment
from ..host import back_free_memory
from .fleet import NODES, Fleet, fleet

PATTERN = "mmap"
TARGET_OF_MODEL = 1.05


def measure(hosts: Fleet, truth: str, pooled: bool, warms: bool = False) -> dict[str, float]:
    before, warming = hosts.bucket.sent_bytes(), 0.0
    with ThreadPoolExecutor(NODES) as threads, hosts.cold_nodes(pooled) as loaders:
        if warms:
            env = bucket_environment(hosts.bucket.url, hosts.folder)
            command = ("warm", "s3://model", "--all-members")
            warming = common.timed(lambda: loaders[0].node.command(*command, env=env))
            back_free_memory(NODES * hosts.model_bytes)
        loads = [threads.submit(load.timed, each.mountpoint, PATTERN, truth) for each in loaders]
        seconds = max(each.result() for each in loads)
        shared = sum(each.node.stats("pool")["received_bytes"] for each in loaders if pooled)
    sent = hosts.bucket.sent_bytes() - before
    return {"warming": warming, "seconds": seconds, "sent": sent, "shared": shared}


def run(folder: Path, layers: int, rounds: int) -> None:
    with fleet(folder, layers) as hosts:
        truth = load.load(hosts.model, PATTERN).digest
        turns = {
            "In a pool": partial(measure, hosts, truth, pooled=True),
            "After `warm --all-members`": partial(measure, hosts, truth, pooled=True, warms=True),
            "Each alone": partial(measure, hosts, truth, pooled=False),
        }
        medians, size = common.take_turns(turns, rounds), hosts.model_bytes
    title = f"{NODES} loads of {size / 1e9:.2f} GB"
    common.print_head(title, "Warming", "The slowest", "Origin sent", "Nodes sent one another")
    for name, figures in medians.items():
        shares = (f"{figures[figure] / size:.3f}x" for figure in ("sent", "shared"))
        times = (f"{figures[figure]:.2f} s" for figure in ("warming", "seconds"))
        common.print_row(name, *times, *shares)
    print()
    is_met = medians["In a pool"]["sent"] <= TARGET_OF_MODEL * size
    common.print_target(f"the origin sends at most {TARGET_OF_MODEL} times the model", is_met)
