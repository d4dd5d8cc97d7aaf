# build.sh gives this the files, already built and stripped.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: tierio
Version: %{tierio_version}
Release: 1
Summary: I/O cache for model serving
License: Apache-2.0
Requires: ca-certificates, fuse3, util-linux

%description
tierio mounts slow storage (buckets, model hubs, OCI registries, HTTP, NFS) as
a directory, and serves later reads from memory and local disks. It also keeps
the KV cache of inference engines, and pools both among machines.

This package has the program, its systemd units, a helper for /etc/fstab, and
the C library with its header.

%install
cp --archive %{payload}/. %{buildroot}

%post -f %{scripts}/after-install.sh

# The mounts' units require the node's, so they stop first.
%preun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl --system disable --now tierio.service || true
fi

%postun
ldconfig
if [ -d /run/systemd/system ]; then
    systemctl --system daemon-reload || true
fi

%files
%dir /etc/tierio
%dir /etc/tierio/mounts
%config(noreplace) /etc/tierio/credentials.env
%config(noreplace) /etc/tierio/tierio.toml
/usr/bin/tierio
/usr/include/tierio.h
/usr/lib/systemd/*/tierio*.service
/usr/lib64/libtierio.so*
/usr/lib64/pkgconfig/tierio.pc
/usr/sbin/*.tierio
/usr/share/bash-completion/completions/tierio
/usr/share/doc/tierio
/usr/share/fish/vendor_completions.d/tierio.fish
/usr/share/man/man*/*.gz
/usr/share/tierio
/usr/share/zsh/site-functions/_tierio
