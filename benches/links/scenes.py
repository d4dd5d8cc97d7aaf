"""The links, and a new node with a mount of the bucket behind one."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .. import common
from ..bucket import bucket_environment, slow_bucket
from ..writes.mounts import mounted


class Link(NamedTuple):
    title: str
    mb_per_second: int
    stream_mb_per_second: int
    latency_ms: int = 30
    has_tls: bool = False
    node_options: tuple[str, ...] = ()


UNLIMITED_MB_PER_SECOND = 20_000
LINKS = {
    "usual": Link("400 MB/s, 50 for each stream", 400, 50),
    "thin": Link("480 MB/s, 8 for each stream, 60 ms away", 480, 8, latency_ms=60),
    "fast": Link("Unlimited", UNLIMITED_MB_PER_SECOND, 2000),
    "tls": Link("Unlimited, with TLS", UNLIMITED_MB_PER_SECOND, 2000, has_tls=True),
    "over-cache": Link(
        "400 MB/s, with a third of the model as cache",
        400,
        50,
        node_options=("--memory=256M", "--disk=450M"),
    ),
}


@contextmanager
def bucket_behind(link: Link, origin: Path, work: Path) -> Iterator[dict[str, str]]:
    """Gives the environment in which a client reaches the bucket."""
    options = [f"--link={link.mb_per_second}", f"--stream={link.stream_mb_per_second}"]
    options.append(f"--latency={link.latency_ms}")
    trust = {}
    if link.has_tls:
        certificate = work / "certificate.pem"
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=bucket -keyout - -addext"
            " subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:false"
        )
        certificate.write_bytes(subprocess.check_output(request.split(), stderr=subprocess.DEVNULL))
        options.append(f"--certificate={certificate}")
        trust = {"AWS_CA_BUNDLE": str(certificate)}
    with slow_bucket(origin, options=options) as bucket:
        yield bucket_environment(bucket.url, work) | {"AWS_REGION": "us-east-1"} | trust


@contextmanager
def cold_mount(
    address: str, work: Path, environment: dict[str, str], options: tuple[str, ...] = ()
) -> Iterator[tuple[common.Served, Path]]:
    try:
        with (
            common.served(work, *options) as node,
            mounted(node, address, environment=environment) as mount,
        ):
            yield node, mount
    finally:
        shutil.rmtree(work / "cache")
