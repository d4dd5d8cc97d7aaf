"""The surroundings that a cache directory needs: its origin, its device and its pool."""

import errno
import os
import subprocess
import time
import zlib
from contextlib import ExitStack, contextmanager
from unittest import mock

from benches import common
from benches.bucket import bucket_environment
from benches.common import MIB
from tools import slow_s3

from . import contents

# Cached files are known by their origin's address, so it must be the same for ever.
HOST, ORIGIN_PORT, POOL_PORT = "127.84.73.79", 7301, 7300
# A node looks for a lost device among those of its very size, so it opens no other.
DEVICE_BYTES = 96 * MIB + 7 * contents.PAGE
HANG_SECONDS = 90


def eventually(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


class Handler(slow_s3.Handler):
    def begin(self):
        self.server.seen.append((self.command, self.path, self.headers.get("Range")))
        if self.command in self.server.refused:
            raise slow_s3.Refusal(503, "SlowDown")
        return super().begin()


def portable_etag(stat):
    return f'"{zlib.crc32(b"%d %d" % (stat.st_size, stat.st_mtime)):x}"'


def listening(root):
    """Gives `None` while another run has the address."""
    options = [str(root), f"--host={HOST}", f"--port={ORIGIN_PORT}", "--latency=0", "--stream=400"]
    try:
        return slow_s3.Server(slow_s3.parse(options), Handler)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise


class Scene:
    """`folder` has the cache directory and the device. All else goes to `scratch`."""

    def __init__(self, folder, scratch, origin):
        self.folder, self.scratch, self.origin = folder, scratch, origin
        self.device, self.log = folder / "device", scratch / "node.log"

    @contextmanager
    def node(self, *options):
        pool = [f"--listen=tcp://{HOST}:{POOL_PORT}", f"--pool=dns://{HOST}:{POOL_PORT}"]
        with (
            ExitStack() as self.mounts,
            common.served(self.folder, "--memory=128M", *pool, *options, log=self.log) as node,
        ):
            yield node

    def mount(self, node, origin, *options):
        mountpoint = self.scratch / (origin.split("://")[1] or "hub")
        environment = bucket_environment(self.origin.url, self.scratch)
        environment["HF_ENDPOINT"] = self.origin.url
        node.command("mount", origin, mountpoint, *options, env=environment)
        self.mounts.callback(subprocess.run, ["fusermount3", "-uqz", mountpoint])
        return mountpoint


@contextmanager
def set_scene(folder, scratch):
    root = scratch / "buckets"
    files = {f"models/{name}": size for name, size in contents.FILES.items()}
    for name, size in {**files, "outbox/replaced.bin": 10}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents.bytes_of(name.split("/", 1)[1], size))
        os.utime(root / name, (1_600_000_000, 1_600_000_000))
    origin = eventually(lambda: listening(root))
    origin.seen, origin.refused = [], ()
    with mock.patch.object(slow_s3, "etag", portable_etag), origin.in_thread():
        yield Scene(folder, scratch, origin)


def read_blocks(path, blocks):
    """A page of each, and without the kernel's read-ahead."""
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return [os.pread(file.fileno(), contents.PAGE, block * MIB) for block in blocks]
