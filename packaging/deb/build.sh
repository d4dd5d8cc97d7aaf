#!/usr/bin/env bash
# Packs a built program, and the C library beside it, into DIRECTORY/tierio_VERSION_ARCHITECTURE.deb.
set -euo pipefail
# shellcheck source=packaging/payload.sh
source "$(dirname "$0")/../payload.sh"
root=$work/debian/tierio

version=$(package_version "$program")
maintainer="${DEBFULLNAME:-The tierio project} <${DEBEMAIL:-tierio@packages.invalid}>"

library_directory=usr/lib/$(dpkg-architecture --query DEB_HOST_MULTIARCH)
put_payload "$program" "$library_directory"
chmod 644 "$root/$library_directory/libtierio.so.1"
"$program" completions zsh | put 644 usr/share/zsh/vendor-completions/_tierio
put 644 usr/share/lintian/overrides/tierio deb/lintian-overrides
ln --symbolic ../../common-licenses/Apache-2.0 "$root/usr/share/doc/tierio/LICENSE"
put 644 usr/share/doc/tierio/copyright deb/copyright
put_compressed usr/share/doc/tierio/changelog <<END
tierio ($version) unstable; urgency=medium

  * Build of version $version.

 -- $maintainer  $(date --utc --rfc-email --date "@${SOURCE_DATE_EPOCH:-$EPOCHSECONDS}")
END

# It insists on the layout of a source package.
touch "$work/debian/control"
mkdir "$root/DEBIAN"
libraries=$(cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/tierio" "$root/$library_directory/libtierio.so.1")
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
cat deb/postinst after-install.sh | put 755 DEBIAN/postinst
for script in prerm postrm; do
    put 755 "DEBIAN/$script" "deb/$script"
done
# Higher levels take several times as long, for a tenth of the size.
dpkg-deb --root-owner-group -Zxz -z1 --build "$root" "$output"
