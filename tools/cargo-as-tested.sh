#!/usr/bin/env bash
# Stands in for cargo where a package is built, and gives it what the tests' build has made. Any other
# choice of crates turns on other features, and so compiles most of the workspace again.
set -euo pipefail

if [[ $1 == build || $1 == rustc ]]; then
    formats=()
    for argument in "$@"; do
        if [[ $argument == --message-format=* ]]; then formats+=("$argument"); fi
    done
    # The caller must not take a test for the library or the program that it has asked for.
    cargo build --locked --workspace --all-targets "${formats[@]}" | sed '/"profile":{[^}]*"test":true/d'
    exit
fi
exec cargo "$@"
