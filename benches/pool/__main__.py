"""Time a pool of real nodes, beside a plain TCP program, Mooncake Store and nodes without a pool.

Contenders take turns within each round, and the figures are medians over the rounds. It all
happens in network namespaces of its own, which needs root. Only --fabric uses a real network.
"""

import argparse
import tempfile
from pathlib import Path

from ..common import forget_settings
from ..isolation import isolate
from . import cold, fabric, faults, gets, local_hits, repair

PARTS = ("gets", "local-hits", "repair", "cold", "faults")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--rounds", type=int, default=7, help="of gets")
    parser.add_argument("--load-rounds", type=int, default=3, help="and of repair")
    parser.add_argument("--layers", type=int, default=22, help="of the model, about 90 MB each")
    parser.add_argument(
        "--fabric",
        metavar="URL",
        help="in place of the parts, time gets from the node that listens there, with --memory 2G"
        " or more. TIERIO_* variables, such as TIERIO_POOL_KEY_FILE, apply at this end",
    )
    options = parser.parse_args()
    if not options.fabric:
        isolate()
        forget_settings()
    for part in ["fabric"] if options.fabric else options.parts:
        with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
            folder = Path(name)
            if part == "fabric":
                fabric.run(folder, options.fabric, options.rounds)
            elif part == "gets":
                gets.run(folder, options.rounds)
            elif part == "local-hits":
                local_hits.run(folder, options.rounds)
            elif part == "repair":
                repair.run(folder, options.load_rounds)
            elif part == "cold":
                cold.run(folder, options.layers, options.load_rounds)
            else:
                faults.run(folder, options.layers, options.load_rounds)


main()
