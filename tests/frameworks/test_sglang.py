"""SGLang's storage backend, made by SGLang's own factory from the manual's configuration."""

import argparse
import dataclasses
import itertools

import numpy
import pytest
import sglang
import tierio
import torch
from adapter_contract import (
    COUNT,
    SMALL,
    AdapterContract,
    ChainContract,
    assert_loads,
    assert_misses,
    store,
)
from sglang.srt import runtime_context
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.server_args import ServerArgs
from tierio._engine_connection import Connection
from tierio._sglang.updates import updates

from benches.frameworks.drivers import documented_command
from benches.frameworks.drivers.sglang_storage import (
    SglangStorage,
    host_pool,
    read_pages,
    tierio_backend,
    write_pages,
)

LAYOUTS = ["page_first", "layer_first", "page_first_direct"]
PAGE_TOKENS = 16


def mamba_pool(has_side_state=False):
    buffers = MambaStateBufferInfo(
        temporal=torch.zeros(3, COUNT, 4, 16),
        conv=(torch.zeros(3, COUNT, 8, 4, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(COUNT, 8),) if has_side_state else (),
    )
    return MambaPoolHost(
        buffers, 1, 0, device_capacity=COUNT, pin_memory=False, layout="page_first"
    )


def transfer(name, pool, keys, pages, policy=PoolHitPolicy.TRAILING_PAGES):
    size = pool.page_size
    slots = torch.cat([torch.arange(page * size, (page + 1) * size) for page in pages])
    return PoolTransfer(name, slots, keys=[keys[page] for page in pages], hit_policy=policy)


class TestStorage(AdapterContract, ChainContract):
    namespace = "sglang"

    def make(self, model, page=PAGE_TOKENS, layout=LAYOUTS[0], is_mla=False, v1=1, **settings):
        name, extra = tierio_backend(**settings)
        extra["interface_v1"] &= v1
        return SglangStorage((name, extra), model, COUNT, page, layout, is_mla)

    def test_the_server_takes_the_manuals_flags(self):
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        parsed = parser.parse_args(documented_command("sglang", "KV")[3:])
        assert parsed.enable_hierarchical_cache and parsed.hicache_storage_backend == "dynamic"

    def test_each_layout_round_trips_and_keeps_to_its_own_pages(self, open_driver):
        for page, layout, is_mla, v1 in itertools.product([1, 4], LAYOUTS, [False, True], [0, 1]):
            driver = open_driver(page=page, layout=layout, is_mla=is_mla, v1=v1)
            assert_misses(driver, 1)
            assert_loads(driver, 1, store(driver, 1))

    @pytest.mark.parametrize("is_mla", [False, True])
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_pages_move_in_place_to_any_slots(self, open_driver, monkeypatch, layout, is_mla):
        driver = open_driver(layout=layout, is_mla=is_mla)
        values = store(driver, 1)
        driver.write(numpy.zeros_like(values))
        slots = driver.slots.view(COUNT, -1)[[3, 0]].flatten()
        with monkeypatch.context() as patch:
            for staging in ("get_data_page", "get_dummy_flat_data_page", "set_from_flat_data_page"):
                patch.setattr(driver.pool, staging, None)
            assert driver.backend.batch_get_v1(driver.keys(1)[:2], slots) == [True, True]
            assert driver.backend.batch_set_v1(driver.keys(2)[:2], slots) == [True, True]
        pages = driver.read()
        assert numpy.array_equal(pages[[3, 0]], values[:2])
        assert not pages[[1, 2, 4]].any()
        assert driver.backend.batch_get_v1(driver.keys(1), slots) == [False] * COUNT

    def test_prefix_keys_continue_a_chain(self, open_driver, kv):
        driver = open_driver()
        keys, slots = driver.keys(1), driver.slots.view(COUNT, -1)
        for page, key in enumerate(keys):
            info = HiCacheStorageExtraInfo(prefix_keys=keys[:page])
            assert driver.backend.batch_set_v1([key], slots[page], info) == [True]
        kv.set_quota(driver.value_bytes * 5 // 2)
        assert driver.lookup(1) == 2

    def test_the_two_fp8_formats_are_kept_apart(self, open_driver):
        def open_with(kv_cache_dtype, dtype):
            context = runtime_context.get_context()
            with context.override_server_args(kv_cache_dtype=kv_cache_dtype):
                return open_driver(dataclasses.replace(SMALL, dtype=dtype))

        e4m3, e5m2 = open_with("fp8_e4m3", "float8_e4m3fn"), open_with("fp8_e5m2", "float8_e5m2")
        assert e4m3.pool.dtype == e5m2.pool.dtype
        values = store(e4m3, 1)
        assert_misses(e5m2, 1)
        assert_loads(open_with("fp8_e4m3", "float8_e4m3fn"), 1, values)

    @pytest.fixture
    def open_with(self, open_driver):
        def open_with(**arguments):
            with runtime_context.get_context().override_server_args(**arguments):
                return open_driver()

        return open_with

    def test_arguments_that_change_the_kv_are_kept_apart(self, open_with):
        values = store(open_with(), 1)
        for arguments in [
            {"json_model_override_args": '{"rope_theta": 1000000}'},
            {"load_format": "dummy"},
            {"dtype": "float16"},
            {"quantization": "fp8"},
            {"context_length": 4096},
            {"attention_backend": "triton"},
            {"mamba_ssm_dtype": "float16"},
            {"speculative_draft_kv_cache_dtype": "fp8_e5m2"},
            {"lora_target_modules": ["q_proj"]},
        ]:
            assert_misses(open_with(**arguments), 1)
        for arguments in [
            {"load_format": "safetensors"},
            {"model_path": "/elsewhere", "served_model_name": "alias", "revision": "main"},
            {"port": 8000, "max_running_requests": 7},
        ]:
            assert_loads(open_with(**arguments), 1, values)

    def test_variables_and_releases_are_kept_apart(self, open_with, monkeypatch):
        store(open_with(), 1)
        with monkeypatch.context() as patch:
            patch.setenv("SGLANG_ROPE_CACHE_FP32", "1")
            assert_misses(open_with(), 1)
        monkeypatch.setattr(sglang, "__version__", "1.0.0")
        assert_misses(open_with(), 1)

    def test_kv_scales_count_by_their_content(self, open_with, tmp_path):
        def open_with_scales(name, text):
            (tmp_path / name).write_text(text)
            return open_with(quantization_param_path=str(tmp_path / name))

        values = store(open_with_scales("scales.json", "[1]"), 1)
        assert_misses(open_with_scales("scales.json", "[2]"), 1)
        assert_loads(open_with_scales("moved.json", "[1]"), 1, values)

    def test_a_decode_server_needs_a_model_id(self, open_driver):
        with runtime_context.get_context().override_server_args(disaggregation_mode="decode"):
            with pytest.raises(tierio.InvalidArgument, match="a prefill server .* its model_id"):
                open_driver(model_id=None)
            driver = open_driver()
        assert_loads(driver, 1, store(driver, 1))

    def test_a_load_that_an_update_overtakes_is_a_miss(self, open_driver, monkeypatch):
        driver = open_driver()
        store(driver, 1)
        call = Connection.call

        def call_during_update(*arguments):
            monkeypatch.setattr(updates, "is_settled", False)
            return call(*arguments)

        monkeypatch.setattr(Connection, "call", call_during_update)
        assert driver.load(1) == 0

    def test_mla_ranks_share_kv_but_not_states(self, open_driver):
        models = [dataclasses.replace(SMALL, rank=rank, ranks=2) for rank in (0, 1)]
        first, second = (open_driver(model, is_mla=True) for model in models)
        assert_loads(second, 1, store(first, 1))
        pool = mamba_pool()
        state = transfer(PoolName.MAMBA, pool, first.keys(1), [COUNT - 1])
        for driver in (first, second):
            driver.backend.register_mem_host_pool_v2(pool, PoolName.MAMBA)
        first.backend.batch_set_v2([state])
        assert first.backend.batch_exists_v2(first.keys(1), [state]).kv_hit_pages == COUNT
        assert second.backend.batch_exists_v2(first.keys(1), [state]).kv_hit_pages == 0

    def test_side_pools_round_trip(self, open_driver):
        driver = open_driver()
        for name, pool in [
            (PoolName.SWA, host_pool(SMALL, COUNT, PAGE_TOKENS, "layer_first")),
            (PoolName.MAMBA, mamba_pool()),
            # This one gives no addresses.
            (PoolName.MAMBA, mamba_pool(has_side_state=True)),
        ]:
            driver.backend.register_mem_host_pool_v2(pool, name)
            shape = (COUNT, pool.get_dummy_flat_data_page().nbytes)
            values = numpy.random.default_rng(0).integers(1, 100, shape, dtype=numpy.uint8)
            write_pages(pool, values)
            stored = driver.backend.batch_set_v2([transfer(name, pool, driver.keys(1), [1, 3])])
            assert stored == {name: [True, True]}
            write_pages(pool, numpy.zeros_like(values))
            loaded = driver.backend.batch_get_v2([transfer(name, pool, driver.keys(1), [1, 2, 3])])
            assert loaded == {name: [True, False, True]}
            values[[0, 2, 4]] = 0
            assert numpy.array_equal(read_pages(pool, COUNT), values)

    def test_an_anchor_pool_without_bytes_marks_its_pages(self, open_driver):
        driver = open_driver()
        driver.backend.register_mem_pool_host(LogicalHostPool(COUNT * PAGE_TOKENS, PAGE_TOKENS))
        assert_misses(driver, 1)
        driver.store(1)
        assert driver.lookup(1) == driver.load(1) == COUNT

    def test_hybrid_lookups_agree_with_the_file_backend(self, open_driver, tmp_path):
        name, extra = tierio_backend("KV as files")
        extra["file_storage_path"] = str(tmp_path)
        files = SglangStorage((name, extra), SMALL, COUNT, 16)
        drivers, random = (open_driver(), files), numpy.random.default_rng(0)
        pools = {
            PoolName.SWA: (host_pool(SMALL, COUNT, 16, "page_first"), PoolHitPolicy.TRAILING_PAGES),
            PoolName.MAMBA: (mamba_pool(), PoolHitPolicy.TRAILING_PAGES),
            PoolName.DRAFT: (host_pool(SMALL, COUNT, 16, "page_first"), PoolHitPolicy.ALL_PAGES),
        }
        for driver, (name, (pool, _)) in itertools.product(drivers, pools.items()):
            driver.backend.register_mem_host_pool_v2(pool, name)
        hit_lengths = set()
        for prompt in range(60):
            keys, stored, wanted = files.keys(prompt), [], []
            for name, (pool, policy) in pools.items():
                pages = random.choice(COUNT, random.integers(3, COUNT + 1), replace=False)
                stored.append(transfer(name, pool, keys, sorted(pages), policy))
                wanted.append(transfer(name, pool, keys, range(random.integers(1, 3)), policy))
            for driver in drivers:
                driver.store(prompt)
                driver.backend.batch_set_v2(stored)
            ours, theirs = (d.backend.batch_exists_v2([*keys, "absent"], wanted) for d in drivers)
            assert ours.kv_hit_pages == theirs.kv_hit_pages
            assert ours.restorable_prefix_pages == theirs.restorable_prefix_pages
            assert theirs.extra_pool_hit_pages.items() <= ours.extra_pool_hit_pages.items()
            hit_lengths.add(ours.kv_hit_pages)
        assert hit_lengths == set(range(COUNT + 1))

    def test_clear_leaves_other_models_alone(self, open_driver):
        driver, other = open_driver(), open_driver(dataclasses.replace(SMALL, name="other"))
        store(driver, 1)
        values = store(other, 1)
        driver.backend.clear()
        assert_misses(driver, 1)
        assert_loads(other, 1, values)
