"""The buckets, and the ways in which their server fails."""

import os
import random
import socket
import struct
import time
from urllib.parse import urlsplit

from benches.pool.network import BRIDGE_ADDRESS
from tools import slow_s3

from . import content

# Longer than a node waits for a silent request.
STALL_SECONDS = 6
# The share of requests that each fault strikes.
FAULTS = {
    "errors": 0.5,
    "resets": 0.5,
    "stalls": 0.2,
    "cut bodies": 0.6,
    "lost answers": 0.5,
    "outage": 1,
}


class Handler(slow_s3.Handler):
    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionAbortedError

    def strikes(self, fault):
        return self.locate(urlsplit(self.path).path)[0] != self.server.spared and (
            self.server.strikes(fault)
        )

    def begin(self):
        strikes = self.strikes
        if strikes("stalls"):
            time.sleep(STALL_SECONDS)
            self.reset()
        if strikes("resets") or strikes("outage"):
            self.reset()
        if strikes("errors"):
            raise slow_s3.Refusal(self.server.rng.choice([429, 500, 503]), "SlowDown")
        return super().begin()

    def reply(self, status, body="", **headers):
        if self.command not in ("GET", "HEAD") and self.strikes("lost answers"):
            self.reset()
        super().reply(status, body, **headers)

    def send_paced(self, fd, start, end):
        if self.strikes("cut bodies"):
            end, self.close_connection = self.server.rng.randrange(start, end + 1), True
        super().send_paced(fd, start, end)


class Origin(slow_s3.Server):
    def __init__(self, root, seed):
        root.mkdir()
        options = slow_s3.parse([str(root), "--host", BRIDGE_ADDRESS, "--latency", "5"])
        super().__init__(options, Handler)
        self.root, self.spared = root, None
        self.rng, self.fault, self.struck = random.Random(seed), None, 0

    def strikes(self, fault):
        is_struck = fault == self.fault and self.rng.random() < FAULTS[fault]
        self.struck += is_struck
        return is_struck

    def replace(self, board, number):
        """Versions are numbered across all files, so the highest is the last replacement."""
        version = max(versions.begun for versions in board.model_versions) + 1
        path, staged = self.root / "models" / content.model_name(number), self.scratch_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        size = content.model_size(number, version)
        staged.write_bytes(content.model_bytes(number, version, size))
        os.utime(staged, (version, version))
        board.model_versions[number].begun = version
        staged.replace(path)
