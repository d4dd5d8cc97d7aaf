"""The devices that the tests run on: two stand-ins, or a real one that `--device` names."""

import ctypes
import functools
import subprocess
import tempfile
import weakref
from ctypes import byref, c_long, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import soft_npu
import torch


def choose(name, config):
    device = config.getoption("--device")
    if name == "installed":
        if not device:
            pytest.skip("needs an accelerator: pytest sdk/python/tests --device cuda")
        return TorchDevice(device)
    if device:
        pytest.skip("a stand-in would take the place of the real device")
    return SoftCuda() if name == "soft-cuda" else SoftNpu()


def as_tensor(data):
    return torch.frombuffer(bytearray(data) + b"\0", dtype=torch.uint8)[:-1]


class TorchDevice:
    def __init__(self, name):
        self.name = name
        is_cuda = torch.device(name).type == "cuda" and not torch.version.hip
        self.counter = "pinned_bytes" if is_cuda else "staged_bytes"

    def buffer(self, data):
        return as_tensor(data).to(self.name)

    def read(self, buffer):
        return buffer.cpu().numpy().tobytes()

    def write_later(self, buffer, data):
        """Behind enough other work that it is still pending on return."""
        source, busy = self.buffer(data), torch.ones(4096, 4096, device=self.name)
        for _ in range(20):
            busy = busy @ busy
        buffer.copy_(source)


class SoftNpu(TorchDevice):
    def __init__(self):
        soft_npu.register()
        super().__init__("npu")

    def write_later(self, buffer, data):
        buffer.copy_(as_tensor(data), non_blocking=True)

    def fail_copy(self, nth):
        torch.npu.fails_at = nth

    def is_idle(self):
        return torch.npu.bytes_in_flight == 0

    def most_bytes_in_flight(self):
        most, torch.npu.most_bytes_in_flight = torch.npu.most_bytes_in_flight, 0
        return most


@functools.cache
def soft_cuda_library():
    """Once it is loaded by its path, the loader gives it to whoever asks for its soname."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([Path(__file__).parents[3] / "tools/soft-cuda/build.sh", folder], check=True)
        library = ctypes.CDLL(f"{folder}/libcuda.so.1")
    library.soft_cuda_count.restype = c_long
    return library


class CudaArray:
    """As CuPy's, Numba's or JAX's."""

    def __init__(self, address, size, stream):
        self.address, self.size = c_uint64(address), c_size_t(size)
        fields = {"shape": (size,), "typestr": "|u1", "data": (address, False), "stream": stream}
        self.__cuda_array_interface__ = {"version": 3, **fields}


class SoftCuda:
    counter = "pinned_bytes"

    def __init__(self, gpu=0):
        self.library, self.context, self.stream = soft_cuda_library(), c_void_p(), c_void_p()
        self.library.cuDevicePrimaryCtxRetain(byref(self.context), gpu)
        self.call("cuStreamCreate", byref(self.stream), 1)

    def call(self, function, *arguments):
        self.library.cuCtxPushCurrent_v2(self.context)
        result = getattr(self.library, function)(*arguments)
        self.library.cuCtxPopCurrent_v2(byref(c_void_p()))
        assert result == 0, function

    def buffer(self, data):
        if not data:
            return CudaArray(0, 0, self.stream.value)
        address = c_uint64()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(len(data)))
        array = CudaArray(address.value, len(data), self.stream.value)
        weakref.finalize(array, self.library.cuMemFree_v2, address)
        self.write_later(array, data)
        self._finish()
        return array

    def write_later(self, array, data):
        self.pinned = bytes(data)
        self.call("cuMemHostRegister_v2", self.pinned, array.size, 0)
        self.call("cuMemcpyHtoDAsync_v2", array.address, self.pinned, array.size, self.stream)
        self.call("cuMemHostUnregister", self.pinned)

    def _finish(self):
        self.call("cuStreamSynchronize", self.stream)

    def read(self, array):
        self._finish()
        data = ctypes.create_string_buffer(array.size.value)
        if array.size:
            self.call("cuMemcpyDtoH_v2", data, array.address, array.size)
        return data.raw

    def fail(self, function, nth=1):
        self.library.soft_cuda_fail(function.encode(), c_long(nth))

    def fail_copy(self, nth):
        self.fail("copy", nth)

    def count(self, what):
        return self.library.soft_cuda_count(what.encode())

    def is_idle(self):
        return self.count("copies in flight") == self.count("contexts pushed") == 0

    def most_bytes_in_flight(self):
        return self.count("most bytes in flight")
