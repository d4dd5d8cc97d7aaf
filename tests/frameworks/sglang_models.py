"""Tiny Llama checkpoints and LoRA adapters, whose output depends on all of their KV."""

import base64
import json
import pickle

import torch
from safetensors.torch import save_file

WIDTH, LAYERS, VOCABULARY = 128, 2, 256
# A fine-tune differs from its base in one row of this.
TUNED = "model.layers.0.self_attn.v_proj.weight"


def tensors(tune=0):
    generator = torch.Generator().manual_seed(0)
    shapes = {name: (VOCABULARY, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
        shapes |= {f"{layer}.mlp.{part}_proj": (WIDTH, WIDTH) for part in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    made = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
    made |= {name: torch.ones(WIDTH) for name in norms}
    weights = {f"{name}.weight": tensor for name, tensor in made.items()}
    weights[TUNED][3] += tune
    return weights


def serialized(tune):
    """The tuned tensor, as a request to update the weights carries it."""
    return base64.b64encode(pickle.dumps([(TUNED, tensors(tune)[TUNED])])).decode()


def write_model(folder, tune=0):
    folder.mkdir(exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float16",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors(tune), folder / "model.safetensors")
    return folder


def write_adapter(folder, seed, alpha=8):
    folder.mkdir(exist_ok=True)
    generator, rank = torch.Generator().manual_seed(seed), 8
    modules = ["q_proj", "k_proj", "v_proj"]
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight": (
            torch.randn(shape, generator=generator) / 8
        )
        for layer in range(LAYERS)
        for module in modules
        for half, shape in (("A", (rank, WIDTH)), ("B", (WIDTH, rank)))
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return folder
