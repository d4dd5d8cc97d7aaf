"""The distant bucket of `tools/slow_s3.py`, by default with its own latency and rates."""

import json
import os
import subprocess
import sys
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

SLOW_S3 = Path(__file__).resolve().parent.parent / "tools/slow_s3.py"
LINK_BYTES_PER_SECOND = 400e6


@dataclass
class Bucket:
    url: str

    def sent_bytes(self) -> int:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/_stats") as response:
            return int(json.load(response)["bytes"])


def bucket_environment(url: str, home: Path) -> dict[str, str]:
    """For a command that is to reach the bucket at `url`, and none of the user's own."""
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "bench",
        "AWS_SECRET_ACCESS_KEY": "bench",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def slow_bucket(
    root: Path, host: str = "127.0.0.1", options: Sequence[str] = ()
) -> Iterator[Bucket]:
    command: list[str | Path] = [sys.executable, SLOW_S3, root, "--host", host, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield Bucket(server.stdout.readline().strip())
        finally:
            server.kill()
