"""Lets an LMCache inside the engine run on a CPU, for which it has no way to reach the KV."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..drivers.lmcache_modules import in_engine

_BLOCK_TOKENS = 128
MockGPUConnector: Any = in_engine("gpu_connector.mock_gpu_connector").MockGPUConnector


class BlockCopies(MockGPUConnector):
    """A chunk holds whole blocks as they are, since the CPU's kernels interleave their tokens."""

    def batched_from_gpu(self, *chunks: Sequence[Any], **engine: Any) -> None:
        for held, cache, blocks in _layers(*chunks, **engine):
            held.copy_(cache[blocks].flatten())

    def batched_to_gpu(self, *chunks: Sequence[Any], **engine: Any) -> None:
        for held, cache, blocks in _layers(*chunks, **engine):
            cache[blocks] = held.view(len(blocks), *cache.shape[1:])


def _layers(
    chunks: Sequence[Any], starts: Sequence[int], ends: Sequence[int], **engine: Any
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    for chunk, start, end in zip(chunks, starts, ends, strict=True):
        blocks = engine["slot_mapping"][start:end:_BLOCK_TOKENS] // _BLOCK_TOKENS
        caches = engine["kvcaches"]
        for held, cache in zip(chunk.tensor.view(len(caches), -1), caches, strict=True):
            yield held, cache, blocks


def register() -> None:
    def create(_config: object, metadata: Any, *_arguments: object, **_keywords: object) -> object:
        return BlockCopies(metadata.kv_shape)

    in_engine("gpu_connector").CreateGPUConnector = create
