"""Loop devices, a throttle for them, and a node's puts and gets as rates."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy

from .. import common

CGROUPS = Path("/sys/fs/cgroup")


@contextmanager
def loop_device(image: Path, size: int) -> Iterator[str]:
    """It passes its I/O on directly, and goes with its last user however we end."""
    with image.open("wb") as file:
        file.truncate(size)
    command = ["losetup", "--find", "--show", "--direct-io=on", str(image)]
    path = subprocess.check_output(command, text=True).strip()
    with open(path, "rb"):
        subprocess.check_call(["losetup", "--detach", path])
        yield path
    image.unlink()


@contextmanager
def throttled(devices: Sequence[str], rate: int) -> Iterator[list[str]]:
    """Gives a prefix for a command that gets `rate` bytes a second of each device, each way."""
    is_v1 = (CGROUPS / "blkio").exists()
    group = (CGROUPS / "blkio" if is_v1 else CGROUPS) / f"tierio-bench-{os.getpid()}"
    group.mkdir()
    try:
        for device in (os.stat(path).st_rdev for path in devices):
            number = f"{os.major(device)}:{os.minor(device)}"
            if is_v1:
                for way in ("read", "write"):
                    (group / f"blkio.throttle.{way}_bps_device").write_text(f"{number} {rate}")
            else:
                (group / "io.max").write_text(f"{number} rbps={rate} wbps={rate}")
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


def only(devices: Sequence[str], memory: str) -> list[str]:
    return [
        "--memory",
        memory,
        "--disk",
        "0",
        "--device",
        ",".join(f"{one}:fast" for one in devices),
    ]


class Traffic:
    """Puts `source` under new keys each time, and gets the last of them back."""

    def __init__(self, node: common.Served, source: memoryview, target: memoryview, size: int):
        self.node, self.kv = node, node.node.kv("bench")
        self.source, self.target = source, target
        self.values, self.buffers = common.cut(source, size), common.cut(target, size)
        self.batches = common.batches(len(self.values), common.BATCHES[size])
        self.keys: list[bytes] = []
        self.used_keys = size << 20

    def total(self, field: str) -> int:
        return sum(device[field] for device in self.node.stats("devices"))

    def put(self) -> float:
        self.keys = common.make_keys(self.used_keys, len(self.values))
        self.used_keys += len(self.keys)

        def work() -> None:
            for part in self.batches:
                self.kv.put_many(self.keys[part], self.values[part], chain=False)
            self.kv.flush()

        return len(self.source) / common.timed(work)

    def get(self) -> float:
        def work() -> None:
            for part in self.batches:
                self.kv.get_many_into(self.keys[part], self.buffers[part])

        numpy.asarray(self.target).fill(0)
        before = self.total("read_bytes")
        seconds = common.timed(work)
        common.require_equal(self.target, self.source)
        # Any value that memory still had counts for nothing.
        return min(len(self.source), self.total("read_bytes") - before) / seconds
