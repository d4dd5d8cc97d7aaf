"""Each fault lasts for the given seconds, and beyond them until it is seen to have struck."""

import contextlib
import os
import signal
import subprocess
from functools import partial

from benches.common import MIB

from . import content, disks
from .board import HANG_SECONDS, MODEL_FILES
from .cluster import MORTAL, WITH_DEVICE
from .nodes import MOUNTS, CommandError


def ask(node, question):
    """Another fault may have the node, which then has no answer."""
    try:
        return question(node.stats())
    except CommandError:
        return None


def rises(node, counter):
    """Gives a call that tells whether a counter of `disk` has risen, even after a restart."""
    before = ask(node, lambda stats: stats["disk"][counter])
    return lambda: ask(node, lambda stats: stats["disk"][counter]) not in (None, 0, before)


def fail_origin(fault, cluster, rng, seconds):
    origin, before = cluster.origin, cluster.origin.struck
    origin.fault = fault
    cluster.wait(seconds)
    cluster.until(f"a request meets {fault}", lambda: origin.struck > before)
    origin.fault = None


def replace_files(cluster, rng, seconds):
    for _ in range(4):
        cluster.origin.replace(cluster.board, rng.randrange(MODEL_FILES))
        cluster.wait(seconds / 4)


def evict_files(node, cluster, rng, seconds):
    for number in rng.sample(range(MODEL_FILES), 4):
        # It is refused while the node is away, or if nothing of the file is cached.
        with contextlib.suppress(CommandError):
            node.command("evict", f"s3://models/{content.model_name(number)}")
        cluster.wait(seconds / 4)


def kill_clients(cluster, rng, seconds):
    for client in rng.sample(cluster.clients, 4):
        cluster.wait(rng.uniform(0, seconds / 2))
        cluster.note(f"kill {client}")
        cluster.kill_client(client)
        cluster.start_client(client, rng.random())


def fill_disk(node, cluster, rng, seconds):
    trouble = cluster.board.troubles[node.number].unwritable_disk
    writers = [client for client in cluster.clients if client.node == node.number]

    def refusals():
        return sum(client.record.excused_errors for client in writers)

    with node.disk_lock, trouble.in_force():
        has_failed, before = rises(node, "errors"), refusals()
        with node.disk.full() as fill:
            fill()
            cluster.wait(seconds)
            cluster.until(
                f"{node} finds its disk full", lambda: fill() or has_failed() or refusals() > before
            )


def freeze_disk(node, cluster, rng, seconds):
    with cluster.board.frozen_disk.in_force():
        with node.disk_lock, node.disk.frozen():
            cluster.wait(seconds)
        # The writes that were held up take a moment to finish.
        cluster.until("the disk answers", lambda: ask(node, lambda s: not s["disk"]["failing"]))


def unplug_device(cluster, rng, seconds):
    node = cluster.nodes[WITH_DEVICE]
    disks.set_plugged(node.device, False)
    cluster.wait(seconds)
    cluster.until(
        "the device is away", lambda: ask(node, lambda s: s["devices"][0]["state"] == "away")
    )
    disks.set_plugged(node.device, True)


def await_device(cluster):
    """Until the node tries it again, KV has only what files leave of the small disk."""
    node = cluster.nodes[WITH_DEVICE]
    cluster.until(
        "the device is back", lambda: ask(node, lambda s: s["devices"][0]["state"] != "away")
    )


def rot_disks(cluster, rng, seconds):
    node = cluster.nodes[WITH_DEVICE]
    is_found = rises(node, "damage_found")

    def spread():
        for _ in range(8):
            disks.rot(node.device_image, rng, start=MIB)
        cached = sorted(node.home.cache_dir.glob("mirrors/*/*"))
        for path in rng.sample(cached, min(8, len(cached))):
            with contextlib.suppress(FileNotFoundError):
                # The kernel serves a mirror's pages by itself, so a write to those is no decay.
                (node.disk.rot_beneath if path.suffix == ".data" else disks.rot)(path, rng)

    cluster.until(f"{node} finds damage", lambda: spread() or is_found())


def restart(node, cluster, rng):
    node.start(verifies_always=rng.random() < 0.5)
    troubles = cluster.board.troubles[node.number]

    def is_mounted(mount):
        """A mount is refused while its origin fails, unless it remembers enough."""
        struck, was_unwritable = cluster.origin.struck, troubles.unwritable_disk.watch()
        try:
            node.mount(mount)
        except CommandError as error:
            if cluster.origin.struck == struck and not was_unwritable():
                raise
            cluster.note(error)
            return False
        return True

    for mount in MOUNTS:
        # The names that a node remembers may lack its last writes before a crash, as the manual
        # says. So the bucket of a writer answers until it has been listed again.
        cluster.origin.spared = node.home.bucket(mount)
        cluster.until(f"{node} mounts {mount}", lambda mount=mount: is_mounted(mount))
        if cluster.origin.spared.exists():
            listing = ["ls", node.home.mountpoint(mount)]
            subprocess.run(listing, stdout=subprocess.DEVNULL, timeout=HANG_SECONDS, check=True)
    cluster.origin.spared = None
    # A client that has waited for a node in vain fails at once for a moment longer.
    cluster.wait(0.5)
    troubles.absence.end()
    cluster.await_whole_pool()


def crash_node(node, cluster, rng, seconds):
    """Only the serving process goes, again and again."""
    for is_upgrade in rng.sample([False, True] * 2, 4):
        if is_upgrade:
            node.command("upgrade")
        else:
            node.served.crash()
        cluster.until(f"{node} serves again", lambda: ask(node, bool))
        cluster.wait(seconds / 4)
    cluster.await_whole_pool()


def kill_node(node, cluster, rng, seconds):
    """The supervisor goes too, as when the machine fails."""
    cluster.board.troubles[node.number].absence.begin()
    node.kill()
    cluster.wait(seconds / 2)
    restart(node, cluster, rng)


def fail_disk(cluster, rng, seconds):
    """All I/O fails, and then the machine is reset."""
    node = cluster.nodes[MORTAL]
    troubles = cluster.board.troubles[node.number]
    with node.disk_lock, troubles.unwritable_disk.in_force(), troubles.dead_disk.in_force():
        has_failed = rises(node, "errors")
        node.disk.fail()
        cluster.wait(seconds)
        cluster.until(f"{node} finds its disk dead", has_failed)
        troubles.absence.begin()
        node.kill()
        node.disk.recover()
    restart(node, cluster, rng)


def divide(node, cluster, seconds, part, join):
    other = cluster.nodes[node.number - 1]
    with cluster.board.division.in_force():
        part()
        cluster.wait(seconds)
        cluster.until(
            f"{other} misses {node}",
            lambda: not all(member["up"] for member in other.stats()["pool"]["members"]),
        )
        join()
        cluster.await_all_up()
    cluster.await_whole_pool()


def cut_off(node, cluster, rng, seconds):
    """From the origin too."""
    divide(node, cluster, seconds, node.host.cut_off, node.host.connect)


def stop_node(node, cluster, rng, seconds):
    send = partial(os.kill, node.served.pid)
    try:
        divide(node, cluster, seconds, lambda: send(signal.SIGSTOP), lambda: send(signal.SIGCONT))
    finally:
        send(signal.SIGCONT)
