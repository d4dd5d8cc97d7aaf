import array
import asyncio
import importlib.metadata
import mmap
import os
import re
import select
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import tierio
import torch
from serving import HANG_SECONDS, eventually

REPOSITORY = Path(__file__).parents[3]


def test_every_call(kv):
    assert kv.put("a", b"first") and not kv.put(b"a", b"other", if_absent=True)
    assert kv.put_many(["b", b"\0c"], [[b"se", b"", b"cond"], b""], after="a") == [True, True]
    assert [kv.get(key) for key in ["a", bytearray(b"b"), "\0c", "d"]] == [
        b"first",
        b"second",
        b"",
        None,
    ]
    assert [kv.get("b", 1, 2), kv.get("b", offset=4), kv.get("b", 99)] == [b"ec", b"nd", b""]

    head, tail, spare = bytearray(2), bytearray(6), bytearray(1)
    assert kv.get_many_into(["b", "d"], [(head, tail), spare]) == [6, None]
    assert head + tail == b"second\0\0"
    assert kv.get_many_into(["a"], [head], offsets=[2]) == [2] and head == b"rs"
    assert kv.get_into("a", tail) == 5 and kv.get_into("a", spare, offset=4) == 1 and spare == b"t"

    keys = ["a", "b", "d", "\0c"]
    assert kv.exists_many(iter(keys)) == [True, True, False, True] and kv.longest_prefix(keys) == 2
    assert kv.lengths(keys) == [5, 6, None, 0] and kv.exists("a") is True
    assert kv.keys() == [b"\0c", b"a", b"b"] and kv.keys("b") == [b"b"]
    assert kv.pin("a") and kv.pin_many(keys[1:3]) == [True, False]
    assert kv.unpin("b") and kv.unpin_many(keys[:2]) == [True, False]
    assert kv.delete("a") and kv.delete_many(keys[:2]) == [False, True]
    assert kv.flush() is None

    kv.put("brief", b"x", ttl=0.05)
    eventually(lambda: not kv.exists("brief"))
    kv.set_quota(4)
    assert kv.put_many(["x", "y", "z"], [b"12"] * 3) == [True, True, False]


def test_namespaces_are_listed_and_cleared(server):
    server.start("--memory", "256M")
    node = tierio.connect(server.cache_dir, start=False)
    hashes = node.kv("hashes", immutable=True)
    assert hashes.put("a", b"1") and node.kv("other").put("a", b"2")
    assert node.kv("hashes").get("a") == b"1" and node.namespaces() == ["hashes", "other"]
    assert hashes.clear() is None and node.namespaces() == ["other"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: numpy.arange(6000.0).reshape(3, -1),
        lambda: numpy.arange(9).astype("datetime64[s]"),
        lambda: array.array("i", range(100)),
        lambda: torch.randn(4, 5000).to(torch.bfloat16)[1:3],
        lambda: torch.randn(64).to(torch.float8_e4m3fn),
        lambda: torch.tensor(3),
        lambda: torch.empty(0),
    ],
)
def test_arrays_and_tensors_of_any_type(kv, make):
    def raw(value):
        if isinstance(value, torch.Tensor):
            return value.reshape(-1).view(torch.uint8).numpy().tobytes()
        return value.tobytes()

    value = make()
    kv.put("k", value)
    assert kv.get("k") == raw(value)
    kv.put("k", raw(value)[::-1])
    expected = raw(value)[::-1]
    assert kv.get_into("k", value) == len(expected) and raw(value) == expected


def test_a_buffer_a_layer(kv):
    layers = [torch.randn(8, 2, 300) for _ in range(32)]
    back = [torch.zeros_like(layer) for layer in layers]
    keys = [f"block-{block}" for block in range(8)]
    kv.put_many(keys, [[layer[block] for layer in layers] for block in range(8)])
    kv.get_many_into(keys, [[layer[block] for layer in back] for block in range(8)])
    assert all(map(torch.equal, layers, back))


def test_bad_arguments_name_their_cause_and_change_nothing(kv):
    kv.put("k", b"value")
    for call, error, words in [
        (lambda: kv.put(1, b""), TypeError, "not int"),
        (lambda: kv.put("k", "text"), TypeError, "not str"),
        (lambda: kv.exists_many("key"), TypeError, "list of keys"),
        (lambda: kv.put("k", numpy.zeros((4, 4))[:, 0]), tierio.InvalidArgument, "contiguous"),
        (lambda: kv.put("k", torch.zeros(4, 4).T), tierio.InvalidArgument, "contiguous"),
        (lambda: kv.put("k", torch.zeros(4, device="meta")), ValueError, "has no memory"),
        (lambda: kv.put("k", torch.tensor([1j]).conj()), ValueError, "conjugate"),
        (lambda: kv.get_into("k", numpy.array([None])), ValueError, "not objects"),
        (lambda: tierio.connect(config="missing.toml"), ValueError, "missing.toml"),
        (lambda: kv.put("k", b"", ttl=-1), ValueError, "ttl"),
        (lambda: kv.put_many(["k"], [b""], after="a", chain=False), ValueError, "needs `chain`"),
        (lambda: kv.put_many(["k", "l"], [b""]), ValueError, "2 keys but 1"),
        (lambda: kv.put("k" * 4097, b""), tierio.TooLarge, "limit is 4096"),
        (lambda: kv.put("k", mmap.mmap(-1, (2 << 30) + 1)), tierio.TooLarge, "2147483648"),
        (lambda: kv.get_into("k", b"12345"), tierio.InvalidArgument, "writable"),
        (lambda: kv.get_into("k", bytearray(4)), tierio.BufferTooSmall, "has 5 bytes"),
        (lambda: kv.get("k", -1), ValueError, "negative"),
        (lambda: kv.queue(0), ValueError, "1 to 256"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert kv.get("k") == b"value"


def test_a_queue_signals_its_eventfd_and_keeps_buffers_in_place(kv):
    into = bytearray(5)
    with kv.queue(threads=1) as queue:
        assert queue.poll() == [] and not select.select([queue], [], [], 0)[0]
        tickets = [
            queue.submit_put(["k"], [bytearray(b"value")]),
            queue.submit_get(["k"], [into]),
            queue.submit_get(["k"], [bytearray(1)]),
            queue.submit_exists(["k", "l"]),
            queue.submit_longest_prefix(["k", "l"]),
            queue.submit_flush(),
            queue.submit_delete(["k"]),
        ]
        with pytest.raises(BufferError):
            into.clear()
        done = []
        while len(done) < len(tickets):
            assert select.select([queue], [], [], HANG_SECONDS)[0]
            done += queue.poll()
        assert not select.select([queue], [], [], 0)[0]
        queue.submit_put(["last"], [into])
    assert [one.ticket for one in done] == tickets
    assert [one.result for one in done] == [[True], [5], None, [True, False], 1, None, [True]]
    assert isinstance(done[2].error, tierio.BufferTooSmall) and done[1].error is None
    into.clear()
    assert kv.get("last") == b"value"
    with pytest.raises(ValueError, match="closed"):
        queue.poll()


def test_a_queue_serves_an_event_loop(kv):
    async def put():
        queue, ready = kv.queue(), asyncio.Event()
        asyncio.get_running_loop().add_reader(queue, ready.set)
        queue.submit_put(["k"], [b"v"])
        await ready.wait()
        return queue.poll()[0].result

    assert asyncio.run(put()) == [True]


def test_connect_starts_the_installed_program_with_the_settings(server, monkeypatch):
    config = server.cache_dir.with_name("tierio.toml")
    config.write_text('cache-dir = "cache"\nmemory = "40M"')
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(tierio.Unavailable, match="no node"):
        tierio.connect(config=config, start=False)
    monkeypatch.setenv("TIERIO_CONFIG", str(config))
    node = tierio.connect()
    assert node.cache_dir == server.cache_dir
    assert server.stats()["memory"]["capacity_bytes"] == 40 << 20

    kv = node.kv("model")
    kv.put("k", b"v")
    kv.flush()
    os.kill(server.stats()["node"]["pid"], 9)
    assert kv.get("k") == b"v"


def test_the_manuals_example_runs(server, monkeypatch):
    example = re.search("```python\n(.*?)```", (REPOSITORY / "docs/kv.md").read_text(), re.S)[1]
    monkeypatch.setenv("TIERIO_CACHE_DIR", str(server.cache_dir))
    subprocess.run([sys.executable, "-c", example], check=True)
    assert server.stats()["kv"]["memory_hits"] > 0


def test_the_package_is_typed_as_it_is_built(tmp_path):
    assert (Path(tierio.__file__).parent / "py.typed").exists()
    assert tierio.__version__ == importlib.metadata.version("tierio")
    subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", "tierio._native"], check=True, cwd=tmp_path
    )
