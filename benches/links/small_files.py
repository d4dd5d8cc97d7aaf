"""A directory of small files, read in order by one thread."""

import os
import random
import statistics
from pathlib import Path

from .. import common
from ..pattern import require_same
from .scenes import LINKS, bucket_behind, cold_mount

FILES, FILE_BYTES = 4000, 100_000


def read_in_order(folder: Path, source: Path) -> None:
    for name in sorted(os.listdir(folder)):
        require_same((folder / name).read_bytes(), (source / name).read_bytes(), name)


def run(origin: Path, work: Path, rounds: int) -> None:
    link, source, noise = LINKS["usual"], origin / "set", random.Random(0)
    source.mkdir()
    for number in range(FILES):
        (source / f"{number:05}.jpg").write_bytes(noise.randbytes(FILE_BYTES))
    with bucket_behind(link, origin, work) as environment:

        def cold() -> float:
            with cold_mount("s3://set", work, environment) as (_, mount):
                return common.timed(lambda: read_in_order(mount, source))

        rate = FILES / statistics.median(cold() for _ in range(rounds))
    one_by_one = 1 / (link.latency_ms / 1e3 + FILE_BYTES / 1e6 / link.stream_mb_per_second)
    common.print_head("Files of 100 KB in order", "Files a second", "Of a request for each in turn")
    common.print_row("tierio", f"{rate:.0f}", f"{rate / one_by_one:.0f} times")
