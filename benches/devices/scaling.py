"""One throttled device beside two."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .. import common
from ..common import MIB
from . import loops

RATE = 200_000_000
TURN_BYTES = 512 * MIB
DEVICE_BYTES = 2048 * MIB
SIZES = (MIB, 16 * MIB)


def turn(by_size: dict[int, loops.Traffic]) -> dict[str, float]:
    rates = {}
    for size, traffic in by_size.items():
        rates[f"Write {common.size_name(size)}"] = traffic.put()
        rates[f"Read {common.size_name(size)}"] = traffic.get()
    return rates


def run(folder: Path, rounds: int) -> None:
    source, target = common.random_bytes(TURN_BYTES), memoryview(bytearray(TURN_BYTES))
    with ExitStack() as stack:
        make = partial(loops.loop_device, size=DEVICE_BYTES)
        devices = [stack.enter_context(make(folder / name)) for name in "abc"]
        prefix, turns = stack.enter_context(loops.throttled(devices, RATE)), {}
        for name, own in {"one": devices[:1], "two": devices[1:]}.items():
            serving = common.served(folder / name, *loops.only(own, "256M"), prefix=prefix)
            node = stack.enter_context(serving)
            by_size = {size: loops.Traffic(node, source, target, size) for size in SIZES}
            turns[name] = partial(turn, by_size)
        rates = common.take_turns(turns, rounds)
    common.print_head(f"At {RATE // 10**6} MB/s each", "One device", "Two", "Ratio")
    ratios = {figure: rates["two"][figure] / rate for figure, rate in rates["one"].items()}
    for figure, ratio in ratios.items():
        both = (f"{rates[name][figure] / 1e6:.0f} MB/s" for name in turns)
        common.print_row(figure, *both, f"{ratio:.2f}")
    common.print_target("two give 1.8 times one", min(ratios.values()) >= 1.8)
