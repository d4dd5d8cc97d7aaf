"""Concurrent clients beside a model, with `kill -9` of the node and of clients at random points.

Each key has one writer, whose puts and deletes are its versions 1, 2, 3... A version's bytes follow
from the key and the number, so any reader can check what it gets against a table that all share.
Some keys are instead written by everyone, and only have to be whole.

`TIERIO_TEST_SEED` runs one seed in place of the usual one.
"""

import contextlib
import mmap
import multiprocessing
import random
import signal
import struct
import time

import numpy
import pytest
import tierio
from serving import SEED, eventually

CLIENTS, OWNED_KEYS, KEYS, KILLS = 4, 400, 420, 36
SIZES = [0, 40, 2000, 5000, 70_000, 70_000, 300_000, 1_100_000, 2_500_000]
NOISE = random.Random(0).randbytes(2 * max(SIZES))
HEADER = struct.Struct("qq")


def is_delete(key, version):
    return version == 0 or hash((key, version)) % 7 == 0


def parts(key, version):
    mixed = hash((version, key))
    start = mixed // 64 % max(SIZES)
    return [HEADER.pack(key, version), memoryview(NOISE)[start:][: SIZES[mixed % len(SIZES)]]]


class Model:
    def __init__(self, is_roomy):
        table = numpy.frombuffer(mmap.mmap(-1, 5 * KEYS * 8), numpy.int64).reshape(5, KEYS)
        # By key: the last version begun and returned, and what shows that it cannot be lost.
        self.begun, self.returned, self.returned_in_life, self.flushed, self.counts = table
        self.is_roomy = is_roomy

    @property
    def life(self):
        """Counts the node's starts and ends, so it is odd while one is sure to be running."""
        return int(self.counts[CLIENTS])

    def next_life(self):
        self.counts[CLIENTS] += 1

    def write(self, kv, rng, keys):
        life = self.life
        for key in keys:
            self.begun[key] += 1
        versions = {key: int(self.begun[key]) for key in keys}
        puts = [key for key in keys if not is_delete(key, versions[key])]
        kv.delete_many([str(key) for key in keys if key not in puts])
        values = [parts(key, versions[key]) for key in puts]
        stored = kv.put_many(map(str, puts), values, chain=rng.random() < 0.5)
        assert all(stored) or not self.is_roomy
        refused = {key for key, is_stored in zip(puts, stored, strict=True) if not is_stored}
        for key in set(keys) - refused:
            # Cleared first, since this process may be killed between any two lines.
            self.returned_in_life[key] = 0
            self.returned[key] = versions[key]
            self.returned_in_life[key] = life if life % 2 and life == self.life else 0

    def flush(self, kv, own_keys):
        life = self.life
        kv.flush()
        for key in own_keys:
            if life % 2 and self.returned_in_life[key] == life == self.life:
                self.flushed[key] = self.returned[key]

    def read(self, kv, keys, buffers):
        before = [(int(self.returned[key]), int(self.returned_in_life[key])) for key in keys]
        lengths = kv.get_many_into(map(str, keys), buffers[: len(keys)])
        for key, (floor, life), length, buffer in zip(keys, before, lengths, buffers, strict=False):
            if length is not None:
                version = HEADER.unpack_from(buffer)[1]
                assert buffer[:length] == b"".join(parts(key, version)), f"key {key} is torn"
                assert key >= OWNED_KEYS or floor <= version <= self.begun[key], f"key {key} is old"
                self.counts[CLIENTS + 1] += 1
            elif self.is_roomy and self.begun[key] == floor and not is_delete(key, floor):
                assert self.flushed[key] != floor and life != self.life, f"key {key} is lost"


def client(server, model, number, seed):
    rng, kv = random.Random(seed), None
    own_keys = range(number, OWNED_KEYS, CLIENTS)
    buffers = [bytearray(HEADER.size + max(SIZES)) for _ in range(8)]
    while True:
        keys, choice = rng.sample(range(KEYS), rng.randint(1, 8)), rng.random()
        try:
            kv = kv or server.kv()
            if choice < 0.3:
                model.write(kv, rng, rng.sample(own_keys, len(keys)))
            elif choice < 0.35:
                key = rng.randrange(OWNED_KEYS, KEYS)
                kv.put(str(key), parts(key, rng.randrange(1 << 40)), if_absent=rng.random() < 0.3)
            elif choice < 0.37:
                model.flush(kv, own_keys)
            elif choice < 0.39:
                kv.unpin_many(map(str, range(KEYS)))
                kv.pin_many(map(str, keys[:2]))
            elif choice < 0.42:
                kv.longest_prefix(map(str, keys))
            else:
                model.read(kv, keys, buffers)
        except tierio.Unavailable:
            time.sleep(0.01)
        model.counts[number] += 1


@pytest.mark.parametrize(
    ("memory_mib", "disk_mib", "is_roomy"),
    [(48, 400, True), (32, 100, False), (96, 50, False), (48, 0, False)],
)
def test_no_get_is_torn_stale_or_lost(server, memory_mib, disk_mib, is_roomy):
    rng, model = random.Random(SEED), Model(is_roomy)

    def start_node():
        server.start("--memory", f"{memory_mib}M", "--disk", f"{disk_mib}M")
        model.next_life()

    def start_client(number):
        arguments = (server, model, number, rng.random())
        process = multiprocessing.get_context("fork").Process(target=client, args=arguments)
        process.start()
        return process

    def kill(process):
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, "a client found a fault"

    start_node()
    clients = [start_client(number) for number in range(CLIENTS)]
    with contextlib.ExitStack() as ending:
        ending.callback(lambda: [process.kill() for process in clients])
        for _ in range(KILLS):
            calls = model.counts[:CLIENTS].sum() + rng.randrange(600)
            eventually(
                lambda calls=calls: (
                    model.counts[:CLIENTS].sum() >= calls
                    or not all(process.is_alive() for process in clients)
                )
            )
            assert server.process.poll() is None and server.stats()["disk"]["damage_found"] == 0
            if rng.random() < 0.4:
                model.next_life()
                server.stop(rng.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
                start_node()
            else:
                number = rng.randrange(CLIENTS)
                kill(clients[number])
                clients[number] = start_client(number)
        for process in clients:
            kill(process)
    assert model.counts[CLIENTS + 1] > 1000

    kv, buffers = server.kv(), [bytearray(HEADER.size + max(SIZES))]
    for key in range(KEYS):
        model.read(kv, [key], buffers)
    files = (server.cache_dir / "kv").iterdir()
    assert sum(file.stat().st_blocks * 512 for file in files) <= disk_mib << 20
    kv.delete_many(kv.keys())
    left = ("keys", "value_bytes", "pinned_keys", "memory_bytes", "lent_bytes", "unwritten_bytes")
    eventually(lambda: not any(map(server.stats()["kv"].get, left)))
    eventually(lambda: server.stats()["memory"]["used_bytes"] == 0)
