"""How long programs wait when the node crashes or is upgraded, with many files cached and open.

A reader in another process reads one open file after another past the page cache, and checks every
byte. The pause is the longest time between two of its reads. It is compared with a start from
nothing on the same cache, after which every file would still have to be opened again.
"""

import argparse
import mmap
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from multiprocessing.connection import Connection
from pathlib import Path

from . import common
from .common import GIB, Served
from .isolation import isolate
from .pattern import require_same
from .scale import files
from .scale.meter import Meter

TARGET_SECONDS = 1
SETTLE_SECONDS = 0.5


def read_until_asked(folder: Path, names: list[str], parent: Connection) -> None:
    """Answers each message with the longest gap since the one before it."""
    handles = [(name, os.open(folder / name, os.O_RDONLY | os.O_DIRECT)) for name in names]
    page, longest, last = mmap.mmap(-1, mmap.PAGESIZE), 0.0, time.perf_counter()
    for name, handle in cycle(handles):
        require_same(page[: os.preadv(handle, [page], 0)], files.content_of(name), name)
        longest, last = max(longest, -last + (now := time.perf_counter())), now
        if parent.poll():
            parent.recv()
            parent.send(longest)
            longest = 0


def measure(node: Served, folder: Path, names: list[str], rounds: int) -> dict[str, float]:
    own, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    reader = context.Process(target=read_until_asked, args=(folder, names, theirs), daemon=True)
    reader.start()
    theirs.close()

    def longest_gap() -> float:
        time.sleep(SETTLE_SECONDS)
        own.send(None)
        return float(own.recv())

    def pause_of(strike: Callable[[], object]) -> Callable[[], dict[str, float]]:
        def turn() -> dict[str, float]:
            longest_gap()
            strike()
            node.stats()
            return {"seconds": longest_gap()}

        return turn

    strikes: dict[str, Callable[[], object]] = {
        "Nothing": lambda: None,
        "`kill -9` of the serving process": node.crash,
        "`tierio upgrade`": lambda: node.command("upgrade"),
    }
    try:
        turns = common.take_turns({name: pause_of(it) for name, it in strikes.items()}, rounds)
    finally:
        reader.kill()
        reader.join()
    return {name: figures["seconds"] for name, figures in turns.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000, help="how many are cached")
    parser.add_argument("--open", type=int, default=1000, help="how many of them are open")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    options = parser.parse_args()
    isolate()
    common.forget_settings()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
        meter = Meter(Path(name), options.files)
        origin, names = files.make_origin(meter, files.FILES_PER_DIRECTORY)
        budgets = "--memory=256M", f"--disk={GIB + options.files * files.MIRROR_BYTES}"
        with meter.node(*budgets) as node, meter.mounted(node, origin, files.TTL) as folder:
            files.to_each(files.read, folder, names)
            files.await_written(node, sum(len(files.content_of(name)) for name in names))
            opened = names[:: options.files // options.open]
            pauses = measure(node, folder, opened, options.rounds)

        def start_afresh() -> dict[str, float]:
            began = time.perf_counter()
            with meter.node(*budgets) as node, meter.mounted(node, origin, files.TTL):
                return {"seconds": time.perf_counter() - began}

        afresh = common.take_turns({"": start_afresh}, options.rounds)[""]["seconds"]
    common.print_head("After", "Longest wait", "Of a start and a mount")
    for strike, seconds in pauses.items():
        common.print_row(strike, f"{seconds:.3f} s", f"{seconds / afresh:.2f}")
    print()
    common.print_target(f"a pause under {TARGET_SECONDS} s", max(pauses.values()) < TARGET_SECONDS)


main()
