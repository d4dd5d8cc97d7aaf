"""The connector to `lmcache server`, which carries a request's label as its salt."""

from typing import Any

from lmcache.integration.vllm import lmcache_mp_connector
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from .lmcache_labels import Labels


class LMCacheMPConnector(lmcache_mp_connector.LMCacheMPConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        if role == KVConnectorRole.SCHEDULER:
            self._labels = Labels(vllm_config)
        super().__init__(vllm_config, role, kv_cache_config)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        found = super().get_num_new_matched_tokens(request, num_computed_tokens)
        # The lookup may have begun before the weights changed.
        label = self.request_trackers[request.request_id].cache_salt
        return (0, False) if found[0] and not self._labels.holds(label) else found

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        plan = super().build_connector_meta(scheduler_output)
        for transfer in plan.requests:
            if transfer.direction == "STORE":
                transfer.cache_salt = self._labels.checked(transfer.cache_salt)
        return plan

    def _get_or_create_request_tracker(self, request: Any) -> Any:
        known = self.request_trackers.get(request.request_id)
        tracker = super()._get_or_create_request_tracker(request)
        if tracker is not known:
            tracker.cache_salt = self._labels.of(request)
        return tracker
