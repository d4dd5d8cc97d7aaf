"""Run readers, writers and KV clients on three pooled nodes under faults, and check every byte.

It makes its own namespaces and loop devices, which takes root. The seed fixes the faults and each
client's choices, but not how they interleave.
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benches import common
from benches.isolation import isolate

from . import rounds
from .cluster import KINDS, STEADY, started
from .growth import RESTS_FOR_TREND, History
from .nodes import MOUNTS

FULL_SECONDS = 1800

# The part of the soak in which the node with the device is killed too.
EARLY_SHARE = 1 / 4
LAST_LINES = 12


def report_work(cluster):
    common.print_head("Clients", "Reads checked", "MB checked", "Writes", "Errors allowed")
    for kind in KINDS:
        records = [client.record for client in cluster.clients if type(client) is kind]
        checks, size, writes, errors = (
            sum(getattr(record, field) for record in records)
            for field in ("checks", "checked_bytes", "writes", "excused_errors")
        )
        common.print_row(
            kind.__name__, *(f"{n:,}" for n in (checks, size // 10**6, writes, errors))
        )
    print()


def soak(cluster, seconds):
    rng, began = random.Random(cluster.seed), time.monotonic()
    histories = [History(node) for node in cluster.nodes]
    for node in cluster.nodes:
        for mount in MOUNTS:
            node.mount(mount)
    for client in cluster.clients:
        cluster.start_client(client, rng.random())
    rounds.await_work(cluster)
    faults = 0
    while not faults or time.monotonic() - began < seconds:
        cluster.board.rest.end()
        is_early = not faults or time.monotonic() - began < EARLY_SHARE * seconds
        faults += rounds.strike(cluster, rng, is_early)
        rounds.await_work(cluster)
        rounds.come_to_rest(cluster)
        held = "; ".join(str(history.record()) for history in histories)
        print(f"{time.monotonic() - began:4.0f} s, {faults} faults: {held}", flush=True)
    report_work(cluster)
    pool_hits = [node.stats()["pool"] for node in cluster.nodes]
    for counter in ("block_hits", "kv_hits"):
        assert any(pool[counter] for pool in pool_hits), f"the pool had no {counter}"
    for client in cluster.clients:
        cluster.kill_client(client)
    if seconds >= FULL_SECONDS:
        assert len(histories[STEADY].rests) >= RESTS_FOR_TREND, "too few rounds to show growth"
    for history in histories:
        print(history.check_trend())
        history.check_release(cluster)


def last_events(root):
    """The last faults and what each node has last complained of, for a run whose logs are lost."""
    events = []
    for log in sorted(root.glob("*.log")):
        lines = log.read_text(errors="replace").splitlines()
        notable = [line for line in lines if " INFO " not in line]
        events += [f"{log.stem}: {line[:240]}" for line in notable[-LAST_LINES:]]
    return "\n".join(events)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=FULL_SECONDS, help="it ends its round")
    parser.add_argument("--seed", type=int, default=int(os.environ.get("TIERIO_TEST_SEED", "1")))
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="with 2 GB to spare")
    options = parser.parse_args()
    if not __debug__:
        sys.exit("the soak's checks are assertions, which -O removes")
    # A frozen file system must be thawed on the way out.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    isolate()
    common.forget_settings()
    root = Path(tempfile.mkdtemp(prefix="tierio-soak-", dir=options.dir))
    try:
        with started(root, options.seed) as cluster:
            soak(cluster, options.seconds)
    except BaseException as error:
        error.add_note(last_events(root))
        shutil.rmtree(root / "buckets", ignore_errors=True)
        for image in root.glob("*.img"):
            image.unlink()
        print(f"Seed {options.seed} failed. The logs are in {root}.", file=sys.stderr)
        raise
    shutil.rmtree(root)
    print(f"Seed {options.seed} passed.")


if __name__ == "__main__":
    main()
