"""Lets vLLM's offloading connector run on a CPU, which vLLM itself refuses.

It only moves pages between the engine's cache and the shared host memory. The scheduler, the
manager of tiers and the tiers are the real ones. It takes one group of layers, and no chunk
of more than a block.
"""

import ctypes
import time
from typing import Any

import numpy
from numpy.typing import NDArray
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering import spec as tiering


class MemoryCopies(OffloadingWorker):
    def __init__(self, spec: Any, caches: Any) -> None:
        segments = getattr(tiering, "REGION_SEGMENTS", None)
        self._region = SharedOffloadRegion(
            engine_id=spec._engine_id,
            num_chunks=spec.num_chunks,
            rank=spec.config.parallel.rank,
            kv_bytes_per_chunk=spec.kv_bytes_per_chunk,
            cpu_page_size=spec.cpu_page_size_per_worker,
            **({"num_segments": segments} if segments else {}),
        )
        chunks = self._region.create_next_worker_view(spec.cpu_page_size_per_worker)
        self._start, self._chunk_stride = chunks.data_ptr(), chunks.stride(0)
        self._caches = caches
        self._finished: list[Any] = []

    def submit_store(self, job_id: int, blocks: Any, chunks: Any) -> bool:
        return self._copy(job_id, blocks, chunks, is_store=True)

    def submit_load(self, job_id: int, chunks: Any, blocks: Any, expedited: bool = False) -> bool:
        return self._copy(job_id, blocks, chunks, is_store=False)

    def get_finished(self) -> list[Any]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """A copy has ended by the time that it has been submitted."""

    make_compute_wait = wait

    def shutdown(self) -> None:
        self._region.cleanup()

    def _copy(self, job_id: int, blocks: Any, chunks: Any, is_store: bool) -> bool:
        began, count = time.monotonic(), len(chunks.block_ids)
        addresses, sizes = (array.reshape(-1, count).T for array in self._pages(blocks))
        for chunk, pages, lengths in zip(chunks.block_ids, addresses, sizes, strict=True):
            shared = self._start + int(chunk) * self._chunk_stride
            for page, length in zip(pages.tolist(), lengths.tolist(), strict=True):
                ctypes.memmove(*((shared, page) if is_store else (page, shared)), length)
                shared += length
        seconds = time.monotonic() - began
        self._finished.append(TransferResult(job_id, True, int(sizes.sum()), seconds))
        return True

    def _pages(self, blocks: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """The address and size of each block, layer by layer. Later releases give just that."""
        if hasattr(blocks, "ptrs"):
            return blocks.ptrs, blocks.sizes
        layers, ids = self._caches.tensors, numpy.array(blocks.block_ids, dtype="i8")
        addresses = [layer.tensor.data_ptr() + ids * layer.tensor.stride(0) for layer in layers]
        sizes = numpy.repeat([layer.page_size_bytes for layer in layers], len(ids))
        return numpy.concatenate(addresses), sizes


def get_worker(spec: Any, caches: Any) -> MemoryCopies:
    spec._worker = spec._worker or MemoryCopies(spec, caches)
    copies: MemoryCopies = spec._worker
    return copies
