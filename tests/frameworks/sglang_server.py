"""A real SGLang server on the CPU, started by the manual's command and asked over HTTP."""

import contextlib
import json
import os
import signal
import sys
from multiprocessing import forkserver
from multiprocessing.context import ForkServerContext, ForkServerProcess
from typing import NamedTuple
from unittest import mock

import requests
import sglang_on_cpu
from serving import HANG_SECONDS, PROGRAM, eventually

from benches.frameworks.drivers import documented_command
from benches.isolation import free_port, this_thread

PAGE_TOKENS = 64
# SGLang asks its storage for no fewer than 256 tokens.
PAGES = 5
PREFIX_TOKENS = PAGES * PAGE_TOKENS
ADMIN_KEY = "test"
ON_CPU = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--max-total-tokens", "4096"),
    *("--skip-tokenizer-init", "--skip-server-warmup", "--host", "127.0.0.1"),
    *("--admin-api-key", ADMIN_KEY),
    # Or a slow machine would turn a hit into a miss.
    *("--hicache-storage-prefetch-policy", "wait_complete"),
]
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    # Without this SGLang wants a NUMA node for each rank.
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join(2 * [",".join(map(str, os.sched_getaffinity(0)))]),
    # SGLang compiles its page hash when first run, with ninja and the OpenSSL beside this Python.
    "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}",
    "CPATH": f"{sys.base_prefix}/include",
    "LIBRARY_PATH": f"{sys.base_prefix}/lib",
}

# Servers are forked from a process that has made SGLang's imports once. It is not Python's usual
# one, since that has a single list of imports, which other frameworks' tests set too.
_FORK_SERVER = forkserver.ForkServer()
_FORK_SERVER.set_forkserver_preload(
    ["sglang.srt.entrypoints.http_server", "sglang.srt.models.registry"]
)


class _Process(ForkServerProcess):
    def start(self):
        connect = _FORK_SERVER.connect_to_new_process
        with mock.patch.object(forkserver, "connect_to_new_process", connect):
            super().start()


processes = ForkServerContext()
processes.Process = _Process


class Answer(NamedTuple):
    stored_tokens: int
    # The log-probabilities tell one model's KV from another's even where the tokens do not.
    output: list


class Refused(Exception):
    """The server ended without serving. Its text is the server's log."""


def start_process(work, *arguments):
    thread = this_thread()
    process = processes.Process(target=work, args=(thread, *arguments))
    process.start()
    return process


def manual_arguments(heading, model, extra_config, settings):
    """Without a heading, the server has a hierarchical cache and no storage."""
    words = documented_command("sglang", heading or "KV")
    words = words[words.index("sglang.launch_server") + 1 :]
    words[words.index("--model-path") + 1] = str(model)
    if heading is None:
        return words[: words.index("--hicache-storage-backend")]
    place = words.index("--hicache-storage-backend-extra-config") + 1
    extra = {**json.loads(words[place]), **extra_config}
    if settings:
        extra["tierio"] = {**extra.get("tierio", {}), **settings}
    words[place] = json.dumps(extra)
    return words


class Sglang:
    def __init__(self, arguments, log_path, variables):
        self._port, self._log_path = free_port(), log_path
        self._http = requests.Session()
        self._http.trust_env = False
        self._http.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        environment = {**os.environ, **VARIABLES, **variables}
        arguments = [*ON_CPU, "--port", str(self._port), *map(str, arguments)]
        self._process = start_process(sglang_on_cpu.serve, arguments, environment, log_path)

    def wait_until_ready(self):
        def is_up():
            with contextlib.suppress(requests.ConnectionError):
                return self._request("GET", "model_info").ok

        eventually(lambda: not self._process.is_alive() or is_up())
        if not self._process.is_alive():
            raise Refused(self.log())

    def log(self):
        return self._log_path.read_text()

    def call(self, route, method="POST", **body):
        response = self._request(method, route, json=body)
        assert response.ok, response.text
        return response

    def ask(self, prompt=0, length=PREFIX_TOKENS + 8, **options):
        tokens = [(prompt + 7 * place) % 251 for place in range(length)]
        sampling = {"temperature": 0, "max_new_tokens": 1, "ignore_eos": True}
        info = self.call(
            "generate", input_ids=tokens, sampling_params=sampling, return_logprob=True, **options
        ).json()["meta_info"]
        stored = (info.get("cached_tokens_details") or {}).get("storage") or 0
        return Answer(stored, [entry[0] for entry in info["output_token_logprobs"]])

    def flush(self):
        """SGLang refuses this until its backups are done."""
        eventually(lambda: self._request("POST", "flush_cache").ok)

    def ask_afresh(self, prompt=0, **options):
        """Leaves nothing in SGLang's own cache, so that a later hit can only be the storage's."""
        answer = self.ask(prompt, **options)
        self.flush()
        return answer

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._http.close()

    def _request(self, method, route, **options):
        url = f"http://127.0.0.1:{self._port}/{route}"
        return self._http.request(method, url, timeout=HANG_SECONDS, **options)
