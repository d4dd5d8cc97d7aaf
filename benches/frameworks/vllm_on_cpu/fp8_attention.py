"""KV in fp8 on a CPU without AVX-512, for which vLLM has no such kernels.

The cache holds real fp8 bytes. Each call widens the blocks that it uses for the usual kernel.
"""

from typing import Any

import torch
from vllm.v1.attention.backends import cpu_attn

FORMATS = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}

# The releases keep these in different modules.
operators = cpu_attn.ops
_choose_isa = cpu_attn._get_attn_isa
_schedule = operators.cpu_attn_get_scheduler_metadata
_store = operators.cpu_attn_reshape_and_cache
_attend = operators.cpu_attention_with_kv_cache


def register() -> None:
    cpu_attn._get_attn_isa = lambda *arguments: _choose_isa(*arguments[:3])
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = staticmethod(lambda _: True)
    operators.cpu_attn_get_scheduler_metadata = schedule
    operators.cpu_attn_reshape_and_cache = store
    operators.cpu_attention_with_kv_cache = attend


def schedule(kv_cache_dtype: str, **call: Any) -> Any:
    return _schedule(kv_cache_dtype="auto" if kv_cache_dtype in FORMATS else kv_cache_dtype, **call)


def store(*arguments: Any, kv_cache_dtype: str, **scales: float) -> None:
    if (fp8 := FORMATS.get(kv_cache_dtype)) is None:
        _store(*arguments, kv_cache_dtype=kv_cache_dtype, **scales)
        return
    key, value, *caches, slots, isa = arguments
    block_tokens = caches[0].shape[2]
    blocks, places = (slots // block_tokens).unique(return_inverse=True)
    widened = [cache[blocks].view(fp8).to(key.dtype) for cache in caches]
    _store(key, value, *widened, places * block_tokens + slots % block_tokens, isa)
    for cache, wide in zip(caches, widened, strict=True):
        cache[blocks] = wide.to(fp8).view(cache.dtype)


def attend(**call: Any) -> None:
    if (fp8 := FORMATS.get(call["kv_cache_dtype"])) is not None:
        blocks, places = call["block_table"].unique(return_inverse=True)
        for name in ("key_cache", "value_cache"):
            call[name] = call[name][blocks].view(fp8).to(call["query"].dtype)
        call.update(block_table=places.to(call["block_table"].dtype), kv_cache_dtype="auto")
    _attend(**call)
