"""Creating and finding KV files in a directory of a million, beside one of a thousand."""

import os
import random
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .. import common
from .mounts import mounted

SIZES = (1_000, 1_000_000)
FILES_A_ROUND = 1000
CONTENT = bytes(16)


def name_of(number: int) -> str:
    return f"d/{number:064x}.bin"


def create(path: str) -> None:
    file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o644)
    os.write(file, CONTENT)
    os.close(file)


def measure(root: Path, size: int) -> dict[str, float]:
    def each(call: Callable[[str], object], numbers: range | list[int]) -> float:
        paths = [f"{root}/{name_of(number)}" for number in numbers]
        return common.timed(lambda: list(map(call, paths))) / len(paths)

    new = range(size, size + FILES_A_ROUND)
    figures = {
        "Miss": each(os.path.exists, new),
        "Create": each(create, new),
        "Find": each(os.stat, random.sample(range(size), FILES_A_ROUND)),
    }
    each(os.unlink, new)
    return figures


def run(folder: Path, rounds: int) -> None:
    turns: dict[str, Callable[[], dict[str, float]]] = {}
    with ExitStack() as stack:
        # A node each, so that the small directory has a small index too.
        for size in SIZES:
            (folder / str(size)).mkdir()
            node = stack.enter_context(common.served(folder / str(size), "--disk", "4G"))
            root = stack.enter_context(mounted(node, "kv://bench"))
            kv = node.node.kv("bench")
            for start in range(0, size, FILES_A_ROUND):
                names = [name_of(start + number) for number in range(FILES_A_ROUND)]
                kv.put_many(names, [CONTENT] * len(names), chain=False)
            kv.flush()
            turns[f"{size:,}"] = partial(measure, root, size)
        times = common.take_turns(turns, 3 * rounds)
    small, large = times.values()
    common.print_head("Files in the directory", *times, "Ratio")
    for figure in small:
        cells = (f"{figures[figure] * 1e6:.0f} µs" for figures in (small, large))
        common.print_row(figure, *cells, f"{large[figure] / small[figure]:.2f}")
