"""Time until a compiling `vllm serve` is ready, by where it finds what another has compiled."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from .. import common
from ..isolation import isolated
from ..pool.members import started_members
from .vllm_first_token import fetch_model
from .vllm_on_cpu.server import VllmServer, vllm_serve

LOCAL, POOLED = "The local disk", "A pooled `kv://` mount, on another node"
TARGET_OF_LOCAL = 1.2


def cache_variables(caches: Path) -> dict[str, str]:
    """As the manual has them."""
    names = {"VLLM_CACHE_ROOT": "vllm", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    names["TRITON_CACHE_DIR"] = "triton"
    return {variable: str(caches / name) for variable, name in names.items()}


@contextmanager
def compiling_server(
    model: Path, caches: Path, log: Path, flags: Sequence[str] = ()
) -> Iterator[VllmServer]:
    env = {**cache_variables(caches), "TORCHDYNAMO_DISABLE": "0"}
    with tempfile.TemporaryDirectory(dir=log.parent) as own:
        config = f"--compilation-config={json.dumps({'cache_dir': own})}"
        with vllm_serve(model, ["--no-enforce-eager", config, *flags], log, env) as server:
            yield server


@contextmanager
def mounted(node: common.Served, mountpoint: Path) -> Iterator[Path]:
    node.command("mount", "kv://compiled", mountpoint)
    try:
        yield mountpoint
    finally:
        node.command("unmount", mountpoint)


def kernels(caches: Path) -> dict[Path, int]:
    """When each compiled library was written."""
    return {path: os.stat(path).st_mtime_ns for path in caches.rglob("*.so")}


def start(model: Path, caches: Path) -> dict[str, float]:
    before, began = kernels(caches), time.perf_counter()
    with compiling_server(model, caches, caches.with_name("vllm.log")):
        seconds = time.perf_counter() - began
    return {"seconds": seconds, "compiled": len(kernels(caches).items() - before.items())}


def run(folder: Path, rounds: int) -> None:
    model, sizes = fetch_model(), ("--memory", "512M", "--disk", "2G")
    with isolated(), ExitStack() as stack:
        first, second = started_members(stack, folder, 2, *sizes, "--pool-timeout", "30s")

        def start_on(node: common.Served) -> dict[str, float]:
            with mounted(node, folder / "pooled") as caches:
                return start(model, caches)

        start(model, folder / "local")
        empty = start_on(first)
        turns = {LOCAL: partial(start, model, folder / "local"), POOLED: partial(start_on, second)}
        medians = {"Nowhere": empty, **common.take_turns(turns, rounds)}
    common.print_head("Compile caches on", "Ready after", "Of the local disk's", "Kernels compiled")
    ratios = {name: row["seconds"] / medians[LOCAL]["seconds"] for name, row in medians.items()}
    for name, row in medians.items():
        common.print_row(
            name, f"{row['seconds']:.1f} s", f"{ratios[name]:.2f}", f"{row['compiled']:.0f}"
        )
    print()
    target = f"at most {TARGET_OF_LOCAL} times the local disk's time"
    common.print_target(target, ratios[POOLED] <= TARGET_OF_LOCAL)
