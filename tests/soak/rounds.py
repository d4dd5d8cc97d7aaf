"""A round has every kind of fault, in tracks that run at once. Then all comes to rest."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from . import faults, origin
from .cluster import MORTAL, WITH_DEVICE, Ended
from .writers import BucketWriter

# Most are brief, and some outlast the 5 s after which a node gives up on a request or a disk.
FAULT_SECONDS = [1, 1, 2, 2, 3, 7]
CHECKS_AFTER_FAULTS = 3


def plan(cluster, rng, is_early):
    """Gives the tracks, each a list of a fault's name and its call."""

    def on(node, name, fault):
        return f"{name} {node}", partial(fault, node)

    def on_any(name, fault):
        return on(rng.choice(cluster.nodes), name, fault)

    def of_disk(name, fault):
        def strike(cluster, rng, seconds):
            with cluster.board.disk_fault.in_force():
                fault(cluster, rng, seconds)
                faults.await_device(cluster)

        return name, strike

    victim = cluster.nodes[WITH_DEVICE if is_early else MORTAL]
    return [
        [(f"origin: {name}", partial(faults.fail_origin, name)) for name in origin.FAULTS],
        [
            of_disk(*on_any("fill the disk of", faults.fill_disk)),
            of_disk(*on_any("freeze the disk of", faults.freeze_disk)),
            of_disk("unplug the device", faults.unplug_device),
            of_disk("rot", faults.rot_disks),
        ],
        [
            on(victim, "crash and upgrade", faults.crash_node),
            on(victim, "kill", faults.kill_node),
            ("fail a disk", faults.fail_disk),
            on_any("cut off", faults.cut_off),
            on_any("stop", faults.stop_node),
        ],
        [
            *[("replace files", faults.replace_files), ("kill clients", faults.kill_clients)] * 3,
            on_any("evict files of", faults.evict_files),
        ],
    ]


def run_track(cluster, track, seed):
    rng = random.Random(seed)
    rng.shuffle(track)
    # Drawn first, so that the seed fixes them however many numbers a fault takes.
    draws = [(rng.choice(FAULT_SECONDS), rng.uniform(0, 2), rng.random()) for _ in track]
    try:
        for (name, fault), (seconds, pause, own_seed) in zip(track, draws, strict=True):
            cluster.wait(pause)
            cluster.note(f"begin: {name}")
            fault(cluster, random.Random(own_seed), seconds)
            cluster.note(f"end: {name}")
    except Ended:
        pass
    except BaseException:
        cluster.board.is_ending = True
        raise


def strike(cluster, rng, is_early):
    """Gives the number of faults."""
    tracks = plan(cluster, rng, is_early)
    with ThreadPoolExecutor(len(tracks)) as threads:
        running = [threads.submit(run_track, cluster, track, rng.random()) for track in tracks]
        try:
            for track in running:
                track.result()
        except BaseException:
            cluster.board.is_ending = True
            raise
    return sum(map(len, tracks))


def await_work(cluster):
    """So a soak fails if any client checks nothing, or does not get going again after faults."""
    for client, checks, writes in [(c, c.record.checks, c.record.writes) for c in cluster.clients]:
        record = client.record
        cluster.until(
            f"{client} works",
            lambda record=record, checks=checks, writes=writes, client=client: (
                record.checks >= checks + CHECKS_AFTER_FAULTS
                and (record.writes > writes or not client.WRITES)
            ),
        )


def come_to_rest(cluster):
    rest = cluster.board.rest
    rest.begin()
    cluster.note("rest")
    for client in cluster.clients:
        cluster.until(f"{client} rests", lambda record=client.record: record.rest == rest.count)
    for node in cluster.nodes:
        cluster.until(f"{node} owes nothing", lambda node=node: not node.stats()["owed"]["files"])
        assert "panicked" not in node.log.read_text(errors="replace"), f"{node} has panicked"
    for client in cluster.clients:
        if isinstance(client, BucketWriter):
            client.check_bucket()
