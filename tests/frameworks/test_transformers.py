"""A real model's KV, through the transformers helper and through a whole LMCache engine."""

import copy
import gc
import os
import runpy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import real_model
import tierio
import torch
import transformers
from pools import start_pool
from serving import HANG_SECONDS, eventually
from tierio.transformers import PrefixCache

from benches.frameworks.drivers import documented

ROOT = Path(__file__).parents[2]
BLOCK = 32


def tiny_model(kind="Llama", seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if kind != "GPT2":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, **changes, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(length):
    return torch.randint(1, 99, (1, length), generator=torch.Generator().manual_seed(0))


def computed(model, input_ids):
    return model(input_ids, use_cache=True).cache


def cached_tokens(model, input_ids, **settings):
    return PrefixCache(model, **settings).restore(input_ids).get_seq_length()


@pytest.fixture
def kv(server):
    return tierio.connect(server.cache_dir, start=False).kv("transformers")


def test_logits_are_identical_after_a_restart_and_on_another_node(
    server, new_server, model_dir, tmp_path
):
    first, second = start_pool(new_server)
    command = [sys.executable, real_model.__file__, model_dir, tmp_path / "logits"]
    subprocess.run(
        [*command, server.cache_dir, first.cache_dir],
        env={**os.environ, "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}/sdk/python/tests"},
        check=True,
        timeout=3 * HANG_SECONDS,
    )
    expected, model = torch.load(tmp_path / "logits"), real_model.load(model_dir)
    server.kv().flush()
    server.stop()
    server.start()
    for node in (server, second):
        through_helper = PrefixCache(model, cache_dir=node.cache_dir).restore(real_model.PROMPT)
        through_lmcache = real_model.restore_from_lmcache(node.cache_dir)
        for cache in (through_helper, through_lmcache):
            assert cache.get_seq_length() == real_model.PREFIX_TOKENS
            assert torch.equal(real_model.logits_after(model, cache), expected)
    assert server.stats()["kv"]["disk_hits"] > 0


def test_the_example_reuses_its_prompt(server, model_dir, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--model", str(model_dir), "--lockers", "9"])
    outputs = []
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples/prefix_cache.py"))
        outputs.append(capsys.readouterr().out.splitlines())
    cold, warm = outputs
    assert cold[:-1] == warm[:-1]
    assert cold[-1].startswith("Reused 0 of") and warm[-1].startswith("Reused 64 of")


@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
def test_the_manuals_snippet_generates_as_the_model_alone(server, kind):
    model, input_ids = tiny_model(kind), prompt(3 * BLOCK - 4)
    expected = model.generate(input_ids, max_new_tokens=8)
    for _ in range(2):
        names = {"model": model, "input_ids": input_ids}
        exec(documented("frameworks", "transformers"), names)
        assert torch.equal(names["output"], expected)
        assert cached_tokens(model, expected) == 3 * BLOCK


def test_the_longest_prefix_is_restored_and_a_token_is_left(server):
    model, input_ids = tiny_model(), prompt(4 * BLOCK)
    prefixes, whole = PrefixCache(model), computed(model, input_ids)
    assert prefixes.store(input_ids[:, : BLOCK - 1], whole) == 0
    assert prefixes.store(input_ids[:, : BLOCK + 1], whole) == BLOCK
    assert prefixes.store(input_ids, whole) == 4 * BLOCK
    forked, shifted = input_ids.clone(), input_ids[:, BLOCK:]
    forked[0, 2 * BLOCK + 5] = 0
    longer = [*input_ids[0].tolist(), 1]
    for ids, blocks in [(longer, 4), (input_ids, 3), (forked, 2), (shifted, 0), ([], 0)]:
        cache = prefixes.restore(ids)
        assert cache.get_seq_length() == blocks * BLOCK
        for ours, theirs in zip(cache.layers if blocks else (), whole.layers, strict=False):
            assert torch.equal(ours.keys, theirs.keys[:, :, : blocks * BLOCK])
            assert torch.equal(ours.values, theirs.values[:, :, : blocks * BLOCK])


def test_other_weights_dtypes_and_configurations_miss(server):
    model, input_ids = tiny_model().to(torch.bfloat16), prompt(2 * BLOCK + 1)
    PrefixCache(model).store(input_ids, computed(model, input_ids))
    assert cached_tokens(copy.deepcopy(model), input_ids) == 2 * BLOCK
    for other in (
        tiny_model(seed=1).to(torch.bfloat16),
        copy.deepcopy(model).to(torch.float16),
        tiny_model(rms_norm_eps=0.1).to(torch.bfloat16),
    ):
        assert cached_tokens(other, input_ids) == 0
    assert cached_tokens(model, input_ids, block_tokens=16) == 0


def test_one_changed_value_of_any_weight_misses(server):
    model, input_ids = tiny_model(), prompt(BLOCK + 1)
    PrefixCache(model).store(input_ids, computed(model, input_ids))
    for name, _ in model.named_parameters():
        other = copy.deepcopy(model)
        other.get_parameter(name).data.view(-1)[-7] += 0.001
        assert cached_tokens(other, input_ids) == 0, name


@pytest.mark.parametrize(
    "update",
    [
        lambda weight: weight.data[7, 3].add_(0.001),
        lambda weight: weight.data.neg_(),
        lambda weight: weight.data.copy_(weight.data.roll(1, 0)),
        lambda weight: weight.data.copy_(weight.data.roll(2, 1)),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
    ids=["one value", "signs", "rows", "columns", "new memory"],
)
def test_a_live_update_is_seen_even_if_it_leaves_no_trace(server, update):
    model, input_ids = tiny_model(), prompt(BLOCK + 1)
    prefixes, weight = PrefixCache(model), model.model.embed_tokens.weight
    original, earlier, begun = weight.data.clone(), computed(model, input_ids), prefixes.restore([])
    model(input_ids, cache=begun)
    assert prefixes.store(input_ids, earlier) == BLOCK

    update(weight)
    cache = prefixes.restore(input_ids)
    assert cache.get_seq_length() == 0
    # These hold the KV of the earlier weights.
    assert prefixes.store(input_ids, earlier) == prefixes.store(input_ids, begun) == 0
    model(input_ids, cache=cache)
    assert prefixes.store(input_ids, cache) == BLOCK
    restored = PrefixCache(model).restore(input_ids)
    assert torch.equal(restored.layers[-1].keys, cache.layers[-1].keys[:, :, :BLOCK])

    weight.data.copy_(original)
    restored = prefixes.restore(input_ids)
    assert torch.equal(restored.layers[-1].keys, earlier.layers[-1].keys[:, :, :BLOCK])


def test_a_change_that_is_undone_before_the_store_is_seen(server):
    model, input_ids = tiny_model(), prompt(BLOCK + 1)
    layer, weight = model.model.layers[0].self_attn.k_proj, model.model.embed_tokens.weight
    layer.disable_adapters = False
    prefixes = PrefixCache(model)
    untouched, negated, switched = (copy.deepcopy(prefixes.restore(input_ids)) for _ in range(3))
    model(input_ids, cache=untouched)

    weight.data.neg_()
    model(input_ids, cache=negated)
    weight.data.neg_()

    model(input_ids[:, :5], cache=switched)
    layer.disable_adapters = True
    model(input_ids[:, 5:], cache=switched)
    layer.disable_adapters = False

    stored = [prefixes.store(input_ids, cache) for cache in (negated, switched, untouched)]
    assert stored == [0, 0, BLOCK]


@pytest.mark.parametrize(("kind", "changes"), [("GPT2", {}), ("Llama", {"attention_dropout": 0.1})])
def test_kv_from_dropout_or_autocast_is_not_given_to_the_plain_model(server, kind, changes):
    model, input_ids = tiny_model(kind, **changes), prompt(BLOCK + 1)
    prefixes = PrefixCache(model)

    def stored_tokens():
        cache = prefixes.restore(input_ids)
        model(input_ids[:, cache.get_seq_length() :], cache=cache)
        return prefixes.store(input_ids, cache)

    model.train()
    assert stored_tokens() == 0
    model.eval()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert stored_tokens() == BLOCK
    assert cached_tokens(model, input_ids) == 0
    assert stored_tokens() == BLOCK


def test_weights_in_buffers_and_the_choice_of_adapter_count(server):
    model, input_ids = tiny_model(), prompt(BLOCK + 1)
    layer = model.model.layers[0].self_attn.k_proj
    layer.register_buffer("qweight", torch.zeros(8, dtype=torch.int32))
    # As a LoRA layer of PEFT has them.
    layer.active_adapters, layer.disable_adapters, layer.scaling = ["a"], False, {"a": 1.0}
    PrefixCache(model).store(input_ids, computed(model, input_ids))
    for name, changed in [
        ("qweight", torch.ones(8, dtype=torch.int32)),
        ("active_adapters", ["b"]),
        ("disable_adapters", True),
        ("scaling", {"a": 0.5}),
    ]:
        before = getattr(layer, name)
        setattr(layer, name, changed)
        assert cached_tokens(model, input_ids) == 0, name
        setattr(layer, name, before)
    assert cached_tokens(model, input_ids) == BLOCK


def test_a_model_that_sees_images_is_cached_for_text_alone(server):
    def with_eyes(**changes):
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**sizes, intermediate_size=8),
            text_config=tiny_model(**changes).config,
            image_token_index=99,
        )
        return transformers.LlavaForConditionalGeneration(config).eval()

    model, input_ids = with_eyes(), prompt(BLOCK + 1)
    prefixes, cache = PrefixCache(model), computed(model, input_ids)
    assert prefixes.store(input_ids, cache) == BLOCK
    input_ids[0, 3] = 99
    for call in (lambda: prefixes.restore(input_ids), lambda: prefixes.store(input_ids, cache)):
        with pytest.raises(tierio.InvalidArgument, match="must be text"):
            call()
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(tierio.InvalidArgument, match="dynamic RoPE"):
        PrefixCache(with_eyes(rope_parameters=dynamic))


def test_one_that_is_dropped_stops_looking_for_its_node(new_server):
    before = set(threading.enumerate())
    prefixes = PrefixCache(tiny_model(), cache_dir=new_server().cache_dir, start=False)
    (prober,) = set(threading.enumerate()) - before
    del prefixes
    gc.collect()
    prober.join(HANG_SECONDS)
    assert not prober.is_alive()


def test_a_value_of_the_wrong_size_ends_the_prefix(kv):
    model, input_ids = tiny_model(), prompt(2 * BLOCK + 1)
    prefixes, cache = PrefixCache(model), computed(model, input_ids)
    prefixes.store(input_ids[:, :BLOCK], cache)
    (head,) = kv.keys()
    for change in (-1, 1):
        assert prefixes.store(input_ids, cache) == 2 * BLOCK
        (tail,) = set(kv.keys()) - {head}
        kv.put(tail, bytes(len(kv.get(tail)) + change))
        assert prefixes.restore(input_ids).get_seq_length() == BLOCK


def test_a_node_that_is_away_is_a_miss_until_it_is_back(server, kv):
    model, input_ids = tiny_model(), prompt(BLOCK + 1)
    prefixes, cache = PrefixCache(model, timeout=1), computed(model, input_ids)
    prefixes.store(input_ids, cache)
    kv.flush()
    for go_away, come_back in [
        (server.freeze, server.thaw),
        (server.stop, server.start),
    ]:
        go_away()
        assert prefixes.restore(input_ids).get_seq_length() == 0
        assert prefixes.store(input_ids, cache) == 0
        come_back()
        eventually(lambda: prefixes.restore(input_ids).get_seq_length() == BLOCK)


def test_what_cannot_be_cached_is_refused(server):
    model, batch = tiny_model(), prompt(BLOCK).repeat(2, 1)
    prefixes = PrefixCache(model)
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for call, message in [
        (lambda: prefixes.restore(batch), "one sequence"),
        (lambda: prefixes.store(batch[0], computed(model, batch)), "one sequence"),
        (lambda: PrefixCache(model, block_tokens=0), "block_tokens"),
        (lambda: PrefixCache(model, timeout=0), "timeout"),
        (lambda: PrefixCache(tiny_model("Mistral", sliding_window=8)), "full attention"),
        (lambda: PrefixCache(tiny_model(rope_parameters=dynamic)), "dynamic RoPE"),
    ]:
        with pytest.raises(tierio.InvalidArgument, match=message):
            call()


def test_importing_tierio_imports_no_framework():
    heavy = "{'lmcache', 'numpy', 'sglang', 'torch', 'transformers', 'vllm'}"
    check = f"import sys, tierio; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"
