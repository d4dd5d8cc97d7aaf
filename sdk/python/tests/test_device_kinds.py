"""What is particular to CUDA, and to the devices that torch drives. cuFile's tests are in C."""

import gc
from types import SimpleNamespace

import accelerators
import pytest
import soft_npu
import tierio
import torch

MIB = 1 << 20


@pytest.fixture
def cuda(request):
    return accelerators.choose("soft-cuda", request.config)


@pytest.fixture
def npu(request):
    return accelerators.choose("soft-npu", request.config)


def test_a_cuda_tensor_goes_by_the_driver_on_its_current_stream(cuda, kv, monkeypatch):
    array = cuda.buffer(b"old!")

    class OnCuda(torch.Tensor):
        """All that a torch without CUDA can make of one."""

        is_cpu, device = False, torch.device("cuda:0")

        def data_ptr(self):
            return array.address.value

    stream = SimpleNamespace(cuda_stream=cuda.stream.value)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    cuda.write_later(array, b"new!")
    kv.put("key", torch.empty(2, dtype=torch.bfloat16).as_subclass(OnCuda))
    assert kv.get("key") == b"new!"


def test_a_queue_takes_cuda_arrays_and_keeps_them_alive(cuda, kv):
    buffer = cuda.buffer(bytes(5))
    with kv.queue(1) as queue:
        queue.submit_put(["key"], [cuda.buffer(b"value")])
        gc.collect()
        queue.submit_get(["key"], [buffer])
    assert cuda.read(buffer) == b"value"


def test_an_array_that_names_no_stream_is_asked_to_finish_first(cuda, kv):
    array = cuda.buffer(b"old!")
    cuda.write_later(array, b"new!")
    del array.__cuda_array_interface__["stream"]
    array.__dlpack__ = lambda stream: stream == 1 and cuda.read(array)
    kv.put("key", array)
    assert kv.get("key") == b"new!"


def test_a_queue_waits_for_the_default_stream_of_the_thread_that_submits(cuda, kv):
    cuda.stream.value = 2
    array = cuda.buffer(b"old!")
    cuda.write_later(array, b"new!")
    with kv.queue(1) as queue:
        queue.submit_put(["key"], [array])
    assert kv.get("key") == b"new!"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": (4096, False)}, "the 8 bytes at 0x1000 are not on a GPU"),
        ({"shape": (9,)}, "the 9 bytes at .* are not on a GPU"),
        ({"shape": (2, 2), "strides": (4, 1)}, "contiguous"),
        ({"data": (4096, True)}, "writable"),
    ],
)
def test_a_bad_cuda_array_is_refused(cuda, kv, change, words):
    array = cuda.buffer(bytes(8))
    array.__cuda_array_interface__ |= change
    with pytest.raises(tierio.InvalidArgument, match=words):
        kv.get_into("key", array)


def test_each_gpu_has_its_own_context_and_one_call_has_one_gpu(cuda, kv):
    second = accelerators.SoftCuda(gpu=1)
    here, there = cuda.buffer(b"moved"), second.buffer(bytes(5))
    kv.put("key", here)
    kv.get_into("key", there)
    assert second.read(there) == b"moved"
    with pytest.raises(tierio.InvalidArgument, match="one stream"):
        kv.put("key", [here, there])
    del there.__cuda_array_interface__["stream"]
    with pytest.raises(tierio.InvalidArgument, match="GPU 0 and GPU 1"):
        kv.put("key", [here, there])


def test_tensors_of_any_kind_are_filled(npu, kv):
    source = torch.randn(3, 4).to(torch.bfloat16)
    kv.put("key", source)
    with torch.inference_mode():
        made_for_inference = torch.empty(3, 4, dtype=torch.bfloat16, device="npu")
    parameter = torch.nn.Parameter(torch.empty(3, 4, dtype=torch.bfloat16, device="npu"))
    rows = torch.empty(5, 4, dtype=torch.bfloat16, device="npu")[1:4]
    for tensor in (made_for_inference, parameter, rows):
        assert kv.get_into("key", tensor) == 24
        assert torch.equal(tensor.detach().cpu(), source)
    with pytest.raises(tierio.InvalidArgument, match="contiguous"):
        kv.put("key", rows.T)
    with kv.queue() as queue, pytest.raises(tierio.InvalidArgument, match="on a thread"):
        queue.submit_get(["key"], [rows])


def test_a_device_without_streams_copies_as_it_goes(npu, kv, monkeypatch):
    monkeypatch.delattr(soft_npu.Module, "Stream")
    monkeypatch.setattr("tierio._staging._pools", {})
    value = bytes(range(256)) * (36 << 10)
    kv.put("key", npu.buffer(value))
    buffer = npu.buffer(bytes(len(value)))
    npu.most_bytes_in_flight()
    assert kv.get_into("key", buffer) == 9 * MIB
    assert npu.most_bytes_in_flight() == 4 * MIB
    assert npu.read(buffer) == value


def test_an_interrupt_stays_one_and_ends_the_copies(npu, kv, monkeypatch):
    kv.put("key", bytes(9 * MIB))
    buffer = npu.buffer(bytes(9 * MIB))
    monkeypatch.setattr(torch.npu, "failure", KeyboardInterrupt())
    npu.fail_copy(2)
    with pytest.raises(KeyboardInterrupt):
        kv.get_into("key", buffer)
    assert npu.is_idle()
