"""Time KV gets and puts with tensors on a GPU, beside the bus's limit and beside files.

The limit is one copy between pinned memory and the GPU. The files are in the page cache, and pass
through a pinned buffer, as in the engines' file backends.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import common
from .common import GIB, KIB, MIB
from .kv.memory import Files

TOTAL_BYTES, BATCH_BYTES = GIB, 256 * MIB
# Each value's size, and how many tensors hold it. A paged KV cache has a tensor for each layer.
SHAPES = ((64 * KIB, 1), (2 * MIB, 1), (2 * MIB, 32), (32 * MIB, 1))
Move = Callable[[Sequence[bytes], Sequence[Any]], object]


def timed(work: Callable[[], object]) -> float:
    torch.accelerator.synchronize()
    return common.timed(lambda: (work(), torch.accelerator.synchronize()))


class StagedFiles:
    def __init__(self, folder: Path) -> None:
        self.files = Files(folder)
        self.pinned = torch.empty(BATCH_BYTES, dtype=torch.uint8, pin_memory=True)

    def _staged(self, values: Sequence[Any]) -> tuple[list[memoryview], list[Any], list[Any]]:
        """Each value's pinned bytes, and each tensor's."""
        parts = [part for value in values for part in value]
        on_host = self.pinned.numpy().data
        views = common.cut(on_host, len(on_host) // len(values))
        return views, list(self.pinned.view(len(parts), -1)), parts

    def put_many(self, keys: Sequence[bytes], values: Sequence[Any]) -> None:
        views, pinned, parts = self._staged(values)
        torch._foreach_copy_(pinned, parts, non_blocking=True)
        torch.accelerator.synchronize()
        self.files.put_many(keys, views)

    def get_many_into(self, keys: Sequence[bytes], buffers: Sequence[Any]) -> None:
        views, pinned, parts = self._staged(buffers)
        self.files.get_many_into(keys, views)
        torch._foreach_copy_(parts, pinned, non_blocking=True)
        torch.accelerator.synchronize()


class Workload:
    def __init__(self, device: str) -> None:
        self.source = torch.randint(256, (TOTAL_BYTES,), dtype=torch.uint8, device=device)
        self.target = torch.empty_like(self.source)
        self.pinned = torch.empty(TOTAL_BYTES, dtype=torch.uint8, pin_memory=True)
        self.key_starts = itertools.count(0, TOTAL_BYTES)

    def limit(self) -> dict[str, float]:
        put = timed(lambda: self.pinned.copy_(self.source, non_blocking=True))
        return {"put": put, "get": timed(lambda: self.target.copy_(self.pinned, non_blocking=True))}

    def measure(
        self, size: int, parts: int, put: Move, get: Move, settle: Callable[[], object]
    ) -> dict[str, float]:
        count = TOTAL_BYTES // size
        values, buffers = (
            [list(value) for value in whole.view(parts, count, -1).transpose(0, 1)]
            for whole in (self.source, self.target)
        )
        keys = common.make_keys(next(self.key_starts), count)
        batches = common.batches(count, BATCH_BYTES // size)
        self.target.zero_()
        put_seconds = timed(lambda: [put(keys[batch], values[batch]) for batch in batches])
        get_seconds = timed(lambda: [get(keys[batch], buffers[batch]) for batch in batches])
        if not torch.equal(self.source, self.target):
            raise SystemExit("wrong bytes came back")
        settle()
        return {"put": put_seconds, "get": get_seconds}


def run(folder: Path, device: str, rounds: int) -> None:
    work, files = Workload(device), StagedFiles(folder / "files")
    common.print_head("Value", "Pinned copy, get / put", "tierio, of that", "Files, of that")
    with common.served(folder, "--memory", "4G", "--disk", "8G") as node:
        kv = node.node.kv("bench")
        stores: dict[str, tuple[Move, Move, Callable[[], object]]] = {
            "tierio": (kv.put_many, kv.get_many_into, kv.flush),
            "files": (files.put_many, files.get_many_into, files.files.clear),
        }
        # Memory is full from here on, so each put evicts.
        for _ in range(4):
            work.measure(32 * MIB, 1, *stores["tierio"])
        for size, parts in SHAPES:
            turns = {name: partial(work.measure, size, parts, *stores[name]) for name in stores}
            limit, *others = common.take_turns({"limit": work.limit, **turns}, rounds).values()
            rates = " / ".join(f"{TOTAL_BYTES / limit[call] / 1e9:.0f}" for call in ("get", "put"))
            ratios = (
                " / ".join(f"{limit[call] / other[call]:.2f}" for call in ("get", "put"))
                for other in others
            )
            title = common.size_name(size) + (f" in {parts} tensors" if parts > 1 else "")
            common.print_row(title, f"{rates} GB/s", *ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    common.forget_settings()
    with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
        run(Path(name), options.device, options.rounds)


if __name__ == "__main__":
    main()
