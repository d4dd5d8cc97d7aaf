"""Gets of 1 MiB values from another process's memory, over loopback TCP."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .. import common
from . import network, peers, remote

SERVER = "tcp://127.0.0.1:7300"
TARGET_OF_PLAIN = 0.8
DIRECT = "tierio, into a shared buffer"
# The best of them is the limit. Which that is depends on the number of cores.
PLAIN_CONNECTIONS = (1, 2, 4)


def over_loopback(name: str, measure: Callable[[], float]) -> dict[str, float]:
    """Refuses a contender that took a short cut through shared memory or a cache."""
    before = network.loopback_bytes()
    seconds = measure()
    if network.loopback_bytes() - before < remote.TOTAL_BYTES:
        raise SystemExit(f"{name} did not move the values over the network")
    return {"get": seconds}


def run(folder: Path, rounds: int) -> None:
    source, values = common.random_bytes(remote.TOTAL_BYTES), folder / "values"
    with values.open("wb") as file:
        file.write(source)
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(common.served(folder / "server", "--listen", SERVER, *remote.NODE_OPTIONS))
        reader = enter(remote.stored(folder, SERVER, source))
        plain, mooncake = enter(peers.plain_tcp(values)), enter(peers.mooncake(values))
        # Or it would be written to the disk in the middle of someone's turn.
        values.unlink()
        limits = {
            f"Plain TCP, connections: {n}": partial(plain.seconds, n) for n in PLAIN_CONNECTIONS
        }
        contenders: dict[str, Callable[[], float]] = {
            **limits,
            "Mooncake Store": partial(mooncake.seconds, remote.BATCH_KEYS),
            "tierio": reader.seconds,
            "tierio, on a queue": partial(reader.seconds, queued=True),
            DIRECT: partial(reader.seconds, direct=True),
        }
        turns = {name: partial(over_loopback, name, call) for name, call in contenders.items()}
        common.take_turns(turns, 1)  # Memory is touched for the first time.
        times = {name: got["get"] for name, got in common.take_turns(turns, rounds).items()}

    limit, peer = min(times[name] for name in limits), times["Mooncake Store"]
    common.print_head("Remote 1 MiB gets", "Rate", "Of plain TCP", "Of Mooncake")
    for name, seconds in times.items():
        ratios = (f"{other / seconds:.2f}" for other in (limit, peer))
        common.print_row(name, remote.rate(seconds), *ratios)
    print()
    for name in ("tierio", DIRECT):
        is_met = limit / times[name] >= TARGET_OF_PLAIN
        common.print_target(f"{TARGET_OF_PLAIN} of plain TCP for {name}", is_met)
    common.print_target("faster than Mooncake", times["tierio"] < peer)
