"""What becomes of an SGLang scheduler's keys when its weights are changed while it runs."""

from .._engine_connection import log
from .._identity import private_id


class Updates:
    """The scheduler's thread reports to this, and the storage threads read it.

    SGLang keeps its cached KV through an update unless it is told to flush. It would back that up
    later, and compute more on top of it, so from an update to a flush its KV fits no identity.
    """

    def __init__(self) -> None:
        self.is_settled = True
        # This changes only at a flush, so a backup in flight keeps the identity of its weights.
        self.latest: str | None = None
        self._has_changed = False
        self._is_unused = False

    def before_change(self) -> None:
        # Trainers flush with their last tensors and only then end the update. An id under which
        # nothing has been computed can stand for the finished weights too.
        if not self._is_unused:
            self._has_changed = True
            self.wait_for_flush("the weights are being changed")

    def wait_for_flush(self, reason: str) -> None:
        if self.is_settled:
            self.is_settled = False
            log.warning("tierio misses until SGLang's cache is flushed, since %s", reason)

    def before_batch(self) -> None:
        self._is_unused = False

    def after_flush(self) -> None:
        if self._has_changed:
            # Even an update from disk may hold only some tensors, so its files name no model.
            self.latest = private_id("the weights were changed while SGLang ran")
            self._has_changed, self._is_unused = False, True
        self.is_settled = True


updates = Updates()
