"""Time cold loads over fast, thin and usual links, beside a bare client and Run:ai Model Streamer.

Contenders take turns within each round, and the figures are medians over the rounds. It runs as
root or as an ordinary user, whose mounts have no passthrough and a small read-ahead.
"""

import argparse
import os
import tempfile
from pathlib import Path

from ..common import GIB, forget_settings
from . import models, registry, small_files
from .scenes import LINKS

SMALL_FILES, REGISTRY = "small-files", "registry"


def main() -> None:
    parser, parts = argparse.ArgumentParser(description=__doc__), [*LINKS, SMALL_FILES, REGISTRY]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument(
        "--back-memory", type=int, default=6, metavar="GIB", help="touched and freed before a load"
    )
    options = parser.parse_args()
    forget_settings()
    os.environ.update(DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true")
    # The origin lies in memory, so that the disk serves the cache alone.
    with (
        tempfile.TemporaryDirectory(prefix="tierio-bench-", dir="/dev/shm") as origin,
        tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as work,
    ):
        for part in options.parts:
            if part == SMALL_FILES:
                small_files.run(Path(origin), Path(work), options.rounds)
            elif part == REGISTRY:
                registry.run(Path(origin), Path(work), options.rounds)
            else:
                backed_bytes = options.back_memory * GIB
                models.run(LINKS[part], Path(origin), Path(work), options.rounds, backed_bytes)


main()
