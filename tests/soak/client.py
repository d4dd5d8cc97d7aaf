"""A process that uses a node step by step, and checks all that it gets."""

import random
import time
from abc import ABC, abstractmethod

import tierio

from .board import die_with_parent


class Client(ABC):
    # The mean pause between steps. The soak is after rare orders of events, not throughput.
    PAUSE_SECONDS = 0.2
    WRITES = False

    def __init__(self, board, number, node, homes, peers):
        """`peers` are the numbers of the clients of its kind, by node."""
        self.board, self.number, self.node = board, number, node
        self.homes, self.peers = homes, peers

    def __str__(self):
        return f"{type(self).__name__} of node {self.node}"

    @property
    def record(self):
        return self.board.clients[self.number]

    @property
    def troubles(self):
        return self.board.troubles[self.node]

    def run(self, seed):
        die_with_parent()
        self.rng, self.connections, self.flushes = random.Random(seed), {}, {}
        self.begin()
        while True:
            self.record.seen_at = time.monotonic()
            rest = self.board.rest.count
            if rest % 2 == 0:
                self.step()
                time.sleep(self.rng.expovariate(1 / self.PAUSE_SECONDS))
                continue
            if self.record.rest != rest:
                self.come_to_rest()
                self.record.rest = rest
            time.sleep(0.1)

    def begin(self):  # noqa: B027
        """Sets up what lasts as long as the process."""

    @abstractmethod
    def step(self):
        """Uses the node once."""

    def come_to_rest(self):  # noqa: B027
        """Lets go of all that it holds, and checks what it can while no fault is in force."""

    def connection(self, node):
        if node not in self.connections:
            cache_dir = self.homes[node].cache_dir
            self.connections[node] = tierio.connect(cache_dir, start=False, timeout=600)
        return self.connections[node]

    def begin_flush(self, node):
        """Gives the flush's excuse. It tells of any member's fault since the node's last flush."""
        excuse = self.flushes.get(node, lambda: True)
        self.flushes[node] = self.board.watch_for_losses()
        return excuse

    def count_check(self, data):
        self.record.checks += 1
        self.record.checked_bytes += len(data)

    def excuse(self, error, *causes):
        if not any(cause() for cause in causes):
            raise AssertionError(f"{self} got an error that no fault allows") from error
        self.record.excused_errors += 1
