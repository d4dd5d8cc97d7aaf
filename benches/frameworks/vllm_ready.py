"""Time until `vllm serve` is ready, by where its weights come from."""

import os
import shutil
import time
from functools import partial
from pathlib import Path

from .. import common
from ..bucket import Bucket, bucket_environment, slow_bucket
from ..isolation import isolated
from .vllm_first_token import SIZES, fetch_model, tier_flags
from .vllm_on_cpu.server import vllm_serve

LOCAL = "The local disk, `auto`"


def seconds_until_ready(folder: Path, model: Path, load_format: str, node: common.Served) -> float:
    flags, env = [*tier_flags(), f"--load-format={load_format}"], {}
    env["TIERIO_CACHE_DIR"] = str(node.cache_dir)
    began = time.perf_counter()
    with vllm_serve(model, flags, folder / "vllm.log", env):
        return time.perf_counter() - began


def forget_pages(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def from_disk(folder: Path, model: Path) -> dict[str, float]:
    """The first start hashes the weights, and the second does not."""
    times = {}
    for state in ("cold", "warm"):
        forget_pages(model)
        with common.served(folder / "node", *SIZES) as node:
            times[state] = seconds_until_ready(folder, model, "auto", node)
    shutil.rmtree(folder / "node")
    return times


def from_mount(folder: Path, bucket: Bucket, load_format: str) -> dict[str, float]:
    """The second start is of a new node, with the files on its disk and in nobody's memory."""
    times, mountpoint = {}, folder / "mount"
    for state in ("cold", "warm"):
        with common.served(folder / "node", *SIZES) as node:
            node.command(
                "mount", "s3://models", mountpoint, env=bucket_environment(bucket.url, folder)
            )
            try:
                times[state] = seconds_until_ready(folder, mountpoint / "smol", load_format, node)
                node.command("warm", mountpoint)
            finally:
                node.command("unmount", mountpoint)
            node.process.terminate()
            node.process.wait()
        forget_pages(folder / "node")
    shutil.rmtree(folder / "node")
    return times


def run(folder: Path, rounds: int) -> None:
    model = shutil.copytree(fetch_model(), folder / "buckets/models/smol")
    with isolated(), slow_bucket(folder / "buckets") as bucket:
        turns = {
            LOCAL: partial(from_disk, folder, model),
            "A mount, `auto`": partial(from_mount, folder, bucket, "auto"),
            "A mount, `tierio`": partial(from_mount, folder, bucket, "tierio"),
        }
        # The first server of all also imports vLLM.
        turns[LOCAL]()
        times = common.take_turns(turns, rounds)
    common.print_head("Weights from", "First start", "Second start", "Of the local disk's")
    for name, seconds in times.items():
        ratios = (f"{seconds[state] / times[LOCAL][state]:.2f}" for state in seconds)
        common.print_row(
            name, *(f"{value:.2f} s" for value in seconds.values()), " / ".join(ratios)
        )
