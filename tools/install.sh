#!/usr/bin/env bash
# Installs what the tests and benchmarks need: mount helpers, the RDMA guest and etcd from the
# system's packages, and everything else into the given directory.
set -euo pipefail
prefix=$1

as_root=()
((EUID == 0)) || as_root=(sudo)

missing=()
need() { PATH="$PATH:/usr/sbin:/sbin" command -v "$1" >/dev/null || missing+=("$2"); }
need_package() { [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null) == installed ]] || missing+=("$1"); }
need fusermount3 fuse3
need mkfs.ext4 e2fsprogs
need losetup mount
need fsfreeze util-linux
need setfacl acl
need setfattr attr
need curl curl
need openssl openssl
need fio fio
need rsync rsync
need shellcheck shellcheck
need etcd etcd-server
need tcpdump tcpdump
need tmux tmux
need groff groff-base
# For the packages and their tests.
need dpkg-shlibdeps dpkg-dev
need rpmbuild rpm
need systemctl systemd
# For tools/rxe-vm.
need qemu-system-x86_64 qemu-system-x86
need cpio cpio
need modprobe kmod
need xz xz-utils
need rdma iproute2
# vLLM compiles its sampler, and its CPU kernels link to libnuma.
need g++ g++
# For rdma-sys.
need pkg-config pkg-config
if command -v dpkg-query >/dev/null; then
    for package in busybox-static ibverbs-providers libibverbs-dev librdmacm-dev libclang-14-dev libnuma1; do
        need_package "$package"
    done
fi
if ((${#missing[@]})); then
    if ! command -v apt-get >/dev/null; then
        echo "Install these packages first: ${missing[*]}" >&2
        exit 1
    fi
    "${as_root[@]}" apt-get update -qq
    if [[ " ${missing[*]} " == *" etcd-server "* ]]; then
        # The tests start their own etcd. Debian starts no service that is masked or, without
        # systemd, that policy-rc.d refuses.
        "${as_root[@]}" mkdir -p /etc/systemd/system
        [[ -e /etc/systemd/system/etcd.service ]] ||
            "${as_root[@]}" ln -s /dev/null /etc/systemd/system/etcd.service
        if [[ ! -e /usr/sbin/policy-rc.d ]]; then
            trap '"${as_root[@]}" rm -f /usr/sbin/policy-rc.d' EXIT
            "${as_root[@]}" install -m 755 /dev/stdin /usr/sbin/policy-rc.d <<<$'#!/bin/sh\nexit 101'
        fi
    fi
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}"
fi

if ! cargo clippy --version >/dev/null 2>&1 || ! cargo fmt --version >/dev/null 2>&1; then
    rustup component add clippy rustfmt
fi

stamp=$prefix/.installed
if cmp -s "$0" "$stamp"; then
    exit 0
fi
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "The tests get MinIO, PyTorch and their other tools from conda-forge. Install micromamba first." >&2
    exit 1
}
rm -rf "$prefix"
"$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    python=3.11 pip 'pytorch=2.13=cpu_generic*' nodejs=22 minio-server seaweedfs rclone s3fs-fuse valkey-server \
    kubernetes-helm=4.2 oras=1.2 zstd
export PATH="$prefix/bin:$PATH"
python -m pip install --quiet --root-user-action ignore \
    transformers==5.27.1 ruff==0.17.8 mypy==2.5.0 pytest==9.2.0 \
    auditwheel==6.8.2 patchelf==0.19.3.0 wheel==0.48.0 grpcio==1.86.1 xxhash==4.1.0 modelscope-hub==0.5.1
npm install --silent --global --prefix "$prefix" azurite@3.37.0
CARGO_PROFILE_RELEASE_OPT_LEVEL=1 CARGO_PROFILE_RELEASE_CODEGEN_UNITS=1 \
    cargo install --quiet --locked --root "$prefix" fsx@0.3.2 pjdfstest@0.2.2
# These are only unpacked, to add no service or user.
unpack_program() {
    (cd "$prefix" && apt-get download -qq -o APT::Sandbox::User=root "$1")
    dpkg-deb --fsys-tarfile "$prefix/$1"_*.deb |
        tar --extract --directory "$prefix" --strip-components 2 "./usr/bin/$2"
    rm "$prefix/$1"_*.deb
}
((${#missing[@]})) || "${as_root[@]}" apt-get update -qq
unpack_program docker-registry docker-registry
# conda-forge's Prometheus lacks promtool.
package=prometheus
[[ -z $(apt-cache search --names-only '^promtool$') ]] || package=promtool
unpack_program "$package" promtool
cp "$0" "$stamp"
