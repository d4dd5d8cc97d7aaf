"""Loop devices and file systems on them, which fill, hang, rot and fail."""

import errno
import fcntl
import os
import secrets
import struct
import subprocess
from contextlib import ExitStack, contextmanager

from benches.common import MIB
from benches.devices.loops import loop_device
from benches.pool.network import detach

LOOP_SET_STATUS64, LOOP_GET_STATUS64, FIBMAP = 0x4C04, 0x4C05, 1
STATUS_BYTES, SIZE_LIMIT_AT = 232, 32
PAGE = 4096
COPY_OPTIONS = ("bs=1M", "conv=sparse,notrunc", "status=none")


def run(*command):
    subprocess.run(command, check=True)


def unusual_size(size):
    """A node looks for a lost device among those of its very size, so it opens no other."""
    return size + PAGE * (1 + secrets.randbelow(1400))


def set_plugged(device, is_plugged):
    """Unplugged, it is limited to less than a sector. All I/O fails, but what it holds stays."""
    with open(device, "rb") as file:
        status = bytearray(STATUS_BYTES)
        fcntl.ioctl(file, LOOP_GET_STATUS64, status)
        struct.pack_into("Q", status, SIZE_LIMIT_AT, 0 if is_plugged else 1)
        fcntl.ioctl(file, LOOP_SET_STATUS64, status)


def rot(path, rng, start=0):
    """Overwrites a few bytes, somewhere in what the file holds from `start` on."""
    with open(path, "r+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        try:
            at = os.lseek(file.fileno(), rng.randrange(start, max(size, start + 1)), os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        os.pwrite(file.fileno(), rng.randbytes(min(8, size - at)), at)


class FileSystem:
    def __init__(self, path, size):
        self.path, self.size, self.cuts = path, size, 0
        self.ballast, self.attachment = path / "ballast", ExitStack()

    def __enter__(self):
        self.path.mkdir()
        self.attach(lambda: run("mkfs.ext4", "-q", "-m0", "-b4096", self.device))
        return self

    def __exit__(self, *_):
        self.attachment.close()

    def attach(self, prepare):
        with ExitStack() as new:
            self.image = self.path.with_suffix(f".{self.cuts}.img")
            self.device = new.enter_context(loop_device(self.image, self.size))
            prepare()
            self.attachment.close()
            run("mount", "-o", "errors=continue", self.device, self.path)
            new.callback(detach, self.path)
            self.attachment = new.pop_all()

    @contextmanager
    def full(self):
        """Gives a call that takes whatever has become free."""
        with self.ballast.open("wb") as file:

            def fill():
                for step in (16 * MIB, MIB, PAGE):
                    try:
                        while True:
                            size = os.fstat(file.fileno()).st_size
                            os.posix_fallocate(file.fileno(), size, step)
                    except OSError as error:
                        if error.errno != errno.ENOSPC:
                            raise

            yield fill
        self.ballast.unlink()

    @contextmanager
    def frozen(self):
        run("fsfreeze", "--freeze", self.path)
        try:
            yield
        finally:
            run("fsfreeze", "--unfreeze", self.path)

    def rot_beneath(self, path, rng):
        """Decays a few bytes of a file as a disk does, unseen by the file system and its cache."""
        # While the file is open, its blocks cannot go to another.
        with path.open("rb") as file, self.image.open("r+b") as image:
            page = rng.randrange(os.fstat(file.fileno()).st_size // PAGE + 1)
            (block,) = struct.unpack("i", fcntl.ioctl(file, FIBMAP, struct.pack("i", page)))
            if block:
                os.pwrite(image.fileno(), rng.randbytes(8), block * PAGE + rng.randrange(PAGE - 8))

    def fail(self):
        set_plugged(self.device, False)

    def recover(self):
        """With what had reached the device when it failed, as after a power cut.

        It is a copy, because readers may still have files of the old one mapped.
        """
        failed = self.image
        self.cuts += 1
        self.attach(lambda: run("dd", f"if={failed}", f"of={self.image}", *COPY_OPTIONS))
        # The cut may have undone its removal, and the disk would stay full with no fault in force.
        self.ballast.unlink(missing_ok=True)
