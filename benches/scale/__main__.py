"""Run each case at its usual size and at ten times that, and compare the cost of a unit of work.

Every byte that is read is checked. It makes its own namespaces, which takes root, and needs
about 8 GB of disk and 4 GB of memory.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..common import forget_settings
from ..isolation import isolate
from . import files, handles, model
from .meter import Meter, report

GROWTH = 10


class Case(NamedTuple):
    run: Callable[[Meter], None]
    usual_size: int
    unit: str


CASES = {
    "model": Case(model.run, 2000, "MB of model"),
    "handles": Case(handles.run, 100, "open handles"),
    "files": Case(files.in_tree, 100_000, "files"),
    "directory": Case(files.in_one_directory, 10_000, "files in one directory"),
    "pins": Case(files.beside_pins, 10_000, "files, half pinned"),
}


def measure(case: Case, size: int, parent: Path) -> Meter:
    with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=parent) as name:
        meter = Meter(Path(name) / "work", size)
        meter.folder.mkdir()
        case.run(meter)
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--factor", type=float, default=1, help="multiplies both sizes")
    options = parser.parse_args()
    isolate()
    forget_settings()
    for case in (CASES[part] for part in options.parts):
        size = round(case.usual_size * options.factor)
        report(case.unit, *(measure(case, n, options.dir) for n in (size, GROWTH * size)))


main()
