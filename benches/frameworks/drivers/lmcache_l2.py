"""An L2 adapter of `lmcache server`, as its store and prefetch controllers use it."""

import argparse
import json
import select
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lmcache.cli.commands.bench.l2_adapter_bench.data import make_memory_objects
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters import config, create_l2_adapter
from lmcache.v1.platform import consume_fd

from . import Model, Values, documented_json, hashes, leading

CHUNK_TOKENS = 256
HANG_SECONDS = 90


def tierio_adapter(**settings: object) -> dict[str, Any]:
    adapter: dict[str, Any] = documented_json("lmcache", "The server", "--l2-adapter")
    adapter["adapter_params"].update(settings)
    return adapter


def _wait(event_fd: int, result: Callable[[], Any]) -> Any:
    while (outcome := result()) is None:
        if not select.select([event_fd], [], [], HANG_SECONDS)[0]:
            raise TimeoutError("the adapter did not complete a task")
        consume_fd(event_fd)
    return outcome


class LmcacheL2:
    def __init__(self, adapter: Mapping[str, object], model: Model, count: int) -> None:
        self.count, self.value_bytes = count, CHUNK_TOKENS * model.token_bytes
        self._model = model
        if isinstance(given := adapter.get("adapter_params"), dict):
            # As for an engine that does not label its requests.
            adapter = {**adapter, "adapter_params": {"model_id": model.name, **given}}
        parser = config.add_l2_adapters_args(argparse.ArgumentParser())
        arguments = parser.parse_args(["--l2-adapter", json.dumps(adapter)])
        (parsed,) = config.parse_args_to_l2_adapters_config(arguments).adapters
        self.adapter = create_l2_adapter(parsed)
        self._memory = torch.empty(count, self.value_bytes, dtype=torch.uint8)
        self._chunks = make_memory_objects(self._memory.view(-1), count, self.value_bytes, 0)
        self.last_store: Any = None

    def keys(self, prompt: int) -> list[Any]:
        model = self._model
        rank = ObjectKey.ComputeKVRank(model.ranks, model.rank, model.ranks, model.rank)
        return [ObjectKey(digest, model.name, rank) for digest in hashes(prompt, self.count)]

    def write(self, values: Values) -> None:
        self._memory.numpy()[:] = values

    def read(self) -> Values:
        values: Values = self._memory.numpy()
        return values

    def store(self, prompt: int) -> None:
        adapter = self.adapter
        task = adapter.submit_store_task(self.keys(prompt), self._chunks)
        self.last_store = _wait(
            adapter.get_store_event_fd(), lambda: adapter.pop_completed_store_tasks().get(task)
        )

    def lookup(self, prompt: int) -> int:
        adapter, keys = self.adapter, self.keys(prompt)
        task = adapter.submit_lookup_and_lock_task(keys, {})
        found = _wait(
            adapter.get_lookup_and_lock_event_fd(),
            lambda: adapter.query_lookup_and_lock_result(task),
        )
        adapter.submit_unlock(keys)
        return leading([found.test(index) for index in range(self.count)])

    def load(self, prompt: int) -> int:
        adapter = self.adapter
        task = adapter.submit_load_task(self.keys(prompt), self._chunks)
        loaded = _wait(adapter.get_load_event_fd(), lambda: adapter.query_load_result(task))
        return leading([loaded.test(index) for index in range(self.count)])

    def close(self) -> None:
        self.adapter.close()
