"""What a real SGLang server is handed, with the commands of the manual."""

import contextlib
import itertools
import json
import shutil

import pytest
import sglang_on_cpu
from serving import HANG_SECONDS
from sglang_models import TUNED, WIDTH, serialized, write_adapter, write_model
from sglang_server import (
    PAGE_TOKENS,
    PAGES,
    PREFIX_TOKENS,
    Refused,
    Sglang,
    manual_arguments,
    start_process,
)

from benches.frameworks.drivers.sglang_storage import tierio_backend
from benches.isolation import free_port


@pytest.fixture
def launch(network, server, tmp_path):
    """Starts a server, and ends the one before it."""
    logs = (tmp_path / f"sglang-{number}.log" for number in itertools.count())

    def start(model, *flags, heading="KV", extra=(), variables=(), **settings):
        running.close()
        arguments = [*manual_arguments(heading, model, dict(extra), settings), *flags]
        sglang = Sglang(arguments, next(logs), dict(variables))
        running.callback(lambda: print(sglang.log()))
        running.callback(sglang.close)
        sglang.wait_until_ready()
        return sglang

    with contextlib.ExitStack() as running:
        yield start


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def tuned(tmp_path):
    return write_model(tmp_path / "tuned", tune=1)


def is_same(one, other):
    """A prompt that is computed in one piece has its sums in another order than after a hit."""
    return one.output == pytest.approx(other.output, abs=0.005)


def assert_misses(sglang, prompt=0, **options):
    answer = sglang.ask_afresh(prompt, **options)
    assert answer.stored_tokens == 0
    return answer


def assert_hits(sglang, computed, prompt=0, **options):
    answer = sglang.ask_afresh(prompt, **options)
    assert answer.stored_tokens == PREFIX_TOKENS
    assert is_same(answer, computed)


def test_weights_are_known_by_their_content(launch, model, mounts, tmp_path):
    sglang = launch(model)
    computed = assert_misses(sglang)
    for options in [{"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]:
        assert_hits(sglang, assert_misses(sglang, **options), **options)

    mounted = mounts.add(shutil.copytree(model, tmp_path / "copy"))
    assert_hits(launch(mounted, "--served-model-name", "other"), computed)

    write_model(model, tune=1)
    assert not is_same(assert_misses(launch(model)), computed)


def test_random_weights_hit_only_in_their_own_engine(launch, model):
    for _ in range(2):
        sglang = launch(model, "--load-format", "dummy")
        assert_hits(sglang, assert_misses(sglang))


def test_a_draft_models_weights_count(launch, model, tuned):
    def launch_with_draft():
        return launch(
            model,
            *("--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", tuned),
            *("--speculative-num-steps", 1, "--speculative-num-draft-tokens", 2),
            *("--speculative-eagle-topk", 1),
        )

    computed = assert_misses(launch_with_draft())
    assert_hits(launch_with_draft(), computed)
    write_model(tuned, tune=2)
    assert_misses(launch_with_draft())


def test_two_ranks_hit_after_a_restart(launch, model, server):
    computed = assert_misses(launch(model, "--tp-size", 2))
    assert server.stats()["kv"]["keys"] == 2 * PAGES
    assert_hits(launch(model, "--tp-size", 2), computed)


def test_adapters_are_known_by_their_content(launch, model, tmp_path):
    def launch_with(adapter):
        return launch(model, "--lora-backend", "torch_native", "--lora-paths", f"style={adapter}")

    adapter = write_adapter(tmp_path / "adapter", seed=1)
    sglang = launch_with(adapter)
    base, styled = assert_misses(sglang), assert_misses(sglang, lora_path="style")
    assert not is_same(base, styled)

    sglang = launch_with(write_adapter(adapter, seed=2))
    assert_hits(sglang, base)
    assert_misses(sglang, lora_path="style")
    for name, alpha in [("moved", 8), ("stronger", 16)]:
        folder = write_adapter(tmp_path / name, seed=1, alpha=alpha)
        sglang.call("load_lora_adapter", lora_name=name, lora_path=str(folder))
    assert_hits(sglang, styled, lora_path="moved")
    assert_misses(sglang, lora_path="stronger")


def update_from_disk(sglang, folder, **options):
    sglang.call("update_weights_from_disk", model_path=str(folder), **options)


def update_from_tensor(sglang, tune):
    sglang.call("begin_weight_update")
    sglang.call("update_weights_from_tensor", serialized_named_tensors=[serialized(tune)])
    sglang.call("end_weight_update")


def update_from_trainer(sglang, tune):
    port = free_port()
    trainer = start_process(sglang_on_cpu.broadcast, port, tune)
    try:
        peer = {"master_address": "127.0.0.1", "master_port": port, "backend": "gloo"}
        sglang.call("init_weights_update_group", **peer, rank_offset=1, world_size=2)
        sglang.call("begin_weight_update")
        tensor = {"names": [TUNED], "dtypes": ["float32"], "shapes": [[WIDTH, WIDTH]]}
        sglang.call("update_weights_from_distributed", **tensor)
        sglang.call("end_weight_update")
    finally:
        trainer.kill()
        trainer.join()


def write_directly(sglang):
    """As a transport does that writes into the engine's memory, of which SGLang sees only this."""
    sglang.call("begin_weight_update")
    sglang.call("end_weight_update")
    sglang.flush()


def fail_to_update_by_ipc(sglang):
    """The checkpoint engine needs a GPU, but an update that fails may have changed some weights."""
    with pytest.raises(AssertionError, match="checkpoint"):
        sglang.call("update_weights_from_ipc", zmq_handles={})
    sglang.flush()


def release_and_resume(sglang):
    sglang.call("release_memory_occupation")
    sglang.call("resume_memory_occupation")
    sglang.flush()


def scramble(sglang):
    sglang.call("weights_checker", action="reset_tensors")
    sglang.flush()


def test_no_kv_crosses_a_live_update(launch, model, tuned):
    sglang = launch(model)
    original = assert_misses(sglang)
    for update in [
        lambda: update_from_disk(sglang, tuned),
        lambda: update_from_tensor(sglang, tune=2),
        lambda: update_from_trainer(sglang, tune=3),
        lambda: write_directly(sglang),
        lambda: fail_to_update_by_ipc(sglang),
        lambda: release_and_resume(sglang),
        lambda: scramble(sglang),
    ]:
        update()
        assert_hits(sglang, assert_misses(sglang))
        assert_misses(sglang, prompt=1)

    sglang = launch(model)
    assert_hits(sglang, original)
    assert_misses(sglang, prompt=1)


@pytest.mark.parametrize("heading", ["KV", "KV as files"])
def test_an_update_without_a_flush_misses_until_there_is_one(launch, model, tuned, mounts, heading):
    def launch_with(weights):
        return launch(weights, heading=heading, extra=extra, **settings)

    extra = {"file_storage_path": str(mounts.add("kv://sglang"))} if "files" in heading else {}
    settings = {"cache_dir": str(mounts.server.cache_dir), "timeout": HANG_SECONDS}
    sglang = launch_with(model)
    original = assert_misses(sglang)
    # The backups of these are still in flight, or queued, when the weights change.
    mounts.server.freeze()
    for prompt in (2, 3):
        sglang.ask(prompt, length=3 * PAGE_TOKENS)
    update_from_disk(sglang, tuned, flush_cache=False)
    mounts.server.thaw()
    assert sglang.ask().stored_tokens == 0
    # SGLang computes this one on top of the pages that it has kept from the earlier weights.
    mixed = sglang.ask(prompt=3)
    assert "misses until SGLang's cache is flushed" in sglang.log()
    sglang.flush()
    clean = assert_misses(sglang, prompt=3)
    assert not is_same(clean, mixed)
    assert_hits(sglang, clean, prompt=3)

    sglang = launch_with(model.rename(model.with_name("moved")))
    assert_hits(sglang, original)
    assert_misses(sglang, prompt=3)
    if extra:
        assert_misses(launch_with(write_model(model.with_name("moved"), tune=1)))


def test_unseen_weights_need_a_model_id(launch, model, tuned):
    without_plugin = {"SGLANG_PLUGINS": "none"}
    with pytest.raises(Refused, match="did not see SGLang load them. Set its model_id"):
        launch(model, variables=without_plugin)
    computed = assert_misses(launch(model, variables=without_plugin, model_id="v1"))

    # A backend that is attached to a running server has not seen the load either.
    sglang = launch(model, heading=None)
    assert "tierio.sglang" not in sglang.log()
    name, extra = tierio_backend(model_id="v1")
    sglang.call(
        "hicache/storage-backend",
        "PUT",
        hicache_storage_backend=name,
        hicache_storage_backend_extra_config_json=json.dumps(extra),
    )
    assert_misses(sglang)
    assert_hits(sglang, computed)
    update_from_disk(sglang, tuned)
    assert_misses(sglang)
