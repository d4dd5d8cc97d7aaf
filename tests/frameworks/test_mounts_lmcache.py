"""LMCache's own `fs` backends on a kv:// mount."""

import asyncio
import contextlib
import json
import subprocess

import pytest
import torch
from engines import LMCACHE
from lmcache.utils import CacheEngineKey
from lmcache.v1.memory_management import MemoryFormat
from serving import HANG_SECONDS

from benches.frameworks.drivers.lmcache_modules import in_engine

LMCacheEngineConfig = in_engine("config").LMCacheEngineConfig
LMCacheMetadata = in_engine("metadata").LMCacheMetadata
CreateConnector = in_engine("storage_backend.connector").CreateConnector
LocalCPUBackend = in_engine("storage_backend.local_cpu_backend").LocalCPUBackend

MODEL, DTYPE, CHUNKS = "org/model", torch.bfloat16, 16
# Layers, K and V, tokens, heads and the size of a head: 2 MiB.
KV_SHAPE = (8, 2, 256, 4, 64)
HOW_IT_WRITES = {
    "buffered": {},
    "direct": {"save_chunk_meta": False, "fs_connector_use_odirect": True},
}


def key(number):
    return CacheEngineKey(MODEL, 1, 0, number, DTYPE)


def chunk(number):
    layers, _, tokens, heads, head_size = KV_SHAPE
    generator = torch.Generator().manual_seed(number)
    return torch.rand(2, layers, tokens, heads * head_size, generator=generator).to(DTYPE)


class Backend:
    def __init__(self, loop, directory, extra_config):
        config = LMCacheEngineConfig.from_defaults(
            remote_url=f"fs://localhost:0{directory}",
            max_local_cpu_size=0.25,
            extra_config=extra_config,
        )
        metadata = LMCacheMetadata(MODEL, 1, 1, 0, 0, DTYPE, KV_SHAPE)
        self.memory = LocalCPUBackend(config, metadata)
        self.connector = CreateConnector(config.remote_url, loop, self.memory, config, metadata)

    async def put(self, number):
        value = chunk(number)
        buffer = self.memory.allocate(value.shape, DTYPE, MemoryFormat.KV_2LTD)
        buffer.tensor.copy_(value)
        await self.connector.put(key(number), buffer)

    async def hits(self, number):
        """A hit with other bytes than were put fails the test."""
        buffer = await self.connector.get(key(number))
        if buffer is None:
            return False
        assert torch.equal(buffer.tensor, chunk(number))
        buffer.ref_count_down()
        return True


def for_all_chunks(call):
    return asyncio.gather(*map(call, range(CHUNKS)))


@pytest.fixture(params=HOW_IT_WRITES)
def runner_and_backend(request, mounts):
    with asyncio.Runner() as runner:
        directory = mounts.add("kv://lmcache")
        backend = Backend(runner.get_loop(), directory, HOW_IT_WRITES[request.param])
        yield runner, backend
        backend.memory.close()


def test_chunks_outlast_the_node(mounts, runner_and_backend):
    runner, backend = runner_and_backend

    async def scenario():
        assert not any(await for_all_chunks(backend.hits))
        await for_all_chunks(backend.put)
        assert all(await for_all_chunks(backend.hits))
        assert mounts.server.stats()["kv"]["keys"] == CHUNKS

        mounts.restart_node()
        assert all(await for_all_chunks(backend.hits))

        mounts.flush_and_kill_node()
        assert not any(await for_all_chunks(backend.hits))
        mounts.start_node()
        assert len(await backend.connector.list()) == CHUNKS
        assert all(await for_all_chunks(backend.hits))

    runner.run(scenario())


def test_writers_of_one_chunk_leave_it_whole(mounts, runner_and_backend):
    runner, backend = runner_and_backend

    async def put_and_get(number):
        # All use one temporary name, so on any file system some find it renamed already.
        with contextlib.suppress(FileNotFoundError):
            await backend.put(number)
        await backend.hits(number)

    async def scenario():
        for number in range(CHUNKS):
            await asyncio.gather(*(put_and_get(number) for _ in range(4)))
        assert all(await for_all_chunks(backend.hits))
        assert mounts.server.stats()["kv"]["keys"] == CHUNKS

    runner.run(scenario())


@pytest.mark.parametrize("adapter", ["fs", "fs_native"])
def test_the_server_s_adapter_passes_lmcache_s_own_check(mounts, adapter):
    config = {"type": adapter, "base_path": str(mounts.add("kv://lmcache"))}
    command = [*LMCACHE, "bench", "l2", "--no-skip-verify"]
    command += ["--l2-adapter", json.dumps(config), "--num-keys", "8", "--in-flight", "4"]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=HANG_SECONDS)
    assert result.returncode == 0 and "All 32 keys data verified" in result.stdout, result.stdout
    assert mounts.server.stats()["kv"]["keys"] >= 32
