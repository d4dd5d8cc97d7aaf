"""One model, loaded cold by each contender."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import tierio.torch
import transformers
from runai_model_streamer import SafetensorsStreamer
from transformers import LlamaForCausalLM

from tools import weights

from .. import common, load, tensors
from ..host import back_free_huge_pages
from ..scale.meter import cpu_seconds
from . import bare_client
from .scenes import UNLIMITED_MB_PER_SECOND, Link, bucket_behind, cold_mount

BUCKET, LAYERS = "model", 22
BARE, MAPPED = "A bare client", "tierio, `mmap`"
ITERATED, RUNAI = "tierio, `iter_tensors`", "Run:ai Model Streamer, from the bucket"
Figures = dict[str, float]


def make_model(folder: Path) -> None:
    subprocess.run([sys.executable, load.WEIGHTS, "make", folder, f"--layers={LAYERS}"], check=True)
    shape = {
        "hidden_size": weights.HIDDEN,
        "intermediate_size": weights.INNER,
        "vocab_size": weights.VOCABULARY,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": 8,
    }
    configuration = {"model_type": "llama", "dtype": "bfloat16", **shape}
    (folder / "config.json").write_text(json.dumps(configuration))


def by_transformers(files: list[Path]) -> tensors.Tensors:
    """The made model has no norms that fit, so those are left out."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = LlamaForCausalLM.from_pretrained(files[0].parent, ignore_mismatched_sizes=True)
    return [(name, one) for name, one in model.state_dict().items() if "norm" not in name]


def by_runai(environment: dict[str, str], files: list[Path]) -> tensors.Tensors:
    os.environ.update(environment, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0")
    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://{BUCKET}/{path.name}" for path in files])
        yield from streamer.get_tensors()


def shards_in(folder: Path) -> list[Path]:
    count = weights.SHARDS
    return [folder / f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)]


def checked(loader: tensors.Loader, source: Path, like: tensors.Loader) -> Callable[[Path], float]:
    """Gives the seconds of a load from a folder, which must equal that of `like` from `source`."""
    truth = tensors.load(like, shards_in(source), False, 0)["digest"]

    def seconds(folder: Path) -> float:
        figures = tensors.load(loader, shards_in(folder), False, 0)
        if figures["digest"] != truth:
            sys.exit(f"{loader} gave wrong bytes")
        return figures["seconds"]

    return seconds


def report(link: Link, medians: dict[str, Figures], model_bytes: int) -> None:
    is_unlimited = link.mb_per_second == UNLIMITED_MB_PER_SECOND
    limit = medians[BARE]["seconds"] if is_unlimited else model_bytes / 1e6 / link.mb_per_second
    of_what = "Of the bare client" if is_unlimited else "Of the link"
    common.print_head(link.title, "Time", of_what, "CPU seconds a GB")
    for name, figures in medians.items():
        cpu = f"{figures['cpu'] / model_bytes * 1e9:.2f}" if "cpu" in figures else ""
        seconds = figures["seconds"]
        common.print_row(name, f"{seconds:.2f} s", f"{limit / seconds:.0%}", cpu)


def run(link: Link, origin: Path, work: Path, rounds: int, backed_bytes: int) -> None:
    source, plain = origin / BUCKET, tensors.REFERENCE
    if not source.exists():
        make_model(source)
    with bucket_behind(link, origin, work) as environment:

        def through_tierio(seconds_from: Callable[[Path], float]) -> Figures:
            with cold_mount(f"s3://{BUCKET}", work, environment, link.node_options) as (
                node,
                mount,
            ):
                back_free_huge_pages(backed_bytes)
                cpu_before, seconds = cpu_seconds(node), seconds_from(mount)
                cpu = cpu_seconds(node) - cpu_before
                # What the disk has still to take counts as the node's work too.
                while node.stats("memory")["unwritten_bytes"]:
                    time.sleep(0.2)
                    cpu = cpu_seconds(node) - cpu_before
            return {"seconds": seconds, "cpu": cpu}

        def alone(turn: Callable[[], Figures]) -> Figures:
            back_free_huge_pages(backed_bytes)
            return turn()

        mapped = partial(load.timed, pattern="mmap", truth=load.load(source, "mmap").digest)
        through_mount: dict[str, Callable[[Path], float]] = {
            MAPPED: mapped,
            ITERATED: checked(tierio.torch.iter_tensors, source, plain),
            "tierio, `from_pretrained`": checked(by_transformers, source, by_transformers),
        }
        runai = checked(partial(by_runai, environment), source, plain)
        turns: dict[str, tensors.Turn] = {
            BARE: partial(
                alone, partial(bare_client.receive, link, shards_in(source), environment)
            ),
            **{name: partial(through_tierio, how) for name, how in through_mount.items()},
            RUNAI: partial(alone, lambda: {"seconds": runai(source)}),
        }
        if link.has_tls:
            del turns[RUNAI]  # It did not take this bucket's certificate.
        medians = common.take_turns({one: tensors.logged(one, turns[one]) for one in turns}, rounds)
    report(link, medians, sum(shard.stat().st_size for shard in shards_in(source)))
