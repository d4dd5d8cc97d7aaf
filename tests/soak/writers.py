"""Writers of files: in place or by a rename, with or without `fsync`."""

import contextlib
import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

from . import content
from .board import NODES
from .client import Client

FILES = 12
TEMPORARY = ".tmp"


class Writer(Client):
    MOUNT = None
    WRITES = True

    @property
    def folder(self):
        return self.homes[self.node].mountpoint(self.MOUNT)

    def name_of(self, owner, slot):
        return f"{self.MOUNT}-{owner}-{slot}"

    def step(self):
        choice, slot = self.rng.random(), self.rng.randrange(FILES)
        # An owed file has no other copy than the disk's.
        excuses = [self.troubles.absence.watch(), self.troubles.dead_disk.watch()]
        try:
            if choice < 0.4:
                excuses.append(self.troubles.unwritable_disk.watch())
                self.write(slot)
            elif choice < 0.43:
                excuses.append(self.troubles.unwritable_disk.watch())
                self.remove_leftovers()
            else:
                self.read(slot)
        except OSError as error:
            self.excuse(error, *excuses)

    def publish(self, slot):
        name, versions = self.name_of(self.node, slot), self.record.versions[slot]
        versions.begun += 1
        data, path = memoryview(content.value(name, versions.begun)), self.folder / name
        is_renamed = self.rng.random() < 0.5
        draft = path.with_name(f"{name}.{versions.begun}{TEMPORARY}") if is_renamed else path
        with draft.open("wb", buffering=0) as file:
            while data:
                data = data[file.write(data[: self.rng.choice([999, 65_536, 2 << 20])]) :]
            if self.rng.random() < 0.3:
                self.sync(file)
        if is_renamed:
            draft.replace(path)
        self.record.writes += 1
        return versions

    def sync(self, file):
        os.fsync(file.fileno())

    def remove_leftovers(self):
        for path in self.folder.glob(f"{self.MOUNT}-{self.node}-*{TEMPORARY}"):
            path.unlink(missing_ok=True)


class BucketWriter(Writer):
    """Whatever was closed must never be lost, whichever fault follows."""

    PAUSE_SECONDS = 0.3

    def write(self, slot):
        versions = self.publish(slot)
        versions.floor = versions.begun

    def read(self, slot):
        self.check(self.folder, slot)

    def check(self, folder, slot):
        name, versions = self.name_of(self.node, slot), self.record.versions[slot]
        if versions.floor:
            try:
                data = (folder / name).read_bytes()
            except OSError as error:
                # The last call of a writer that was killed may replace it only now.
                if error.errno == errno.ESTALE and versions.begun > versions.floor:
                    return
                raise
            content.check_value(name, data, versions.floor, versions)
            self.count_check(data)

    def check_bucket(self):
        """The soak calls this once nothing is owed."""
        bucket = self.homes[self.node].bucket(self.MOUNT)
        for slot in range(FILES):
            self.check(bucket, slot)
        conflicts = [path.name for path in bucket.glob("*.conflict-*")]
        assert not conflicts, f"{self} is the only writer, and yet there are {conflicts}"

    def come_to_rest(self):
        for slot in range(FILES):
            self.read(slot)


class BackWriter(BucketWriter):
    MOUNT = "back"


class ThroughWriter(BucketWriter):
    MOUNT = "through"

    def write(self, slot):
        super().write(slot)
        self.check(self.homes[self.node].bucket(self.MOUNT), slot)


class KvFileWriter(Writer):
    """Reads every node's files. Any may have been evicted."""

    MOUNT = "kv"

    def write(self, slot):
        was_divided, outages = self.board.division.watch(), self.outages(self.node)
        was_frozen = self.board.frozen_disk.watch()
        try:
            versions = self.publish(slot)
            versions.closed, versions.outages = versions.begun, outages
            # A lookup waits until the file is published, except in the thread that wrote it.
            with ThreadPoolExecutor(1) as other:
                other.submit((self.folder / self.name_of(self.node, slot)).exists).result()
            if self.is_steady(self.node, outages):
                versions.floor = versions.begun
        except FileNotFoundError:
            pass
        except OSError as error:
            # A node that cannot reach a majority of the members refuses changes.
            if error.errno != errno.EIO or not (was_divided() or was_frozen()):
                raise
            self.record.excused_errors += 1

    def outages(self, node):
        """A count that rises as the node fails or is cut off, or -1 while that lasts."""
        counts = [self.board.troubles[node].absence.count, self.board.division.count]
        return -1 if any(count % 2 for count in counts) else sum(counts)

    def is_steady(self, node, outages):
        return outages == self.outages(node) >= 0

    def sync(self, file):
        may_tell_of_loss = self.begin_flush(self.node)
        try:
            super().sync(file)
        except OSError as error:
            if error.errno != errno.EIO or not may_tell_of_loss():
                raise
            self.record.excused_errors += 1

    def read(self, slot):
        owner = self.rng.randrange(NODES)
        name = self.name_of(owner, slot)
        versions = self.board.clients[self.peers[owner]].versions[slot]
        outages, closed, floor = versions.outages, versions.closed, versions.floor
        with contextlib.suppress(FileNotFoundError):
            began, published = time.monotonic(), floor
            data = (self.folder / name).read_bytes()
            if self.is_steady(owner, outages):
                floor = max(floor, closed)
            try:
                content.check_value(name, data, floor, versions)
            except AssertionError as error:
                seconds = time.monotonic() - began
                error.add_note(
                    f"{published=}, {closed=}, {versions.begun=}, read in {seconds:.1f} s"
                )
                raise
            self.count_check(data)
