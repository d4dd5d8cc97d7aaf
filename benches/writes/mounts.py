"""Mounting on a node that is being measured."""

import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..common import PROGRAM, Served


@contextmanager
def mounted(
    node: Served, origin: str, *options: str, environment: Mapping[str, str] | None = None
) -> Iterator[Path]:
    """Leaving it waits for what the origin is owed."""
    mountpoint = node.cache_dir.parent / "mnt"
    tierio: list[str | Path] = [PROGRAM, "--cache-dir", node.cache_dir]
    subprocess.run([*tierio, "mount", origin, mountpoint, *options], env=environment, check=True)
    try:
        yield mountpoint
    finally:
        subprocess.run([*tierio, "unmount", mountpoint], stderr=subprocess.DEVNULL, check=True)
