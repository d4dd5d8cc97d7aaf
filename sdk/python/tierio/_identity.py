"""What tells one model's KV from another's, in any framework."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import _program
from ._engine_connection import log
from ._errors import InvalidArgument
from ._native import FileVersion

# Beside the weights, these give their shapes and scales, and the code that runs them.
_DESCRIPTIONS = ("*config.json", "params.json", "*.py")
# KV is keyed by tokens, so it does not matter how text became those, or how they were chosen.
_HARMLESS = {"tokenizer_config.json", "generation_config.json"}


def digest_of(*parts: object) -> str:
    """Of anything that JSON can hold. Other objects count by their `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def private_id(reason: str) -> str:
    """Stands for weights that nobody can name, so their KV is of use to this engine alone."""
    log.warning("tierio shares no KV with other engines or later starts, since %s", reason)
    return secrets.token_hex(32)


def needs_model_id(reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"tierio cannot tell which weights these are, since {reason}. Set its model_id to a name"
        " that changes whenever they do"
    )


class WeightFiles:
    """The files that an engine is about to load. Making this reads none of them."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        weights = {Path(path).absolute() for path in paths}
        descriptions = {
            path
            for folder in {path.parent for path in weights}
            for pattern in _DESCRIPTIONS
            for path in folder.glob(pattern)
            if path.name not in _HARMLESS and path.is_file()
        }
        self._versions = {path: FileVersion(path) for path in sorted(weights | descriptions)}

    def is_current(self) -> bool:
        return all(version.is_current() for version in self._versions.values())

    def digest(self, cache_dir: str | os.PathLike[str] | None) -> str | None:
        """Of their names and content, wherever they are. Ask once they have been loaded.

        It is None if one has changed meanwhile, since the engine may then hold a part of each.
        """
        program = _program()
        with ThreadPoolExecutor(thread_name_prefix="tierio-digest") as threads:
            versions = self._versions.values()
            digests = list(threads.map(lambda file: file.digest(cache_dir, program), versions))
        named = [
            (path.name, digest.hex())
            for path, digest in zip(self._versions, digests, strict=True)
            if digest is not None
        ]
        return digest_of(sorted(named)) if len(named) == len(digests) else None
