"""The in-process connector, made by LMCache's own factory from the manual's configuration."""

import asyncio

import numpy
import pytest
import torch
from adapter_contract import (
    COUNT,
    SMALL,
    AdapterContract,
    ChainContract,
    assert_loads,
    assert_misses,
    key_of,
    store,
)
from lmcache.v1.exceptions import IrrecoverableException
from lmcache.v1.memory_management import MemoryFormat
from serving import HANG_SECONDS, eventually

from benches.frameworks.drivers.lmcache_modules import in_engine
from benches.frameworks.drivers.lmcache_remote import LmcacheRemote, tierio_plugin

RemoteBackendHealthCheck = in_engine(
    "health_monitor.checks.remote_backend_check"
).RemoteBackendHealthCheck


def begin(driver, call):
    return asyncio.run_coroutine_threadsafe(call, driver.loop)


def run(driver, call):
    return begin(driver, call).result(HANG_SECONDS)


def has_all_memory_free(driver):
    shapes, dtypes = driver.metadata.get_shapes(), driver.metadata.get_dtypes()
    chunks = [driver.memory.allocate(shapes, dtypes, busy_loop=False) for _ in range(driver.count)]
    for chunk in filter(None, chunks):
        chunk.ref_count_down()
    return None not in chunks


class TestRemoteConnector(AdapterContract, ChainContract):
    namespace = "lmcache"
    other_models = [*AdapterContract.other_models, {"layers": SMALL.heads, "heads": SMALL.layers}]

    def make(self, model, count=COUNT, **settings):
        return LmcacheRemote(tierio_plugin(**settings), model, count)

    def test_chunks_keep_their_shape_and_format(self, open_driver):
        driver = open_driver()
        kinds = [
            ((2, 3, 256, 64), MemoryFormat.KV_2LTD),
            ((2, 3, 7, 64), MemoryFormat.KV_2LTD),
            ((256, 2, 64), MemoryFormat.KV_T2D),
            ((1, 3, 9, 576), MemoryFormat.KV_MLA_FMT),
        ]
        keys, tensors = driver.keys(1)[: len(kinds)], []
        for key, (shape, fmt) in zip(keys, kinds, strict=True):
            chunk = driver.memory.allocate(torch.Size(shape), torch.bfloat16, fmt)
            tensors.append(chunk.tensor.normal_().clone())
            driver.backend.submit_put_task(key, chunk).result(HANG_SECONDS)
            chunk.ref_count_down()
        driver.chunks = driver.backend.batched_get_blocking(keys)
        for chunk, tensor, (_, fmt) in zip(driver.chunks, tensors, kinds, strict=True):
            assert torch.equal(chunk.tensor, tensor)
            assert chunk.get_memory_format() == fmt

    def test_calls_on_one_key(self, open_driver):
        driver = open_driver()
        values, keys = store(driver, 1), driver.keys(1)
        driver.release()
        assert run(driver, driver.backend.connection.list()) == sorted(k.to_string() for k in keys)
        driver.chunks = [driver.backend.get_blocking(keys[1])]
        assert numpy.array_equal(driver.read()[0], values[1])
        assert driver.backend.contains(keys[1]) and driver.backend.remove(keys[1])
        assert not driver.backend.contains(keys[1])
        assert driver.backend.get_blocking(keys[1]) is None

    def test_lmcache_recovers_from_every_outage(self, open_driver):
        driver = open_driver()
        health = RemoteBackendHealthCheck(driver.backend)
        for outage in range(3):
            # The check stores whatever its memory last held.
            store(driver, outage)
            driver.release()
            health.failure_time = 0
            assert health.check()
        eventually(lambda: has_all_memory_free(driver))

    def test_layerwise_loading_is_refused(self, server):
        with pytest.raises(IrrecoverableException, match="use_layerwise"):
            LmcacheRemote({**tierio_plugin(), "use_layerwise": True}, SMALL, COUNT)

    def test_an_engine_that_does_not_say_which_weights_it_has_is_refused(self, open_driver):
        with pytest.raises(IrrecoverableException, match=r"tierio.vllm_lmcache.*model_id"):
            open_driver(model_id=None)

    def test_a_prefetch_gives_the_prefix_and_frees_the_rest(self, open_driver, kv):
        driver = open_driver()
        values, keys = store(driver, 1), driver.keys(1)
        driver.release()
        kv.delete(key_of(kv, values[2]))
        assert run(driver, driver.backend.batched_async_contains("lookup", keys)) == 2
        driver.chunks = run(driver, driver.backend.batched_get_non_blocking("lookup", keys))
        assert numpy.array_equal(driver.read(), values[:2])
        driver.release()
        assert has_all_memory_free(driver)

    def test_a_batch_larger_than_lmcaches_memory_does_not_hang(self, open_driver):
        writer, reader = open_driver(), open_driver(count=2)
        values = store(writer, 1)
        chunks = reader.backend.batched_get_blocking(writer.keys(1))
        reader.chunks = chunks[:2]
        assert chunks[2:] == [None] * (COUNT - 2)
        assert numpy.array_equal(reader.read(), values[:2])

    def test_cancelled_calls_neither_leak_nor_lose_their_memory(self, open_driver, server):
        driver = open_driver(timeout=60)
        values, connector = store(driver, 1), driver.backend.connection

        def cancel_while_frozen(call):
            server.freeze()
            pending = begin(driver, call)
            run(driver, asyncio.sleep(0.2))
            assert pending.cancel()
            run(driver, asyncio.sleep(0.05))

        # A put takes over the caller's references.
        chunks, driver.chunks = driver.chunks, []
        cancel_while_frozen(connector.batched_put(driver.keys(2), chunks))
        assert [chunk.get_ref_count() for chunk in chunks] == [1] * COUNT
        server.thaw()
        eventually(lambda: has_all_memory_free(driver))
        assert_loads(driver, 2, values)
        driver.release()

        cancel_while_frozen(connector.batched_get(driver.keys(1)))
        server.thaw()
        run(driver, connector.close())
        assert has_all_memory_free(driver)
        assert_misses(driver, 1)
