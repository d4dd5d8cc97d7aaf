"""Which weights each request runs on: the model's, and those of its LoRA adapter."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path

from .._engine_connection import log
from .._errors import Error
from .._identity import WeightFiles, digest_of, private_id

_ADAPTER_FILES = ("adapter_model.*", "new_embeddings.*")


@dataclass(frozen=True)
class _Adapter:
    path: str
    digest: str
    files: WeightFiles | None


class Scope:
    """One set of weights. Once they may have changed it is spoiled, and names no KV any more."""

    def __init__(self, name: str, files: WeightFiles | None, spoiled: set[str]) -> None:
        self.name = name
        self._files = files
        self._spoiled = spoiled

    @property
    def is_spoiled(self) -> bool:
        return self.name in self._spoiled

    def verify(self) -> bool:
        """Whether it still holds. This may wait for a file system.

        vLLM reads an adapter again after it has evicted it, and tells nobody.
        """
        if not self.is_spoiled and self._files and not self._files.is_current():
            log.warning("tierio keeps no more KV of a LoRA adapter, since its files have changed")
            self._spoiled.add(self.name)
        return not self.is_spoiled


class Scopes:
    def __init__(
        self, model: str, lora_config: object, cache_dir: str | os.PathLike[str] | None
    ) -> None:
        self._model = model
        # Why `_model` no longer names the weights.
        self._change: str | None = None
        self._lora_config = lora_config
        self._cache_dir = cache_dir
        self._adapters: dict[int, _Adapter] = {}
        self._given: set[str] = set()
        self._spoiled: set[str] = set()

    def for_request(self, lora: Any) -> Scope:
        # Not sooner, since an update comes in many calls.
        if self._change is not None:
            self._model, self._change = private_id(self._change), None
        if lora is None:
            return self._scope(self._model, None)
        known = self._adapters.get(lora.lora_int_id)
        if known is None:
            self.adapter_loaded(lora, self.examine(lora))
        elif known.path != lora.lora_path:
            # Which of the two a worker has depends on what it has evicted.
            digest = private_id("two LoRA adapters have one id")
            self.adapter_loaded(lora, _Adapter(lora.lora_path, digest, None))
        adapter = self._adapters[lora.lora_int_id]
        return self._scope(self._name_with(adapter), adapter.files)

    def is_loaded_anew(self, lora: Any) -> bool:
        return bool(lora.load_inplace) or lora.lora_int_id not in self._adapters

    def examine(self, lora: Any) -> _Adapter:
        """Call it before a worker reads the adapter."""
        folder = Path(get_adapter_absolute_path(lora.lora_path))
        try:
            paths = [path for pattern in _ADAPTER_FILES for path in folder.glob(pattern)]
            files = WeightFiles(paths)
            if paths and (digest := files.digest(self._cache_dir)):
                return _Adapter(lora.lora_path, digest_of(digest, lora.is_3d_lora_weight), files)
        except (Error, OSError):
            # A bad adapter is for vLLM to report. Raised here, it would end the engine.
            pass
        reason = f"it cannot read the LoRA adapter in {str(folder)!r}"
        return _Adapter(lora.lora_path, private_id(reason), None)

    def adapter_loaded(self, lora: Any, adapter: _Adapter) -> None:
        replaced = self._adapters.get(lora.lora_int_id)
        if replaced and replaced.digest != adapter.digest:
            self._spoiled.add(self._name_with(replaced))
        self._adapters[lora.lora_int_id] = adapter

    def weights_changed(self, reason: str) -> None:
        self._spoiled |= self._given
        self._given.clear()
        self._change = reason

    def _name_with(self, adapter: _Adapter) -> str:
        return digest_of(self._model, adapter.digest, self._lora_config)

    def _scope(self, name: str, files: WeightFiles | None) -> Scope:
        self._given.add(name)
        return Scope(name, files, self._spoiled)
