#!/usr/bin/env bash
# Copies a built library into DIRECTORY, under its soname and under the name that linkers look for.
set -euo pipefail

if [[ $# != 2 ]]; then
    echo "usage: $0 BUILT_LIBRARY DIRECTORY" >&2
    exit 2
fi
name=$(basename "$1")
install -D --mode 755 "$1" "$2/$name.1"
ln --symbolic --force "$name.1" "$2/$name"
