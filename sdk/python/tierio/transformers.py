"""Prefix caching for a transformers model, across processes, restarts and machines."""

import hashlib
import os
from collections.abc import Sequence

import torch
from transformers import DynamicCache, DynamicLayer, PreTrainedModel

from ._engine_connection import Connection
from ._engine_settings import Settings
from ._engine_store import EngineStore, count_leading
from ._errors import InvalidArgument

__all__ = ["PrefixCache"]

_SAMPLES_PER_WEIGHT = 256
_MEDIA_TOKEN_SETTINGS = [
    f"{kind}_token_{suffix}" for kind in ("image", "video", "audio") for suffix in ("id", "index")
]
# Where PEFT's layers say which of their weights count, and by how much.
_ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "scaling")


class PrefixCache:
    """Keeps the KV of prompts in blocks of `block_tokens`. A node that is away is a miss.

    A prompt is one sequence of text tokens, with no padding, that starts at position 0. Make a new
    `PrefixCache` after changing the model's weights or adapters.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        block_tokens: int = 32,
        namespace: str = "transformers",
        cache_dir: str | os.PathLike[str] | None = None,
        start: bool = Settings.start,
        timeout: float = Settings.timeout,
    ) -> None:
        if type(block_tokens) is not int or block_tokens < 1:
            raise InvalidArgument(f"block_tokens must be 1 or more, not {block_tokens!r}")
        settings = Settings(namespace, cache_dir, start, timeout)
        self._config, self._block_tokens = model.config, block_tokens
        self._media_tokens = {getattr(model.config, name, None) for name in _MEDIA_TOKEN_SETTINGS}
        self._samples = _states_of_one_token(model)
        config = model.config.to_dict()
        # The weights identify the model, wherever they were loaded from and by what.
        for name in ("_name_or_path", "transformers_version"):
            config.pop(name, None)
        self._store = EngineStore(
            Connection(settings),
            framework="transformers",
            config=config,
            weights=_fingerprint(model),
            adapters=_adapter_settings(model),
            states=_geometry(self._samples),
            block_tokens=block_tokens,
        )

    def restore(self, input_ids: torch.Tensor | Sequence[int]) -> DynamicCache:
        """The KV of the longest cached prefix, whose length is its `get_seq_length()`.

        That may be 0. The last token is always left, since the model needs one to give logits.
        """
        keys = self._keys(_tokens(input_ids)[:-1])
        keys = keys[: self._store.longest_prefix(keys)]
        cache = DynamicCache(config=self._config)
        if not keys:
            return cache
        staged = [
            torch.empty(len(keys), s.shape[1], self._block_tokens, s.shape[3], dtype=s.dtype)
            for s in self._samples
        ]
        if count := count_leading(self._store.load(keys, _by_block(staged))):
            states = [
                blocks[:count].to(sample.device).transpose(0, 1).flatten(1, 2).unsqueeze(0)
                for blocks, sample in zip(staged, self._samples, strict=True)
            ]
            for layer in range(len(states) // 2):
                cache.update(states[2 * layer], states[2 * layer + 1], layer)
        return cache

    def store(self, input_ids: torch.Tensor | Sequence[int], cache: DynamicCache) -> int:
        """Store the whole blocks that both have, and return how many tokens are now cached."""
        size = self._block_tokens
        keys = self._keys(_tokens(input_ids)[: cache.get_seq_length()])
        if not keys:
            return 0
        states = _states(cache)
        if _geometry(states) != _geometry(self._samples):
            raise InvalidArgument("the cache must be this model's, for one sequence")
        held = self._store.longest_prefix(keys)
        if held < len(keys):
            new = [state[0, :, held * size : len(keys) * size].detach() for state in states]
            staged = [s.unflatten(1, (-1, size)).transpose(0, 1).contiguous().cpu() for s in new]
            after = keys[held - 1] if held else None
            stored = self._store.store(keys[held:], _by_block(staged), chain=True, after=after)
            held += count_leading(stored)
        return held * size

    def _keys(self, tokens: list[int]) -> list[str]:
        """Each covers all tokens up to the end of its block."""
        if not self._media_tokens.isdisjoint(tokens):
            raise InvalidArgument(
                "the prompt must be text: tokens do not tell images or sounds apart"
            )
        digest, keys = hashlib.sha256(), []
        for end in range(self._block_tokens, len(tokens) + 1, self._block_tokens):
            digest.update(repr(tokens[end - self._block_tokens : end]).encode())
            keys.append(digest.hexdigest())
        return keys


def _tokens(input_ids: torch.Tensor | Sequence[int]) -> list[int]:
    ids = torch.as_tensor(input_ids)
    if ids.shape[:-1] not in ((), (1,)) or ids.ndim == 0:
        raise InvalidArgument(f"input_ids must be one sequence, not of shape {list(ids.shape)}")
    tokens: list[int] = ids.flatten().tolist()
    return tokens


def _states(cache: object) -> list[torch.Tensor]:
    """The keys and then the values of each layer, as [sequence, head, token, dimension]."""
    if not isinstance(cache, DynamicCache) or any(
        type(layer) is not DynamicLayer or layer.keys is None for layer in cache.layers
    ):
        raise InvalidArgument("only a DynamicCache with full attention in every layer can be kept")
    return [state for layer in cache.layers for state in (layer.keys, layer.values)]


def _states_of_one_token(model: PreTrainedModel) -> list[torch.Tensor]:
    """Configurations have no common way to give the shapes, so the model is asked."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    # Some models have parameters for each type of layer.
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise InvalidArgument(f"with {kind} RoPE, KV depends on the tokens after it")
    if model.config.is_encoder_decoder:
        raise InvalidArgument("the model must be a decoder alone")
    with torch.no_grad():
        output = model(torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=True)
    return _states(getattr(output, "cache", None))


def _geometry(states: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    return [(*state.shape[:2], *state.shape[3:], state.dtype) for state in states]


def _fingerprint(model: PreTrainedModel) -> str:
    """Of a sample of every weight, since a fine-tuned model has its base's name and config."""
    digest = hashlib.sha256()
    # Not its parameters alone: quantized layers often keep their weights in buffers.
    for name, weight in model.state_dict().items():
        if not isinstance(weight, torch.Tensor):
            continue
        if weight.is_meta:
            raise InvalidArgument(f"{name} is offloaded, so the model cannot be identified")
        # An odd step does not stay in one column.
        sample = weight.detach().flatten()[:: weight.numel() // _SAMPLES_PER_WEIGHT | 1]
        digest.update(repr((name, weight.dtype, sample.tolist())).encode())
    return digest.hexdigest()


def _adapter_settings(model: PreTrainedModel) -> list[tuple[object, ...]]:
    """A switch from one loaded adapter to another, or to none, changes no weight."""
    return [
        (name, *(getattr(module, setting, None) for setting in _ADAPTER_SETTINGS))
        for name, module in model.named_modules()
        if isinstance(getattr(module, "disable_adapters", None), bool)
    ]


def _by_block(staged: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, ...]]:
    return list(zip(*(blocks.unbind() for blocks in staged), strict=True))
