"""Works on the mounts in this directory until its input is closed, and fails on any error."""

import fcntl
import itertools
import mmap
import multiprocessing
import os
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WRITABLE = ["through", "back", "bucket", "kv"]
fork = multiprocessing.get_context("fork")
is_over = fork.Event()


def rounds():
    """Goes on until the end, and at least once."""
    yield from itertools.takewhile(lambda n: n == 0 or not is_over.is_set(), itertools.count())


def load_cold():
    for _ in rounds():
        for truth in sorted(Path("truth").glob("*.safetensors")):
            with open(f"mnt/{truth.name}", "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pages:
                    assert pages[:] == truth.read_bytes(), truth


def find():
    def names(top):
        return sorted(subprocess.check_output(["find", "-size", "-9M"], cwd=top).splitlines())

    expected = names("truth/tree")
    for _ in rounds():
        assert names("mnt/tree") == expected


def count_under_lock(mount, total):
    """Every process adds to one counter, and checks it against one that the node cannot touch."""
    with open(f"{mount}/lock", "a") as lock:
        for number in rounds():
            take = fcntl.flock if mount in ("back", "kv") else fcntl.lockf
            take(lock, fcntl.LOCK_EX)
            with open(f"{mount}/counter", "r+b", buffering=0) as counter:
                assert (seen := int(counter.read())) == total.value, (mount, seen, total.value)
                os.pwrite(counter.fileno(), b"%012d" % (seen + 1), 0)
                sync_at_times(counter, number)
            total.value = seen + 1
            take(lock, fcntl.LOCK_UN)


def join_a_writer():
    """On a KV mount, an open that joins another's writing takes the kernel two tries."""
    for _ in rounds():
        with open("kv/joined", "wb", buffering=0) as first:
            first.write(b"x")
            # A thread that has joined before needs only one.
            for _ in range(20):
                with ThreadPoolExecutor(1) as other:
                    other.submit(lambda: open("kv/joined", "ab").close()).result()


def append(mount):
    with open(f"{mount}/log", "ab", buffering=0) as log:
        for last in rounds():
            log.write(b"%011d\n" % last)
            is_over.wait(0.001)
    assert Path(f"{mount}/log").read_bytes() == b"".join(b"%011d\n" % n for n in range(last + 1))


def sync_at_times(file, number):
    if number % 3 == 0:
        os.fsync(file.fileno())


def change_names(mount):
    """Each of these calls would fail if it took effect twice."""
    for number in rounds():
        directory, content = Path(f"{mount}/step-{number}"), b"%d" % number * 1000
        directory.mkdir()
        with open(directory / "draft", "xb", buffering=0) as file:
            file.write(content)
            os.rename(directory / "draft", directory / "final")
            file.write(content)
            sync_at_times(file, number)
        os.rename(directory / "final", f"{mount}/latest")
        directory.rmdir()
        assert Path(f"{mount}/latest").read_bytes() == 2 * content, (mount, number)
        if number % 2:
            os.unlink(f"{mount}/latest")


def replace_while_open(mount):
    for number in rounds():
        content = b"%d" % number * 100
        with open(f"{mount}/next", "xb", buffering=0) as file:
            file.write(content)
            sync_at_times(file, number)
            os.rename(f"{mount}/next", f"{mount}/current")
        assert Path(f"{mount}/current").read_bytes() == content, (mount, number)


def main():
    jobs = [(load_cold,), (find,), (join_a_writer,)]
    for mount in WRITABLE:
        with open(f"{mount}/counter", "wb", buffering=0) as counter:
            counter.write(b"%012d" % 0)
            os.fsync(counter.fileno())
        jobs += [(count_under_lock, mount, fork.RawValue("q"))] * 2
        jobs += [(append, mount), (change_names, mount), (replace_while_open, mount)]
    workers = [fork.Process(target=job, args=rest, daemon=True) for job, *rest in jobs]
    for worker in workers:
        worker.start()
    select.select([sys.stdin, *(worker.sentinel for worker in workers)], [], [])
    is_over.set()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


main()
