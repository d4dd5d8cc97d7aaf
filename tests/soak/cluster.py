"""The origin, the nodes and their clients, and the watch that is kept on them."""

import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from benches.pool import network

from .board import HANG_SECONDS, MODEL_FILES, NODES, Board
from .disks import run
from .nodes import MOUNTS, Home, Node
from .origin import Origin
from .readers import DirectReader, Reader
from .values import KvClient
from .writers import BackWriter, KvFileWriter, ThroughWriter

KINDS = (Reader, DirectReader, KvClient, BackWriter, ThroughWriter, KvFileWriter)
# Growth shows only in a node that lives long. So the first is never killed, and the second, which
# has the raw device and checks all that it reads, only early on.
STEADY, WITH_DEVICE, MORTAL = range(NODES)


class Ended(Exception):
    """Another thread has found a fault."""


class Cluster:
    def __init__(self, root, seed):
        self.root, self.seed = root, seed
        # Clients are started anew while threads run, so they cannot be forked from here.
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload([__name__])
        self.board = self.processes.RawValue(Board)
        self.homes = [Home(root, number) for number in range(NODES)]
        self.clients, self.running, self.lock = [], {}, threading.Lock()
        for kind in KINDS:
            peers = range(len(self.clients), len(self.clients) + NODES)
            for node, number in enumerate(peers):
                self.clients.append(kind(self.board, number, node, self.homes, peers))

    def note(self, text):
        with (self.root / "faults.log").open("a") as log:
            print(f"{datetime.now(UTC):%H:%M:%S.%f}", text, file=log)

    def start_client(self, client, seed):
        client.record.seen_at = time.monotonic()
        process = self.processes.Process(target=client.run, args=(seed,), name=str(client))
        with self.lock:
            process.start()
            self.running[client] = process

    def kill_client(self, client):
        with self.lock:
            process = self.running.pop(client)
        process.kill()
        process.join(HANG_SECONDS)
        assert process.exitcode is not None, f"{client} cannot be killed"
        assert process.exitcode == -signal.SIGKILL, f"{client} has found a fault"

    def end_clients(self):
        while self.running:
            self.running.popitem()[1].kill()

    def watch(self):
        if self.board.is_ending:
            raise Ended
        with self.lock:
            for client, process in self.running.items():
                assert process.exitcode is None, f"{client} ended with {process.exitcode}"
                assert time.monotonic() - client.record.seen_at < HANG_SECONDS, f"{client} hangs"
        for node in self.nodes:
            served = node.served
            if served and served.process.poll() is not None and node.served is served:
                raise AssertionError(f"{node} ended by itself, with {process.returncode}")

    def wait(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self.watch()
            time.sleep(min(left, 0.25))

    def until(self, what, condition):
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain until {what}"
            self.wait(0.25)

    def await_all_up(self):
        def sees_all(node):
            return sum(member["up"] for member in node.stats()["pool"]["members"]) == NODES

        self.until("all members are up", lambda: all(map(sees_all, self.nodes)))

    def await_whole_pool(self):
        def is_settled(node):
            pool = node.stats()["pool"]
            return pool["owed_changes"] + pool["under_replicated_values"] == 0

        self.await_all_up()
        self.until("no member owes or repairs anything", lambda: all(map(is_settled, self.nodes)))


def make_mountpoints(stack, homes):
    """They are read-only, so that nothing is written beneath a mount while its node is away."""
    folder = homes[0].mountpoint(MOUNTS[0]).parent
    folder.mkdir()
    run("mount", "-t", "tmpfs", "tmpfs", folder)
    stack.callback(network.detach, folder)
    for home in homes:
        for mount in MOUNTS:
            home.mountpoint(mount).mkdir()
    run("mount", "-o", "remount,ro", folder)


@contextmanager
def started(root, seed):
    """The nodes run, with no mount and no client yet."""
    # Nodes leave notes there about failed disks.
    run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
    (root / "pool.key").write_text(os.urandom(32).hex())
    cluster = Cluster(root, seed)
    with ExitStack() as stack:
        hosts = stack.enter_context(network.bridged_hosts(root, NODES))
        cluster.origin = stack.enter_context(Origin(root / "buckets", seed).in_thread())
        for number in random.Random(seed).sample(range(MODEL_FILES), MODEL_FILES):
            cluster.origin.replace(cluster.board, number)
        make_mountpoints(stack, cluster.homes)
        cluster.nodes = [
            Node(home, host, hosts, cluster.origin, root / f"node-{home.number}.log")
            for home, host in zip(cluster.homes, hosts, strict=True)
        ]
        for node in cluster.nodes:
            node.set_up(stack, has_device=node.number == WITH_DEVICE)
            node.start(verifies_always=False)
        stack.callback(cluster.end_clients)
        cluster.await_whole_pool()
        yield cluster
