#!/usr/bin/env bash
# Installs what `make test-kubernetes` runs into the given directory, and nothing into the system.
set -euo pipefail
prefix=$1

stamp=$prefix/.installed
if cmp -s "$0" "$stamp"; then
    exit 0
fi
conda=$(command -v micromamba || command -v mamba || command -v conda)
rm -rf "$prefix"
# Later kubelets refuse control groups of version 1.
"$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
    kubernetes-{server,node,client}=1.34.3 coredns runc
mkdir "$prefix/debian"
cd "$prefix/debian"
apt-get download -qq -o APT::Sandbox::User="$(id -un)" containerd containernetworking-plugins
for package in *.deb; do
    dpkg-deb --extract "$package" .
    rm "$package"
done
cp "$OLDPWD/$0" "$stamp"
