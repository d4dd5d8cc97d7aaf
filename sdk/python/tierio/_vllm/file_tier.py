"""vLLM's own file tier, made to tell models apart. It is for a `kv://` mount."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any

from vllm.v1.kv_offload.base import LookupResult, OffloadingSpec, ReqContext
from vllm.v1.kv_offload.tiering.base import JobResult, TransferJob
from vllm.v1.kv_offload.tiering.fs.manager import FileSystemTierManager

from .._engine_settings import Settings
from .._identity import digest_of
from .engine import Engine
from .scopes import Scope


class TierioFileTier(FileSystemTierManager):
    """Its directory is named by the model's content, where vLLM's is named by the model's path."""

    def __init__(
        self,
        offloading_spec: OffloadingSpec,
        model_id: str | None = None,
        cache_dir: str | None = None,
        **given: object,
    ) -> None:
        self._engine = Engine.being_built(Settings("vllm", cache_dir, model_id=model_id))
        self._scopes: dict[str, Scope | None] = {}
        self._dropped: list[JobResult] = []
        spec = copy.copy(offloading_spec)
        name = digest_of(model_id, self._engine and self._engine.model)
        model = dataclasses.replace(spec.config.model, name=name)
        spec.config = dataclasses.replace(spec.config, model=model)
        super().__init__(spec, **given)

    def on_new_request(self, req_context: ReqContext) -> Any:
        scope = self._engine.scope_of(req_context.req_id) if self._engine else None
        self._scopes[req_context.req_id] = scope
        if scope:
            scope.verify()
        return super().on_new_request(req_context)

    def on_request_finished(self, req_context: ReqContext) -> None:
        self._scopes.pop(req_context.req_id, None)
        super().on_request_finished(req_context)

    def lookup(self, key: bytes, req_context: ReqContext) -> LookupResult:
        if (scope := self._scopes.get(req_context.req_id)) and scope.is_spoiled:
            return LookupResult.MISS
        return super().lookup(key, req_context)

    def submit_store(self, job_metadata: TransferJob) -> None:
        scope = self._scopes.get(job_metadata.req_context.req_id)
        if self._engine is None or (scope and scope.verify()):
            super().submit_store(job_metadata)
        else:
            self._dropped.append(JobResult(job_metadata.job_id, success=False))

    def get_finished_jobs(self) -> Iterable[JobResult]:
        dropped, self._dropped = self._dropped, []
        return [*dropped, *super().get_finished_jobs()]
