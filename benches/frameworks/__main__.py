"""Time each adapter beside its framework's own file backend, and engines with and without reuse.

Contenders take turns within each round, and the figures are medians over the rounds.
"""

import argparse
import importlib
import os
import tempfile
from pathlib import Path

from .environment import OFFLINE, ON_CPU

ADAPTERS = ("vllm", "sglang", "lmcache-server", "lmcache-engine")
# Each has a module of its name.
ENGINES = ("first-token", "vllm-first-token", "vllm-ready", "compile-caches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=ADAPTERS + ENGINES, required=True)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="on the disk to use")
    parser.add_argument("--rounds", type=int, help="15 for vllm-first-token, and otherwise 5")
    options = parser.parse_args()
    os.environ.update(OFFLINE | ON_CPU, LMCACHE_LOG_LEVEL="ERROR", VLLM_LOGGING_LEVEL="ERROR")
    for part in options.parts:
        # Its turns are short, and differ by little.
        rounds = options.rounds or (15 if part == "vllm-first-token" else 5)
        with tempfile.TemporaryDirectory(prefix="tierio-bench-", dir=options.dir) as name:
            if part in ENGINES:
                module = importlib.import_module("." + part.replace("-", "_"), __package__)
                module.run(Path(name), rounds)
            else:
                importlib.import_module(".adapters", __package__).run(part, Path(name), rounds)


# The servers' parent process imports this module again.
if __name__ == "__main__":
    main()
