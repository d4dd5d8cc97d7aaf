#!/usr/bin/env bash
# Runs a `cargo test` command, and ends with why each test failed, which later targets would bury.
set -euo pipefail

log=$(mktemp)
trap 'jobs -pr | xargs --no-run-if-empty kill; rm -f "$log"' EXIT
# Not a pipe, which a process that a failed test leaves behind would keep open.
"$@" >>"$log" 2>&1 &
tail --pid=$! --lines=+1 --follow "$log"
wait $! || {
    status=$?
    grep --text --after-context=3 -e 'panicked at' -e "didn't exit successfully" "$log" |
        cut --characters=-1000 || true
    exit "$status"
}
