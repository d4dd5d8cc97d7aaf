#!/usr/bin/env bash
# Type-checks the workspace for aarch64. A toolchain without that target is stood in for by
# conda-forge's, which is installed into the given directory.
set -euo pipefail
prefix=$1
target=aarch64-unknown-linux-gnu
# The compiler and the library have to be of one release.
stand_in=1.94.0

if ! command -v aarch64-linux-gnu-gcc >/dev/null; then
    echo "The dependencies have C in them. Install gcc-aarch64-linux-gnu and libc6-dev-arm64-cross." >&2
    exit 1
fi
flags=()
if [[ ! -d $(rustc --print target-libdir --target "$target") ]]; then
    if [[ ! -d $prefix/lib/rustlib/$target ]]; then
        conda=$(command -v micromamba || command -v mamba || command -v conda) || {
            echo "Run \`rustup target add $target\`, or install micromamba." >&2
            exit 1
        }
        "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
            "rust=$stand_in" "rust-std-$target=$stand_in"
    fi
    export RUSTC=$prefix/bin/rustc
    # It is a release behind the workspace's.
    flags=(--ignore-rust-version)
fi
"${RUSTC:-rustc}" --version
cargo check --locked --workspace --all-targets --target "$target" "${flags[@]}"
