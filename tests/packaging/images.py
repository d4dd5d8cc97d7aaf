"""Builds our Dockerfile with Buildah, and without a registry.

Debian's own tool makes the two base images, and the Rust toolchain is this machine's.
"""

import os
import subprocess
from pathlib import Path

from machine import CHECKOUT, booted

HOME = CHECKOUT / ".kubernetes"
BUILDAH = "buildah --root /srv/storage --storage-driver overlay"
BUILD = f"{BUILDAH} build --isolation chroot --pull=never"
DEBIAN, RUST = "docker.io/library/debian:bookworm-slim", "docker.io/library/rust:1.95-bookworm"
BUILD_SECONDS = 3600
INSTALL = "apt-get install --yes --no-install-recommends"


def derive(machine, name, *steps, context="/srv/empty"):
    machine.write("/srv/Dockerfile", "\n".join(steps))
    script = f"mkdir -p {context}; {BUILD} --tag {name} --file /srv/Dockerfile {context}"
    machine.run(script, seconds=BUILD_SECONDS)


def make_base_images(machine):
    script = """
        debootstrap --variant=minbase bookworm /home/debian
        rm -r /home/debian/var/cache/apt/archives/*.deb /home/debian/dev/*
    """
    machine.run(script, seconds=BUILD_SECONDS)
    path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    derive(machine, DEBIAN, "FROM scratch", "COPY . /", path, context="/home/debian")
    install = f"{INSTALL} gcc libc6-dev make"
    path = "ENV PATH=/opt/rust/bin:$PATH"
    derive(machine, RUST, f"FROM {DEBIAN}", f"RUN apt-get update && {install}", path)


def build(folder):
    """Leaves archives of `tierio:0.1.0`, of `tierio:next` with another program, and of `pause`."""
    toolchain = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    cargo = os.environ.get("CARGO_HOME", Path.home() / ".cargo")
    subprocess.run(["cargo", "fetch", "--locked", "--quiet"], cwd=CHECKOUT, check=True)
    built = CHECKOUT / "target/release"
    for path in [HOME / "storage", built]:
        path.mkdir(parents=True, exist_ok=True)
    shared = {"/srv/storage": HOME / "storage", "/srv/images": folder}
    with booted(online=True, shared=shared | {"/srv/source": CHECKOUT}) as machine:
        machine.run(f"apt-get update; {INSTALL} buildah debootstrap")
        if not machine.succeeds(f"{BUILDAH} inspect --type image {RUST}"):
            make_base_images(machine)
        # What this checkout has compiled already is not compiled again.
        volumes = [f"{toolchain}:/opt/rust", f"{cargo}:/root/.cargo"]
        volumes += ["/srv/source/target/release:/source/target/release:O"]
        options = " ".join(f"--volume {volume}" for volume in volumes)
        script = f"""
            cd /srv/source
            {BUILD} {options} --file packaging/Dockerfile --tag tierio:0.1.0 .
        """
        machine.run(script, seconds=BUILD_SECONDS)
        derive(machine, "tierio:next", "FROM tierio:0.1.0", "RUN echo >>/usr/bin/tierio")
        machine.run("mkdir /srv/pause; cp /bin/busybox /srv/pause/")
        pause = ["FROM scratch", "COPY busybox /", 'ENTRYPOINT ["/busybox", "sleep", "inf"]']
        derive(machine, "pause:1", *pause, context="/srv/pause")
        for number, name in enumerate(["tierio:0.1.0", "tierio:next", "pause:1"]):
            archive = f"docker-archive:/srv/images/{number}.tar:docker.io/library/{name}"
            machine.run(f"{BUILDAH} push {name} {archive}; {BUILDAH} rmi {name}")
