"""Four hosts that each mount one model from a distant bucket."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .. import common
from ..bucket import Bucket, bucket_environment, slow_bucket
from ..common import PROGRAM, Served
from ..host import back_free_memory
from ..load import WEIGHTS, load
from . import network
from .members import await_members

NODES = 4
PORT = 7300


@dataclass
class Loader:
    host: network.Host
    node: Served
    mountpoint: Path


@dataclass
class Fleet:
    folder: Path
    model: Path
    model_bytes: int
    bucket: Bucket
    hosts: list[network.Host]

    @contextmanager
    def cold_nodes(self, pooled: bool) -> Iterator[list[Loader]]:
        key = self.folder / "pool.key"
        key.write_text(os.urandom(32).hex())
        urls = [f"tcp://{host.address}:{PORT}" for host in self.hosts]
        with ExitStack() as stack:
            loaders = []
            for host, url in zip(self.hosts, urls, strict=True):
                pool = ["--listen", url, "--pool", ",".join(urls), "--pool-key-file", str(key)]
                loaders.append(stack.enter_context(self.loader(host, pool if pooled else [])))
            for loader in loaders if pooled else []:
                await_members(loader.node)
            load(self.model, "read")  # The origin's own disk is not what is measured.
            back_free_memory(NODES * self.model_bytes)
            yield loaders

    @contextmanager
    def loader(self, host: network.Host, pool: list[str]) -> Iterator[Loader]:
        """It may be left dead or frozen, so it is not asked to unmount."""
        home = self.folder / host.address
        environment = bucket_environment(self.bucket.url, home)
        options = ["--memory", "1G", "--disk", str(2 * self.model_bytes), *pool]
        mountpoint = home / "mnt"
        with ExitStack() as stack:
            home.mkdir()
            stack.callback(shutil.rmtree, home)
            stack.callback(network.detach, mountpoint)
            node = stack.enter_context(common.served(home, *options, prefix=host.prefix))
            mount: list[str | Path] = [PROGRAM, "mount", "s3://model", mountpoint]
            subprocess.run([*mount, "--cache-dir", node.cache_dir], env=environment, check=True)
            yield Loader(host, node, mountpoint)


@contextmanager
def fleet(folder: Path, layers: int) -> Iterator[Fleet]:
    model = folder / "origin/model"
    subprocess.run([sys.executable, WEIGHTS, "make", model, f"--layers={layers}"], check=True)
    os.sync()
    model_bytes = sum(path.stat().st_size for path in model.iterdir())
    with (
        network.bridged_hosts(folder, NODES) as hosts,
        slow_bucket(model.parent, network.BRIDGE_ADDRESS) as bucket,
    ):
        yield Fleet(folder, model, model_bytes, bucket, hosts)
