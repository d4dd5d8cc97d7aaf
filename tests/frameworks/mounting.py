"""A node's mounts, in a mount namespace, so that a test can leave none behind."""

import signal
import subprocess

from serving import HANG_SECONDS, PROGRAM


class Mounts:
    def __init__(self, server):
        self.server = server
        self.origins = {}

    def add(self, origin):
        mountpoint = self.server.cache_dir.with_name(f"mount-{len(self.origins)}")
        self.origins[mountpoint] = origin
        self._run("mount", origin, mountpoint)
        return mountpoint

    def restart_node(self):
        self.server.stop(signal.SIGTERM)
        self.start_node()

    def flush_and_kill_node(self):
        """No framework syncs its files, so only a flush makes it certain what survives."""
        self._run("kv", "flush")
        self.server.stop(signal.SIGKILL)

    def start_node(self):
        self.server.start("--memory", "512M", "--disk", "2G")
        for mountpoint, origin in self.origins.items():
            self._run("mount", origin, mountpoint)

    def detach(self):
        """Without looking at them, which a dead node's mounts would fail. Some may be gone."""
        for mountpoint in self.origins:
            command = ["umount", "--lazy", "--no-canonicalize", mountpoint]
            subprocess.run(command, stderr=subprocess.DEVNULL)

    def _run(self, *arguments):
        command = [PROGRAM, "--cache-dir", self.server.cache_dir, *arguments]
        subprocess.run(command, check=True, timeout=HANG_SECONDS)
