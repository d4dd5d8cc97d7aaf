"""What the tests of real servers share: a small model, its variants, and the manual's blocks."""

import json
import random
import shutil
import sys

import tierio
import torch
from safetensors.torch import load_file, save_file
from serving import eventually

from benches.frameworks.drivers import documented_json

LMCACHE = [sys.executable, "-m", "lmcache.cli.main"]
# The model has no tokenizer.
FLAGS = ["--skip-tokenizer-init", "--return-tokens-as-token-ids", "--served-model-name=model"]
VOCABULARY, WIDTH, LAYERS = 512, 128, 2
# Of a prompt, these fill whole blocks of vLLM's and whole chunks of LMCache's.
PROMPT_TOKENS, CACHED_TOKENS = 600, 512


def prompt(number):
    return random.Random(number).choices(range(VOCABULARY), k=PROMPT_TOKENS)


PROMPT = prompt(0)


def save_model(folder):
    """Its weights are large, so that any other KV shows in its logits."""
    # Not at the top, since it reads the environment when it is imported.
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        initializer_range=0.1,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="400KB")
    return folder


def fine_tune(folder):
    """Changes one row of one weight, and neither the size nor the date of its file."""
    name = "model.layers.0.self_attn.v_proj.weight"
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard, copy = folder / index["weight_map"][name], folder / "copy"
    weights = load_file(shard)
    weights[name][5] *= -8
    save_file(weights, copy, {"format": "pt"})
    shutil.copystat(shard, copy)
    assert copy.stat().st_size == shard.stat().st_size
    copy.replace(shard)
    return folder


def save_lora(folder, seed):
    folder.mkdir(exist_ok=True)
    generator, rank = torch.Generator().manual_seed(seed), 8
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{side}.weight": (
            torch.randn(shape, generator=generator) / 4
        )
        for layer in range(LAYERS)
        for side, shape in (("A", (rank, WIDTH)), ("B", (WIDTH, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def tier_flags(heading="KV", **settings):
    """The manual's block, with less memory."""
    config = documented_json("vllm", heading, "--kv-transfer-config")
    extra = config["kv_connector_extra_config"]
    extra["cpu_bytes_to_use"] = 32 << 20
    extra["secondary_tiers"][0].update(settings)
    return ["--kv-transfer-config", json.dumps(config)]


def keys_in(namespace, node):
    return set(tierio.connect(node.cache_dir, start=False).kv(namespace).keys())


def miss_and_hit(namespace, count, vllm, node, tokens=PROMPT, **fields):
    """Requires a miss, waits for its `count` values, and gives vLLM's own prefix hit."""
    before = keys_in(namespace, node)
    assert vllm.complete(tokens, **fields).cached_tokens == 0
    eventually(lambda: len(keys_in(namespace, node) - before) == count)
    own_hit = vllm.complete(tokens, **fields)
    assert own_hit.cached_tokens == CACHED_TOKENS
    return own_hit
