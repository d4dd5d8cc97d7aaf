"""Time to first token through `vllm serve` on a CPU, by where the prompt's KV comes from."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download

from .. import common
from ..host import back_free_memory
from ..isolation import isolated
from ..pool.members import await_members
from .drivers import documented_json
from .vllm_on_cpu.server import Completion, VllmServer, vllm_serve

MODEL = "HuggingFaceTB/SmolLM2-135M"
# vLLM always computes the last token, so the rest fills whole blocks.
CACHED_TOKENS = 4096
MEMBER = "tcp://127.0.0.1:7300"
SIZES = ("--memory", "3G", "--disk", "8G")
FS, MEMORY, DISK, POOL = "`fs`", "tierio, memory", "tierio, disk", "tierio, another member"

Prompt = list[int]


def fetch_model() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))


def tier_flags(tier: dict[str, str] | None = None) -> list[str]:
    """The manual's block, with room for two prompts."""
    config = documented_json("vllm", "KV", "--kv-transfer-config")
    config["kv_connector_extra_config"]["cpu_bytes_to_use"] = 256 * common.MIB
    if tier:
        config["kv_connector_extra_config"]["secondary_tiers"] = [tier]
    return ["--kv-transfer-config", json.dumps(config)]


def first_token(vllm: VllmServer, prompt: Prompt) -> tuple[Completion, float]:
    began = time.perf_counter()
    completion = vllm.complete(prompt, max_tokens=1)
    return completion, time.perf_counter() - began


def settle(vllm: VllmServer) -> None:
    """A reset waits for the stores that have begun, and a request gives them steps to begin in."""
    vllm.complete([0], max_tokens=8)
    vllm.forget()


@contextmanager
def contenders(
    folder: Path, model: Path, prompts: Sequence[Prompt]
) -> Iterator[dict[str, VllmServer]]:
    """Servers that have computed the prompts, or whose pool has."""
    with ExitStack() as stack:

        def start(name: str, flags: list[str]) -> VllmServer:
            env = {"TIERIO_CACHE_DIR": str(folder / name / "cache")}
            return stack.enter_context(vllm_serve(model, flags, folder / f"{name}.log", env))

        stack.enter_context(common.served(folder / "member", *SIZES, "--listen", MEMBER))
        await_members(stack.enter_context(common.served(folder / "user", *SIZES, "--pool", MEMBER)))
        with common.served(folder / "restarted", *SIZES) as node:
            servers = {
                FS: start("fs", tier_flags({"type": "fs", "root_dir": str(folder / "files")})),
                MEMORY: start("member", tier_flags()),
                DISK: start("restarted", tier_flags()),
                POOL: start("user", tier_flags()),
            }
            for prompt in prompts:
                for name in (FS, MEMORY, DISK):
                    first_token(servers[name], prompt)
                    settle(servers[name])
            node.command("kv", "flush")
        node = stack.enter_context(common.served(folder / "restarted", *SIZES))
        yield servers
        if node.stats()["memory_hits"]:
            raise SystemExit("what was to come from the disk came from memory")


def run(folder: Path, rounds: int) -> None:
    model, tokens = fetch_model(), random.Random(0)
    # The first is for each server to warm up on.
    prompts = [tokens.choices(range(1000), k=CACHED_TOKENS + 1) for _ in range(rounds + 1)]
    with isolated(), contenders(folder, model, prompts) as servers:

        def reuse(vllm: VllmServer, unseen: Iterator[Prompt]) -> dict[str, float]:
            prompt = next(unseen)
            # OpenMP's threads, of the server before this one, spin for 200 ms after their work.
            time.sleep(0.3)
            back_free_memory(512 * common.MIB)
            restored, seconds = first_token(vllm, prompt)
            own_hit, own_seconds = first_token(vllm, prompt)
            if restored != own_hit or restored.cached_tokens != CACHED_TOKENS:
                raise SystemExit(f"{restored} came back, and not {own_hit}")
            settle(vllm)
            return {"restored": seconds, "own": own_seconds}

        turns: dict[str, Callable[[], dict[str, float]]] = {
            name: partial(reuse, vllm, iter(prompts)) for name, vllm in servers.items()
        }
        common.take_turns(turns, 1)
        times = common.take_turns(turns, rounds)
        fresh = [tokens.choices(range(1000), k=CACHED_TOKENS + 1) for _ in range(3)]
        computing = statistics.median(first_token(servers[FS], prompt)[1] for prompt in fresh)

    seconds = {
        "No reuse": computing,
        **{name: figures["restored"] for name, figures in times.items()},
        "vLLM's own prefix cache": times[FS]["own"],
    }
    common.print_head("KV from", "First token", "Of `fs`")
    for name, value in seconds.items():
        common.print_row(name, f"{value * 1000:,.0f} ms", f"{value / seconds[FS]:.2f}")
    for name in (MEMORY, DISK, POOL):
        common.print_target(f"{name}, no later than `fs`", seconds[name] <= seconds[FS])
