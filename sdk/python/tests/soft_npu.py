"""A torch device called "npu", whose memory the host can reach only by `copy_`.

Like tools/soft-cuda, it runs a non-blocking copy only when something waits for it, so a missing
wait gives wrong bytes every time.
"""

import contextlib
import functools
import threading
import weakref

import torch
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

_lock = threading.RLock()
_memory = {}
# The address of every tensor, which no process can map.
_NOWHERE = 0x70 << 56
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, len(stream.work)

    def synchronize(self):
        with _lock:
            while self.stream.done < self.position:
                work, self.stream.work[self.stream.done] = self.stream.work[self.stream.done], None
                self.stream.done += 1
                work()


class Stream:
    def __init__(self, device=None):
        self.work, self.done = [], 0

    def record_event(self):
        return Event(self)

    def wait_stream(self, other):
        self.work.append(other.record_event().synchronize)

    def synchronize(self):
        self.record_event().synchronize()


class Module(_DummyBackendModule):
    Stream = Stream

    def __init__(self):
        self.default, self.local = Stream(), threading.local()
        self.bytes_in_flight = self.most_bytes_in_flight = 0
        # Counts down with each copy, and the one that makes it zero fails.
        self.fails_at, self.failure = 0, RuntimeError("an injected fault")

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before


def _empty(size, dtype=None, **_):
    tensor = torch._C._acc.create_empty_tensor(tuple(size), dtype or torch.float32)
    storage = torch._C._construct_storage_from_data_pointer(_NOWHERE, tensor.device, tensor.nbytes)
    _memory[storage._cdata] = torch.full([tensor.nbytes], 0xA5, dtype=torch.uint8, device="cpu")
    weakref.finalize(storage, _memory.pop, storage._cdata)
    attach = torch.ops.aten.set_.source_Storage_storage_offset
    return attach.redispatch(_CPU_KERNEL, tensor, storage, 0, tensor.shape, tensor.stride())


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    items = _memory[tensor.untyped_storage()._cdata].view(tensor.dtype)
    return items.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _copy(target, source, non_blocking=False):
    npu, size = torch.npu, target.nbytes
    if not size:
        return target
    into, out_of = _on_host(target), _on_host(source)

    def work():
        npu.bytes_in_flight -= size
        with torch.inference_mode():
            into.copy_(out_of)

    with _lock:
        npu.fails_at -= 1
        if npu.fails_at == 0:
            raise npu.failure
        npu.bytes_in_flight += size
        npu.most_bytes_in_flight = max(npu.most_bytes_in_flight, npu.bytes_in_flight)
        npu.current_stream().work.append(work)
    if not non_blocking:
        npu.current_stream().synchronize()
    return target


@functools.cache
def register():
    _setup_privateuseone_for_python_backend("npu", Module())
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", lambda size, _, **rest: _empty(size, **rest), "PrivateUse1")
    library.impl("copy_", _copy, "PrivateUse1")
    for name in ("view", "as_strided"):
        on_any_device = getattr(torch.ops.aten, name).default.redispatch
        library.impl(name, functools.partial(on_any_device, _CPU_KERNEL), "PrivateUse1")
    return library
