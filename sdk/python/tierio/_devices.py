"""Describes a call's buffers on an accelerator, for the native module."""

import math
import sys
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from ._errors import InvalidArgument

if TYPE_CHECKING:
    from ._staging import TorchMemory

_CPU = "the CPU"
_DLPACK_DEFAULT_STREAM = 1


class CudaMemory(NamedTuple):
    # The address and length of each part of each buffer.
    buffers: list[list[tuple[int, int]]]
    stream: int
    # The tensors or arrays, held so that their memory stays allocated.
    owners: object


def describe(buffers: Sequence[Any], is_written: bool) -> "CudaMemory | TorchMemory | None":
    """The buffers as the native module takes them, or None if they are all on the CPU."""
    lists = [list(one) if isinstance(one, list | tuple) else [one] for one in buffers]
    parts = [part for one in lists for part in one]
    places = sorted({_place(part) for part in parts})
    if places in ([], [_CPU]):
        return None
    if len(places) > 1:
        raise InvalidArgument(f"one call has buffers on {places[0]} and on {places[1]}")
    if not _is_tensor(parts[0]):
        return _of_cuda_arrays(lists, is_written)
    for tensor in parts:
        _check(tensor)
    torch, device = sys.modules["torch"], parts[0].device
    # ROCm's devices are called "cuda" too, but libcuda cannot reach them.
    if device.type == "cuda" and not torch.version.hip:
        ranges = [[(part.data_ptr(), part.nbytes) for part in one] for one in lists]
        return CudaMemory(ranges, torch.cuda.current_stream(device).cuda_stream, lists)
    from ._staging import TorchMemory

    return TorchMemory(lists, device)


def _is_tensor(part: Any) -> bool:
    return hasattr(part, "is_cpu")


def _place(part: Any) -> str:
    if _is_tensor(part):
        return _CPU if part.is_cpu else str(part.device)
    return "a CUDA array's GPU" if hasattr(part, "__cuda_array_interface__") else _CPU


def _check(tensor: Any) -> None:
    if tensor.is_meta:
        raise InvalidArgument("a tensor has no memory")
    if not tensor.is_contiguous():
        raise InvalidArgument("a tensor must be contiguous")
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgument("a tensor must not be a conjugate or negative view")


def _of_cuda_arrays(lists: list[list[Any]], is_written: bool) -> CudaMemory:
    described = [[part.__cuda_array_interface__ for part in one] for one in lists]
    streams = {array.get("stream") for one in described for array in one} - {None}
    if len(streams) > 1:
        raise InvalidArgument("the CUDA arrays of one call must name one stream")
    ranges = [[_range_of(array, is_written) for array in one] for one in described]
    stream = streams.pop() if streams else 0
    # JAX names no stream, even for an array that it still computes. An export makes ours wait, and
    # keeps the memory if the array is deleted.
    exports = [
        part.__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM)
        for part, array in zip(chain(*lists), chain(*described), strict=True)
        if array.get("stream") is None and hasattr(part, "__dlpack__")
    ]
    return CudaMemory(ranges, stream, (lists, exports))


def _range_of(array: dict[str, Any], is_written: bool) -> tuple[int, int]:
    (address, is_read_only), shape = array["data"], array["shape"]
    if is_written and is_read_only:
        raise InvalidArgument("a CUDA array must be writable")
    item_bytes = int(array["typestr"][2:].partition("[")[0])
    size = math.prod(shape) * item_bytes
    for dimension, stride in enumerate(array.get("strides") or ()):
        if (
            size
            and shape[dimension] > 1
            and stride != math.prod(shape[dimension + 1 :]) * item_bytes
        ):
            raise InvalidArgument("a CUDA array must be contiguous")
    return address, size
