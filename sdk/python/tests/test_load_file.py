"""`tierio.torch.load_file`, against safetensors' own."""

import io
import math
import random
import re
import subprocess
import sys

import accelerators
import pytest
import safetensors.torch
import tierio
import torch
from serving import SEED
from tensor_files import assert_same, entry, raw

MIB = 1 << 20


def known_dtypes():
    """safetensors lists them when it meets another."""
    with pytest.raises(safetensors.SafetensorError) as refusal:
        safetensors.deserialize(raw({"a": entry("?", [], 0, 0)}))
    names = re.findall(r"`(\w+)`", str(refusal.value).partition("expected one of")[2])
    assert len(names) >= 22
    return names


def every_dtype(rng, padding):
    """With no care for alignment."""
    tensors = [
        (dtype, shape, int(re.search(r"\d+|$", dtype)[0] or 8))
        for dtype in known_dtypes()
        for shape in ([], [0], [3, 0, 2], [2], [3, 1, 6], [rng.randrange(9000), 6])
        if not dtype.startswith("F6") and (shape or dtype != "F4")
    ]
    header, data = {"__metadata__": {"padding": " " * padding}}, bytearray()
    for dtype, shape, bits in rng.sample(tensors, len(tensors)):
        size = math.prod(shape) * bits // 8
        header[f"{dtype} {shape} é"] = entry(dtype, shape, len(data), len(data) + size)
        data += bytes(rng.choices(b"\0\1", k=size)) if dtype == "BOOL" else rng.randbytes(size)
    return raw(header, data)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("padding", [0, 1, 2, 5, 200_000])
def test_every_dtype_and_shape_matches_at_any_alignment(path, padding):
    path.write_bytes(every_dtype(random.Random(SEED + padding), padding))
    tensors = tierio.torch.load_file(path)
    assert_same(tensors, safetensors.torch.load_file(path))
    assert all(tensor.data_ptr() % tensor.element_size() == 0 for tensor in tensors.values())


@pytest.mark.parametrize("name", ["soft-npu", "installed"])
def test_it_loads_to_a_device(path, name, request):
    device = accelerators.choose(name, request.config).name
    path.write_bytes(every_dtype(random.Random(SEED), 3))
    tensors = tierio.torch.load_file(str(path), device)
    assert {tensor.device.type for tensor in tensors.values()} == {torch.device(device).type}
    assert_same(tensors, safetensors.torch.load_file(path))


def test_tensors_are_the_callers_own(path):
    saved = {"large": torch.randn(3 * MIB), "small": torch.randn(5), "other": torch.randn(MIB)}
    safetensors.torch.save_file(saved, path)
    with torch.device("meta"):
        tensors = tierio.torch.load_file(path)
    assert list(tensors) == list(safetensors.torch.load_file(path))
    assert safetensors.torch.save(tensors) == path.read_bytes()
    torch.save(tensors["small"], pickled := io.BytesIO())
    assert pickled.tell() < 4096
    tensors["other"].zero_()
    view = tensors.pop("large")[-5:]
    assert_same(tierio.torch.load_file(path), saved)
    path.unlink()
    del tensors
    assert torch.equal(view, saved["large"][-5:])


def test_meta_tensors_and_no_tensors(path):
    safetensors.torch.save_file({"a": torch.ones(2, 3)}, path)
    (tensor,) = tierio.torch.load_file(path, "meta").values()
    assert tensor.is_meta and tensor.shape == (2, 3)
    path.write_bytes(raw({"__metadata__": None}))
    assert tierio.torch.load_file(path) == safetensors.torch.load_file(path) == {}


BYTE = entry("U8", [1], 0, 1)
BAD_FILES = {
    "too few for a safetensors header": b"1234567",
    "Git LFS pointer": b"version https://git-lfs.example/spec/v1\n",
    "it is not safetensors, or is cut short": b"PK\3\4" + bytes(100),
    "header is not JSON": raw(b"{"),
    "header is not JSON: 'utf-8'": raw(b'{"\xff":1}'),
    "header is not JSON: maximum recursion": raw(b"[" * 100_000),
    "header is not a JSON object": raw([]),
    "__metadata__ is not a map of strings": raw({"__metadata__": {"a": 1}}),
    "'a' is not a JSON object": raw({"a": 1}),
    "unknown dtype 'F128'": raw({"a": BYTE | {"dtype": "F128"}}, b"1"),
    "F6_E2M3, which torch": raw({"a": entry("F6_E2M3", [4], 0, 3)}, b"123"),
    "even last dimension": raw({"a": entry("F4", [2, 3], 0, 3)}, b"123"),
    "bad shape [-1]": raw({"a": BYTE | {"shape": [-1]}}, b"1"),
    "bad shape [True]": raw({"a": BYTE | {"shape": [True]}}, b"1"),
    "too large a shape": raw({"a": entry("U8", [1 << 40, 1 << 40, 0], 0, 0)}),
    "bad data_offsets [0]": raw({"a": BYTE | {"data_offsets": [0]}}, b"1"),
    "does not fit the bytes [0, 1]": raw({"a": BYTE | {"dtype": "F32"}}, b"1"),
    "does not fit the bytes [1, 0]": raw({"a": entry("U8", [1], 1, 0)}, b"1"),
    "'b' overlaps": raw({"a": BYTE, "b": BYTE}, b"1"),
    "'a' leaves a gap": raw({"a": entry("U8", [1], 1, 2)}, b"12"),
    "it is cut short: it has": raw({"a": BYTE}),
    "goes on past its last tensor": raw({"a": BYTE}, b"12"),
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(path, words):
    path.write_bytes(BAD_FILES[words])
    with pytest.raises(tierio.InvalidArgument, match=f"{path}: .*{re.escape(words)}"):
        tierio.torch.load_file(path)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(path)


def test_a_damaged_header_is_taken_or_refused_as_safetensors_does(path):
    rng, taken = random.Random(SEED), 0
    header = {"a": entry("I16", [2, 3], 0, 12), "b": entry("U8", [0, 7], 12, 12)}
    good = raw(header | {"c": entry("F32", [], 12, 16)}, rng.randbytes(16))
    for _ in range(300):
        damaged = bytearray(good)
        damaged[rng.randrange(len(good) - 16)] = rng.choice(b'0123468 ,-."[]{}IUF\0\xff')
        path.write_bytes(damaged)
        try:
            expected = safetensors.torch.load_file(path)
        except safetensors.SafetensorError:
            with pytest.raises(tierio.InvalidArgument):
                tierio.torch.load_file(path)
        else:
            assert_same(tierio.torch.load_file(path), expected)
            taken += 1
    assert 0 < taken < 150


def test_a_missing_file_or_device_fails_as_usual(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        tierio.torch.load_file(path)
    with pytest.raises(RuntimeError, match="abacus"):
        tierio.torch.load_file(path, "abacus")


def test_torch_is_imported_only_on_first_use(path):
    safetensors.torch.save_file({"a": torch.ones(MIB)}, path)
    script = (
        "import sys, tierio; assert 'torch' not in sys.modules and not hasattr(tierio, 'jax')\n"
        "kept = tierio.torch.load_file(sys.argv[1]); print(kept['a'].sum().item())"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{MIB}.0\n", "")
