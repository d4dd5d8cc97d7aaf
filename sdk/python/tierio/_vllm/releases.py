"""Where the supported releases of vLLM differ in what a tier is given and must give."""

import dataclasses
import importlib
import importlib.util
from typing import Any

from vllm.v1.kv_offload import base
from vllm.v1.kv_offload.tiering import base as tiering

_LOOKUP_MODULES = ("vllm.v1.kv_offload.async_lookup", "vllm.v1.kv_offload.tiering.async_lookup")
_EVENT_FIELDS = {field.name for field in dataclasses.fields(base.OffloadingEvent)}

AsyncLookupManager = importlib.import_module(
    next(filter(importlib.util.find_spec, _LOOKUP_MODULES))
).AsyncLookupManager
TierRequestContext = getattr(tiering, "SecondaryTierRequestContext", base.RequestOffloadingContext)
# The arguments of a tier's constructor that are vLLM's, and not settings of ours.
BASE_ARGUMENTS = (
    "primary_kv_view",
    "parent_ctx",
    "tier_type",
    "backpressure_detector",
    "access_mode",
)


def claim_memory(load: Any) -> bool:
    """Whether there is room to load into. Later releases find it only when they are asked to."""
    return not hasattr(load, "materialize") or bool(load.materialize())


def has_window(group: Any) -> bool:
    """The first release does not say, which affects only the order of eviction."""
    return bool(getattr(group, "sliding_window_size_in_chunks", None))


def offloading_event(**fields: object) -> Any:
    return base.OffloadingEvent(**{name: fields[name] for name in _EVENT_FIELDS & fields.keys()})
