"""What the .deb and the rpm both give."""

import json

import pytest

# This machine's libraries are not in rpm's database.
INSTALL = {
    "deb": "dpkg --no-triggers --install /srv/dist/*.deb",
    "rpm": "rpm --upgrade --replacepkgs --nodeps /srv/dist/*.rpm",
}
REMOVE = {"deb": "dpkg --no-triggers --remove tierio", "rpm": "rpm --erase tierio"}
PROGRAM = """
#include <tierio.h>
int main(void) {
    tierio_node *node;
    tierio_kv *kv;
    tierio_buffer value = {&(struct iovec){"from C", 6}, 1};
    int64_t result;
    return tierio_connect(&(tierio_options){sizeof(tierio_options), "/var/lib/tierio"}, &node)
        || tierio_kv_open(node, "model", &kv)
        || tierio_kv_put(kv, &(tierio_key){"key", 3}, &value, 1, 0, &result);
}
"""


@pytest.mark.parametrize("kind", INSTALL)
def test_a_package_mounts_upgrades_its_node_and_serves_a_c_program(boot, kind):
    machine = boot(with_deb=False)
    if kind == "rpm":
        # As on the systems that it is for.
        machine.write("/etc/ld.so.conf.d/lib64.conf", "/usr/lib64\n")
    machine.run(INSTALL[kind])
    assert machine.run("stat --format %a /etc/tierio/credentials.env") == "600"
    machine.run("mount -t tierio /srv/origin /mnt/origin")

    def serving_process():
        return json.loads(machine.run("tierio stats --json"))["node"]["pid"]

    before = serving_process()
    machine.run("echo '# mine' >>/etc/tierio/tierio.toml")
    machine.run(INSTALL[kind])
    assert serving_process() != before
    assert machine.run("cat /mnt/origin/weights") == "of the origin"
    assert machine.run("tail -1 /etc/tierio/tierio.toml") == "# mine"

    machine.write("/tmp/put.c", PROGRAM)
    search = "PKG_CONFIG_PATH=/usr/lib64/pkgconfig"
    machine.run(f"cc /tmp/put.c -L/usr/lib64 $({search} pkg-config --libs tierio) -o /tmp/put")
    machine.run("/tmp/put")
    assert machine.run("tierio kv get model key") == "from C"

    machine.run("umount /mnt/origin")
    machine.run(REMOVE[kind])
    assert (
        machine.run("find /usr/bin /usr/include /usr/lib64 /usr/lib/*-gnu -name '*tierio*'") == ""
    )
