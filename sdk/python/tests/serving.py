"""Nodes for these tests and for the frameworks', run by the installed command."""

import contextlib
import json
import os
import signal
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import tierio

PROGRAM = Path(sysconfig.get_path("scripts")) / "tierio"
# Tells a hang from a slow machine. No test measures speed.
HANG_SECONDS = 90
SEED = int(os.environ.get("TIERIO_TEST_SEED", "1"))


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

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stats(self):
        command = [PROGRAM, "stats", "--json", "--cache-dir", self.cache_dir]
        return json.loads(subprocess.run(command, capture_output=True).stdout or "null")

    def kv(self, **options):
        return tierio.connect(self.cache_dir, start=False, **options).kv("model")


def forget_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TIERIO_")]:
        if name != "TIERIO_TEST_SEED":
            monkeypatch.delenv(name)


@contextlib.contextmanager
def temporary_server():
    """One that is not started yet. Whoever starts it, it ends with the block."""
    with tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp") as directory:
        server = Server(Path(directory) / "cache")
        try:
            yield server
        finally:
            if server.process:
                server.stop()
            elif stats := server.stats():
                os.kill(stats["node"]["pid"], signal.SIGKILL)
