"""Puts and gets of 1 MiB on one raw device that is full, beside fio on its twin."""

from pathlib import Path

from .. import common
from ..common import GIB, MIB
from . import loops

TURN_BYTES = GIB
DEVICE_BYTES = 3 * GIB


def fio(device: str, way: str, offset: int) -> float:
    """With as much in flight as the node keeps. Writes are timed to their sync."""
    depth = 32 if way == "read" else 24
    job = f"--bs={MIB} --end_fsync=1 --iodepth={depth} --offset={offset} --size={TURN_BYTES}"
    return common.fio_rate([device], job, way)


def run(folder: Path, rounds: int) -> None:
    source, target = common.random_bytes(TURN_BYTES), memoryview(bytearray(TURN_BYTES))
    with (
        loops.loop_device(folder / "ours", DEVICE_BYTES) as ours,
        loops.loop_device(folder / "twin", DEVICE_BYTES) as twin,
        common.served(folder, *loops.only([ours], "512M")) as node,
    ):
        traffic, offset = loops.Traffic(node, source, target, MIB), 0

        def by_fio() -> dict[str, float]:
            nonlocal offset
            offset = (offset + TURN_BYTES) % DEVICE_BYTES
            return {way: fio(twin, way, offset) for way in ("write", "read")}

        def by_node() -> dict[str, float]:
            return {"write": traffic.put(), "read": traffic.get()}

        turns = {"fio": by_fio, "tierio": by_node}
        # Until both have been written all over.
        common.take_turns(turns, DEVICE_BYTES // TURN_BYTES)
        rates = common.take_turns(turns, rounds)
    common.print_head("1 MiB", "fio", "tierio", "Ratio")
    ratios = {way: rates["tierio"][way] / rates["fio"][way] for way in ("read", "write")}
    for way, ratio in ratios.items():
        both = (f"{rates[name][way] / 1e9:.2f} GB/s" for name in turns)
        common.print_row(way.title(), *both, f"{ratio:.2f}")
    common.print_target("0.9 of fio each way", min(ratios.values()) >= 0.9)
