#!/usr/bin/env bash
# Builds the stand-ins into the given directory, which then belongs in LD_LIBRARY_PATH.
set -euo pipefail
here=$(dirname "$0")
out=$1

mkdir -p "$out"
flags=(-std=gnu11 -D_GNU_SOURCE -O1 -Wall -Wextra -Werror -shared -fPIC -pthread)
"${CC:-cc}" "${flags[@]}" "$here/cuda.c" -Wl,-soname,libcuda.so.1 -o "$out/libcuda.so.1"
"${CC:-cc}" "${flags[@]}" "$here/cufile.c" "$out/libcuda.so.1" -Wl,-soname,libcufile.so.0 \
    -o "$out/libcufile.so.0"
