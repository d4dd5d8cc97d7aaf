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


def states_of(pid):
    """The states of a process's threads, apart from io_uring's workers."""
    states = set()
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/task").glob("*/stat"):
            with contextlib.suppress(OSError):
                name, _, rest = path.read_text().rpartition(") ")
                states |= set() if "(iou-" in name else {rest[0]}
    return states


class Server:
    def __init__(self, cache_dir):
        self.cache_dir = cache_dir
        self.process = None

    def start(self, *options):
        self.process = subprocess.Popen([PROGRAM, "serve", "--cache-dir", self.cache_dir, *options])
        eventually(lambda: self.stats() or self.process.poll() is not None)
        assert self.process.poll() is None

    def stop(self, how=signal.SIGKILL):
        """Ends the supervisor, and with it the whole node."""
        serving = self._serving()
        self.process.send_signal(how)
        self.process.wait()
        eventually(lambda: all(states_of(pid) <= {"Z", "X"} for pid in serving))

    def crash(self):
        """Kills the serving process alone, and returns once another serves."""
        (pid,) = self._serving()
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: (stats := self.stats()) and stats["node"]["pid"] != pid)

    def upgrade(self):
        subprocess.run([PROGRAM, "upgrade", "--cache-dir", self.cache_dir], check=True)

    def freeze(self):
        (pid,) = self._serving()
        os.kill(pid, signal.SIGSTOP)
        eventually(lambda: states_of(pid) == {"T"})

    def thaw(self):
        os.kill(*self._serving(), signal.SIGCONT)

    def _serving(self):
        tasks = Path(f"/proc/{self.process.pid}/task")
        lists = tasks.glob("*/children") if self.process.poll() is None else []
        return [int(pid) for path in lists for pid in path.read_text().split()]

    def stats(self):
        command = [PROGRAM, "stats", "--json", "--cache-dir", self.cache_dir]
        return json.loads(subprocess.run(command, capture_output=True).stdout or "null")

    def add_tenant(self, name):
        """Gives its socket."""
        socket = self.cache_dir.with_name(f"{name}.sock")
        command = [PROGRAM, "tenant", "add", name, "--socket", socket]
        subprocess.run([*command, "--cache-dir", self.cache_dir], check=True)
        return socket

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
                os.kill(stats["node"]["supervisor_pid"], signal.SIGKILL)
