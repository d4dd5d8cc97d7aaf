"""Time raw devices beside fio and beside one another, and replay workloads on a full one.

The devices are loop devices of its own making, so it needs root. Contenders take turns within each
round, and the figures are medians over the rounds.
"""

import argparse
import tempfile
from pathlib import Path

from . import churn, rate, scaling

PARTS = ("rate", "scaling", "churn")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trace", type=Path, help="JSON lines with `hash_ids`, as Mooncake's")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
            if part == "rate":
                rate.run(Path(name), options.rounds)
            elif part == "scaling":
                scaling.run(Path(name), options.rounds)
            else:
                churn.run(Path(name), options.trace)


main()
