"""The server's L2 adapter, made by LMCache's own factory from the manual's configuration."""

import argparse
import json
import subprocess

from adapter_contract import (
    COUNT,
    AdapterContract,
    assert_loads,
    assert_misses,
    store,
)
from engines import LMCACHE
from lmcache.cli.commands.server import ServerCommand
from serving import HANG_SECONDS

from benches.frameworks.drivers import Model, documented_command
from benches.frameworks.drivers.lmcache_l2 import LmcacheL2, tierio_adapter


class TestL2Connector(AdapterContract):
    namespace = "lmcache"
    # The dtype is in a request's label, or in the `model_id`.
    other_models = [{"name": "other"}, {"rank": 1, "ranks": 2}]

    def make(self, model, **settings):
        return LmcacheL2(tierio_adapter(**settings), model, COUNT)

    def test_the_server_takes_the_manuals_flags(self):
        parser = argparse.ArgumentParser()
        ServerCommand().add_arguments(parser)
        parsed = parser.parse_args(documented_command("lmcache", "The server")[2:])
        assert [json.loads(adapter) for adapter in parsed.l2_adapter] == [tierio_adapter()]

    def test_keys_that_do_not_say_whose_they_are_miss(self, open_driver, kv, caplog):
        driver = open_driver(model_id=None)
        store(driver, 1)
        assert not driver.last_store.is_successful() and not kv.keys()
        assert_misses(driver, 1)
        assert caplog.text.count("tierio.vllm_lmcache") == 1 and "model_id" in caplog.text

    def test_a_store_says_whether_it_succeeded(self, open_driver, kv):
        driver = open_driver()
        for _ in range(2):
            store(driver, 1)
            assert driver.last_store.is_successful()
        kv.set_quota(driver.value_bytes // 2)
        store(driver, 2)
        assert not driver.last_store.is_successful()

    def test_a_batch_that_threads_share_keeps_its_order(self, open_driver):
        driver = open_driver(Model(layers=16))
        assert_loads(driver, 1, store(driver, 1))
        driver.adapter.delete(driver.keys(1)[3:4])
        assert driver.load(1) == 3

    def test_the_server_can_delete(self, open_driver, kv):
        driver = open_driver()
        store(driver, 1)
        driver.adapter.delete(driver.keys(1)[3:])
        assert driver.lookup(1) == len(kv.keys()) == 3

    def test_submitting_never_waits_for_a_frozen_node(self, open_driver, server):
        driver = open_driver(timeout=60)
        store(driver, 1)
        server.freeze()
        task = driver.adapter.submit_lookup_and_lock_task(driver.keys(1), {})
        assert driver.adapter.query_lookup_and_lock_result(task) is None
        server.thaw()
        assert driver.lookup(1) == COUNT

    def test_lmcaches_own_benchmark_verifies_it(self, kv):
        command = [*LMCACHE, "bench", "l2", "--no-skip-verify"]
        command += [
            "--in-flight",
            "4",
            "--l2-adapter",
            json.dumps(tierio_adapter(model_id="bench")),
        ]
        done = subprocess.run(command, capture_output=True, text=True, timeout=HANG_SECONDS)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "[Verify] All 128 keys" in done.stdout
        assert kv.keys()
