"""vLLM's secondary tier, made by vLLM's own factories from the manual's configuration."""

import numpy
import pytest
import tierio
from adapter_contract import (
    COUNT,
    SMALL,
    AdapterContract,
    ChainContract,
    assert_misses,
    key_of,
    random_values,
    store,
)
from serving import eventually
from vllm.v1.kv_offload.base import LookupResult
from vllm.v1.kv_offload.config import OffloadingGroupConfig

from benches.frameworks.drivers.vllm_tier import STEP, VllmTier, tierio_tier

# The oldest vLLM does not say which layers have a window.
WINDOW_HEAD_LEFT = 0 if hasattr(OffloadingGroupConfig, "sliding_window_size_in_chunks") else 2


def settle(manager, request, keys):
    """Step as the scheduler does, until the lookup of a prompt is no longer deferred."""
    results = []

    def step():
        results[:] = [manager.lookup(key, request) for key in keys]
        manager.on_schedule_end(STEP)
        return set(results) <= {LookupResult.HIT, LookupResult.MISS}

    eventually(step)
    return [result is LookupResult.HIT for result in results]


class TestTier(AdapterContract, ChainContract):
    namespace = "vllm"

    def make(self, model, layout="NHD", window_chunks=None, **settings):
        return VllmTier(tierio_tier(**settings), model, COUNT, layout, window_chunks)

    def test_outside_an_engine_it_needs_a_model_id(self, open_driver):
        with pytest.raises(tierio.InvalidArgument, match="Set its model_id"):
            open_driver(model_id=None)

    def test_another_layout_misses(self, open_driver):
        store(open_driver(), 1)
        assert_misses(open_driver(layout="HND", locality="LOCAL"), 1)

    def test_chunks_cascade_and_are_promoted_through_the_manager(self, open_driver):
        writer, reader = open_driver(), open_driver()
        values = random_values(writer)
        request, keys = writer.request(1)
        writer.manager.on_new_request(request)
        rows = writer.manager.prepare_store(keys, request).store_spec.chunk_ids
        writer.write(values[numpy.argsort(rows)])
        writer.manager.complete_store(set(keys), request)
        eventually(
            lambda: writer.manager.on_schedule_end(STEP) or not writer.manager.has_pending_work()
        )

        request, keys = reader.request(1)
        reader.manager.on_new_request(request)
        assert all(settle(reader.manager, request, keys))
        rows = reader.manager.prepare_load(keys, request).chunk_ids
        assert numpy.array_equal(reader.read()[rows], values)

    def test_a_failed_load_is_not_tried_for_ever(self, open_driver, kv):
        driver = open_driver()
        values = store(driver, 1)
        request, keys = driver.request(1)
        driver.manager.on_new_request(request)
        assert all(settle(driver.tier, request, keys))
        kv.delete(key_of(kv, values[2]))
        assert settle(driver.manager, request, keys) == [True, True, False, True, True]

    def test_the_scheduler_never_waits_for_a_frozen_node(self, open_driver, server):
        # With this timeout, a call that waited would have seen its job fail.
        driver = open_driver(timeout=60)
        values = store(driver, 1)
        server.freeze()
        tier, (request, keys), (_, new_keys) = driver.tier, driver.request(1), driver.request(2)
        tier.submit_load(driver.job(request, {keys[0]: 4}, is_load=True))
        tier.submit_store(driver.job(request, {new_keys[1]: 1}, is_load=False))
        for _ in range(3):
            assert tier.lookup(keys[1], request) is LookupResult.RETRY
            tier.on_schedule_end(STEP)
            assert not tier.get_finished_jobs()
        tier.on_request_finished(request)
        server.thaw()
        tier.drain_jobs()
        assert [result.success for result in tier.get_finished_jobs()] == [True, True]
        assert numpy.array_equal(driver.read()[4], values[0])

    @pytest.mark.parametrize(("window_chunks", "head_left"), [(None, 2), (2, WINDOW_HEAD_LEFT)])
    def test_unordered_jobs_make_one_chain(self, open_driver, kv, window_chunks, head_left):
        driver = open_driver(SMALL, window_chunks=window_chunks)
        request, keys = driver.request(1)
        for rows in ([1, 0], [4, 2, 3]):
            job = driver.job(request, {keys[row]: row for row in rows}, is_load=False)
            driver.tier.submit_store(job)
        driver.tier.drain_jobs()
        kv.set_quota(driver.value_bytes * 5 // 2)
        assert len(kv.keys()) == 2
        assert driver.lookup(1) == head_left
