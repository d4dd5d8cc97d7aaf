"""What only NVIDIA's own driver, and the libraries on top of it, can show."""

import os
import subprocess
import sys

import accelerators
import numpy
import pytest
import torch
from serving import HANG_SECONDS, SEED

MIB = 1 << 20
DATA = numpy.random.default_rng(SEED).bytes(70 * MIB)
READ = """
import pathlib, sys, tierio, torch
expected = pathlib.Path(sys.argv[1]).read_bytes()
tensor = torch.zeros(len(expected), dtype=torch.uint8, device="cuda")
tierio.open(sys.argv[1]).read_into(tensor)
assert tensor.cpu().numpy().tobytes() == expected
"""


@pytest.fixture(autouse=True)
def gpu(request):
    device = accelerators.choose("installed", request.config)
    if device.counter != "pinned_bytes":
        pytest.skip("needs an NVIDIA GPU")
    return device


def put(kv, buffer, is_queued):
    if not is_queued:
        return kv.put("key", buffer)
    with kv.queue(1) as queue:
        queue.submit_put(["key"], [buffer])


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_put_waits_for_a_stream_of_torch_other_than_the_default(gpu, kv, is_queued):
    buffer = gpu.buffer(bytes(1000))
    kv.put("key", buffer)
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu.write_later(buffer, b"a" * 1000)
        put(kv, buffer, is_queued)
    assert kv.get("key") == b"a" * 1000


@pytest.mark.parametrize("is_queued", [False, True])
@pytest.mark.parametrize("stream", ["null", "ptds", "own"])
def test_a_put_waits_for_the_stream_that_a_cupy_array_names(kv, stream, is_queued):
    cupy = pytest.importorskip("cupy")
    streams = cupy.cuda.Stream
    with streams(non_blocking=True) if stream == "own" else getattr(streams, stream):
        array, busy = cupy.zeros(1000, "u1"), cupy.ones((4096, 4096), "f4")
        # The first round loads kernels and pins memory, which may wait for everything.
        for byte in (1, 2):
            for _ in range(50):
                busy = busy @ busy
            array.fill(byte)
            put(kv, array, is_queued)
            assert kv.get("key") == bytes([byte]) * 1000


def test_a_queued_put_outlives_the_stream_of_its_array(kv):
    cupy = pytest.importorskip("cupy")
    with kv.queue(1) as queue:
        for byte in range(8):
            with cupy.cuda.Stream(non_blocking=True):
                array, busy = cupy.zeros(1000, "u1"), cupy.ones((4096, 4096), "f4")
                for _ in range(20):
                    busy = busy @ busy
                array.fill(byte)
                queue.submit_put([str(byte)], [array])
    assert [kv.get(str(byte)) for byte in range(8)] == [bytes([byte]) * 1000 for byte in range(8)]


def test_a_queued_put_keeps_an_array_that_jax_deletes(kv, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip("jax.numpy")
    with kv.queue(1) as queue:
        for byte in range(12):
            array = arrays.full(16 * MIB, byte, "u1")
            queue.submit_put([str(byte)], [array])
            array.delete()
    assert [set(kv.get(str(byte))) for byte in range(12)] == [{byte} for byte in range(12)]


@pytest.mark.parametrize("is_queued", [False, True])
def test_a_put_waits_for_an_array_that_jax_still_computes(kv, is_queued, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip("jax.numpy")
    for number in range(5):
        array = arrays.ones((4096, 4096))
        for _ in range(30):
            array = array @ array / 4096
        array += number
        put(kv, array, is_queued)
        assert kv.get("key") == numpy.full((4096, 4096), 1 + number, "f4").tobytes()


@pytest.mark.parametrize(
    "setting",
    [
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync",
        "CUFILE_USE_PCIP2PDMA=true",
    ],
)
def test_a_file_is_read_with_any_allocator_and_whether_or_not_gpudirect_works(tmp_path, setting):
    (tmp_path / "data").write_bytes(DATA)
    environment = os.environ | dict([setting.split("=")])
    command = [sys.executable, "-c", READ, "data"]
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=HANG_SECONDS, check=True)
    (tmp_path / "data").unlink()
