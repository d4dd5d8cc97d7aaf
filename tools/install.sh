#!/usr/bin/env bash
# Installs what the tests and benchmarks need: mount helpers from the system's packages, and
# everything else into the given directory.
set -euo pipefail
prefix=$1

missing=()
need() { PATH="$PATH:/usr/sbin:/sbin" command -v "$1" >/dev/null || missing+=("$2"); }
need fusermount3 fuse3
need mkfs.ext4 e2fsprogs
need losetup mount
need fsfreeze util-linux
need curl curl
need fio fio
need rsync rsync
need shellcheck shellcheck
if ((${#missing[@]})); then
    if ! command -v apt-get >/dev/null; then
        echo "Install these packages first: ${missing[*]}" >&2
        exit 1
    fi
    as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "${missing[@]}"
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
    python=3.11 pip 'pytorch=2.13=cpu_generic*' nodejs=22 minio-server rclone s3fs-fuse valkey-server
export PATH="$prefix/bin:$PATH"
python -m pip install --quiet --root-user-action ignore \
    transformers==5.27.1 ruff==0.17.8 mypy==2.5.0 pytest==9.2.0
npm install --silent --global --prefix "$prefix" azurite@3.37.0
cargo install --quiet --locked --root "$prefix" fsx@0.3.2 pjdfstest@0.2.2
cp "$0" "$stamp"
