"""What every adapter promises, tested through its framework's driver."""

import contextlib
import dataclasses

import numpy
import pytest
import tierio
from serving import eventually

from benches.frameworks.drivers import Model

SMALL = Model(layers=3, heads=2, head_size=32)
COUNT = 5


def random_values(driver, seed=0):
    shape = (driver.count, driver.value_bytes)
    return numpy.random.default_rng(seed).integers(1, 256, shape, dtype=numpy.uint8)


def store(driver, prompt):
    values = random_values(driver, prompt)
    driver.write(values)
    driver.store(prompt)
    return values


def assert_loads(driver, prompt, values):
    driver.write(numpy.zeros_like(values))
    assert driver.lookup(prompt) == driver.count
    assert driver.load(prompt) == driver.count
    assert numpy.array_equal(driver.read(), values)


def assert_misses(driver, prompt):
    assert driver.lookup(prompt) == 0
    assert driver.load(prompt) == 0


def key_of(kv, value):
    """The node's key for the value that has these bytes, in whatever layout."""
    wanted, keys = numpy.sort(value), kv.keys()
    (key,) = [
        key
        for key in keys
        if numpy.array_equal(numpy.sort(numpy.frombuffer(kv.get(key), "u1")[: len(value)]), wanted)
    ]
    return key


class AdapterContract:
    """A subclass gives `namespace`, as the manual has it, and `make(model, **settings)`."""

    other_models = [{"name": "other"}, {"dtype": "float16"}, {"rank": 1, "ranks": 2}]

    @pytest.fixture
    def open_driver(self, server):
        with contextlib.ExitStack() as drivers:
            yield lambda model=SMALL, **settings: drivers.enter_context(
                contextlib.closing(self.make(model, **settings))
            )

    @pytest.fixture
    def kv(self, server):
        return tierio.connect(server.cache_dir, start=False).kv(self.namespace)

    def test_another_engine_loads_what_one_stored(self, open_driver, kv):
        writer, reader = open_driver(), open_driver()
        assert_misses(reader, 1)
        first, second = store(writer, 1), store(writer, 2)
        assert len(kv.keys()) == 2 * COUNT
        assert_loads(reader, 1, first)
        assert_loads(reader, 2, second)

    def test_other_models_dtypes_and_ranks_miss(self, open_driver):
        driver = open_driver()
        values = store(driver, 1)
        for change in self.other_models:
            other = open_driver(dataclasses.replace(SMALL, **change))
            assert_misses(other, 1)
            other.write(random_values(other, seed=9))
            other.store(1)
        assert_loads(driver, 1, values)

    def test_a_value_evicted_after_its_lookup_ends_the_prefix(self, open_driver, kv):
        driver = open_driver()
        values = store(driver, 1)
        assert driver.lookup(1) == COUNT
        kv.delete(key_of(kv, values[2]))
        driver.write(numpy.zeros_like(values))
        assert driver.load(1) == 2
        assert numpy.array_equal(driver.read()[:2], values[:2])
        assert driver.lookup(1) == 2

    def test_a_value_of_the_wrong_size_is_a_miss_and_is_replaced(self, open_driver, kv):
        driver = open_driver()
        values = store(driver, 1)
        key = key_of(kv, values[2])
        whole = kv.get(key)
        for wrong in (b"", whole[:-1], whole[: len(whole) // 2], whole + b"x", whole * 2):
            kv.put(key, wrong)
            driver.write(numpy.zeros_like(values))
            assert driver.load(1) == 2
            assert numpy.array_equal(driver.read()[:2], values[:2])
            assert driver.lookup(1) == 2
            kv.put(key, wrong)
            assert_loads(driver, 1, store(driver, 1))

    def test_a_killed_node_is_a_miss_until_it_is_back(self, open_driver, server, kv, caplog):
        driver = open_driver(timeout=1)
        values = store(driver, 1)
        kv.flush()
        server.stop()
        assert_misses(driver, 1)
        store(driver, 2)
        assert caplog.text.count("tierio misses until its node answers") == 1
        server.start()
        eventually(lambda: driver.lookup(1))
        assert_loads(driver, 1, values)
        assert_misses(driver, 2)
        assert_loads(driver, 2, store(driver, 2))

    def test_a_frozen_node_is_a_miss_until_it_wakes(self, open_driver, server):
        driver = open_driver(timeout=1)
        values = store(driver, 1)
        server.freeze()
        assert driver.load(1) == 0
        assert_misses(driver, 1)
        store(driver, 2)
        started_meanwhile = open_driver(timeout=0.5)
        assert_misses(started_meanwhile, 1)
        server.thaw()
        eventually(lambda: driver.lookup(1) and started_meanwhile.lookup(1))
        assert_loads(driver, 1, values)

    def test_a_node_may_come_up_after_the_engine(self, open_driver, new_server):
        late = new_server()
        driver = open_driver(cache_dir=str(late.cache_dir), start=False)
        store(driver, 1)
        assert_misses(driver, 1)
        assert late.stats() is None
        late.start()
        eventually(lambda: store(driver, 1).any() and driver.lookup(1))
        assert_loads(driver, 1, store(driver, 1))

    def test_a_node_is_started_where_there_is_none(self, open_driver, new_server):
        absent = new_server()
        driver = open_driver(cache_dir=str(absent.cache_dir))
        assert_loads(driver, 1, store(driver, 1))
        assert absent.stats()["kv"]["keys"] == COUNT

    def test_values_that_the_node_refuses_are_misses(self, open_driver, kv):
        driver = open_driver()
        kv.set_quota(driver.value_bytes // 2)
        store(driver, 1)
        assert_misses(driver, 1)
        kv.set_quota(None)
        assert_loads(driver, 1, store(driver, 1))

    def test_mistakes_are_errors_at_start(self, open_driver, new_server, monkeypatch):
        for settings, message in [
            ({"name_space": "x"}, "no setting 'name_space'; it has cache_dir, model_id, namespace"),
            ({"namespace": ""}, "namespace must be 1 to 255 bytes"),
            ({"timeout": "5s"}, "timeout must be seconds above 0"),
            ({"start": "no"}, "start must be true or false"),
            ({"cache_dir": 7}, "cache_dir must be a path"),
        ]:
            with pytest.raises(Exception, match=message):
                open_driver(**settings)
        monkeypatch.setenv("TIERIO_MEMORY", "plenty")
        with pytest.raises(Exception, match="plenty"):
            open_driver(cache_dir=str(new_server().cache_dir))


class ChainContract:
    """For adapters that are told the order of a prompt's values."""

    def test_a_prompt_is_evicted_from_its_end(self, open_driver, kv):
        driver = open_driver()
        store(driver, 1)
        kv.set_quota(driver.value_bytes * 5 // 2)
        assert len(kv.keys()) == driver.lookup(1) == 2
