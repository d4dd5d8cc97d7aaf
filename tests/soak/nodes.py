"""A node on its own host and disk, with its mounts."""

import json
import subprocess
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benches import common
from benches.bucket import bucket_environment
from benches.common import MIB, PROGRAM
from benches.devices.loops import loop_device
from benches.pool.network import detach

from . import disks
from .board import HANG_SECONDS

MEMORY_BYTES, DISK_BYTES, FILE_SYSTEM_BYTES, DEVICE_BYTES = (n * MIB for n in (96, 192, 256, 96))
MOUNTS = ("models", "back", "through", "kv")
PORT = 7300
# Only a fault should silence a member for this long, even on a busy machine.
POOL_TIMEOUT_SECONDS = 3


@dataclass
class Home:
    """Where a node's things are, which is all that its clients know of it."""

    root: Path
    number: int

    @property
    def disk(self):
        return self.root / f"disk-{self.number}"

    @property
    def cache_dir(self):
        return self.disk / "cache"

    def mountpoint(self, mount):
        return self.root / "mounts" / f"{mount}-{self.number}"

    def bucket(self, mount):
        return self.root / "buckets" / f"{mount}-{self.number}"


class Node:
    def __init__(self, home, host, hosts, origin, log):
        self.home, self.number, self.host, self.log = home, home.number, host, log
        self.environment = bucket_environment(origin.url, home.root)
        self.options = [
            f"--memory={MEMORY_BYTES}",
            f"--disk={DISK_BYTES}",
            "--scrub=2m",
            f"--listen=tcp://{host.address}:{PORT}",
            "--pool=" + ",".join(f"tcp://{each.address}:{PORT}" for each in hosts),
            f"--pool-key-file={home.root / 'pool.key'}",
            f"--pool-timeout={POOL_TIMEOUT_SECONDS}s",
            "--repair-after=2s",
            "--replicas=2",
        ]
        self.disk = disks.FileSystem(home.disk, FILE_SYSTEM_BYTES)
        # One fault of the file system at a time.
        self.disk_lock = threading.Lock()
        self.life, self.served = ExitStack(), None

    def __str__(self):
        return f"node {self.number}"

    def set_up(self, stack, has_device):
        stack.enter_context(self.disk)
        if has_device:
            self.device_image = self.home.root / f"device-{self.number}.img"
            size = disks.unusual_size(DEVICE_BYTES)
            self.device = stack.enter_context(loop_device(self.device_image, size))
            self.options.append(f"--device={self.device}:fast")
        for mount in MOUNTS:
            stack.callback(detach, self.home.mountpoint(mount))
        for mount in ("back", "through"):
            self.home.bucket(mount).mkdir()
        stack.callback(self.kill)

    def start(self, verifies_always):
        options = [*self.options, f"--verify={'always' if verifies_always else 'auto'}"]
        served = common.served(self.home.disk, *options, prefix=self.host.prefix, log=self.log)
        self.served = self.life.enter_context(served)

    def mount(self, mount):
        origin, *options = {
            "models": ["s3://models"],
            "kv": ["kv://files"],
        }.get(mount, [f"s3://{self.home.bucket(mount).name}", f"--write={mount}"])
        self.command("mount", origin, self.home.mountpoint(mount), "--ttl=2s", *options)

    def kill(self):
        self.served = None
        self.life.close()

    def command(self, *arguments):
        command = [PROGRAM, *arguments, "--cache-dir", self.home.cache_dir]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=HANG_SECONDS
        )
        if done.returncode:
            raise CommandError(f"`{arguments[0]}` failed on {self}: {done.stderr}")
        return done.stdout

    def stats(self):
        return json.loads(self.command("stats", "--json"))


class CommandError(Exception):
    pass
