"""Four nodes load one model at once, with empty caches."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .. import common, load
from .fleet import NODES, Fleet, fleet

PATTERN = "mmap"
TARGET_OF_MODEL = 1.05


def measure(hosts: Fleet, truth: str, pooled: bool) -> dict[str, float]:
    before = hosts.bucket.sent_bytes()
    with ThreadPoolExecutor(NODES) as threads, hosts.cold_nodes(pooled) as loaders:
        loads = [threads.submit(load.timed, each.mountpoint, PATTERN, truth) for each in loaders]
        seconds = max(each.result() for each in loads)
        shared = sum(each.node.stats("pool")["received_bytes"] for each in loaders if pooled)
    return {"seconds": seconds, "sent": hosts.bucket.sent_bytes() - before, "shared": shared}


def run(folder: Path, layers: int, rounds: int) -> None:
    with fleet(folder, layers) as hosts:
        truth = load.load(hosts.model, PATTERN).digest
        turns = {
            "In a pool": partial(measure, hosts, truth, pooled=True),
            "Each alone": partial(measure, hosts, truth, pooled=False),
        }
        medians, size = common.take_turns(turns, rounds), hosts.model_bytes
    title = f"{NODES} cold loads of {size / 1e9:.2f} GB"
    common.print_head(title, "The slowest", "Origin sent", "Nodes sent one another")
    for name, figures in medians.items():
        shares = (f"{figures[figure] / size:.3f}x" for figure in ("sent", "shared"))
        common.print_row(name, f"{figures['seconds']:.2f} s", *shares)
    print()
    is_met = medians["In a pool"]["sent"] <= TARGET_OF_MODEL * size
    common.print_target(f"the origin sends at most {TARGET_OF_MODEL} times the model", is_met)
