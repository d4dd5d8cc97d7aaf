"""Installs the last commit from source. Only `make release-check` runs this, since it builds."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from machine import CHECKOUT, PYTHON, booted
from main_job import mount_and_load, use_kv

BUILD_SECONDS = 3600
REPOSITORY = "file:///srv/work/tierio.git"
WITH_RUST = "PATH=/opt/rust/bin:$PATH CARGO_TARGET_DIR=/srv/target"


@pytest.fixture(scope="module")
def machine():
    """The two builds share their dependencies, also with CARGO_TARGET_DIR if that is set."""
    assert shutil.which("rustc"), "rustc is not on PATH"
    toolchain = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    with tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp") as work:
        clone = ["git", "-c", "safe.directory=*", "clone", "--quiet", "--bare", "--no-local"]
        subprocess.run([*clone, CHECKOUT, f"{work}/tierio.git"], check=True)
        target = Path(os.environ.get("CARGO_TARGET_DIR") or f"{work}/target").absolute()
        target.mkdir(parents=True, exist_ok=True)
        shared = {"/srv/work": work, "/srv/target": target, "/opt/rust": toolchain}
        with booted(online=True, shared=shared) as machine:
            yield machine


def test_cargo_install(machine):
    install = f"cargo install --locked --root /opt/from-cargo --git {REPOSITORY} tierio"
    machine.run(f"{WITH_RUST} {install}", seconds=BUILD_SECONDS)
    mount_and_load(machine, "/opt/from-cargo/bin/tierio", "root")


def test_pip_install(machine):
    machine.run(f"{PYTHON} -m venv /opt/from-pip")
    install = f"/opt/from-pip/bin/pip install git+{REPOSITORY}"
    machine.run(f"{WITH_RUST} {install}", seconds=BUILD_SECONDS)
    mount_and_load(machine, "/opt/from-pip/bin/tierio", "ordinary")
    use_kv(machine, "/opt/from-pip", "ordinary")
