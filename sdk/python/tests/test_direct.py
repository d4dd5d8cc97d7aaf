"""Direct storage as Python has it. Its paths and faults are tested from Rust."""

import ctypes
import fcntl
import os
import random
import select
import signal

import numpy
import pytest
import tierio
import torch
from serving import eventually

# Not every build of Python has these.
MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2
DATA = random.Random(1).randbytes((3 << 20) + 5)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    return tmp_path / "f"


def test_any_buffer_is_filled_from_a_file(path):
    array, tensor, layers = (
        numpy.zeros(1000),
        torch.zeros(9, dtype=torch.bfloat16),
        [bytearray(3), bytearray(9)],
    )
    with tierio.open(path) as file:
        assert file.size == len(DATA)
        assert file.read_many_into([array, tensor, layers], [1, 1 << 20, len(DATA) - 5]) == [
            8000,
            18,
            5,
        ]
    assert array.tobytes() == DATA[1:8001]
    assert tensor.view(torch.uint8).numpy().tobytes() == DATA[1 << 20 :][:18]
    assert b"".join(layers) == DATA[-5:] + bytes(7)


def test_a_node_reads_and_writes_by_path(kv, server, tmp_path):
    node, room = tierio.connect(server.cache_dir), bytearray(4)
    node.write_from(tmp_path / "new", [b"abc", b"def"])
    assert (node.read_into(str(tmp_path / "new"), room, offset=3), room) == (3, b"def\0")


def test_failures_are_those_of_the_built_in_open(path):
    with pytest.raises(FileNotFoundError, match="absent"):
        tierio.open(path.with_name("absent"))
    with pytest.raises(IsADirectoryError):
        tierio.open(path.parent)
    with pytest.raises(tierio.InvalidArgument, match='not "a"'):
        tierio.open(path, "a")
    file = tierio.open(path)
    with pytest.raises(tierio.InvalidArgument, match="negative"):
        file.read_into(bytearray(1), -1)
    with pytest.raises(tierio.InvalidArgument, match="writable"):
        file.read_into(b"x")
    file.close()
    file.close()
    with pytest.raises(tierio.InvalidArgument, match="is closed"):
        file.read_into(bytearray(1))


def test_a_queue_reads_and_writes_files_and_a_close_waits_for_it(path):
    room = bytearray(len(DATA))
    with tierio.Queue(2) as queue:
        with tierio.open(path.with_name("copy"), "w") as file:
            queue.submit_write(file, [DATA[9:], DATA[:9]], [9, 0])
        assert [(done.result, done.error) for done in queue.poll(None)] == [(None, None)]
        file = tierio.open(path.with_name("copy"))
        ticket = queue.submit_read(file, [room], [0])
        select.select([queue], [], [])
        assert [(done.ticket, done.result) for done in queue.poll()] == [(ticket, [len(DATA)])]
        with pytest.raises(tierio.InvalidArgument, match="no namespace"):
            queue.submit_flush()
    assert room == DATA


def test_direct_gets_read_the_disk_even_into_one_buffer_given_twice(kv, server):
    kv.put_many(["a", "b"], [DATA, DATA[::-1]])
    kv.flush()
    server.stop(signal.SIGKILL)
    server.start()
    buffer = tierio.allocate(4 << 20)
    assert kv.get_into("a", buffer, direct=True) == len(DATA)
    assert memoryview(buffer)[: len(DATA)] == DATA
    with kv.queue() as queue:
        queue.submit_get(["b", "c"], [memoryview(buffer)[:4], bytearray(1)], [1, 0], direct=True)
        assert queue.poll(None)[0].result == [4, None]
    assert bytes(buffer)[:4] == DATA[-2:-6:-1]
    eventually(lambda: server.stats()["direct"]["disk_bytes"] == len(DATA) + 4)
    assert kv.get_many_into(["a", "b"], [buffer, buffer], direct=True) == [len(DATA)] * 2
    assert server.stats()["disk"]["damage_found"] == 0


def test_a_shared_buffer_outlives_its_name_and_is_shared_with_a_child(path):
    tensor = torch.frombuffer(tierio.allocate(8192), dtype=torch.uint8)
    assert tensor.data_ptr() % 4096 == 0 and not tensor.any()
    with tierio.open(path) as file:
        file.read_into(tensor[:4096])
        if (child := os.fork()) == 0:
            os._exit(file.read_into(tensor[4096:], 4096) != 4096)
        assert os.waitpid(child, 0)[1] == 0
    assert tensor.numpy().tobytes() == DATA[:8192]


def test_only_memory_that_cannot_shrink_is_imported(path):
    fd = ctypes.CDLL(None).memfd_create(b"own", MFD_ALLOW_SEALING)
    os.write(fd, b"own bytes")
    with pytest.raises(tierio.InvalidArgument, match="F_SEAL_SHRINK"):
        tierio.import_buffer(fd)
    fcntl.fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK)
    buffer = tierio.import_buffer(fd)
    os.close(fd)
    assert (len(buffer), bytes(buffer)) == (9, b"own bytes")
    with open(os.devnull) as other, pytest.raises(tierio.InvalidArgument, match="neither"):
        tierio.import_buffer(other.fileno())
    with pytest.raises(tierio.TooLarge, match="memory"):
        tierio.allocate(1 << 62)
