"""As a program, stores a real model's KV on some nodes. As a module, restores it."""

import contextlib
import sys

import torch
from serving import eventually
from tierio.transformers import PrefixCache
from transformers import AutoModelForCausalLM, DynamicCache

from benches.frameworks.drivers import Model
from benches.frameworks.drivers.lmcache_modules import in_engine
from benches.frameworks.drivers.lmcache_remote import metadata_of, tierio_plugin

LMCacheEngineBuilder = in_engine("cache_engine").LMCacheEngineBuilder
LMCacheEngineConfig = in_engine("config").LMCacheEngineConfig
MockGPUConnector = in_engine("gpu_connector.mock_gpu_connector").MockGPUConnector

SMOL = Model("SmolLM2-135M", layers=30, heads=3, head_size=64, dtype="float32")
CHUNK_TOKENS = 32
PREFIX_TOKENS = 2 * CHUNK_TOKENS
PROMPT = torch.arange(1000, 1000 + PREFIX_TOKENS + 8)[None]
PREFIX = PROMPT[0, :PREFIX_TOKENS]


class HostConnector(MockGPUConnector):
    """Stands for the GPU with a tensor of [key or value, layer, token, head * dimension]."""

    def __init__(self, kv_shape, states):
        super().__init__(kv_shape)
        self.states = states

    def batched_from_gpu(self, memory_objs, starts, ends, **_):
        for chunk, start, end in zip(memory_objs, starts, ends, strict=True):
            chunk.tensor.copy_(self.states[:, :, start:end])

    def batched_to_gpu(self, memory_objs, starts, ends, **_):
        for chunk, start, end in zip(memory_objs, starts, ends, strict=True):
            self.states[:, :, start:end] = chunk.tensor


@contextlib.contextmanager
def lmcache_engine(cache_dir, states):
    config = LMCacheEngineConfig.from_defaults(
        **tierio_plugin(cache_dir=str(cache_dir)),
        chunk_size=CHUNK_TOKENS,
        local_cpu=False,
        max_local_cpu_size=0.05,
    )
    metadata = metadata_of(SMOL, CHUNK_TOKENS)
    connector = HostConnector(metadata.kv_shape, states)
    engine = LMCacheEngineBuilder.get_or_create("test", config, metadata, connector, None, None)
    try:
        engine.post_init()
        yield engine
    finally:
        LMCacheEngineBuilder.destroy("test")


def store_in_lmcache(cache_dir, cache):
    states = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers], dim=1)
    with lmcache_engine(cache_dir, states.transpose(2, 3).flatten(3)) as engine:
        engine.store(PREFIX)
        eventually(lambda: engine.lookup(PREFIX) == PREFIX_TOKENS)


def restore_from_lmcache(cache_dir):
    states = torch.zeros(2, SMOL.layers, PREFIX_TOKENS, SMOL.heads * SMOL.head_size)
    with lmcache_engine(cache_dir, states) as engine:
        assert engine.lookup(PREFIX) == PREFIX_TOKENS
        assert engine.retrieve(PREFIX).all()
    keys, values = states.unflatten(3, (SMOL.heads, -1)).transpose(2, 3)
    return DynamicCache(zip(keys[:, None], values[:, None], strict=True))


def load(model_dir):
    return AutoModelForCausalLM.from_pretrained(model_dir, dtype="float32").requires_grad_(False)


def logits_after(model, cache):
    return model(PROMPT[:, PREFIX_TOKENS:], cache=cache).logits


def main(model_dir, logits_path, *cache_dirs):
    model = load(model_dir)
    cache = model(PREFIX[None], use_cache=True).cache
    for cache_dir in cache_dirs:
        assert PrefixCache(model, cache_dir=cache_dir).store(PROMPT, cache) == PREFIX_TOKENS
        store_in_lmcache(cache_dir, cache)
    torch.save(logits_after(model, cache), logits_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
