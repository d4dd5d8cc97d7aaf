"""What the soak and its clients share: who has written what, and which faults are in force."""

import ctypes
from contextlib import contextmanager
from ctypes import Structure, c_bool, c_double, c_int64

NODES = 3
MAX_CLIENTS = 32
MODEL_FILES = 32
# Tells a hang from a slow machine. The longest fault lasts a tenth of it.
HANG_SECONDS = 120


class Spell(Structure):
    """A fault's count of beginnings and ends, so it is odd while the fault is in force."""

    _fields_ = [("count", c_int64)]

    def begin(self):
        self.count |= 1

    def end(self):
        self.count += self.count % 2

    @contextmanager
    def in_force(self):
        """A failure leaves it in force, so that the clients do not bury that under their own."""
        self.begin()
        yield
        self.end()

    def watch(self):
        """Gives a call that tells whether the fault has been in force at any time since now."""
        before = self.count
        return lambda: before % 2 == 1 or self.count != before


class Troubles(Structure):
    """What lets a node's clients see errors. No other fault may reach them. `absence` is that of
    the whole node, and a crash of its serving process is none."""

    _fields_ = [
        ("absence", Spell),
        ("unwritable_disk", Spell),
        ("dead_disk", Spell),
    ]


class Versions(Structure):
    """Of a name with one writer: the last that was begun, and the oldest that may be read.

    A KV file is published only after its `close` has returned. So `closed` is the oldest that may
    be read for as long as its node has neither failed nor been cut off, which `outages` counts.
    """

    _fields_ = [("begun", c_int64), ("floor", c_int64), ("closed", c_int64), ("outages", c_int64)]


class Client(Structure):
    _fields_ = [
        ("seen_at", c_double),
        ("rest", c_int64),
        ("checks", c_int64),
        ("checked_bytes", c_int64),
        ("writes", c_int64),
        ("excused_errors", c_int64),
        ("versions", Versions * 256),
    ]


class Board(Structure):
    _fields_ = [
        ("rest", Spell),
        # While members cannot reach one another, changes may be refused.
        ("division", Spell),
        # While any node's disk is full, frozen, unplugged or rotting, a flush may fail.
        ("disk_fault", Spell),
        # While a disk is frozen, a change to KV may fail since it cannot be made to last.
        ("frozen_disk", Spell),
        ("is_ending", c_bool),
        ("troubles", Troubles * NODES),
        ("model_versions", Versions * MODEL_FILES),
        ("clients", Client * MAX_CLIENTS),
    ]

    def watch_for_losses(self):
        """Gives a call that tells whether a fault that a flush may report has been in force."""
        spells = [self.division, self.disk_fault]
        spells += [spell for one in self.troubles for spell in (one.absence, one.dead_disk)]
        watches = [spell.watch() for spell in spells]
        return lambda: any(watch() for watch in watches)


def die_with_parent():
    set_parent_death_signal, kill = 1, 9
    ctypes.CDLL(None).prctl(set_parent_death_signal, kill)
