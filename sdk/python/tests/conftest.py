"""These test the installed package and the command that came with it. Run them by `make test`."""

import json
import os
import signal
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import pytest
import tierio

PROGRAM = Path(sysconfig.get_path("scripts")) / "tierio"
# Tells a hang from a slow machine. No test measures speed.
HANG_SECONDS = 90
# Or PyTorch's OpenMP leaves a file in /dev/shm for every forked client.
os.environ["KMP_INIT_AT_FORK"] = "FALSE"


def eventually(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, cache_dir):
        self.cache_dir = cache_dir
        self.process = None

    def start(self, *options):
        self.process = subprocess.Popen([PROGRAM, "serve", "--cache-dir", self.cache_dir, *options])
        eventually(lambda: self.stats() or self.process.poll() is not None)
        assert self.process.poll() is None

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait()

    def stats(self):
        command = [PROGRAM, "stats", "--json", "--cache-dir", self.cache_dir]
        return json.loads(subprocess.run(command, capture_output=True).stdout or "null")

    def kv(self, **options):
        return tierio.connect(self.cache_dir, start=False, **options).kv("model")


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TIERIO_")]:
        if name != "TIERIO_TEST_SEED":
            monkeypatch.delenv(name)
    with tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp") as directory:
        server = Server(Path(directory) / "cache")
        yield server
        if server.process:
            server.stop()
        elif stats := server.stats():
            os.kill(stats["node"]["pid"], signal.SIGKILL)


@pytest.fixture
def kv(server):
    server.start("--memory", "256M")
    return server.kv()
