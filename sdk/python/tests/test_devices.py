"""What holds on every accelerator. Each stand-in runs a copy only when something waits for it."""

import random
from concurrent.futures import ThreadPoolExecutor

import accelerators
import numpy
import pytest
import tierio
from serving import SEED, eventually

MIB = 1 << 20
# More than both halves of the staging.
DATA = numpy.random.default_rng(SEED).bytes(70 * MIB + 123)
STAND_INS = ["soft-cuda", "soft-npu"]


@pytest.fixture(params=[*STAND_INS, "installed"])
def device(request):
    return accelerators.choose(request.param, request.config)


@pytest.fixture(params=STAND_INS)
def stand_in(request):
    return accelerators.choose(request.param, request.config)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("devices") / "data"
    path.write_bytes(DATA)
    yield path
    path.unlink()


def in_parts(device, data, rng):
    cuts = sorted([0, len(data), *(rng.randint(0, len(data)) for _ in range(rng.randrange(4)))])
    return [device.buffer(data[start:end]) for start, end in zip(cuts, cuts[1:], strict=False)]


def joined(device, parts):
    return b"".join(map(device.read, parts))


def sizes(rng, count):
    return [rng.randrange(1 << rng.randrange(23)) for _ in range(count)]


def test_any_ranges_of_a_file_reach_buffers_in_any_parts(device, path):
    rng = random.Random(SEED)
    lengths = [len(DATA), 100, 100, *sizes(rng, 40)]
    offsets = [7, len(DATA), len(DATA) - 1, *(rng.randrange(len(DATA)) for _ in lengths[3:])]
    buffers = [in_parts(device, b"?" * size, rng) for size in lengths]
    expected = [DATA[at : at + size] for at, size in zip(offsets, lengths, strict=True)]
    with tierio.open(path) as file:
        assert file.read_many_into(buffers, offsets) == list(map(len, expected))
        assert file.read_into(device.buffer(b"")) == 0
    for parts, wanted, size in zip(buffers, expected, lengths, strict=True):
        assert joined(device, parts) == wanted.ljust(size, b"?")


def test_a_file_is_written_from_buffers_in_any_parts(device, tmp_path):
    rng = random.Random(SEED)
    cuts = [0, 0, 5, 4096, 70_000, 69 * MIB, len(DATA)]
    ranges = rng.sample(list(zip(cuts, cuts[1:], strict=False)), len(cuts) - 1)
    with tierio.open(tmp_path / "out", "w") as file:
        buffers = [in_parts(device, DATA[start:end], rng) for start, end in ranges]
        file.write_many_from(buffers, [start for start, _ in ranges])
    assert (tmp_path / "out").read_bytes() == DATA
    (tmp_path / "out").unlink()


@pytest.mark.parametrize("direct", [False, True])
def test_values_go_both_ways_and_stats_show_the_path(device, server, kv, direct):
    rng = random.Random(SEED)
    values = [DATA[n : n + size] for n, size in enumerate([0, *sizes(rng, 30), 33 * MIB, 5])]
    keys = [f"key-{number}" for number in range(len(values))]
    assert all(kv.put_many(keys, [in_parts(device, value, rng) for value in values]))
    assert [kv.get(key) for key in keys] == values
    if direct:
        kv.flush()
        server.stop()
        server.start("--memory", "256M")
    moved = server.stats()["direct"][device.counter]

    buffers = [in_parts(device, b"?" * (len(value) + 3), rng) for value in [*values, b""]]
    lengths = kv.get_many_into([*keys, "absent"], buffers, direct=direct)
    assert lengths == [*map(len, values), None]
    assert [joined(device, parts) for parts in buffers] == [v + b"???" for v in [*values, b""]]
    total = sum(map(len, values))
    eventually(lambda: server.stats()["direct"][device.counter] == moved + total)
    assert (server.stats()["direct"]["disk_bytes"] > 0) == direct

    offsets = [rng.randrange(len(value) + 2) for value in values]
    buffers = [device.buffer(b"?" * size) for size in sizes(rng, len(keys))]
    lengths = kv.get_many_into(keys, buffers, offsets, direct=direct)
    for value, at, got, length in zip(
        values, offsets, map(device.read, buffers), lengths, strict=True
    ):
        wanted = value[at : at + len(got)]
        assert (length, got) == (len(wanted), wanted.ljust(len(got), b"?"))


def test_a_call_comes_after_the_work_that_is_pending_on_its_stream(device, kv, path):
    buffer = device.buffer(bytes(1000))
    device.write_later(buffer, b"a" * 1000)
    kv.put("key", buffer)
    assert kv.get("key") == b"a" * 1000
    device.write_later(buffer, b"b" * 1000)
    tierio.open(path).read_into(buffer)
    assert device.read(buffer) == DATA[:1000]


@pytest.mark.parametrize("direct", [False, True])
def test_no_buffer_is_written_if_one_is_too_small(device, kv, direct):
    kv.put_many(["a", "b"], [DATA[: 32 * MIB], b"12"])
    buffers = [device.buffer(bytes(32 * MIB)), device.buffer(b"?")]
    with pytest.raises(tierio.BufferTooSmall):
        kv.get_many_into(["a", "b"], buffers, direct=direct)
    assert joined(device, buffers) == bytes(32 * MIB) + b"?"


def test_bad_calls_name_their_cause(device, kv, path):
    buffer, file = device.buffer(b"1234"), tierio.open(path)
    for call, words in [
        (lambda: kv.put_many(["a", "b"], [buffer, b"host"]), "one call has buffers on"),
        (lambda: kv.put_many(["a", "b"], [buffer]), "2 keys"),
        (lambda: kv.get_many_into(["a"], [buffer], [0, 0]), "offsets"),
        (lambda: file.read_many_into([buffer], [0, 0]), "1 buffers but 2 offsets"),
        (lambda: file.write_from(buffer), "not open for writing"),
    ]:
        with pytest.raises(tierio.InvalidArgument, match=words):
            call()
    assert kv.keys() == []


def test_more_threads_than_double_buffers_take_turns(device, path):
    file, buffers = tierio.open(path), [device.buffer(bytes(9 * MIB)) for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(file.read_into, buffers, range(6))) == [9 * MIB] * 6
    assert list(map(device.read, buffers)) == [DATA[at : at + 9 * MIB] for at in range(6)]


def test_one_half_is_copied_while_the_other_is_worked_on(stand_in, path, tmp_path):
    buffer = stand_in.buffer(bytes(64 * MIB))
    with tierio.open(path) as source, tierio.open(tmp_path / "out", "w") as target:
        for transfer in (source.read_into, target.write_from):
            stand_in.most_bytes_in_flight()
            transfer(buffer)
            # A quarter of the call is in each half.
            assert stand_in.most_bytes_in_flight() == 32 * MIB
            assert stand_in.is_idle()
    (tmp_path / "out").unlink()


def test_a_failed_copy_is_an_error_that_leaves_nothing_behind(stand_in, kv, path):
    value = DATA[: 17 * MIB]
    buffer, file = stand_in.buffer(value), tierio.open(path)
    kv.put_many(["key", "old"], [value, b"old"])
    for call in (
        lambda: kv.put("old", buffer),
        lambda: kv.get_into("key", buffer),
        lambda: file.read_into(buffer),
    ):
        for nth in (1, 2, 3):
            stand_in.fail_copy(nth)
            with pytest.raises(tierio.DeviceError, match="an injected fault"):
                call()
            assert stand_in.is_idle()
    assert kv.get("old") == b"old"
    assert kv.get_into("key", buffer) == len(value)
    assert stand_in.read(buffer) == value
