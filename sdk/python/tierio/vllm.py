"""A secondary tier for vLLM's offloading connector. docs/frameworks.md has its configuration."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from vllm.v1.kv_offload.base import (
    Locality,
    LookupResult,
    Medium,
    OffloadingSpec,
    ReqContext,
    RequestOffloadingContext,
    ScheduleEndContext,
    get_offload_group_idx,
)
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.tiering.async_lookup import AsyncLookupManager
from vllm.v1.kv_offload.tiering.backpressure import BackpressureDetector
from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager, TransferJob

from ._engine_connection import Connection, log
from ._engine_settings import Settings
from ._engine_store import EngineStore

__all__ = ["TierioTier"]

_THREADS = 4


class _Lookups(AsyncLookupManager):
    def __init__(self, tier_type: str, store: EngineStore) -> None:
        self._engine_store = store
        super().__init__(tier_type)

    def batch_lookup(self, keys: list[bytes], req_context: ReqContext) -> list[bool]:
        return self._engine_store.exists(keys)


@dataclass
class _Run:
    """The chunks of one job and one group of layers, in the order of their tokens."""

    keys: list[bytes]
    chunk_ids: list[int]
    is_chain: bool
    after: bytes | None


@dataclass
class _ChainEnds:
    """For each group, the position and key of the last chunk that a request stored or loaded."""

    by_group: dict[int, tuple[int, bytes]] = field(default_factory=dict)


@dataclass
class _Outcome:
    done_keys: list[bytes]
    seconds: float


class TierioTier(SecondaryTierManager):
    """Only `drain_jobs` and `shutdown` wait for the node. All else runs on the tier's threads."""

    medium = Medium.STORAGE

    def __init__(
        self,
        offloading_spec: OffloadingSpec,
        primary_kv_view: memoryview,
        tier_type: str,
        backpressure_detector: BackpressureDetector | None = None,
        locality: str | None = None,
        **settings: object,
    ) -> None:
        super().__init__(offloading_spec, primary_kv_view, tier_type, backpressure_detector)
        self.locality = None if locality is None else Locality(locality)
        config = offloading_spec.config
        self._connection = Connection(Settings.parse(settings, "vllm"))
        files = FileMapper.from_offloading_spec("", offloading_spec, config.cache.blocks_per_chunk)
        self._store = EngineStore(
            self._connection,
            framework="vllm",
            # The model, the dtype, the parallel sizes and the groups of layers.
            run=files.get_run_config(),
            rank=config.parallel.rank,
            layout=config.kv_cache_layout,
            replicated=config.replicated_layout,
            chunk_bytes=self.block_size_bytes,
        )
        # A window's last chunks are of use without its first, so those groups make no chains.
        self._windowed_groups = {
            group.group_id for group in config.groups if group.sliding_window_size_in_chunks
        }
        self._memory = primary_kv_view.cast("B")
        self._lookups = _Lookups(tier_type, self._store)
        self._loads = ThreadPoolExecutor(_THREADS, "tierio-load")
        # A request keeps to one of these, so that a chain's head is stored before its tail.
        self._store_lanes = [ThreadPoolExecutor(1, "tierio-store") for _ in range(_THREADS)]
        self._jobs: dict[Future[_Outcome], TransferJob] = {}

    def on_new_request(self, req_context: ReqContext) -> RequestOffloadingContext:
        return RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        found = self._lookups.lookup(key, req_context)
        if found is None:
            return LookupResult.RETRY
        return LookupResult.HIT if found else LookupResult.MISS

    def on_schedule_end(self, context: ScheduleEndContext) -> None:
        self._lookups.flush()

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._lookups.cleanup(req_context.req_id)

    def submit_store(self, job_metadata: TransferJob) -> None:
        def store(run: _Run) -> list[bool]:
            return self._store.store(run.keys, self._rows(run), chain=run.is_chain, after=run.after)

        lane = self._store_lanes[hash(job_metadata.req_context.req_id) % _THREADS]
        self._submit(lane, job_metadata, store)

    def submit_load(self, job_metadata: TransferJob) -> None:
        def load(run: _Run) -> list[bool]:
            return self._store.load(run.keys, self._rows(run))

        self._submit(self._loads, job_metadata, load)

    def get_finished_jobs(self) -> Iterable[JobResult]:
        results = []
        for future in [future for future in self._jobs if future.done()]:
            job, outcome = self._jobs.pop(future), future.result()
            failed = set(job.keys).difference(outcome.done_keys)
            if job.is_promotion:
                # Or the lookup's hit would stand, and the load be tried again at every step.
                self._lookups.mark_miss(failed)
            results.append(
                JobResult(
                    job_id=job.job_id,
                    success=not failed,
                    successful_keys=outcome.done_keys if failed and job.is_promotion else None,
                    transfer_time=outcome.seconds,
                    transfer_bytes=len(outcome.done_keys) * self.block_size_bytes,
                )
            )
        return results

    def drain_jobs(self) -> None:
        wait(self._jobs)

    def shutdown(self) -> None:
        self._lookups.shutdown()
        for threads in (self._loads, *self._store_lanes):
            threads.shutdown()
        self._connection.close()
        # vLLM cannot unmap its memory while a view of it lives.
        self._memory.release()

    def _submit(
        self, threads: ThreadPoolExecutor, job: TransferJob, move: Callable[[_Run], list[bool]]
    ) -> None:
        runs = self._runs(job)

        def transfer() -> _Outcome:
            began, done_keys = time.monotonic(), list[bytes]()
            try:
                for run in runs:
                    done_keys += [key for key, ok in zip(run.keys, move(run), strict=True) if ok]
            except Exception:
                # Raised in the scheduler, it would end the engine.
                log.exception("tierio failed a transfer")
            return _Outcome(done_keys, time.monotonic() - began)

        self._jobs[threads.submit(transfer)] = job

    def _runs(self, job: TransferJob) -> list[_Run]:
        """A job's keys come as a set, so their order is recovered from their positions."""
        request = job.req_context
        ends = request.get_state(_ChainEnds) or _ChainEnds()
        request.set_state(ends)
        groups: dict[int, list[tuple[int, bytes, int]]] = defaultdict(list)
        for key, chunk_id in zip(job.keys, job.chunk_ids.tolist(), strict=True):
            position = request.get_offload_key_position(key) or 0
            groups[get_offload_group_idx(key)].append((position, key, chunk_id))
        runs = []
        for group, chunks in groups.items():
            positions, keys, chunk_ids = zip(*sorted(chunks), strict=True)
            is_chain = positions[0] > 0 and group not in self._windowed_groups
            end_position, end_key = ends.by_group.get(group, (0, None))
            after = end_key if is_chain and end_position < positions[0] else None
            if positions[-1] > end_position:
                ends.by_group[group] = positions[-1], keys[-1]
            runs.append(_Run(list(keys), list(chunk_ids), is_chain, after))
        return runs

    def _rows(self, run: _Run) -> list[list[memoryview]]:
        size = self.block_size_bytes
        return [[self._memory[row * size : (row + 1) * size]] for row in run.chunk_ids]
