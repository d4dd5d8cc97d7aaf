"""Time writes through mounts, beside the cache's own file system, in one run.

Contenders take turns within each round, and the figures are medians over the rounds.
"""

import argparse
import tempfile
from pathlib import Path

from . import checkpoint, directory, kv_files

PARTS = {"checkpoint": checkpoint.run, "kv-files": kv_files.run, "directory": directory.run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
            PARTS[part](Path(name), options.rounds)


main()
