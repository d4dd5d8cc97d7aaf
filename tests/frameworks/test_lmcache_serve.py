"""`vllm serve` with KV in LMCache, as a server and in the engine, and tierio behind that."""

import base64
import contextlib
import io
import json
import os
import shutil
import socket
import subprocess
from functools import partial

import pytest
import torch
from engines import (
    LMCACHE,
    PROMPT,
    PROMPT_TOKENS,
    WIDTH,
    fine_tune,
    keys_in,
    miss_and_hit,
    prompt,
    save_lora,
)
from serving import eventually

from benches.frameworks.drivers import documented, documented_command, documented_json
from benches.frameworks.drivers.lmcache_l2 import tierio_adapter

CHUNKS = 2
PORT = 5555


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


@contextlib.contextmanager
def lmcache_server(node):
    command = [*LMCACHE, *documented_command("lmcache", "The server")[1:]]
    # On a CPU the engine copies the KV itself.
    command += ["--l1-size-gb=0.1", "--supported-transfer-mode=auto"]
    # A node that it started would outlast the test.
    command[command.index("--l2-adapter") + 1] = json.dumps(tierio_adapter(start=False))
    env = {**os.environ, "TIERIO_CACHE_DIR": str(node.cache_dir)}
    with subprocess.Popen(command, env=env) as process:
        try:
            eventually(lambda: is_listening() or process.poll() is not None)
            assert process.poll() is None
            yield
        finally:
            process.kill()


@pytest.fixture(params=["The server", "In the engine"])
def serve_with_lmcache(request, serve, tmp_path):
    config = json.dumps(documented_json("lmcache", request.param, "--kv-transfer-config", 1))
    settings = tmp_path / "lmcache.yaml"
    more = "  remote_storage_plugin.tierio.start: false\nmax_local_cpu_size: 0.1\n"
    settings.write_text(documented("lmcache", "In the engine") + more)

    @contextlib.contextmanager
    def both(node, model, *flags):
        is_apart = request.param == "The server"
        env = {} if is_apart else {"LMCACHE_CONFIG_FILE": str(settings)}
        with (
            lmcache_server(node) if is_apart else contextlib.nullcontext(),
            serve(node, model, "--kv-transfer-config", config, *flags, **env) as vllm,
        ):
            yield vllm

    return both


def embeddings(seed):
    saved, generator = io.BytesIO(), torch.Generator().manual_seed(seed)
    torch.save(torch.randn(PROMPT_TOKENS, WIDTH, generator=generator).bfloat16(), saved)
    return base64.b64encode(saved.getvalue()).decode()


keys = partial(keys_in, "lmcache")
warm_up = partial(miss_and_hit, "lmcache", CHUNKS)


def test_kv_outlasts_all_and_is_only_its_own_models(
    serve_with_lmcache, mounts, tiny_llama, tmp_path
):
    node, lora = mounts.server, save_lora(tmp_path / "lora", seed=1)
    flags = ["--enable-lora", f"--lora-modules=tuned={lora}"]
    tuned = fine_tune(shutil.copytree(tiny_llama, tmp_path / "tuned"))
    with serve_with_lmcache(node, tiny_llama, *flags) as vllm:
        base, adapted = warm_up(vllm, node), warm_up(vllm, node, model="tuned")
        assert base != adapted
        warm_up(vllm, node, cache_salt="another tenant")
        # This request is admitted with the earlier weights, and computed with the later ones.
        vllm.call("/pause?mode=keep&clear_cache=false", {})
        straddling, before = vllm.begin(prompt(1)), keys(node)
        update = {"method": "reload_weights", "kwargs": {"weights_path": str(tuned)}}
        vllm.call("/collective_rpc", update)
        vllm.call("/resume", {})
        assert b"[DONE]" in straddling.read()
        assert warm_up(vllm, node) != base
        assert len(keys(node) - before) == CHUNKS

    mounts.restart_node()
    with serve_with_lmcache(node, mounts.add(tiny_llama), *flags) as vllm:
        assert vllm.complete(PROMPT) == base
        assert vllm.complete(PROMPT, model="tuned") == adapted
        assert vllm.complete(prompt(1)).cached_tokens == 0

    with serve_with_lmcache(node, fine_tune(tiny_llama), *flags) as vllm:
        assert warm_up(vllm, node) != base
        node.stop()
        assert vllm.complete(prompt(2)).cached_tokens == 0


@pytest.mark.parametrize("serve_with_lmcache", ["The server"], indirect=True)
def test_prompts_of_embeddings_miss(serve_with_lmcache, server, tiny_llama):
    with serve_with_lmcache(server, tiny_llama, "--enable-prompt-embeds") as vllm:
        for seed in range(3):
            assert vllm.complete(None, prompt_embeds=embeddings(seed)).cached_tokens == 0
        warm_up(vllm, server)
        assert len(keys(server)) == CHUNKS
