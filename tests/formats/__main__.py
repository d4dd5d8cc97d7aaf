"""Add an archive of a cache directory, as the installed build writes it."""

import argparse
import shutil
import subprocess
from pathlib import Path

from benches.common import forget_settings

from .filling import fill
from .scene import set_scene

# The node remembers its device's path, so that ends up in the archive.
ROOT = Path("/var/tmp/tierio-formats")
ANONYMOUS = ["--owner=0", "--group=0", "--numeric-owner", "--mtime=@0", "--sort=name"]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.formats", description=__doc__)
    parser.add_argument("number", type=int, help="one more than the last archive's")
    archive = Path(__file__).resolve().with_name(f"cache-{parser.parse_args().number}.tar.xz")
    if archive.exists():
        parser.error(f"{archive.name} exists, and every later build must open it as it is")
    forget_settings()
    ROOT.mkdir()
    try:
        folder, scratch = ROOT / "node", ROOT / "scratch"
        folder.mkdir()
        with set_scene(folder, scratch) as scene:
            fill(scene)
        pack = ["tar", "--create", "--xz", "--sparse", "--exclude=*.sock", *ANONYMOUS]
        subprocess.run([*pack, "--file", archive, "cache", "device"], cwd=folder, check=True)
    finally:
        shutil.rmtree(ROOT)
    print(f"{archive.name} has {archive.stat().st_size:,} bytes")


main()
