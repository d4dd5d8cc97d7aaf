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
    store,
)
from vllm.v1.kv_offload.base import LookupResult
from vllm.v1.kv_offload.config import OffloadingGroupConfig

from benches.frameworks.drivers.vllm_tier import STEP, VllmTier, tierio_tier

# The oldest vLLM does not say which layers have a window.
WINDOW_HEAD_LEFT = 0 if hasattr(OffloadingGroupConfig, "sliding_window_size_in_chunks") else 2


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
