"""An adapter's connection to a node, on which every failure counts as a miss."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from . import KV, Error, Unavailable, connect
from ._engine_settings import Settings

PROBE_EVERY_SECONDS = 0.25

log = logging.getLogger("tierio")
T = TypeVar("T")


class Connection:
    """Calls one namespace. While the node is away, calls miss at once and a thread probes it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._kv: KV | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        # The probing thread, which exists exactly while the node is away.
        self._prober: threading.Thread | None = None
        self._last_refusal = ""
        began = time.monotonic()
        try:
            self._open()
        except Unavailable as error:
            # A node that we could not start has bad settings. One that is silent may yet wake.
            if settings.starts_node and time.monotonic() - began < settings.timeout:
                raise
            self._lose(error)

    def call(self, work: Callable[[KV], T], otherwise: T) -> T:
        if prober := self._prober:
            if not prober.is_alive() and self._prober is prober:
                self._lose(Unavailable("the node was away when this process was forked"))
            return otherwise
        try:
            return work(self._open())
        except Unavailable as error:
            self._lose(error)
        except Error as error:
            # A refusal, such as of an oversized value, would repeat on every call, so warn once.
            if self._last_refusal != type(error).__name__:
                self._last_refusal = type(error).__name__
                log.warning("tierio refused a call, which counts as a miss: %s", error)
        return otherwise

    def close(self) -> None:
        self._closed.set()
        self._kv = None

    def _open(self) -> KV:
        if self._closed.is_set():
            raise Unavailable("the adapter is closed")
        if (kv := self._kv) is None:
            given = self._settings
            node = connect(given.cache_dir, start=given.start, timeout=given.timeout)
            kv = self._kv = node.kv(given.namespace, immutable=True)
        return kv

    def _lose(self, cause: Unavailable) -> None:
        with self._lock:
            if self._closed.is_set() or (self._prober and self._prober.is_alive()):
                return
            # Log the text only, since a handler that kept the error would keep the call's buffers.
            log.warning("tierio misses until its node answers: %s", str(cause))
            prober = threading.Thread(
                target=_probe_until_done,
                args=(weakref.WeakMethod(self._probe), self._closed),
                name="tierio-probe",
                daemon=True,
            )
            prober.start()
            self._prober = prober

    def _probe(self) -> bool:
        try:
            self._open().exists_many([])
        except Error:
            return False
        with self._lock:
            self._prober = None
        log.warning("tierio's node answers again")
        return True


def _probe_until_done(
    weak_probe: Callable[[], Callable[[], bool] | None], closed: threading.Event
) -> None:
    """Probes until the node answers, or the adapter is closed or just dropped."""
    while not closed.wait(PROBE_EVERY_SECONDS):
        if (probe := weak_probe()) is None or probe():
            return
        del probe
