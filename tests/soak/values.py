"""KV clients. Each writes its own keys through any node, and reads everybody's through its own."""

import tierio

from benches.pattern import number_of

from . import content
from .board import NODES
from .client import Client

KEYS = 256
BATCH = 6


def key_of(owner, slot):
    return f"{owner}-{slot}"


def is_delete(key, version):
    return version == 0 or number_of(f"delete {key} {version}") % 7 == 0


class KvClient(Client):
    PAUSE_SECONDS = 0.1
    WRITES = True

    def begin(self):
        size = content.HEADER.size + content.LARGE_BYTES
        self.buffers = [bytearray(size) for _ in range(BATCH)]

    def step(self):
        choice, slots = self.rng.random(), self.rng.sample(range(KEYS), self.rng.randint(1, BATCH))
        node = self.rng.randrange(NODES) if choice < 0.1 else self.node
        was_absent, was_divided = (
            self.board.troubles[node].absence.watch(),
            self.board.division.watch(),
        )
        was_frozen = self.board.frozen_disk.watch()
        is_flush = 0.3 <= choice < 0.34
        may_tell_of_loss = self.begin_flush(node) if is_flush else lambda: False
        try:
            kv = self.connection(node).kv("values")
            if choice < 0.3:
                self.write(kv, slots)
            elif is_flush:
                kv.flush()
            elif choice < 0.37:
                kv.unpin_many(key_of(self.node, slot) for slot in range(KEYS))
                kv.pin_many(key_of(self.node, slot) for slot in slots[:2])
            elif choice < 0.42:
                self.pass_through(self.connection(node).kv("hashes", immutable=True))
            else:
                self.read(kv, self.rng.randrange(NODES), slots)
        except tierio.Unavailable as error:
            self.excuse(error, was_absent)
        except tierio.DiskError as error:
            # A change fails on a node that cannot reach a majority of the members.
            self.excuse(error, may_tell_of_loss, *[was_divided, was_frozen] if choice < 0.3 else [])

    def write(self, kv, slots):
        puts, deletes = {}, {}
        for slot in slots:
            key, versions = key_of(self.node, slot), self.record.versions[slot]
            versions.begun += 1
            (deletes if is_delete(key, versions.begun) else puts)[key] = versions
        kv.delete_many(deletes)
        values = [content.value(key, versions.begun) for key, versions in puts.items()]
        stored = kv.put_many(puts, values, chain=self.rng.random() < 0.5)
        taken = [one for one, is_stored in zip(puts.values(), stored, strict=True) if is_stored]
        self.record.writes += len(taken)
        for versions in [*deletes.values(), *taken]:
            versions.floor = versions.begun

    def pass_through(self, kv):
        """Keys that are never used again, as most of an engine's are. They fill the tiers."""
        keys = [f"passing-{self.rng.getrandbits(64)}" for _ in range(BATCH)]
        ttl = self.rng.choice([None, 5])
        kv.put_many(keys, [content.value(key, 1) for key in keys], ttl=ttl)
        kv.longest_prefix(keys)

    def read(self, kv, owner, slots):
        keys = [key_of(owner, slot) for slot in slots]
        histories = [self.board.clients[self.peers[owner]].versions[slot] for slot in slots]
        floors = [versions.floor for versions in histories]
        buffers = self.buffers[: len(keys)]
        lengths = kv.get_many_into(keys, buffers, direct=self.rng.random() < 0.3)
        for key, versions, floor, buffer, length in zip(
            keys, histories, floors, buffers, lengths, strict=True
        ):
            if length is not None:
                data = buffer[:length]
                content.check_value(key, data, floor, versions)
                self.count_check(data)

    def come_to_rest(self):
        self.connections.clear()
