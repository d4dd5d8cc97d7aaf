"""`tierio.torch.iter_tensors`: sharded models, slices, and how much it reads and holds."""

import json
import os
import random
import threading
from pathlib import Path

import accelerators
import pytest
import tierio
import torch
from safetensors.torch import save_file
from serving import SEED
from tensor_files import assert_same
from tierio.torch import iter_tensors, rank_slices

MIB = 1 << 20
INDEX = "model.safetensors.index.json"


def write_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def sharded(tmp_path):
    tensors = {f"layer.{number}": torch.randn(4, number) for number in (1, 2, 10)}
    for number in (1, 2, 10):
        save_file(
            {f"layer.{number}": tensors[f"layer.{number}"]}, tmp_path / f"{number}.safetensors"
        )
    return tensors


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of tensors."""
    sizes, open_file = [], tierio._native.open

    class Watched:
        def __init__(self, path):
            self.file = open_file(path)
            self.size, self.read_into = self.file.size, self.file.read_into
            self._interrupt = self.file._interrupt

        def read_many_into(self, buffers, offsets):
            sizes.extend(buffer.nbytes for buffer in buffers)
            return self.file.read_many_into(buffers, offsets)

    monkeypatch.setattr(tierio._native, "open", Watched)
    return sizes


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "model.safetensors"
    save_file({f"{n:02}": torch.full([2, MIB // 2], float(n)) for n in range(32)}, path)
    yield path
    path.unlink()


def test_a_model_is_a_directory_an_index_or_files(tmp_path, sharded):
    assert [name for name, _ in iter_tensors(tmp_path)] == ["layer.1", "layer.2", "layer.10"]
    assert_same(dict(iter_tensors(tmp_path.glob("*.safetensors"))), sharded)
    assert list(dict(iter_tensors(str(tmp_path / "2.safetensors")))) == ["layer.2"]

    save_file({name: tensor + 1 for name, tensor in sharded.items()}, tmp_path / "all.safetensors")
    with pytest.raises(tierio.InvalidArgument, match="'layer.1' is in both"):
        dict(iter_tensors(tmp_path))
    homes = {"layer.1": "1.safetensors", "layer.2": "2.safetensors", "layer.10": "all.safetensors"}
    write_index(tmp_path, homes)
    sharded["layer.10"] += 1
    assert_same(dict(iter_tensors(tmp_path)), sharded)
    assert_same(dict(iter_tensors(tmp_path / INDEX)), sharded)


@pytest.mark.parametrize(
    ("weight_map", "error", "words"),
    [
        ({"layer.1": "1.safetensors", "b": "9.safetensors"}, FileNotFoundError, "9.safetensors"),
        ({"b": "1.safetensors"}, tierio.InvalidArgument, "1.safetensors lacks 'b'"),
        ({"b": "../1.safetensors"}, tierio.InvalidArgument, "outside its directory"),
        (["1.safetensors"], tierio.InvalidArgument, "not JSON with a weight_map"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, sharded, weight_map, error, words):
    write_index(tmp_path, weight_map)
    with pytest.raises(error, match=words):
        next(iter_tensors(tmp_path))


def test_bad_arguments_name_their_cause(tmp_path, sharded):
    (tmp_path / "empty").mkdir()
    for call, words in [
        (lambda: iter_tensors(tmp_path / "empty"), "has no .safetensors files"),
        (lambda: iter_tensors(tmp_path, read_ahead=-1), "negative"),
        (lambda: iter_tensors(tmp_path, select=lambda *_: None), "gave None for 'layer.1'"),
        (lambda: iter_tensors(tmp_path, select=lambda *_: slice(0, 4, 2)), "without a step"),
        (lambda: iter_tensors(tmp_path, select=lambda *_: (slice(1),) * 3), "3 slices"),
        (lambda: iter_tensors(tmp_path, select=rank_slices(0, 2, {"*": 2})), "no dimension 2"),
        (lambda: rank_slices(2, 2, {}), "no rank 2 among 2"),
    ]:
        with pytest.raises(tierio.InvalidArgument, match=words):
            list(call())


@pytest.mark.parametrize("name", ["cpu", "soft-npu", "installed"])
def test_any_slices_match_torchs(tmp_path, name, request):
    device = name if name == "cpu" else accelerators.choose(name, request.config).name
    rng = random.Random(SEED)
    shapes = [[], [0, 5], [7], [3000, 1001], [3, 700, 600], [2, 2, 300_001], [5, 4, 3, 2]]
    tensors = {
        f"{dtype} {shape}": torch.randint(100, shape).to(dtype)
        for shape in shapes
        for dtype in (torch.uint8, torch.float32)
    }
    save_file(tensors, tmp_path / "model.safetensors")

    def some_of(size):
        start, stop = sorted(rng.randint(0, size + 1) for _ in range(2))
        return rng.choice([slice(None), slice(start, stop), slice(-start, None), slice(stop)])

    for read_ahead in (0, 5 * MIB, 12 * MIB, 256 * MIB):
        cuts = {name: tuple(map(some_of, tensor.shape)) for name, tensor in tensors.items()}
        del cuts[rng.choice(list(cuts))]
        options = {"select": lambda name, _, cuts=cuts: cuts.get(name, False)}
        loaded = dict(iter_tensors(tmp_path, device, read_ahead=read_ahead, **options))
        assert_same(loaded, {name: tensors[name][cut] for name, cut in cuts.items()})


def test_the_ranks_share_a_model_as_torch_chunk_does(tmp_path):
    tensors = {"a.rows": torch.randn(10, 6), "a.columns": torch.randn(3, 5), "norm": torch.randn(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    rows, columns = (
        tensors["a.rows"].chunk(4),
        [*tensors["a.columns"].chunk(4, 1), torch.ones(3, 0)],
    )
    for rank in range(4):
        loaded = dict(iter_tensors(tmp_path, select=rank_slices(rank, 4, {"*.rows": 0, "a.*": -1})))
        assert_same(loaded, tensors | {"a.rows": rows[rank], "a.columns": columns[rank]})


@pytest.mark.parametrize(("dimension", "ranks"), [(0, 2), (1, 8)])
def test_a_rank_reads_only_its_share(large, reads, dimension, ranks):
    assert len(list(iter_tensors(large, select=rank_slices(1, ranks, {"*": dimension})))) == 32
    assert sum(reads) == 128 * MIB // ranks


def resident_bytes():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10


def test_it_reads_and_holds_only_its_read_ahead(large, reads):
    before, kept = resident_bytes(), []
    for count, (name, tensor) in enumerate(iter_tensors(large, read_ahead=16 * MIB), 1):
        assert tensor.min() == tensor.max() == int(name)
        assert sum(reads) <= (count * 4 + 16) * MIB
        if count % 16 == 0:
            kept.append(tensor)
        assert resident_bytes() - before < 56 * MIB
    assert [tensor.unique().tolist() for tensor in kept] == [[15], [31]]


def test_leaving_early_stops_the_reading_and_closes_the_file(large, reads):
    tensors = iter_tensors(large, read_ahead=8 * MIB)
    next(tensors)
    tensors.close()
    assert sum(reads) <= 16 * MIB
    assert not [thread for thread in threading.enumerate() if "tierio-load" in thread.name]
    assert large not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_a_file_that_is_cut_short_meanwhile_is_an_error(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({name: torch.ones(MIB) for name in "abc"}, path)
    tensors = iter_tensors(path, read_ahead=0)
    next(tensors)
    os.truncate(path, 9 * MIB)
    with pytest.raises(OSError, match="become shorter"):
        list(tensors)
