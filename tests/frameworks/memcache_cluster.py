"""MemCache's services as processes, in namespaces that have only loopback. It needs root."""

import os
import subprocess
import sys
from multiprocessing.connection import Pipe
from pathlib import Path

from serving import HANG_SECONDS, eventually

POOL_BYTES = 32 << 20
META_PORT, STORE_PORT = 5000, 6000
META_SETTINGS = {
    "ock.mmc.meta_service_url": f"tcp://127.0.0.1:{META_PORT}",
    "ock.mmc.meta_service.config_store_url": f"tcp://127.0.0.1:{STORE_PORT}",
    "ock.mmc.meta_service.metrics_url": "http://127.0.0.1:8000",
    "ock.mmc.log_level": "warn",
    "ock.mmc.log_output_target": "screen",
}
LOCAL_SETTINGS = {
    "ock.mmc.meta_service_url": f"tcp://127.0.0.1:{META_PORT}",
    "ock.mmc.local_service.config_store_url": f"tcp://127.0.0.1:{STORE_PORT}",
    "ock.mmc.local_service.world_size": 2,
    "ock.mmc.local_service.protocol": "host_shm",
    "ock.mmc.local_service.dram.size": POOL_BYTES,
    "ock.mmc.local_service.max.dram.size": POOL_BYTES,
    "ock.mmc.local_service.storage.enabled": "true",
    "ock.mmc.log_level": "warn",
}
# MemCache writes to fixed places in these directories, and takes huge pages if it finds any.
PREPARE_NAMESPACES = """
ip link set lo up
for directory in /dev/shm /var/log /dev/hugepages; do
    if [ -d $directory ]; then mount -t tmpfs tmpfs $directory; fi
done
echo ready
exec cat
"""
META_PROGRAM = "import memcache_hybrid; memcache_hybrid.MetaService.main()"
LOCAL_PROGRAM = """
import contextlib, ctypes, sys, multiprocessing.connection, memcache_hybrid

class Store(memcache_hybrid.DistributedObjectStore):
    def read(self, key, length):
        buffer = ctypes.create_string_buffer(length)
        [status] = self.batch_get_into([key], [ctypes.addressof(buffer)], [length])
        return buffer.raw if status == 0 else None

store, connection = Store(), multiprocessing.connection.Connection(int(sys.argv[1]))
with contextlib.suppress(EOFError):
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(store, method)(*arguments))
"""


class LocalService:
    """It has the methods of the `Store` in its process."""

    def __init__(self, connection):
        self._connection = connection

    def __getattr__(self, method):
        def call(*arguments):
            self._connection.send((method, arguments))
            assert self._connection.poll(HANG_SECONDS), f"{method} hangs"
            return self._connection.recv()

        return call


class Cluster:
    def __init__(self, directory, preloads):
        self.directory, self.preloads = directory, preloads
        self.processes = []
        # A service ends when its connection is dropped.
        self.services = []

    def start(self, settings=None):
        # The tests' own process stays outside, since later tests may have to download a model.
        command = ["unshare", "--net", "--mount", "sh", "-ec", PREPARE_NAMESPACES]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.processes.append(holder)
        assert holder.stdout.readline() == b"ready\n", "use `make test-frameworks`"

        path = self._write("mmc-meta.conf", META_SETTINGS | (settings or {}))
        meta = self._run(META_PROGRAM, {"MMC_META_CONFIG_PATH": path})
        sockets = Path(f"/proc/{holder.pid}/net/tcp")
        listening = [f":{port:04X} 00000000:0000 0A" for port in (META_PORT, STORE_PORT)]
        eventually(
            lambda: meta.poll() is not None or all(map(sockets.read_text().count, listening))
        )
        assert meta.poll() is None

    def add_service(self, settings=None):
        path = self._write("mmc-local.conf", LOCAL_SETTINGS | (settings or {}))
        variables = {"MMC_LOCAL_CONFIG_PATH": path, "LD_PRELOAD": ":".join(map(str, self.preloads))}
        # MemFabric insists on this directory, though nothing is loaded from it here.
        (self.directory / "lib64").mkdir(exist_ok=True)
        variables["ASCEND_HOME_PATH"] = self.directory
        ours, theirs = Pipe()
        with theirs:
            self._run(LOCAL_PROGRAM, variables, [theirs.fileno()])
        service = LocalService(ours)
        self.services.append(service)
        assert service.init(len(self.services) - 1) == 0
        return service

    def kill(self):
        while self.processes:
            with self.processes.pop() as process:
                process.kill()
        self.services.clear()

    def _write(self, name, settings):
        path = self.directory / name
        path.write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))
        return path

    def _run(self, program, variables, pass_fds=()):
        holder = f"--target={self.processes[0].pid}"
        enter = ["nsenter", holder, "--net", "--mount", f"--wd={self.directory}"]
        command = [*enter, sys.executable, "-c", program, *map(str, pass_fds)]
        environment = os.environ | variables
        self.processes.append(subprocess.Popen(command, env=environment, pass_fds=pass_fds))
        return self.processes[-1]
