#!/usr/bin/env bash
# Packs a built program, and the C library beside it, into DIRECTORY/tierio-VERSION-1.ARCHITECTURE.rpm.
set -euo pipefail
# shellcheck source=packaging/payload.sh
source "$(dirname "$0")/../payload.sh"
root=$work/payload

put_payload "$program" usr/lib64
"$program" completions zsh | put 644 usr/share/zsh/site-functions/_tierio
put 644 usr/share/doc/tierio/LICENSE ../LICENSE
rpmbuild --quiet -bb rpm/tierio.spec --define "_topdir $work" --define "_rpmdir $output" \
    --define "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm" --define "_dbpath $work/db" \
    --define "payload $root" --define "scripts $PWD" --define "tierio_version $(package_version "$program")"
