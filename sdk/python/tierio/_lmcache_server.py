"""The `native_plugin` of `lmcache server`."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ._engine_connection import Connection, log
from ._engine_settings import Settings
from ._engine_store import EngineStore
from ._errors import InvalidArgument

THREADS = 4
# The ticket, whether the call succeeded, why not, and a result for each key.
Completion = tuple[int, bool, str, list[bool]]


class TierioL2Connector:
    """No call waits for the node. `event_fd` is readable while completions wait."""

    def __init__(self, **settings: object) -> None:
        if "namespace" not in settings:
            raise InvalidArgument(
                "tierio needs a namespace in adapter_params. LMCache's keys do not say the KV's"
                ' dtype or layout, so choose one that does, such as "lmcache-vllm-bf16"'
            )
        self._connection = Connection(Settings.parse(settings, None))
        self._store = EngineStore(self._connection, framework="lmcache server")
        # Apart, so that a request never waits behind stores, which can slow to the disk's pace.
        self._lookups = ThreadPoolExecutor(THREADS, "tierio-lookup")
        self._loads = ThreadPoolExecutor(THREADS, "tierio-load")
        self._writes = ThreadPoolExecutor(THREADS, "tierio-store")
        self._tickets = itertools.count(1)
        self._completions: deque[Completion] = deque()
        self._event_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)

    def event_fd(self) -> int:
        return self._event_fd

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        def store() -> list[bool]:
            # The server merges requests and ranks into one batch, so its order is no chain.
            return self._store.store(keys, [[memoryview(b)] for b in buffers], chain=False)

        return self._submit(self._writes, len(keys), store, needs_all=True)

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> int:
        def load() -> list[bool]:
            return self._store.load(keys, [[memoryview(buffer)] for buffer in buffers])

        return self._submit(self._loads, len(keys), load)

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit(self._lookups, len(keys), lambda: self._store.exists(keys))

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        return self._submit(self._writes, len(keys), lambda: self._store.delete(keys))

    def drain_completions(self) -> list[Completion]:
        # First, so that a completion which arrives from here on signals again.
        with suppress(BlockingIOError):
            os.eventfd_read(self._event_fd)
        return [self._completions.popleft() for _ in range(len(self._completions))]

    def close(self) -> None:
        """On return no buffer is in use."""
        for threads in (self._lookups, self._loads, self._writes):
            threads.shutdown()
        self._connection.close()
        event_fd, self._event_fd = self._event_fd, -1
        if event_fd >= 0:
            os.close(event_fd)

    def _submit(
        self,
        threads: ThreadPoolExecutor,
        key_count: int,
        work: Callable[[], list[bool]],
        needs_all: bool = False,
    ) -> int:
        ticket = next(self._tickets)

        def run() -> None:
            try:
                results = work()
                cause = "tierio did not take every value" if needs_all and not all(results) else ""
            except Exception as error:
                # LMCache would wait for the ticket for ever.
                log.exception("tierio failed a call")
                results, cause = [False] * key_count, repr(error)
            self._completions.append((ticket, not cause, cause, results))
            os.eventfd_write(self._event_fd, 1)

        threads.submit(run)
        return ticket
