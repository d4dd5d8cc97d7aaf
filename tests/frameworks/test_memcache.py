"""The real MemCache, with `libubsio_kvc` as its SSD tier."""

import ctypes
import os
import random
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tierio
from memcache_cluster import POOL_BYTES, Cluster
from serving import PROGRAM, SEED, eventually

REPOSITORY = Path(__file__).parents[2]
MEMCACHE = distribution("memcache-hybrid")
IS_1_3_OR_LATER = not MEMCACHE.version.startswith("1.2.")
PAGE_KEYS = 16384


def install_library(directory):
    built = REPOSITORY / "target/ubs-io/libubsio_kvc.so"
    subprocess.run([REPOSITORY / "tools/install-library.sh", built, directory], check=True)
    return directory / "libubsio_kvc.so.1"


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return install_library(tmp_path_factory.mktemp("lib"))


@pytest.fixture(scope="module")
def no_npu(tmp_path_factory):
    built = tmp_path_factory.mktemp("lib") / "no_npu.so"
    source = Path(__file__).with_name("memcache_no_npu.c")
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source, "-ldl", "-o", built], check=True)
    return built


@pytest.fixture
def cluster(tmp_path, no_npu, library):
    cluster = Cluster(tmp_path, [no_npu, library])
    yield cluster
    cluster.kill()


def namespace(cache_dir):
    return tierio.connect(cache_dir, start=False).kv("ubsio")


def make_values(count, prefix="key"):
    """Each has an odd length of its own, of about a 32nd of MemCache's pool."""
    generator = random.Random(f"{SEED} {prefix}")
    return {
        f"{prefix}-{n}": generator.randbytes(POOL_BYTES // 32 - 2 * n - 1) for n in range(count)
    }


def put_all(service, kv, values):
    """Few at a time, since MemCache refuses a put until it has written older values out."""
    keys = list(values)
    for start in range(0, len(keys), 4):
        batch = keys[start : start + 4]
        for key in batch:
            eventually(lambda key=key: service.put(key, values[key]) == 0)
        eventually(lambda batch=batch: all(kv.exists_many(batch)))


def read(service, key, length):
    """MemCache fails a read while its pool has no room to bring the value back into."""
    value = None

    def is_settled():
        nonlocal value
        value = service.read(key, length)
        return value is not None or service.is_exist(key) == 0

    eventually(is_settled)
    return value


def wrong_keys(service, values):
    return [key for key, value in values.items() if read(service, key, len(value)) != value]


def test_values_that_outgrow_the_pool_come_back_from_the_node(server, cluster):
    cluster.start()
    service, kv, values = cluster.add_service(), namespace(server.cache_dir), make_values(64)
    put_all(service, kv, values)
    assert wrong_keys(service, values) == []
    assert server.stats()["kv"]["memory_hits"] >= 32
    assert [key for key, value in values.items() if kv.get(key) != value] == []

    assert service.remove("key-0") == 0
    eventually(lambda: not kv.exists("key-0"))
    put_all(service, kv, {"key-0": b"another value"})
    assert kv.get("key-0") == b"another value"
    assert service.close() == 0


def test_memcache_forgets_a_value_that_the_node_loses(server, cluster):
    # Or asking whether the value exists may bring it back into the pool.
    cluster.start({"ock.mmc.storage.prefetch.enabled": "false"})
    service, kv, values = cluster.add_service(), namespace(server.cache_dir), make_values(48)
    put_all(service, kv, values)
    assert service.is_exist("key-0") == 1
    kv.delete("key-0")
    eventually(lambda: service.is_exist("key-0") == 0)
    assert wrong_keys(service, values) == ["key-0"]


def test_a_restart_of_everything_keeps_the_values_from_1_3_on(server, cluster):
    cluster.start()
    kv, values = namespace(server.cache_dir), make_values(8)
    put_all(cluster.add_service(), kv, values)
    # With these the listing has a second page, and a key that MemCache could not be given.
    small = [f"small-{n}" for n in range(PAGE_KEYS)]
    kv.put_many(small, [key.encode() for key in small], chain=False)
    kv.put(b"not\0for C", b"x")
    kv.flush()
    cluster.kill()
    server.stop()

    server.start()
    cluster.start()
    service = cluster.add_service()
    assert set(service.batch_is_exist(small)) == {int(IS_1_3_OR_LATER)}
    assert wrong_keys(service, values) == ([] if IS_1_3_OR_LATER else list(values))


@pytest.mark.skipif(not IS_1_3_OR_LATER, reason="MemCache finds values at its start from 1.3 on")
def test_two_devices_that_both_find_a_value_both_forget_it(server, cluster):
    kv, old, new = namespace(server.cache_dir), make_values(8, "old"), make_values(8, "new")
    kv.put_many(list(old), list(old.values()), chain=False)
    cluster.start()
    first, second = cluster.add_service(), cluster.add_service()
    kv.delete("old-0")
    eventually(lambda: second.is_exist("old-0") == 0)
    assert second.remove("old-1") == 0
    eventually(lambda: not kv.exists("old-1"))

    put_all(first, kv, new)
    assert wrong_keys(second, old | new) == wrong_keys(first, old | new) == ["old-0", "old-1"]


@pytest.mark.skipif(not IS_1_3_OR_LATER, reason="MemCache has this mode from 1.3 on")
def test_with_separated_metadata_memcache_asks_the_node_what_it_has(server, cluster):
    kv, old, new = namespace(server.cache_dir), make_values(8, "old"), make_values(48, "new")
    kv.put_many(list(old), list(old.values()), chain=False)
    cluster.start({"ock.mmc.meta_service.storage.metadata_mode": "separated"})
    service = cluster.add_service()
    put_all(service, kv, new)
    assert wrong_keys(service, old | new) == []
    assert service.is_exist("absent") == 0


def test_installed_over_the_packages_library_it_starts_a_node_by_memcaches_settings(
    new_server, cluster, library, tmp_path, monkeypatch
):
    for name in ["memcache_hybrid", "memcache_hybrid.libs"]:
        if (source := Path(MEMCACHE.locate_file(name))).exists():
            shutil.copytree(source, tmp_path / "packages" / name)
    install_library(tmp_path / "packages/memcache_hybrid/lib")
    cluster.preloads.remove(library)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "packages"), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(PROGRAM.parent), prepend=os.pathsep)
    server = new_server()
    disk = server.cache_dir.parent
    server.cache_dir = disk / "tierio"

    cluster.start()
    service = cluster.add_service({"ubsio.disk.path": disk, "ubsio.mem.size_in_gb": 1})
    assert server.stats()["memory"]["capacity_bytes"] == 1 << 30
    kv, values = namespace(server.cache_dir), make_values(2)
    put_all(service, kv, values)
    assert [key for key, value in values.items() if kv.get(key) != value] == []


class Item(ctypes.Structure):
    _fields_ = [
        ("key", ctypes.c_char * 256),
        ("key_length", ctypes.c_uint32),
        ("reserved", ctypes.c_uint32),
        ("value_length", ctypes.c_uint64),
    ]


def test_a_scan_gives_each_key_once_and_a_failed_one_gives_nothing(server, library):
    calls, kv = ctypes.CDLL(library), namespace(server.cache_dir)
    items, count, has_more = ctypes.POINTER(Item)(), ctypes.c_uint64(), ctypes.c_bool()
    outputs = [ctypes.byref(output) for output in (items, count, has_more)]

    def next_page():
        count.value, has_more.value = 1, True
        status = calls.UbsioKvCacheScanKey(*outputs)
        assert bool(items) == (count.value > 0)
        page = [(item.key, item.key_length, item.value_length) for item in items[: count.value]]
        calls.UbsioKvCacheFreeScanKeyResult(outputs[0])
        assert not items
        return status, page, has_more.value

    assert next_page() == (1, [], False)
    assert calls.UbsioKvCacheInit(-1) == 0
    try:
        assert next_page() == (0, [], False)
        for absent in range(3):
            assert calls.UbsioKvCacheScanKey(*outputs[:absent], None, *outputs[absent + 1 :]) == 3
        calls.UbsioKvCacheFreeScanKeyResult(None)

        keys = [b"k" * 255, *(b"%d" % n for n in range(PAGE_KEYS))]
        kv.put_many(keys, [key * 2 for key in keys], chain=False)
        kv.put(b"not\0for C", b"x")
        for _ in range(2):
            statuses, pages, more = zip(next_page(), next_page(), strict=True)
            assert (statuses, more) == ((0, 0), (True, False))
            assert sorted(sum(pages, [])) == sorted((key, len(key), 2 * len(key)) for key in keys)
        server.stop()
        assert next_page() == (1, [], False)
    finally:
        calls.UbsioKvCacheExit()
