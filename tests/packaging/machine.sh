#!/usr/bin/env bash
# The first process of a disposable copy of this machine, in namespaces that `unshare` has made.
# All that is written goes to memory or under SCRATCH, and the checkout is out of sight.
# Arguments: SCRATCH CHECKOUT INIT [DIRECTORY PLACE_INSIDE]...
set -euo pipefail
scratch=$1 checkout=$2 init=$3
shift 3

mkdir "$scratch/layers"
mount --types tmpfs layers "$scratch/layers"
cd "$scratch/layers"
mkdir upper work root
mount --types overlay machine --options lowerdir=/,upperdir=upper,workdir=work root
cd root

for hidden in dev run tmp "${checkout#/}"; do
    mount --mkdir --types tmpfs hidden "$hidden"
done
chmod 755 dev run
mount --types proc proc proc
mount --bind --read-only proc/sys proc/sys
mount --types sysfs --read-only sysfs sys
mount --mkdir --types tmpfs shm dev/shm
cp --archive /dev/{null,zero,full,random,urandom,tty,fd,stdin,stdout,stderr,fuse} dev/
# As udev leaves it.
chmod 666 dev/fuse
# They may be mounts or lead into /run, neither of which the copy has.
for file in hosts resolv.conf; do
    cp --remove-destination --dereference "/etc/$file" etc/
done
: >etc/fstab
# Copied up at once, or an install on the real machine would replace them under dpkg.
touch var/lib/dpkg/status{,-old}
# Containers have these, to keep packages from starting services and from installing manuals.
rm -f usr/sbin/policy-rc.d etc/dpkg/dpkg.cfg.d/{docker,excludes}*

# On a real disk, for direct I/O and passthrough.
for kept in home var/lib/tierio; do
    mkdir -p "$scratch/$kept"
    mount --mkdir --bind "$scratch/$kept" "$kept"
done
while (($#)); do
    mount --mkdir --bind "$1" ".$2"
    shift 2
done

pivot_root . .
umount --lazy .
cd /
mount --make-rshared /
useradd --create-home ordinary

if [[ $init == systemd ]]; then
    mount --types cgroup2 cgroup2 /sys/fs/cgroup
    # None of the real machine's services, and nothing that sets up its kernel or devices.
    rm -rf /{etc,lib}/systemd/system/*.wants /etc/systemd/system/default.target
    find /lib/systemd/system-generators -mindepth 1 ! -name systemd-fstab-generator -delete
    systemctl --quiet enable remote-fs.target
    echo up
    container="test" exec setpriv --bounding-set -sys_boot,-sys_module,-sys_time,-mknod \
        /lib/systemd/systemd --unit multi-user.target >/dev/null
fi
echo up
# A shell that waits also reaps the nodes that are left to it.
sleep infinity &
wait
