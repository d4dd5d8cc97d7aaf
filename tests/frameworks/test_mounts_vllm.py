"""vLLM's file tier, as the manual has it, on a kv:// mount."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from adapter_contract import assert_loads, assert_misses, store

from benches.frameworks.drivers import Model, documented_json
from benches.frameworks.drivers.vllm_tier import VllmTier

CHUNKS = 64


def test_chunks_outlast_the_node(mounts):
    config = documented_json("vllm", "KV as files", "--kv-transfer-config")
    (tier,) = config["kv_connector_extra_config"]["secondary_tiers"]
    tier["root_dir"] = str(mounts.add("kv://vllm"))
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(contextlib.closing(VllmTier(tier, Model(), CHUNKS)))
            for _ in range(2)
        ]
        for engine in engines:
            assert engine.tier._use_o_direct
            assert engine.lookup(1) == 0
        # Both store the same prompt at once.
        with ThreadPoolExecutor() as threads:
            values, _ = threads.map(store, engines, [1, 1])
        for engine in engines:
            assert_loads(engine, 1, values)
        # One more is the tier's description of the model.
        assert mounts.server.stats()["kv"]["keys"] == CHUNKS + 1

        mounts.restart_node()
        assert_loads(engines[0], 1, values)

        mounts.flush_and_kill_node()
        assert_misses(engines[0], 1)
        mounts.start_node()
        assert_loads(engines[0], 1, values)
