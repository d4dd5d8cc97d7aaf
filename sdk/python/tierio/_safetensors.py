"""The headers of safetensors files, and which files make up a model."""

import functools
import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ._errors import InvalidArgument
from ._native import File

StrPath = str | os.PathLike[str]

INDEX = "model.safetensors.index.json"
# The format's own limit.
_MAX_HEADER_BYTES = 100_000_000
# Most headers come in this one read.
_FIRST_READ_BYTES = 128 << 10
_MAX_ITEMS = (1 << 63) - 1

# The bits of an item and torch's name for it. An older torch lacks some.
DTYPES = {
    "BOOL": (8, "bool"),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "U16": (16, "uint16"),
    "I16": (16, "int16"),
    "U32": (32, "uint32"),
    "I32": (32, "int32"),
    "U64": (64, "uint64"),
    "I64": (64, "int64"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, ""),
    "F6_E3M2": (6, ""),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "F32": (32, "float32"),
    "F64": (64, "float64"),
    "C64": (64, "complex64"),
}


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: torch.dtype
    # As torch has it, with two 4-bit floats as one item.
    shape: tuple[int, ...]
    # In the file.
    start: int
    end: int


def read_header(file: File, path: StrPath) -> list[Entry]:
    """In the order of the file."""
    try:
        text = _header_text(file)
        return _entries(_parse(text), 8 + len(text), file.size)
    except _Malformed as cause:
        raise InvalidArgument(f"cannot load {os.fspath(path)}: {cause}") from None


class _Malformed(Exception):
    pass


def _header_text(file: File) -> bytearray:
    first = bytearray(_FIRST_READ_BYTES)
    if file.read_into(first) < 8:
        raise _Malformed(f"it has {file.size} bytes, too few for a safetensors header")
    if first.startswith(b"version https://git-lfs"):
        raise _Malformed("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    size = int.from_bytes(first[:8], "little")
    if size > min(_MAX_HEADER_BYTES, file.size - 8):
        raise _Malformed(
            f"it is not safetensors, or is cut short: it has {file.size} bytes, and claims a"
            f" header of {size}, where the limit is {_MAX_HEADER_BYTES}"
        )
    rest = bytearray(max(0, 8 + size - len(first)))
    if rest:
        file.read_into(rest, len(first))
    return first[8 : 8 + size] + rest


def _parse(text: bytearray) -> dict[str, Any]:
    try:
        header = json.loads(text.decode())
    except (ValueError, RecursionError) as cause:
        raise _Malformed(f"its header is not JSON: {cause}") from None
    if not isinstance(header, dict):
        raise _Malformed("its header is not a JSON object")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not _maps_to_strings(metadata):
        raise _Malformed("its __metadata__ is not a map of strings")
    return header


def _maps_to_strings(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, str) for item in value.values())


def _are_sizes(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n <= _MAX_ITEMS for n in value)


def _entries(header: dict[str, Any], data_start: int, file_bytes: int) -> list[Entry]:
    entries = [_entry(name, fields, data_start) for name, fields in header.items()]
    entries.sort(key=lambda entry: (entry.start, entry.end))
    end = data_start
    for entry in entries:
        if entry.start != end:
            fault = "overlaps the one" if entry.start < end else "leaves a gap"
            raise _Malformed(f"tensor {entry.name!r} {fault} before it")
        end = entry.end
    if end != file_bytes:
        fault = "it is cut short" if end > file_bytes else "it goes on past its last tensor"
        raise _Malformed(f"{fault}: it has {file_bytes} bytes, and its header describes {end}")
    return entries


def _entry(name: str, fields: Any, data_start: int) -> Entry:
    def malformed(fault: str) -> _Malformed:
        return _Malformed(f"tensor {name!r} {fault}")

    if not isinstance(fields, dict):
        raise malformed("is not a JSON object")
    kind, shape, offsets = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(kind, str) or kind not in DTYPES:
        raise malformed(f"has the unknown dtype {kind!r:.40}")
    bits, dtype_name = DTYPES[kind]
    if not hasattr(torch, dtype_name):
        raise malformed(f"has the dtype {kind}, which torch {torch.__version__} lacks")
    if shape is None or not _are_sizes(shape):
        raise malformed(f"has the bad shape {shape!r:.80}")
    if offsets is None or not _are_sizes(offsets) or len(offsets) != 2:
        raise malformed(f"has the bad data_offsets {offsets!r:.80}")
    items = 1
    for size in shape:
        # Strides must fit even where there are no items.
        if (items := items * max(size, 1)) > _MAX_ITEMS:
            raise malformed(f"has too large a shape: {shape!r:.80}")
    if math.prod(shape) * bits != (offsets[1] - offsets[0]) * 8:
        raise malformed(f"is {kind} of {shape!r:.80}, which does not fit the bytes {offsets}")
    if bits == 4:
        if shape[-1] % 2:
            raise malformed(f"is F4 of {shape!r:.80}, but torch needs an even last dimension")
        shape = [*shape[:-1], shape[-1] // 2]
    start, end = (data_start + offset for offset in offsets)
    return Entry(name, getattr(torch, dtype_name), tuple(shape), start, end)


@dataclass(frozen=True)
class Model:
    files: list[Path]
    # The file of each tensor, if there is an index.
    homes: Mapping[str, Path] = field(default_factory=dict)
    # Whether it is just all that a directory has, which may be two copies of the model.
    is_guessed: bool = False

    @functools.cached_property
    def _residents(self) -> dict[Path, set[str]]:
        residents: dict[Path, set[str]] = {}
        for name, home in self.homes.items():
            residents.setdefault(home, set()).add(name)
        return residents

    def own_entries(self, path: Path, entries: list[Entry]) -> list[Entry]:
        """Without those that the index takes from another file."""
        if lacking := self._residents.get(path, set()) - {entry.name for entry in entries}:
            raise InvalidArgument(f"{path} lacks {min(lacking)!r}, which the index puts there")
        return [entry for entry in entries if self.homes.get(entry.name, path) is path]


def find_model(source: StrPath | Iterable[StrPath]) -> Model:
    if not isinstance(source, str | os.PathLike):
        model = Model([Path(path) for path in source])
    elif (path := Path(source)).is_dir():
        model = _in_directory(path)
    else:
        model = _of_index(path) if path.suffix == ".json" else Model([path])
    for path in model.files:
        path.stat()  # A shard that is missing is told of now, and not minutes into the load.
    return model


def naturally(path: StrPath) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", str(path)))]


def _in_directory(directory: Path) -> Model:
    indexes = sorted(directory.glob("*.safetensors.index.json"))
    if directory / INDEX in indexes or len(indexes) == 1:
        return _of_index(directory / INDEX if len(indexes) > 1 else indexes[0])
    if indexes:
        raise InvalidArgument(f"{directory} has {len(indexes)} indexes, so give the path of one")
    files = [path for path in directory.glob("*.safetensors") if not path.name.startswith(".")]
    if not files:
        raise InvalidArgument(f"{directory} has no .safetensors files")
    return Model(sorted(files, key=naturally), is_guessed=True)


def _of_index(index: Path) -> Model:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
    except (ValueError, RecursionError, KeyError, TypeError):
        weight_map = None
    if not _maps_to_strings(weight_map):
        raise InvalidArgument(f"{index} is not JSON with a weight_map from tensors to files")
    paths = {name: index.parent / name for name in set(weight_map.values())}
    for name in paths:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise InvalidArgument(f"{index} names {name!r}, which is outside its directory")
    homes = {tensor: paths[name] for tensor, name in weight_map.items()}
    return Model(sorted(paths.values(), key=naturally), homes)
