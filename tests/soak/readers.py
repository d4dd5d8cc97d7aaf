"""Readers of a bucket whose files are replaced under them."""

import errno
import mmap
import os
import tempfile
import time

import tierio

from benches.common import KIB, MIB
from benches.pattern import require_same

from . import content
from .board import HANG_SECONDS, MODEL_FILES
from .client import Client

HELD_FILES = 4
LENGTHS = [1, 4 * KIB, 100 * KIB, MIB, 3 * MIB]


class OpenFile:
    def __init__(self, path, number, versions, was_absent):
        self.number, self.versions, self.was_absent = number, versions, was_absent
        self.file = path.open("rb", buffering=0)
        stat = os.fstat(self.file.fileno())
        # The origin gives each version its number as its time.
        self.version, self.size = int(stat.st_mtime), stat.st_size
        assert self.size == content.model_size(number, self.version), f"{self} has a wrong size"
        self.view = memoryview(mmap.mmap(self.file.fileno(), 0, prot=mmap.PROT_READ))

    def __str__(self):
        return f"version {self.version} of {self.file.name}"

    def is_replaced(self):
        return self.versions.begun > self.version

    def read_mapped(self, length, offset):
        """The kernel makes the copy, so that a failed page fault is an error and not SIGBUS."""
        with tempfile.TemporaryFile(buffering=0, dir="/dev/shm") as copy:
            if copy.write(self.view[offset : offset + length]) < length:
                raise OSError(errno.EFAULT, f"a page fault failed in {self}")
            return os.pread(copy.fileno(), length, 0)

    def read(self, length, offset):
        data = b""
        while len(data) < length and (
            more := os.pread(self.file.fileno(), length - len(data), offset + len(data))
        ):
            data += more
        return data

    def check(self, data, length, offset):
        expected = content.model_bytes(self.number, self.version, length, offset)
        require_same(data, expected, f"{self} at {offset}")


class Reader(Client):
    """Keeps files mapped across evictions, replacements and the deaths of its node."""

    PAUSE_SECONDS = 0.1

    def begin(self):
        self.held = []

    def open(self, number):
        path = self.homes[self.node].mountpoint("models") / content.model_name(number)
        return OpenFile(
            path, number, self.board.model_versions[number], self.troubles.absence.watch()
        )

    def step(self):
        if len(self.held) < HELD_FILES:
            was_absent = self.troubles.absence.watch()
            try:
                # Some files are hot, and the others push one another out of the cache.
                self.held.append(self.open(int(MODEL_FILES * self.rng.random() ** 2)))
            except OSError as error:
                return self.excuse(error, was_absent)
        file = self.rng.choice(self.held)
        try:
            self.read_some(file)
        except (OSError, tierio.Error) as error:
            self.excuse(error, file.was_absent, file.is_replaced)
            self.held.remove(file)
        else:
            if self.rng.random() < 0.15:
                self.held.remove(file)

    def read_some(self, file):
        offset = self.rng.randrange(file.size)
        length = min(self.rng.choice(LENGTHS), file.size - offset)
        choice = self.rng.random()
        if choice < 0.02:
            offset, length = 0, file.size
        if choice < 0.2:
            # Or the page cache would answer most reads.
            os.posix_fadvise(file.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        data = (file.read_mapped if self.rng.random() < 0.7 else file.read)(length, offset)
        file.check(data, length, offset)
        self.count_check(data)

    def come_to_rest(self):
        """The last replacement must show, and be readable to its end."""
        self.held.clear()
        versions = self.board.model_versions
        number = max(range(MODEL_FILES), key=lambda number: versions[number].begun)
        deadline = time.monotonic() + HANG_SECONDS / 2
        while (file := self.open(number)).is_replaced():
            assert time.monotonic() < deadline, f"{file} still shows"
            time.sleep(0.1)
        file.check(file.read_mapped(file.size, 0), file.size, 0)


class DirectReader(Client):
    """Reads the node's disk and the pool by itself, through the SDK."""

    PAUSE_SECONDS = 0.5

    def step(self):
        number = self.rng.randrange(MODEL_FILES // 2)
        path = self.homes[self.node].mountpoint("models") / content.model_name(number)
        versions, was_absent = self.board.model_versions[number], self.troubles.absence.watch()
        buffer, version = bytearray(2 * MIB), versions.begun
        try:
            with path.open("rb") as file:
                version = int(os.fstat(file.fileno()).st_mtime)
                size = content.model_size(number, version)
                offset = self.rng.randrange(size)
                # By its descriptor, since the name may mean another version by now.
                same = f"/proc/self/fd/{file.fileno()}"
                data = buffer[: self.connection(self.node).read_into(same, buffer, offset)]
        except (OSError, tierio.Error) as error:
            return self.excuse(error, was_absent, lambda: versions.begun > version)
        expected = content.model_bytes(number, version, min(len(buffer), size - offset), offset)
        require_same(data, expected, f"version {version} of {path} at {offset}")
        self.count_check(data)
