"""A model is mapped and loaded twice, through a disk cache of a quarter of its size."""

import json
import mmap
import subprocess
import sys
from pathlib import Path

from tools.weights import INDEX

from ..common import MIB
from ..load import WEIGHTS
from ..pattern import pattern, require_same
from . import origin
from .meter import Meter

LAYER_MB, OTHER_MB = 90.2, 131


def load(folder: Path) -> None:
    """In the model's own order, as transformers does."""
    shards = {}
    for tensor, name in json.loads((folder / INDEX).read_text())["weight_map"].items():
        if name not in shards:
            with (folder / name).open("rb") as file:
                header = origin.header_of(name, file.fileno())
                mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
            shards[name] = mapping, len(header), json.loads(header[8:])
        mapping, body, places = shards[name]
        start, end = (body + offset for offset in places[tensor]["data_offsets"])
        for at in range(start, end, MIB):
            length = min(MIB, end - at)
            require_same(mapping[at : at + length], pattern(name, length, at), tensor)


def run(meter: Meter) -> None:
    root, layers = meter.folder / "origin", max(1, round((meter.size - OTHER_MB) / LAYER_MB))
    make = [sys.executable, str(WEIGHTS), "make", str(root / "model"), "--hollow"]
    subprocess.run([*make, f"--layers={layers}"], check=True)
    with (
        origin.serving(root) as url,
        meter.node("--memory=512M", f"--disk={meter.size // 4}MB") as node,
    ):
        # Each load has a new mount, so that the page cache has nothing of it.
        for step in ("First load", "Second load"):
            with meter.mounted(node, "s3://model", url=url) as folder, meter.step(step, node):
                load(folder)
