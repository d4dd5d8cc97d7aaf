"""Asking which of some keys are there."""

import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

from .. import common
from .valkey import command, valkey

STORED_KEYS, CALLS = 262_144, 2000


def run(folder: Path, rounds: int) -> None:
    keys, value = common.make_keys(0, STORED_KEYS), memoryview(bytes(16))
    titles = (
        "`exists_many`",
        "`longest_prefix`",
        "Valkey `EXISTS`",
        "The same, encoded beforehand",
    )
    common.print_head("Lookup", *titles)
    with common.served(folder, "--memory", "1G") as node, valkey(folder) as peer:
        kv = node.node.kv("bench")
        for part in common.batches(STORED_KEYS, 128):
            kv.put_many(keys[part], [value] * 128)
            peer.put_many(keys[part], [value] * 128)
        kv.flush()
        for count in (1, 128):
            starts = random.Random(0).choices(range(0, STORED_KEYS, 128), k=CALLS)
            chains = [keys[start : start + count] for start in starts]
            encoded = [command(b"EXISTS", *chain) for chain in chains]

            def measure(find: Callable[[int], bool]) -> dict[str, float]:
                found: list[bool] = []
                seconds = common.timed(lambda: found.extend(map(find, range(CALLS))))
                if not all(found):
                    raise SystemExit("a key was not found")
                return {"seconds": seconds / CALLS}

            def finders(
                chains: list[list[bytes]], encoded: list[bytes], count: int
            ) -> list[Callable[[int], bool]]:
                reply = b":%d\r\n" % count
                return [
                    lambda call: all(kv.exists_many(chains[call])),
                    lambda call: kv.longest_prefix(chains[call]) == count,
                    lambda call: peer.ask(command(b"EXISTS", *chains[call])) == reply,
                    lambda call: peer.ask(encoded[call]) == reply,
                ]

            turns = [partial(measure, find) for find in finders(chains, encoded, count)]
            times = common.take_turns(dict(zip(titles, turns, strict=True)), 3 * rounds)
            cells = [f"{times[title]['seconds'] * 1e6:.0f} µs" for title in titles]
            common.print_row(f"{count} of {STORED_KEYS:,} keys", *cells)
