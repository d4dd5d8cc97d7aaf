"""Remote gets while the pool makes a lost member's copies again, beside those once it has."""

import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from .. import common
from ..common import Served
from . import remote
from .members import await_members, start_member, started_members, urls

TARGET = 0.8
MEMBERS = 4
OPTIONS = ("--replicas", "2", "--repair-after", "0", "--memory", "1200M", "--disk", "0")
REPAIR_SECONDS = 300


def is_repaired(members: list[Served]) -> bool:
    return sum(member.stats()["keys"] for member in members) == 2 * len(remote.KEYS) and not any(
        member.stats("pool")["under_replicated_values"] for member in members
    )


def await_repair(members: list[Served]) -> None:
    deadline = time.monotonic() + REPAIR_SECONDS
    while not is_repaired(members):
        if time.monotonic() > deadline:
            raise SystemExit("the repair does not end")
        time.sleep(0.05)


def gets_during_repair(reader: remote.Reader, members: list[Served]) -> list[float]:
    """Only the passes that ended before the repair did."""
    seconds: list[float] = []
    while True:
        one = reader.quick_seconds()
        if is_repaired(members):
            return seconds
        seconds.append(one)


def run(folder: Path, rounds: int) -> None:
    source = common.random_bytes(remote.TOTAL_BYTES)
    during, after, busy_seconds, idle_seconds = [], [], [], []
    with ExitStack() as stack:
        *survivors, victim = started_members(stack, folder, MEMBERS, *OPTIONS)
        reader = stack.enter_context(remote.stored(folder, urls(MEMBERS), source, "--replicas=2"))
        reader.seconds()  # Memory is touched for the first time.
        for number in range(2 * rounds):
            lost_bytes, began = victim.stats()["value_bytes"], time.monotonic()
            victim.kill()
            if number % 2:
                during += gets_during_repair(reader, survivors)
                busy_seconds.append(time.monotonic() - began)
                after += [reader.quick_seconds() for _ in range(4)]
                reader.seconds()  # This one checks the bytes.
            else:
                await_repair(survivors)
                idle_seconds.append(time.monotonic() - began)
            victim = start_member(stack, folder, MEMBERS - 1, MEMBERS, *OPTIONS)
            await_members(reader.node)
            await_repair([*survivors, victim])
    if not during:
        raise SystemExit("no get overlapped a repair")

    share = statistics.median(after) / statistics.median(during)
    common.print_head(f"Repair of {lost_bytes >> 20} MiB", "It takes", "Gets, of their usual rate")
    common.print_row("On idle nodes", f"{statistics.median(idle_seconds):.1f} s", "")
    common.print_row("Under gets", f"{statistics.median(busy_seconds):.1f} s", f"{share:.2f}")
    print()
    common.print_target(f"gets keep {TARGET} of their rate", share >= TARGET)
