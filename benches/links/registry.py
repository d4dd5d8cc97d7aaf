"""A cold load from `oci://`, beside one from S3 on the same link."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from .. import common, load
from ..bucket import Bucket, bucket_environment, slow_bucket
from ..host import back_free_memory

S3, OCI, PATTERN = "`s3://`", "`oci://`", "mmap"
TARGET_OF_S3 = 1.1


def publish(model: Path, repository: Path) -> None:
    """Lays the model out as a registry's URLs are, so that the bucket's server can serve it."""
    for section in ("blobs", "manifests"):
        (repository / section).mkdir(parents=True)
    layers = []
    for path in sorted(model.iterdir()):
        with path.open("rb") as file:
            digest = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
        os.link(path, repository / "blobs" / digest)
        layer = {"mediaType": "application/vnd.cncf.model.weight.v1.raw", "digest": digest}
        annotations = {"org.cncf.model.filepath": path.name}
        layers.append({**layer, "size": path.stat().st_size, "annotations": annotations})
    (repository / "manifests/latest").write_text(json.dumps({"layers": layers}))


def measure(work: Path, bucket: Bucket, address: str, truth: str, size: int) -> dict[str, float]:
    back_free_memory(2 * size)
    home, mountpoint = work / "node", work / "mnt"
    with common.served(home, "--disk", str(2 * size)) as node:
        env = bucket_environment(bucket.url, home)
        mounting = common.timed(lambda: node.command("mount", address, mountpoint, env=env))
        try:
            seconds = mounting + load.timed(mountpoint, PATTERN, truth)
        finally:
            node.command("unmount", mountpoint)
    shutil.rmtree(home)
    return {"seconds": seconds}


def run(origin: Path, work: Path, rounds: int) -> None:
    root = origin / "registry"
    model = root / "model"
    subprocess.run([sys.executable, load.WEIGHTS, "make", model], check=True)
    publish(model, root / "v2/model")
    truth, size = load.load(model, PATTERN).digest, sum(it.stat().st_size for it in model.iterdir())
    with slow_bucket(root) as bucket:
        addresses = {S3: "s3://model", OCI: f"{bucket.url.replace('http', 'oci')}/model"}
        turns = {
            name: partial(measure, work, bucket, address, truth, size)
            for name, address in addresses.items()
        }
        medians = common.take_turns(turns, rounds)
    shutil.rmtree(root)
    ratios = {name: row["seconds"] / medians[S3]["seconds"] for name, row in medians.items()}
    common.print_head(f"A mount and a cold load of {size / 1e9:.2f} GB", "Time", "Of S3's")
    for name, row in medians.items():
        common.print_row(name, f"{row['seconds']:.2f} s", f"{ratios[name]:.2f}")
    print()
    common.print_target(f"at most {TARGET_OF_S3} times S3's time", ratios[OCI] <= TARGET_OF_S3)
