"""Time the KV interface from Python, beside memcpy, files, Valkey and fio, in one run.

Contenders take turns within each round, and the figures are medians over the rounds.
"""

import argparse
import tempfile
from pathlib import Path

from . import clients, disk, hit_rate, lookup, memory, scale, tenant

PARTS = ("memory", "lookup", "disk", "clients", "tenant", "scale", "hit-rate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keys", nargs="+", type=int, default=[1_000_000, 10_000_000])
    parser.add_argument("--trace", type=Path, help="JSON lines with `hash_ids`, as Mooncake's")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
            folder = Path(name)
            if part == "memory":
                memory.run(folder, options.rounds)
            elif part == "lookup":
                lookup.run(folder, options.rounds)
            elif part == "disk":
                disk.run(folder, options.rounds)
            elif part == "clients":
                clients.run(folder, options.rounds)
            elif part == "tenant":
                tenant.run(folder, options.rounds)
            elif part == "scale":
                scale.run(folder, options.keys, options.rounds)
            elif options.trace:
                hit_rate.run(folder, options.trace)
            else:
                print("\nHIT RATE NOT MEASURED: it needs --trace FILE")


main()
