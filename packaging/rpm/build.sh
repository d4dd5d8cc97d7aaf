#!/usr/bin/env bash
# Packs a built program, and the C library beside it, into DIRECTORY/tierio-VERSION-1.ARCHITECTURE.rpm.
set -euo pipefail
if [[ $# != 2 ]]; then
    echo "usage: $0 BUILT_PROGRAM DIRECTORY" >&2
    exit 2
fi
program=$(realpath --canonicalize-existing "$1")
mkdir -p "$2"
output=$(realpath "$2")
cd "$(dirname "$0")/.."

umask 022
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT
root=$work/payload
# shellcheck source=packaging/payload.sh
source payload.sh

put_payload "$program" usr/lib64
"$program" completions zsh | put 644 usr/share/zsh/site-functions/_tierio
put 644 usr/share/doc/tierio/LICENSE ../LICENSE
rpmbuild --quiet -bb rpm/tierio.spec --define "_topdir $work" --define "_rpmdir $output" \
    --define "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm" --define "_dbpath $work/db" \
    --define "payload $root" --define "scripts $PWD" --define "tierio_version $(package_version "$program")"
