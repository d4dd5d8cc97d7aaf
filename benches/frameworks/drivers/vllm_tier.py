"""A secondary tier of vLLM, as its scheduler uses it."""

import dataclasses
import itertools
import time
import uuid
from collections.abc import Mapping
from typing import Any

import numpy
from vllm.config import KVTransferConfig
from vllm.v1.kv_offload import config as offloading
from vllm.v1.kv_offload.base import LookupResult, ReqContext, ScheduleEndContext, make_offload_key
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm.v1.kv_offload.tiering import base as tiering
from vllm.v1.kv_offload.tiering import manager

from . import Model, Values, documented_json, hashes, leading

CHUNK_TOKENS = 16
# A prompt is stored as it is computed, 2048 tokens in a step.
STORE_JOB_CHUNKS = 128
STEP_SECONDS = 0.0005
# One in which no request came or went.
STEP = ScheduleEndContext(*[()] * len(ScheduleEndContext._fields))


def transfer_config() -> Any:
    return KVTransferConfig(**documented_json("vllm", "KV", "--kv-transfer-config"))


def tierio_tier(**settings: object) -> dict[str, Any]:
    (tier,) = transfer_config().kv_connector_extra_config["secondary_tiers"]
    return {**tier, **settings}


def make_config(kind: Any, **fields: object) -> Any:
    """Each release of vLLM is given the fields that it has."""
    known = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in fields.items() if name in known})


def make_job(number: int, request: Any, rows: Mapping[bytes, int], is_load: bool) -> Any:
    keys, chunk_ids = list(rows), numpy.array(list(rows.values()))
    if not hasattr(tiering.TransferJob, "materialize"):
        return tiering.TransferJob(number, keys, chunk_ids, is_load, request)
    memory = {"alloc_fn": lambda *_: (keys, chunk_ids)} if is_load else {"chunk_ids": chunk_ids}
    return manager.TieringTransferJob(number, request, keys, is_load, **memory)


class VllmTier:
    """With no engine around it, a tier of ours takes the model's name for its `model_id`."""

    def __init__(
        self,
        tier: Mapping[str, object],
        model: Model,
        count: int,
        layout: str = "NHD",
        window_chunks: int | None = None,
    ) -> None:
        self.count = count
        worker_bytes = CHUNK_TOKENS * model.token_bytes
        self.value_bytes = worker_bytes * model.ranks
        layers = tuple(f"layers.{number}" for number in range(model.layers))
        group = make_config(
            offloading.OffloadingGroupConfig,
            tokens_per_block=CHUNK_TOKENS,
            layer_names=layers,
            group_id=0,
            sliding_window_size_in_chunks=window_chunks,
        )
        if "module_path" in tier:
            tier = {"model_id": model.name, **tier}
        config = offloading.OffloadingConfig(
            groups=(group,),
            worker_kv_bytes_per_block=worker_bytes,
            enable_kv_cache_events=False,
            extra_config={
                **transfer_config().kv_connector_extra_config,
                "cpu_bytes_to_use": count * self.value_bytes,
                "secondary_tiers": [dict(tier)],
            },
            engine_id=uuid.uuid4().hex,
            model=offloading.OffloadingModelConfig(model.name, model.dtype),
            cache=offloading.OffloadingCacheConfig(CHUNK_TOKENS, blocks_per_chunk=1),
            parallel=make_config(
                offloading.OffloadingParallelConfig,
                rank=0,
                world_size=model.ranks,
                local_world_size=model.ranks,
                tp_size=model.ranks,
                pp_size=1,
                pcp_size=1,
                dcp_size=1,
                data_parallel_index=0,
                data_parallel_size=1,
                data_parallel_rank_local=None,
                is_parallelism_agnostic=False,
            ),
            kv_cache_layout=layout,
        )
        self.manager = OffloadingSpecFactory.create_spec(config).get_manager()
        (self.tier,) = self.manager.secondary_tiers
        self._numbers = itertools.count()

    def request(self, prompt: int) -> tuple[Any, list[bytes]]:
        request = ReqContext(f"request-{next(self._numbers)}")
        keys = [make_offload_key(digest, 0) for digest in hashes(prompt, self.count)]
        for chunks, key in enumerate(keys, 1):
            request._offload_key_positions[key] = chunks * CHUNK_TOKENS
        self.tier.on_new_request(request)
        return request, keys

    def job(self, request: Any, rows: Mapping[bytes, int], is_load: bool) -> Any:
        return make_job(next(self._numbers), request, rows, is_load)

    def write(self, values: Values) -> None:
        numpy.asarray(self.manager.primary_tier.get_kv_memoryview()).view("u1")[:] = values

    def read(self) -> Values:
        return numpy.array(self.manager.primary_tier.get_kv_memoryview()).view("u1")

    def store(self, prompt: int) -> None:
        request, keys = self.request(prompt)
        for start in range(0, self.count, STORE_JOB_CHUNKS):
            rows = dict(zip(keys[start : start + STORE_JOB_CHUNKS], itertools.count(start)))
            self.tier.submit_store(self.job(request, rows, is_load=False))
        self.tier.drain_jobs()
        self.tier.get_finished_jobs()

    def lookup(self, prompt: int) -> int:
        request, keys = self.request(prompt)
        while LookupResult.RETRY in (found := [self.tier.lookup(key, request) for key in keys]):
            self.tier.on_schedule_end(STEP)
            time.sleep(STEP_SECONDS)
        self.tier.on_request_finished(request)
        return leading([result is LookupResult.HIT for result in found])

    def load(self, prompt: int) -> int:
        request, keys = self.request(prompt)
        self.tier.submit_load(self.job(request, dict(zip(keys, itertools.count())), is_load=True))
        # Draining would cancel a load that has not begun.
        while not (results := list(self.tier.get_finished_jobs())):
            time.sleep(STEP_SECONDS)
        (result,) = results
        loaded = set(keys if result.success else result.successful_keys or ())
        return leading([key in loaded for key in keys])

    def close(self) -> None:
        self.manager.shutdown()
