"""A remote backend of LMCache, as the storage manager inside an engine uses it."""

import asyncio
import threading
from collections.abc import Mapping
from typing import Any

import numpy
import torch
import yaml
from lmcache.utils import CacheEngineKey

from . import Model, Values, documented, hashes, leading
from .lmcache_modules import in_engine

LMCacheEngineConfig = in_engine("config").LMCacheEngineConfig
LMCacheMetadata = in_engine("metadata").LMCacheMetadata
LocalCPUBackend = in_engine("storage_backend.local_cpu_backend").LocalCPUBackend
RemoteBackend = in_engine("storage_backend.remote_backend").RemoteBackend

CHUNK_TOKENS = 256


def tierio_plugin(**settings: object) -> dict[str, Any]:
    """With a `model_id`, as for an engine that does not label its requests."""
    plugin: dict[str, Any] = yaml.safe_load(documented("lmcache", "In the engine"))
    for name, value in {"model_id": "driven", **settings}.items():
        plugin["extra_config"][f"remote_storage_plugin.tierio.{name}"] = value
    return plugin


def metadata_of(model: Model, chunk_tokens: int = CHUNK_TOKENS) -> Any:
    return LMCacheMetadata(
        model_name=model.name,
        world_size=model.ranks,
        local_world_size=model.ranks,
        worker_id=model.rank,
        local_worker_id=model.rank,
        kv_dtype=getattr(torch, model.dtype),
        kv_shape=(model.layers, 2, chunk_tokens, model.heads, model.head_size),
        chunk_size=chunk_tokens,
    )


class LmcacheRemote:
    def __init__(self, plugin: Mapping[str, Any], model: Model, count: int) -> None:
        self.count, self.value_bytes = count, CHUNK_TOKENS * model.token_bytes
        self._model, self.metadata = model, metadata_of(model)
        config = LMCacheEngineConfig.from_defaults(
            **plugin, local_cpu=False, max_local_cpu_size=count * self.value_bytes / 2**30
        )
        self.memory = LocalCPUBackend(config, self.metadata, dst_device="cpu")
        self.loop = asyncio.new_event_loop()
        (name,) = config.remote_storage_plugins
        self.backend = RemoteBackend(config, self.metadata, self.loop, self.memory, "cpu", name)
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.chunks: list[Any] = []

    def keys(self, prompt: int) -> list[Any]:
        model, dtype = self._model, self.metadata.kv_dtype
        return [
            CacheEngineKey(model.name, model.ranks, model.rank, int.from_bytes(digest[:8]), dtype)
            for digest in hashes(prompt, self.count)
        ]

    def release(self) -> None:
        for chunk in self.chunks:
            chunk.ref_count_down()
        self.chunks = []

    def write(self, values: Values) -> None:
        self.release()
        for value in values:
            shapes, dtypes = self.metadata.get_shapes(), self.metadata.get_dtypes()
            self.chunks.append(self.memory.allocate(shapes, dtypes, busy_loop=False))
            numpy.asarray(self.chunks[-1].byte_array)[:] = value

    def read(self) -> Values:
        return numpy.stack([numpy.asarray(chunk.byte_array) for chunk in self.chunks])

    def store(self, prompt: int) -> None:
        done = threading.Semaphore(0)
        self.backend.batched_submit_put_task(
            self.keys(prompt), self.chunks, on_complete_callback=lambda _: done.release()
        )
        for _ in self.chunks:
            done.acquire()

    def lookup(self, prompt: int) -> int:
        return int(self.backend.batched_contains(self.keys(prompt)))

    def load(self, prompt: int) -> int:
        self.release()
        chunks = self.backend.batched_get_blocking(self.keys(prompt))
        self.chunks = [chunk for chunk in chunks if chunk is not None]
        return leading([chunk is not None for chunk in chunks])

    def close(self) -> None:
        self.release()
        self.backend.close()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        self.memory.close()
