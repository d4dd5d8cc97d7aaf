"""Starting a server, and asking it for completions."""

import contextlib
import json
import multiprocessing
import os
import signal
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from ...isolation import free_port, this_thread
from ..environment import OFFLINE, ON_CPU
from . import forked

HANG_SECONDS = 300
# What a CPU needs, and a GPU would not.
CPU_FLAGS = [
    "--enforce-eager",
    "--gpu-memory-utilization=0.02",
    "--kv-cache-memory-bytes=268435456",
    "--host=127.0.0.1",
]
CPU_ENVIRONMENT = {
    **OFFLINE,
    **ON_CPU,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The other way cannot reload weights that a CPU's kernels have packed.
    "VLLM_RELOAD_MODE": "layerwise",
    # Or the first request waits half a minute for the sampler to be compiled.
    "TORCHDYNAMO_DISABLE": "1",
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Completion:
    cached_tokens: int
    # Those of the likeliest tokens at each step. They differ at once if the KV does.
    logprobs: list[dict[str, float]]


class StartFailed(Exception):
    """It holds the server's log."""


class VllmServer:
    def __init__(self, port: int, log: Path) -> None:
        self.url, self.log = f"http://127.0.0.1:{port}", log

    def call(self, path: str, body: object = None) -> str:
        with self._open(path, body) as response:
            return response.read().decode()

    def begin(self, prompt: Sequence[int]) -> HTTPResponse:
        """A request whose answer is streamed, so this does not wait for it to be computed."""
        body = {"prompt": prompt, "temperature": 0, "max_tokens": 1, "stream": True}
        return self._open("/v1/completions", body)

    def complete(self, prompt: Sequence[int] | None, **fields: object) -> Completion:
        usual = {"prompt": prompt, "temperature": 0, "max_tokens": 4, "logprobs": 3}
        answer: Any = json.loads(self.call("/v1/completions", {**usual, **fields}))
        cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Completion(cached, (answer["choices"][0]["logprobs"] or {}).get("top_logprobs", []))

    def forget(self) -> None:
        """Empties vLLM's own caches, and leaves what its secondary tiers hold."""
        self.call("/reset_prefix_cache?reset_running_requests=true&reset_external=true", {})

    def is_ready(self) -> bool:
        try:
            self.call("/health")
        except OSError:
            return False
        return True

    def _open(self, path: str, body: object) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers)
        response: HTTPResponse = _DIRECT.open(request, timeout=HANG_SECONDS)
        return response


def kill_group(leader: int) -> None:
    """Returns once all of its processes have ended, and so have let go of their ports."""
    while _has_living_member(leader):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
        time.sleep(0.02)


def _has_living_member(group: int) -> bool:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _parent, its_group = status.read_bytes().rpartition(b")")[2].split()[:3]
            # The first thread of a process that is ending shows as dead before the others are.
            is_alive = state != b"Z" or len(os.listdir(status.with_name("task"))) > 1
            if int(its_group) == group and is_alive:
                return True
    return False


@contextlib.contextmanager
def vllm_serve(
    model: Path | str, flags: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[VllmServer]:
    """The server ends by `kill -9`. It joins the namespaces of this `isolated` thread."""
    os.environ.update(CPU_ENVIRONMENT)
    port, forks = free_port(), multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload([*forked.PRELOADED, forked.__name__])
    arguments = ["serve", str(model), f"--port={port}", "--enable-prompt-tokens-details"]
    environment = {
        **os.environ,
        # So the engine is its own worker.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        # For the routes that reset caches and call workers.
        "VLLM_SERVER_DEV_MODE": "1",
        **(env or {}),
    }
    caller = this_thread()
    log.write_bytes(b"")
    process = forks.Process(
        target=forked.run_vllm, args=([*arguments, *CPU_FLAGS, *flags], environment, log, caller)
    )
    process.start()
    server, deadline = VllmServer(port, log), time.monotonic() + HANG_SECONDS
    try:
        while not server.is_ready():
            if not process.is_alive() or time.monotonic() > deadline:
                raise StartFailed(log.read_text(errors="replace"))
            time.sleep(0.05)
        yield server
    finally:
        assert process.pid
        kill_group(process.pid)
        process.join()
