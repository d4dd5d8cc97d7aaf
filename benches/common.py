"""A node to measure, and taking turns."""

import json
import os
import signal
import statistics
import subprocess
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import tierio

from .processes import await_exit, child_of

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
KEY_BYTES = 100
# Each size of value, with the keys of a batch.
BATCHES = {64 * KIB: 128, MIB: 128, 16 * MIB: 16}
PROGRAM = Path(sysconfig.get_path("scripts")) / "tierio"
NO_LOG = Path(os.devnull)


@dataclass
class Served:
    cache_dir: Path
    process: subprocess.Popen[bytes]
    node: tierio.Node

    def command(self, *arguments: str | Path, env: Mapping[str, str] | None = None) -> bytes:
        command: list[str | Path] = [PROGRAM, *arguments, "--cache-dir", self.cache_dir]
        return subprocess.check_output(command, env=env)

    def stats(self, section: str = "kv") -> Any:
        return json.loads(self.command("stats", "--json"))[section]

    @property
    def pid(self) -> int:
        """The serving process. `process` is its supervisor."""
        return child_of(self.process.pid)

    def kill(self) -> None:
        """Ends the whole node, as a failure of its machine does."""
        if self.process.poll() is None:
            serving = self.pid
            self.process.kill()
            await_exit(serving)
        self.process.wait()

    def crash(self) -> None:
        os.kill(serving := self.pid, signal.SIGKILL)
        await_exit(serving)

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("RssAnon:")[1].split()[0]) * KIB


@contextmanager
def running(command: Sequence[str | Path], log: Path = NO_LOG) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def served(
    folder: Path, *options: str, prefix: Sequence[str] = (), log: Path = NO_LOG
) -> Iterator[Served]:
    """The node ends by `kill -9`. `prefix` is a command that becomes it, as `nsenter` does."""
    cache_dir = folder / "cache"
    with running([*prefix, PROGRAM, "serve", "--cache-dir", cache_dir, *options], log) as process:
        while True:
            try:
                node = tierio.connect(cache_dir, start=False, timeout=600)
                break
            except tierio.Unavailable:
                if process.poll() is not None:
                    raise
                time.sleep(0.002)
        started = Served(cache_dir, process, node)
        try:
            yield started
        finally:
            started.kill()


def forget_settings() -> None:
    for name in [n for n in os.environ if n.startswith(("TIERIO_", "MC_", "MOONCAKE_"))]:
        del os.environ[name]


def make_keys(start: int, count: int) -> list[bytes]:
    return [b"%0*d" % (KEY_BYTES, number) for number in range(start, start + count)]


def random_bytes(count: int) -> memoryview:
    return numpy.random.default_rng(0).integers(0, 1 << 63, count // 8).data.cast("B")


def cut(whole: memoryview, size: int) -> list[memoryview]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def batches(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


def require_equal(actual: memoryview, expected: memoryview) -> None:
    if not numpy.array_equal(numpy.frombuffer(actual, "u8"), numpy.frombuffer(expected, "u8")):
        raise SystemExit("wrong bytes came back")


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def fio_rate(
    files: Sequence[str | Path], job: str, way: str = "read", env: Mapping[str, str] | None = None
) -> float:
    """Bytes a second, with `O_DIRECT` on io_uring."""
    usual = f"--name={way} --rw={way} --direct=1 --ioengine=io_uring --output-format=json"
    command = ["fio", *usual.split(), *job.split(), "--filename", ":".join(map(str, files))]
    report = subprocess.check_output(command, env=env)
    return float(json.loads(report)["jobs"][0][way]["bw_bytes"])


def take_turns(
    contenders: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int
) -> dict[str, dict[str, float]]:
    """The median of each figure of each contender. The order reverses each round."""
    samples: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            for figure, value in contenders[name]().items():
                samples[name][figure].append(value)
    return {
        name: {figure: statistics.median(values) for figure, values in figures.items()}
        for name, figures in samples.items()
    }


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def print_head(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def print_target(target: str, is_met: bool) -> None:
    print(f"Target: {target}. {'Met' if is_met else 'MISSED'}.", flush=True)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
