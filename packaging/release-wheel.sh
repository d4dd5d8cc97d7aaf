#!/usr/bin/env bash
# Makes a wheel that pip built fit for other machines: it gets the dependencies' notices, and the
# manylinux tag of the oldest glibc that it runs on.
set -euo pipefail
if [[ $# != 2 ]]; then
    echo "usage: $0 BUILT_WHEEL DIRECTORY" >&2
    exit 2
fi
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

wheel unpack --dest "$work" "$1" >/dev/null
contents=$(echo "$work"/tierio-*)
strip --strip-debug "$contents"/*.data/scripts/tierio "$contents"/tierio/*.so
information=$(echo "$contents"/*.dist-info)
"$(dirname "$0")/licences.py" notices >"$information/licenses/THIRD-PARTY-NOTICES"
sed --in-place '/^License-File: LICENSE$/a License-File: THIRD-PARTY-NOTICES' "$information/METADATA"
wheel pack --dest-dir "$work" "$contents" >/dev/null
auditwheel repair --wheel-dir "$2" "$work"/*.whl
