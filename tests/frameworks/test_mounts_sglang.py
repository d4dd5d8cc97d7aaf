"""SGLang's file backend on a kv:// mount, as the manual has it."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sglang.srt.mem_cache.storage.backend_factory import StorageBackendFactory

from benches.frameworks.drivers import Model
from benches.frameworks.drivers.sglang_storage import host_pool, storage_config, tierio_backend

PAGES, PAGE_BYTES, RANKS = 64, 128 << 10, 4
KEYS = [hashlib.sha256(bytes([number])).hexdigest() for number in range(PAGES)]


@pytest.fixture
def directory(mounts, monkeypatch):
    directory = mounts.add("kv://sglang")
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(directory))
    return directory


def file_backend(rank, model="org/model", layout="page_first", **extra_config):
    name, extra = tierio_backend("KV as files")
    model = Model(model, layers=1, rank=rank, ranks=RANKS)
    config = storage_config(model, {**extra, **extra_config})
    pool = host_pool(model, 1, 1, layout)
    backend = StorageBackendFactory.create_backend(name, config, pool)
    backend.register_mem_pool_host(pool)
    return backend


def pages(rank):
    generator = torch.Generator().manual_seed(rank)
    return torch.rand(PAGES, PAGE_BYTES // 2, generator=generator).to(torch.bfloat16)


def hits(backend, rank):
    """Which pages it has. One with other bytes than were stored fails the test."""
    stored = pages(rank)
    loaded = backend.batch_get(KEYS, list(torch.zeros_like(stored)))
    found = [number for number, page in enumerate(loaded) if page is not None]
    assert all(torch.equal(loaded[number], stored[number]) for number in found)
    return found


def test_pages_outlast_the_node(mounts, directory):
    def store(rank):
        backend = file_backend(rank)
        assert backend.batch_set(KEYS, list(pages(rank)))
        check(rank)

    def check(rank):
        backend = file_backend(rank)
        assert backend.batch_exists([*KEYS, "0" * 64]) == PAGES
        assert len(hits(backend, rank)) == PAGES

    assert file_backend(0).batch_exists(KEYS) == 0
    with ThreadPoolExecutor(2 * RANKS) as threads:
        # Two engines store the same prompt at once.
        list(threads.map(store, sorted(2 * [*range(RANKS)])))
        assert mounts.server.stats()["kv"]["keys"] == RANKS * PAGES

        mounts.restart_node()
        list(threads.map(check, range(RANKS)))

        backend = file_backend(0)
        mounts.flush_and_kill_node()
        assert backend.batch_exists(KEYS) == 0 and not hits(backend, 0)
        assert not backend.batch_set(KEYS, list(pages(0)))
        mounts.start_node()
        list(threads.map(check, range(RANKS)))

    assert file_backend(0).clear()
    assert not any(directory.iterdir())


def test_other_models_and_layouts_miss(directory):
    assert file_backend(0).batch_set(KEYS, list(pages(0)))
    for other in (file_backend(0, model="other"), file_backend(0, layout="layer_first")):
        assert other.batch_exists(KEYS) == 0 and not hits(other, 0)
    assert len(hits(file_backend(0), 0)) == PAGES


def test_its_own_eviction_goes_on_after_a_restart(mounts, directory):
    limits = {"max_size": PAGES // 2 * PAGE_BYTES, "min_free_space": PAGE_BYTES}
    backend = file_backend(0, **limits)
    assert backend.batch_set(KEYS, list(pages(0)))
    kept = hits(backend, 0)
    assert 0 < len(kept) <= PAGES // 2 and kept[-1] == PAGES - 1

    # It learns what is there, and how old, from a listing.
    mounts.restart_node()
    backend, new = file_backend(0, **limits), PAGES // 4
    assert backend.batch_set(KEYS[:new], list(pages(0)))
    now_kept = hits(backend, 0)
    assert now_kept[:new] == [*range(new)] and kept[0] not in now_kept and kept[-1] in now_kept
    assert mounts.server.stats()["kv"]["keys"] == len(now_kept) <= PAGES // 2
