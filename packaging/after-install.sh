# shellcheck shell=sh
# Both packages run this once their files are in place.
ldconfig
if [ -d /run/systemd/system ]; then
    systemctl --system daemon-reload || true
fi

# A restart would break the files that programs have open, so if the node cannot hand over, the
# operator picks its time.
if [ -e /etc/tierio/tierio.toml ] && directory=$(tierio --config /etc/tierio/tierio.toml cache-dir) &&
    [ -e "$directory/node.lock" ] && ! flock --nonblock "$directory/node.lock" true; then
    tierio --config /etc/tierio/tierio.toml upgrade ||
        echo "tierio: the old node runs on until you run: systemctl restart tierio"
fi
