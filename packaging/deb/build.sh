#!/usr/bin/env bash
# Packs a built program into DIRECTORY/tierio_VERSION_ARCHITECTURE.deb.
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
root=$work/debian/tierio
# From standard input, if no file is given.
put() { install -D --mode "$1" "${3:-/dev/stdin}" "$root/$2"; }
put_compressed() { gzip --best --no-name | put 644 "$1.gz"; }

version=$("$program" --version)
# To dpkg, a tilde is what marks a prerelease.
version=$(tr - '~' <<<"${version#tierio }")
maintainer="${DEBFULLNAME:-The tierio project} <${DEBEMAIL:-tierio@packages.invalid}>"

put 755 usr/bin/tierio "$program"
strip --remove-section=.comment --remove-section=.note "$root/usr/bin/tierio"
# mount(8) looks in /sbin, which leads here wherever /usr is merged.
put 755 usr/sbin/mount.tierio fstab/mount.tierio
put 755 usr/sbin/umount.fuse.tierio fstab/umount.fuse.tierio
put 644 usr/lib/systemd/system/tierio.service systemd/tierio.service
put 644 usr/lib/systemd/system/tierio-mount@.service systemd/tierio-mount@.service
put 644 usr/lib/systemd/user/tierio.service systemd/tierio-user.service
put 644 etc/tierio/tierio.toml etc/tierio.toml
put 600 etc/tierio/credentials.env etc/credentials.env
mkdir --mode 700 "$root/etc/tierio/mounts"

"$program" completions bash | put 644 usr/share/bash-completion/completions/tierio
"$program" completions zsh | put 644 usr/share/zsh/vendor-completions/_tierio
"$program" completions fish | put 644 usr/share/fish/vendor_completions.d/tierio.fish
"$program" manual | put_compressed usr/share/man/man1/tierio.1
put_compressed usr/share/man/man8/mount.tierio.8 <fstab/mount.tierio.8
ln --symbolic mount.tierio.8.gz "$root/usr/share/man/man8/umount.fuse.tierio.8.gz"
put 644 usr/share/lintian/overrides/tierio deb/lintian-overrides
put 644 usr/share/tierio/grafana/tierio.json helm/tierio/dashboard.json

for page in ../README.md ../docs/*; do
    put 644 "usr/share/doc/tierio/${page#../}" "$page"
done
ln --symbolic ../../common-licenses/Apache-2.0 "$root/usr/share/doc/tierio/LICENSE"
put 644 usr/share/doc/tierio/copyright deb/copyright
./licences.py notices | put_compressed usr/share/doc/tierio/THIRD-PARTY-NOTICES
put_compressed usr/share/doc/tierio/changelog <<END
tierio ($version) unstable; urgency=medium

  * Build of version $version.

 -- $maintainer  $(date --utc --rfc-email --date "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")
END

# It insists on the layout of a source package.
touch "$work/debian/control"
mkdir "$root/DEBIAN"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/tierio")
contents=$(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum)
put 644 DEBIAN/control <<END
$(<deb/control)
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: $maintainer
Installed-Size: $(du --summarize --apparent-size --block-size 1K "$root" | cut -f1)
Depends: ${libraries#shlibs:Depends=}, ca-certificates, fuse3
Suggests: ibverbs-providers
END
put 644 DEBIAN/md5sums <<<"$contents"
(cd "$root" && find etc -type f -printf '/%p\n' | sort) | put 644 DEBIAN/conffiles
for script in postinst prerm postrm; do
    put 755 "DEBIAN/$script" "deb/$script"
done
# Higher levels take several times as long, for a tenth of the size.
dpkg-deb --root-owner-group -Zxz -z1 --build "$root" "$output"
