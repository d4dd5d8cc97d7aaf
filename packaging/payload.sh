# shellcheck shell=bash
# What the .deb and the rpm share. Their scripts source this, which takes their arguments and enters
# the directory `packaging`. They then set $root to the package's root, under $work.

if [[ $# != 2 ]]; then
    echo "usage: $0 BUILT_PROGRAM DIRECTORY" >&2
    exit 2
fi
program=$(realpath --canonicalize-existing "$1")
mkdir -p "$2"
# shellcheck disable=SC2034 # The scripts use it.
output=$(realpath "$2")
cd "$(dirname "$0")/.." || exit

umask 022
work=$(mktemp --directory)
trap 'rm -rf "$work"' EXIT

# From standard input, if no file is given.
put() { install -D --mode "$1" "${3:-/dev/stdin}" "${root:?}/$2"; }
put_compressed() { gzip --best --no-name | put 644 "$1.gz"; }

# To both package managers, a tilde is what marks a prerelease.
package_version() { "$1" --version | sed 's/^tierio //; y/-/~/'; }

# Takes the built program, beside which the C library must be, and the directory for libraries.
put_payload() {
    local program=$1 libraries=$2
    put 755 usr/bin/tierio "$program"
    ../tools/install-library.sh "${program%/*}/libtierio.so" "$root/$libraries"
    strip --remove-section=.comment --remove-section=.note "$root/usr/bin/tierio" "$root/$libraries/libtierio.so.1"
    put 644 usr/include/tierio.h ../sdk/c/include/tierio.h
    put 644 "$libraries/pkgconfig/tierio.pc" <<END
Name: tierio
Description: I/O cache for model serving
Version: $(package_version "$program")
Libs: -ltierio
END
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
    "$program" completions fish | put 644 usr/share/fish/vendor_completions.d/tierio.fish
    "$program" manual | put_compressed usr/share/man/man1/tierio.1
    put_compressed usr/share/man/man8/mount.tierio.8 <fstab/mount.tierio.8
    ln --symbolic mount.tierio.8.gz "$root/usr/share/man/man8/umount.fuse.tierio.8.gz"
    put 644 usr/share/tierio/grafana/tierio.json helm/tierio/dashboard.json
    for page in ../README.md ../docs/*; do
        put 644 "usr/share/doc/tierio/${page#../}" "$page"
    done
    ./licences.py notices | put_compressed usr/share/doc/tierio/THIRD-PARTY-NOTICES
}
