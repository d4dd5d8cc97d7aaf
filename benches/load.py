"""Time model loads through tierio, beside the local disk, rclone and s3fs, in one run.

Contenders take turns within each round, and the figures are medians over the rounds.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from .bucket import LINK_BYTES_PER_SECOND, Bucket, bucket_environment, slow_bucket
from .host import back_free_memory
from .processes import child_of

REPOSITORY = Path(__file__).resolve().parent.parent
TIERIO = REPOSITORY / "target/release/tierio"
WEIGHTS = REPOSITORY / "tools/weights.py"
LOCAL = "local disk"
MIB = 1 << 20
# Their loads are long, and the gap to them is far wider than the noise.
PEERS, PEER_ROUNDS = ("rclone", "s3fs"), 3
WHOLE_PATTERNS, STAGE = ("mmap", "tp", "read"), "stage"
WHOLE_LINK_SHARE, STAGE_TIME_RATIO, STAGE_SENT_RATIO = 0.92, 1.5, 1.3

Command = list[str | Path]
# By pattern and contender, then by figure.
Samples = dict[tuple[str, str], dict[str, list[float]]]


@dataclass
class Bench:
    model: Path
    cache: Path
    mountpoint: Path
    log: Path
    bucket: Bucket
    backed_bytes: int


def tierio(bench: Bench) -> Command:
    origin = "s3://model"
    return [TIERIO, "mount", origin, bench.mountpoint, "--foreground", "--cache-dir", bench.cache]


def tierio_without_passthrough(bench: Bench) -> Command:
    return [*tierio(bench), "--verify", "always"]


def rclone(bench: Bench) -> Command:
    remote = f":s3,provider=Other,env_auth=true,endpoint='{bench.bucket.url}':model"
    tuning = (
        "--vfs-cache-mode full --vfs-read-chunk-streams 16 --vfs-read-chunk-size 8M"
        " --vfs-read-ahead 1G --max-read-ahead 4M --read-only"
    )
    return [
        "rclone",
        "mount",
        remote,
        bench.mountpoint,
        "--cache-dir",
        bench.cache,
        *tuning.split(),
    ]


def s3fs(bench: Bench) -> Command:
    options = f"url={bench.bucket.url},use_path_request_style,ro"
    tuning = f"use_cache={bench.cache},parallel_count=16"
    return ["s3fs", "model", bench.mountpoint, "-f", "-o", f"{options},{tuning}"]


MOUNTS: dict[str, Callable[[Bench], Command]] = {
    "tierio": tierio,
    "tierio, no passthrough": tierio_without_passthrough,
    "rclone": rclone,
    "s3fs": s3fs,
}


@contextmanager
def mounted(bench: Bench, command: Command) -> Iterator[int]:
    """Yields the id of the process that serves the mount."""
    with bench.log.open("w") as log:
        server = subprocess.Popen(
            command,
            env=bucket_environment(bench.bucket.url, bench.cache.parent),
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 30
        while not bench.mountpoint.is_mount():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not mount:\n{bench.log.read_text()}")
            time.sleep(0.02)
        yield child_of(server.pid) if command[0] == TIERIO else server.pid
    finally:
        subprocess.run(["fusermount3", "-uqz", bench.mountpoint], check=False)
        try:
            server.wait(120)
        except subprocess.TimeoutExpired:
            server.kill()


def drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Load(NamedTuple):
    seconds: float
    bytes: int
    digest: str


def load(folder: Path, pattern: str) -> Load:
    output = subprocess.check_output([sys.executable, WEIGHTS, "load", folder, pattern])
    return Load(**json.loads(output))


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def timed(folder: Path, pattern: str, truth: str) -> float:
    seconds, _, digest = load(folder, pattern)
    if digest != truth:
        sys.exit(f"{folder} returned wrong bytes for {pattern}")
    return seconds


def measure_cold(bench: Bench, name: str, pattern: str, truth: str) -> dict[str, float]:
    shutil.rmtree(bench.cache, ignore_errors=True)
    bench.cache.mkdir()
    load(bench.model, "read")  # The origin's own disk is not what is measured.
    sent_before = bench.bucket.sent_bytes()
    with mounted(bench, MOUNTS[name](bench)) as pid:
        back_free_memory(bench.backed_bytes)
        seconds = timed(bench.mountpoint, pattern, truth)
        sent = bench.bucket.sent_bytes() - sent_before
        figures = {"cold": seconds, "sent": sent, "memory": peak_resident_bytes(pid)}
    drop_from_page_cache(bench.cache)
    return figures


def measure_cached(bench: Bench, name: str, pattern: str, truth: str) -> dict[str, float]:
    """From the disk that the last cold load filled, on a new mount; then once more."""
    folder, stored = (bench.model,) * 2 if name == LOCAL else (bench.mountpoint, bench.cache)
    drop_from_page_cache(stored)
    with nullcontext() if name == LOCAL else mounted(bench, MOUNTS[name](bench)):
        back_free_memory(bench.backed_bytes)
        figures = {stage: timed(folder, pattern, truth) for stage in ("disk", "hot")}
    drop_from_page_cache(stored)
    return figures


def measure_footprint(bench: Bench) -> str:
    """A small budget, which the load overruns many times; then the node at rest."""
    shutil.rmtree(bench.cache, ignore_errors=True)
    load(bench.model, "read")
    with mounted(bench, [*tierio(bench), "--memory", "128M"]) as pid:
        back_free_memory(bench.backed_bytes)
        seconds = load(bench.mountpoint, "tp").seconds
        time.sleep(15)
        before = cpu_seconds(pid)
        time.sleep(10)
        idle_ms = max(0.0, cpu_seconds(pid) - before) * 1000
        return (
            f"With --memory 128M, a cold tp load takes {seconds:.2f} s and peaks at"
            f" {peak_resident_bytes(pid) / MIB:.0f} MiB resident."
            f" The idle node then uses {idle_ms:.1f} ms of CPU in 10 s."
        )


def report_targets(pattern: str, median: dict[str, float], needed_bytes: int) -> None:
    slowdown = median["cold"] / (needed_bytes / LINK_BYTES_PER_SECOND)
    excess = median["sent"] / needed_bytes
    if pattern == STAGE:
        targets = {
            f"within {STAGE_TIME_RATIO} times the link's time ({slowdown:.2f})": (
                slowdown <= STAGE_TIME_RATIO
            ),
            f"with at most {STAGE_SENT_RATIO} times its bytes sent ({excess:.2f})": (
                excess <= STAGE_SENT_RATIO
            ),
        }
    else:
        target = f"at {WHOLE_LINK_SHARE:.0%} of the link or more ({1 / slowdown:.1%})"
        targets = {target: 1 / slowdown >= WHOLE_LINK_SHARE}
    for target, is_met in targets.items():
        print(f"Target: a cold `{pattern}` load {target}. {'Met' if is_met else 'MISSED'}.")


def report(samples: Samples, needed_bytes: dict[str, int]) -> None:
    print()
    for pattern, size in needed_bytes.items():
        seconds = size / LINK_BYTES_PER_SECOND
        print(f"The link needs {seconds:.2f} s for the {size / 1e9:.2f} GB of `{pattern}`.")
    print("\n| Pattern | Through | Cold (of link) | Origin sent | From disk | Hot | Peak memory |")
    print("|---|---|---|---|---|---|---|")
    medians = {
        key: {figure: statistics.median(values) for figure, values in figures.items()}
        for key, figures in samples.items()
    }
    for (pattern, name), median in medians.items():
        local = medians[pattern, LOCAL]
        warm = [f"{median[s]:.2f} s ({median[s] / local[s]:.2f}x)" for s in ("disk", "hot")]
        cold, sent, memory = "", "", ""
        if name != LOCAL:
            link_seconds = needed_bytes[pattern] / LINK_BYTES_PER_SECOND
            cold = f"{median['cold']:.2f} s ({link_seconds / median['cold']:.0%})"
            sent = f"{median['sent'] / needed_bytes[pattern]:.3f}x"
            memory = f"{median['memory'] / MIB:.0f} MiB"
        print("| " + " | ".join([f"`{pattern}`", name, cold, sent, *warm, memory]) + " |")
    print()
    for (pattern, name), median in medians.items():
        if name == "tierio":
            report_targets(pattern, median, needed_bytes[pattern])


def run(bench: Bench, args: argparse.Namespace) -> None:
    everyone = [LOCAL, *args.through]
    samples: Samples = {(p, name): defaultdict(list) for p in args.patterns for name in everyone}
    stages = [
        (measure_cold, args.through, args.cold_rounds),
        (measure_cached, everyone, args.cached_rounds),
    ]
    needed_bytes = {}
    for pattern in args.patterns:
        _, needed_bytes[pattern], truth = load(bench.model, pattern)
        for measure, names, rounds in stages:
            for round_number in range(rounds):
                for name in reversed(names) if round_number % 2 else names:
                    if name in PEERS and round_number >= PEER_ROUNDS:
                        continue
                    own = replace(bench, cache=bench.cache.with_suffix(f".{everyone.index(name)}"))
                    figures = measure(own, name, pattern, truth)
                    print(pattern, name, figures, file=sys.stderr)
                    for figure, value in figures.items():
                        samples[pattern, name][figure].append(value)
    report(samples, needed_bytes)
    print("\n" + measure_footprint(bench))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    patterns = [*WHOLE_PATTERNS, STAGE]
    parser.add_argument("--cold-rounds", type=int, default=3)
    parser.add_argument("--cached-rounds", type=int, default=9)
    parser.add_argument("--patterns", nargs="+", choices=patterns, default=patterns)
    parser.add_argument("--through", nargs="+", choices=list(MOUNTS), default=list(MOUNTS))
    parser.add_argument(
        "--dir", type=Path, default=REPOSITORY / "target", help="on the disk to test"
    )
    parser.add_argument(
        "--back-memory",
        type=int,
        default=6,
        metavar="GIB",
        help="touched and freed before each load",
    )
    args = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="bench-", dir=args.dir) as temporary:
        work = Path(temporary)
        model, mountpoint = work / "origin/model", work / "mount"
        mountpoint.mkdir()
        subprocess.run([sys.executable, WEIGHTS, "make", model], check=True)
        with slow_bucket(work / "origin") as bucket:
            log, backed_bytes = work / "mount.log", args.back_memory << 30
            run(Bench(model, work / "cache", mountpoint, log, bucket, backed_bytes), args)


if __name__ == "__main__":
    main()
