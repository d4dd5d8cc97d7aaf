"""`vllm serve` over HTTP, with the manual's blocks. Restored KV must equal vLLM's own hit."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import tierio
import torch
import transformers
from engines import (
    CACHED_TOKENS,
    PROMPT,
    fine_tune,
    keys_in,
    miss_and_hit,
    prompt,
    save_lora,
    tier_flags,
)
from mounting import Mounts
from pools import start_pool
from serving import HANG_SECONDS, SEED, eventually

from benches.bucket import bucket_environment, slow_bucket
from benches.frameworks.vllm_on_cpu.server import CPU_ENVIRONMENT, StartFailed

BLOCKS = 4
# It is read now, since a fixture clears the settings from the environment.
ROUNDS = int(os.environ.get("TIERIO_RESTART_ROUNDS", "10"))


keys = partial(keys_in, "vllm")
warm_up = partial(miss_and_hit, "vllm", BLOCKS)


def restored(vllm, tokens=PROMPT, **fields):
    vllm.forget()
    return vllm.complete(tokens, **fields)


def assert_is_as_transformers_computes(answer, folder):
    """What stands in for a GPU computes what transformers does."""
    logits = transformers.LlamaForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits
    for token, logprob in answer.logprobs[0].items():
        expected = logits[0, -1].float().log_softmax(0)[int(token.removeprefix("token_id:"))]
        assert logprob == pytest.approx(expected.item(), abs=0.1)


@pytest.fixture
def bucket(network, tiny_llama, tmp_path, monkeypatch):
    with slow_bucket(tmp_path) as bucket:
        for name, value in bucket_environment(bucket.url, tmp_path).items():
            if name.startswith("AWS_"):
                monkeypatch.setenv(name, value)
        yield bucket


def test_kv_outlasts_the_engine_and_the_node_at_any_mountpoint(serve, bucket, mounts, tiny_llama):
    node = mounts.server
    with serve(node, mounts.add("s3://models") / "llama", *tier_flags()) as vllm:
        own_hit = warm_up(vllm, node)
        warm_up(vllm, node, cache_salt="another tenant")
    assert_is_as_transformers_computes(own_hit, tiny_llama)

    mounts.restart_node()
    elsewhere = mounts.add("s3://models/llama")
    with serve(node, elsewhere, "--load-format=tierio", *tier_flags()) as vllm:
        assert vllm.complete(PROMPT) == own_hit
        assert node.stats()["kv"]["disk_hits"] == BLOCKS
    # The node knew the files' versions, so none was hashed.
    assert not (node.cache_dir / "digests").exists()

    fine_tune(tiny_llama)
    with serve(node, mounts.add("s3://models") / "llama", *tier_flags()) as vllm:
        assert warm_up(vllm, node) != own_hit


def test_crashes_and_upgrades_of_the_node_go_unnoticed(serve, bucket, mounts, tiny_llama):
    node, model = mounts.server, mounts.add("s3://models") / "llama"
    rng, has_answered, is_over = random.Random(SEED), threading.Event(), threading.Event()

    def disturb():
        """From before the engine reads its weights, and `ROUNDS` more times once it serves."""
        left = ROUNDS
        while left and not is_over.wait(rng.uniform(0.2, 0.6)):
            rng.choice([node.crash, node.crash, node.upgrade])()
            left -= has_answered.is_set()

    with ThreadPoolExecutor() as threads:
        disturbing = threads.submit(disturb)
        try:
            with serve(node, model, *tier_flags()) as vllm:
                answers = [vllm.complete(PROMPT)]
                own_hit = vllm.complete(PROMPT)
                has_answered.set()
                while not disturbing.done():
                    answers.append(restored(vllm))
                disturbing.result()
        finally:
            is_over.set()
    # A crash may lose values that were not flushed, and the engine then computes them again.
    hits = [answer for answer in answers if answer.cached_tokens == CACHED_TOKENS]
    assert hits and all(answer == own_hit for answer in hits)
    assert all(answer == answers[0] for answer in answers if answer.cached_tokens == 0)
    assert_is_as_transformers_computes(own_hit, tiny_llama)


def test_another_member_of_the_pool_hits(serve, mounts, new_server, tiny_llama, tmp_path):
    first, second = start_pool(new_server)
    with serve(first, tiny_llama, *tier_flags()) as vllm:
        own_hit = warm_up(vllm, first)
    # It has a copy of the weights, and sees it through a mount.
    theirs = Mounts(second)
    try:
        copy = theirs.add(shutil.copytree(tiny_llama, tmp_path / "copy"))
        with serve(second, copy, *tier_flags(), "--kv-cache-memory-bytes=99999999") as vllm:
            assert vllm.complete(PROMPT) == own_hit
    finally:
        theirs.detach()


def test_a_tenant_loads_its_weights_and_reuses_its_kv(serve, bucket, mounts):
    node, model = mounts.server, mounts.add("s3://models") / "llama"
    socket = node.add_tenant("team")
    as_tenant = {"TIERIO_SOCKET": str(socket), "TIERIO_CACHE_DIR": str(socket.with_name("own"))}
    with serve(node, model, "--load-format=tierio", *tier_flags(), **as_tenant) as vllm:
        assert vllm.complete(PROMPT).cached_tokens == 0
        eventually(lambda: node.stats()["tenants"][0]["keys"] == BLOCKS)
        own_hit = vllm.complete(PROMPT)
        node.upgrade()
        assert restored(vllm) == own_hit
    assert node.stats()["tenants"][0]["hits"] == BLOCKS and not keys(node)


def test_whatever_changes_the_bytes_misses(serve, server, tiny_llama):
    with serve(server, tiny_llama, *tier_flags()) as vllm:
        first = warm_up(vllm, server)
    for flags in (
        ["--hf-overrides", '{"rms_norm_eps": 0.01}'],
        ["--dtype=float16"],
        ["--kv-cache-dtype=fp8_e4m3"],
        ["--kv-cache-dtype=fp8_e5m2"],
        ["--quantization=int8_per_channel_weight_only"],
        ["--load-format=dummy"],
    ):
        with serve(server, tiny_llama, *tier_flags(), *flags) as vllm:
            warm_up(vllm, server)
    with serve(server, tiny_llama, *tier_flags(), VLLM_SSM_CONV_STATE_LAYOUT="DS") as vllm:
        warm_up(vllm, server)
    with serve(server, fine_tune(tiny_llama), *tier_flags()) as vllm:
        assert warm_up(vllm, server) != first


def test_a_revision_counts_by_its_files(serve, server, tiny_llama, tmp_path):
    snapshots = tmp_path / "hub/models--org--llama/snapshots"
    base, same, tuned = (shutil.copytree(tiny_llama, snapshots / (digit * 40)) for digit in "123")
    fine_tune(tuned)

    def at(snapshot):
        hub = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
        return serve(server, "org/llama", *tier_flags(), f"--revision={snapshot.name}", **hub)

    with at(base) as vllm:
        own_hit = warm_up(vllm, server)
    with at(same) as vllm:
        assert vllm.complete(PROMPT) == own_hit
    with at(tuned) as vllm:
        assert warm_up(vllm, server) != own_hit


def test_two_ranks_in_processes_of_their_own_hit(serve, server, tiny_llama):
    with serve(server, tiny_llama, *tier_flags(), "--tensor-parallel-size=2") as vllm:
        own_hit = warm_up(vllm, server)
    with serve(server, tiny_llama, *tier_flags(), "--tensor-parallel-size=2") as vllm:
        assert vllm.complete(PROMPT) == own_hit


def test_a_value_that_fails_to_load_is_computed_instead(serve, server, tiny_llama):
    kv = tierio.connect(server.cache_dir).kv("vllm")
    with serve(server, tiny_llama, *tier_flags()) as vllm:
        vllm.complete(PROMPT[:300])
        eventually(lambda: len(keys(server)) == 2)
        head = keys(server)
        vllm.complete(PROMPT)
        eventually(lambda: len(keys(server)) == BLOCKS)
        for key in keys(server) - head:
            kv.put(key, b"found by a lookup, and too short to load")
        assert restored(vllm).cached_tokens == CACHED_TOKENS // 2
        eventually(lambda: restored(vllm).cached_tokens == CACHED_TOKENS)


def test_no_earlier_kv_is_served_after_a_live_update(serve, server, tiny_llama, tmp_path):
    tuned = fine_tune(shutil.copytree(tiny_llama, tmp_path / "tuned"))
    update = {"method": "reload_weights", "kwargs": {"weights_path": str(tuned)}}
    with serve(server, tiny_llama, *tier_flags()) as vllm:
        earlier = warm_up(vllm, server)
        # This request is admitted with the earlier weights, and computed with the later ones.
        vllm.call("/pause?mode=keep&clear_cache=false", {})
        straddling = vllm.begin(prompt(1))
        vllm.call("/collective_rpc", update)
        vllm.call("/resume", {})
        assert b"[DONE]" in straddling.read()
        # Nobody has reset vLLM's own caches.
        later = warm_up(vllm, server)
        assert later != earlier
        assert restored(vllm) == later
    with serve(server, tiny_llama, *tier_flags()) as vllm:
        assert vllm.complete(prompt(1)).cached_tokens == 0
        assert vllm.complete(PROMPT) == earlier
        # On a GPU the weights are now gone.
        vllm.call("/sleep?level=2", {})
        vllm.call("/wake_up", {})
        assert vllm.complete(PROMPT).cached_tokens == 0


def test_a_lora_adapter_counts_by_its_content(serve, server, tiny_llama, tmp_path):
    lora = save_lora(tmp_path / "lora", seed=1)
    flags = [*tier_flags(), "--enable-lora", f"--lora-modules=tuned={lora}"]
    updates = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    again = {"lora_name": "tuned", "lora_path": str(lora), "load_inplace": True}
    with serve(server, tiny_llama, *flags, **updates) as vllm:
        base, first = warm_up(vllm, server), warm_up(vllm, server, model="tuned")
        save_lora(lora, seed=2)
        # A worker that had evicted the adapter would now read the new one.
        assert restored(vllm, model="tuned").cached_tokens == 0
        vllm.call("/v1/load_lora_adapter", again)
        second = warm_up(vllm, server, model="tuned")
        assert base != first != second != base
        save_lora(lora, seed=1)
        vllm.call("/v1/load_lora_adapter", again)
        assert warm_up(vllm, server, model="tuned") == first
    with serve(server, tiny_llama, *flags) as vllm:
        assert vllm.complete(PROMPT, model="tuned") == first
        assert vllm.complete(PROMPT) == base


def test_requests_go_on_while_the_node_is_killed(serve, mounts, tiny_llama):
    node, prompts = mounts.server, [prompt(number) for number in range(4)]
    with serve(node, mounts.add(tiny_llama), *tier_flags(start=False, timeout=2)) as vllm:
        own_hits = [warm_up(vllm, node, tokens) for tokens in prompts]
        cold = vllm.complete(PROMPT, cache_salt="cold")
        node.kv().flush()
        vllm.forget()
        node.freeze()
        with ThreadPoolExecutor() as threads:
            answers = threads.map(vllm.complete, prompts)
            node.stop()
            assert [answer.cached_tokens for answer in answers] == [0] * len(prompts)
        assert restored(vllm) == cold
        mounts.start_node()
        eventually(lambda: restored(vllm).cached_tokens)
        assert [restored(vllm, tokens) for tokens in prompts] == own_hits


def test_weights_that_cannot_be_known_need_a_model_id(serve, server, tiny_llama):
    without_ours = {"VLLM_PLUGINS": "vllm_on_cpu"}
    with (
        pytest.raises(StartFailed, match=r"VLLM_PLUGINS leaves out .* Set its model_id"),
        serve(server, tiny_llama, *tier_flags(), **without_ours),
    ):
        pass
    with serve(server, tiny_llama, *tier_flags(model_id="v1"), **without_ours) as vllm:
        own_hit = warm_up(vllm, server)
    with serve(server, tiny_llama, *tier_flags(model_id="v1"), **without_ours) as vllm:
        assert vllm.complete(PROMPT) == own_hit


def test_kv_that_another_connector_brings_needs_a_model_id(serve, server, tiny_llama):
    option, ours = tier_flags()
    both = [json.loads(ours), {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}]
    config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = {"connectors": both}
    with (
        pytest.raises(StartFailed, match="ExampleConnector brings KV from elsewhere"),
        serve(server, tiny_llama, option, json.dumps(config)),
    ):
        pass


def test_an_engine_in_a_trainers_process_shares_nothing_past_a_reset(network, server, tiny_llama):
    command = [sys.executable, Path(__file__).with_name("vllm_trainer.py"), tiny_llama]
    env = {**os.environ, **CPU_ENVIRONMENT, "VLLM_CACHE_ROOT": str(tiny_llama.parent)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run(command, env=env, check=True, timeout=3 * HANG_SECONDS)


def test_the_file_tier_tells_models_apart(serve, mounts, tiny_llama, tmp_path):
    files = mounts.add("kv://vllm")
    flags = tier_flags("KV as files", root_dir=str(files))
    with serve(mounts.server, tiny_llama, *flags) as vllm:
        assert vllm.complete(PROMPT).cached_tokens == 0
        eventually(lambda: len(list(files.rglob("*.bin"))) == BLOCKS)
        own_hit = vllm.complete(PROMPT)
    with serve(mounts.server, shutil.copytree(tiny_llama, tmp_path / "copy"), *flags) as vllm:
        assert vllm.complete(PROMPT) == own_hit
        vllm.call("/pause?mode=keep&clear_cache=false", {})
        straddling = vllm.begin(prompt(1))
        vllm.call("/collective_rpc", {"method": "reload_weights"})
        vllm.call("/resume", {})
        assert b"[DONE]" in straddling.read()
        assert vllm.complete(PROMPT).cached_tokens == 0
        eventually(lambda: len(list(files.rglob("*.bin"))) >= 2 * BLOCKS)
        assert restored(vllm).cached_tokens == CACHED_TOKENS
        assert len(list(files.rglob("*.bin"))) == 2 * BLOCKS
    with serve(mounts.server, fine_tune(tiny_llama), *flags) as vllm:
        assert vllm.complete(PROMPT).cached_tokens == 0
