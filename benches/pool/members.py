"""Members on loopback, and what a node says of its pool."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..common import Served, served

JOIN_SECONDS = 30
FIRST_PORT = 7310


def await_members(node: Served) -> Any:
    """Returns them once all are up, so that making connections is no part of a measurement."""
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        members = node.stats("pool")["members"]
        if members and all(member["up"] for member in members):
            return members
        if time.monotonic() > deadline:
            raise SystemExit(f"not all members are up: {members}")
        time.sleep(0.05)


def urls(count: int) -> str:
    return ",".join(f"tcp://127.0.0.1:{FIRST_PORT + number}" for number in range(count))


def start_member(stack: ExitStack, folder: Path, number: int, count: int, *options: str) -> Served:
    place = ("--listen", urls(count).split(",")[number], "--pool", urls(count))
    return stack.enter_context(served(folder / f"member-{number}", *place, *options))


def started_members(stack: ExitStack, folder: Path, count: int, *options: str) -> list[Served]:
    members = [start_member(stack, folder, number, count, *options) for number in range(count)]
    for member in members:
        await_members(member)
    return members
