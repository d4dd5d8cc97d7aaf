"""A storage backend of SGLang, as its cache controller uses it."""

import json
import threading
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, HiCacheStorageConfig
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost
from sglang.srt.mem_cache.storage import StorageBackendFactory

from . import Model, Values, documented_command, documented_json, hashes

Backend = tuple[str, Mapping[str, object]]


def tierio_backend(heading: str = "KV", **settings: object) -> Backend:
    extra = documented_json("sglang", heading, "--hicache-storage-backend-extra-config")
    extra.setdefault("tierio", {}).update(settings)
    words = documented_command("sglang", heading)
    return words[words.index("--hicache-storage-backend") + 1], extra


def host_pool(model: Model, pages: int, page_tokens: int, layout: str, is_mla: bool = False) -> Any:
    on_device = {
        "size": page_tokens,
        "page_size": page_tokens,
        "dtype": getattr(torch, model.dtype),
        "layer_num": model.layers,
        "device": "cpu",
        "enable_memory_saver": False,
    }
    on_host = {
        "host_to_device_ratio": 1,
        "host_size": 0,
        "page_size": page_tokens,
        "layout": layout,
        "pin_memory": False,
        "device_capacity_tokens": page_tokens,
        "start_layer": 0,
        "end_layer": model.layers,
        "host_token_capacity": pages * page_tokens,
    }
    if is_mla:
        device = MLATokenToKVPool(kv_lora_rank=512, qk_rope_head_dim=64, **on_device)
        buffers = device.get_device_pool_infos()[0].buffer_info
        return MLATokenToKVPoolHost(buffers, target_layer_num=model.layers, **on_host)
    device = MHATokenToKVPool(head_num=model.heads, head_dim=model.head_size, **on_device)
    return MHATokenToKVPoolHost(device.get_device_pool_infos()[0].buffer_info, **on_host)


def storage_config(
    model: Model, extra: Mapping[str, Any], layout: str = "page_first", is_mla: bool = False
) -> Any:
    if "tierio" in extra:
        # No weights are loaded here, so the model's name has to stand for them.
        extra = {**extra, "tierio": {"model_id": model.name, **extra["tierio"]}}
    return HiCacheStorageConfig(
        tp_rank=model.rank,
        tp_size=model.ranks,
        pp_rank=0,
        pp_size=1,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=is_mla,
        enable_storage_metrics=False,
        is_page_first_layout=layout == "page_first",
        model_name=model.name,
        extra_config=dict(extra),
    )


def write_pages(pool: Any, values: Values) -> None:
    dtype = pool.get_dummy_flat_data_page().dtype
    for page, value in enumerate(values):
        pool.set_from_flat_data_page(page * pool.page_size, torch.from_numpy(value).view(dtype))


def read_pages(pool: Any, count: int) -> Values:
    pages = [pool.get_data_page(page * pool.page_size) for page in range(count)]
    values: Values = torch.stack(pages).view(torch.uint8).numpy()
    return values


class SglangStorage:
    def __init__(
        self,
        backend: Backend,
        model: Model,
        count: int,
        page_tokens: int = 64,
        layout: str = "page_first",
        is_mla: bool = False,
    ) -> None:
        self.pool = host_pool(model, count, page_tokens, layout, is_mla)
        self.count, self.value_bytes = count, page_tokens * self.pool.size_per_token
        name, extra = backend
        parsed = HybridCacheController.parse_storage_backend_extra_config(json.dumps(extra))
        extra, self._passes_prefix = parsed[0], parsed[-1]
        config = storage_config(model, extra, layout, is_mla)
        self.backend = StorageBackendFactory.create_backend(name, config, self.pool)
        self.backend.register_mem_pool_host(self.pool)
        self.backend.on_host_pools_registered()
        # Its constructor needs a device and a process group, but its page transfers do not.
        controller = self._controller = object.__new__(HiCacheController)
        controller.storage_backend, controller.storage_host_pool = self.backend, self.pool
        controller.page_size, controller.storage_stop_event = page_tokens, threading.Event()
        if extra.get("interface_v1"):
            controller.page_get_func = controller._page_get_zero_copy
            controller.page_set_func = controller._page_set_zero_copy
        else:
            controller.page_get_func = controller._generic_page_get
            controller.page_set_func = controller._generic_page_set
        self.slots = torch.arange(count * page_tokens)

    def keys(self, prompt: int) -> list[str]:
        return [digest.hex() for digest in hashes(prompt, self.count)]

    def write(self, values: Values) -> None:
        write_pages(self.pool, values)

    def read(self) -> Values:
        return read_pages(self.pool, self.count)

    def store(self, prompt: int) -> None:
        self._controller._page_backup(
            SimpleNamespace(
                hash_value=self.keys(prompt),
                host_indices=self.slots,
                prefix_keys=[] if self._passes_prefix else None,
                completed_tokens=0,
            )
        )

    def lookup(self, prompt: int) -> int:
        keys, found = self.keys(prompt), 0
        for start in range(0, self.count, STORAGE_BATCH_SIZE):
            if found == start:
                found += self.backend.batch_exists(keys[start : start + STORAGE_BATCH_SIZE])
        return found

    def load(self, prompt: int) -> int:
        keys, loaded = self.keys(prompt), 0
        operation = SimpleNamespace(request_id=prompt, is_terminated=lambda: False)
        for batch, slots in enumerate(self.slots.split(STORAGE_BATCH_SIZE * self.pool.page_size)):
            if loaded == batch * STORAGE_BATCH_SIZE:
                batch_keys = keys[loaded : loaded + STORAGE_BATCH_SIZE]
                loaded += self._controller.page_get_func(operation, batch_keys, slots)
        return loaded

    def close(self) -> None:
        if hasattr(self.backend, "close"):
            self.backend.close()
