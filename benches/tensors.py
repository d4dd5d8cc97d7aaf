"""Time `tierio.torch` from the cache's disk, beside fio, safetensors and Run:ai Model Streamer.

All read the very same files on the disk: tierio through a mount, and the others where the cache
keeps them. Each load is in a new process, with a cold page cache. Contenders take turns within each
round, and the figures are medians over the rounds.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import safetensors.torch
import tierio.torch
import torch
from runai_model_streamer import SafetensorsStreamer

from . import common
from .common import GIB, KIB, MIB
from .host import back_free_huge_pages
from .load import WEIGHTS, drop_from_page_cache
from .writes.mounts import mounted

Tensors = Iterable[tuple[str, torch.Tensor]]
Loader = Callable[[list[Path]], Tensors]
Turn = Callable[[], dict[str, float]]

OURS, ITERATOR = "`tierio.torch.load_file`", "`tierio.torch.iter_tensors`, dropping each tensor"
# What docs/tensors.md allows beyond the tensors themselves.
STAGING_BYTES = 64 * MIB


def by_tierio(device: str, files: list[Path]) -> Tensors:
    return [item for path in files for item in tierio.torch.load_file(path, device).items()]


def by_safetensors(backend: str, device: str, files: list[Path]) -> Tensors:
    load = partial(safetensors.torch.load_file, device=device, backend=backend)
    return [item for path in files for item in load(path).items()]


def by_runai(device: str, files: list[Path]) -> Iterator[tuple[str, torch.Tensor]]:
    with SafetensorsStreamer() as streamer:
        streamer.stream_files([str(path) for path in files])
        yield from ((name, tensor.to(device)) for name, tensor in streamer.get_tensors())


PEERS: dict[str, Callable[[str, list[Path]], Tensors]] = {
    "safetensors": partial(by_safetensors, "mmap"),
    'safetensors, `backend="pread"`': partial(by_safetensors, "pread"),
    "Run:ai Model Streamer": by_runai,
}
REFERENCE: Loader = partial(by_safetensors, "mmap", "cpu")


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * KIB


def touch(tensor: torch.Tensor) -> int:
    """A digest of one byte in every page."""
    return zlib.crc32(tensor.view(-1).view(torch.uint8)[::4096].cpu().numpy().tobytes())


def load_here(
    loader: Loader, files: list[Path], keeps: bool, backed_bytes: int, device: str
) -> dict[str, float]:
    """Every contender's tensors are touched within its time, though only a mapping needs that."""
    touch(torch.empty(MIB, device=device))
    back_free_huge_pages(backed_bytes)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    resident_before, kept, digest = status_bytes("VmRSS:"), [], 0
    began = time.perf_counter()
    for name, tensor in loader(files):
        digest ^= zlib.crc32(name.encode(), touch(tensor))
        if keeps:
            kept.append(tensor)
    seconds = time.perf_counter() - began
    kept_bytes = sum(tensor.nbytes for tensor in kept if tensor.is_cpu)
    extra = status_bytes("VmHWM:") - resident_before - kept_bytes
    return {"seconds": seconds, "extra": extra, "digest": digest}


def load(
    loader: Loader, files: list[Path], keeps: bool, backed_bytes: int, device: str = "cpu"
) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(load_here, loader, files, keeps, backed_bytes, device).result()


def fio(files: list[Path], block: str, in_huge_pages: bool) -> dict[str, float]:
    job = f"--readonly --bs={block} --iodepth=32 --file_service_type=sequential"
    environment = os.environ | {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb={in_huge_pages:d}"}
    rate = common.fio_rate(files, job, env=environment)
    return {"seconds": sum(path.stat().st_size for path in files) / rate}


def logged(name: str, turn: Turn) -> Turn:
    def take() -> dict[str, float]:
        figures = turn()
        print(f"{name}: {figures['seconds']:.3f} s", file=sys.stderr)
        return figures

    return take


def cached_copies(cache_dir: Path, shards: list[Path], links: Path) -> list[Path]:
    """Links to the cache's own files, under the shards' names."""

    def identity(path: Path) -> tuple[int, bytes]:
        with path.open("rb") as file:
            return path.stat().st_size, file.read(64 * KIB)

    mirrors = (path for path in (cache_dir / "mirrors").rglob("*") if path.is_file())
    by_identity = {identity(path): path for path in mirrors}
    links.mkdir()
    for shard in shards:
        (links / shard.name).symlink_to(by_identity[identity(shard)])
    return sorted(links.iterdir())


def report(medians: dict[str, dict[str, float]], model_bytes: int) -> None:
    seconds = {name: figures["seconds"] for name, figures in medians.items()}
    limit = min(value for name, value in seconds.items() if name.startswith("fio"))
    common.print_head(
        f"Loading {model_bytes / 1e9:.2f} GB", "Time", "Rate", "Of fio", "Extra memory"
    )
    for name, took in seconds.items():
        extra = f"{medians[name]['extra'] / MIB:.0f} MiB" if "extra" in medians[name] else ""
        rate = f"{model_bytes / took / 1e9:.2f} GB/s"
        common.print_row(name, f"{took:.2f} s", rate, f"{limit / took:.2f}", extra)
    print()
    common.print_target("`load_file` at 0.9 of fio's rate", limit / seconds[OURS] >= 0.9)
    common.print_target("faster than each peer", all(seconds[OURS] < seconds[p] for p in PEERS))
    is_within = medians[OURS]["extra"] <= STAGING_BYTES
    common.print_target(f"extra memory within {STAGING_BYTES // MIB} MiB", is_within)


def run(folder: Path, layers: int, rounds: int, backed_bytes: int, device: str) -> None:
    model = folder / "model"
    subprocess.run([sys.executable, WEIGHTS, "make", model, "--layers", str(layers)], check=True)
    shards = sorted(model.glob("*.safetensors"))
    truth = load(REFERENCE, shards, False, 0)["digest"]
    with common.served(folder, "--memory", "512M") as node, mounted(node, str(model)) as mount:
        warm: list[str | Path] = [common.PROGRAM, "--cache-dir", node.cache_dir, "warm", mount]
        subprocess.run(warm, check=True, stdout=subprocess.DEVNULL)
        on_disk = cached_copies(node.cache_dir, shards, folder / "links")
        in_mount = [mount / shard.name for shard in shards]
        drop_from_page_cache(model)

        def cold(loader: Loader, files: list[Path], keeps: bool = True) -> dict[str, float]:
            drop_from_page_cache(folder / "links")
            figures = load(loader, files, keeps, backed_bytes, device)
            drop_from_page_cache(folder / "links")
            if figures["digest"] != truth:
                sys.exit(f"{loader} gave wrong bytes")
            return figures

        turns: dict[str, Turn] = {
            "fio, 32 reads of 1 MiB": partial(fio, on_disk, "1M", False),
            "fio, 32 reads of 4 MiB into huge pages": partial(fio, on_disk, "4M", True),
            OURS: partial(cold, partial(by_tierio, device), in_mount),
            ITERATOR: partial(
                cold, partial(tierio.torch.iter_tensors, device=device), in_mount, keeps=False
            ),
            **{name: partial(cold, partial(PEERS[name], device), on_disk) for name in PEERS},
        }
        medians = common.take_turns({name: logged(name, turns[name]) for name in turns}, rounds)
        print("The node's counters:", node.stats("direct"), file=sys.stderr)
    report(medians, sum(shard.stat().st_size for shard in shards))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--layers", type=int, default=22, help="of about 90 MB each")
    parser.add_argument("--device", default="cpu", help="to load to, such as cuda")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--back-memory", type=int, default=6, metavar="GIB", help="touched and freed before a load"
    )
    options = parser.parse_args()
    os.environ.update(DO_NOT_TRACK="1", AWS_EC2_METADATA_DISABLED="true")
    with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
        run(Path(name), options.layers, options.rounds, options.back_memory * GIB, options.device)


if __name__ == "__main__":
    main()
