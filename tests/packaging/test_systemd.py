"""The units, under a real systemd."""

import json

import pytest
from bucket import CREDENTIALS, has_checkpoint, serve_bucket, write_checkpoint
from machine import eventually

FSTAB = (
    "s3://bucket /mnt/bucket tierio write=back,nofail,_netdev,x-systemd.requires=tierio.service\n"
)
BOTH = ["/mnt/bucket", "/mnt/the origin"]


@pytest.fixture
def machine(boot):
    """With one mount from fstab and one from the template, neither of them started."""
    machine = boot(systemd=True)
    serve_bucket(machine)
    machine.write("/etc/tierio/credentials.env", CREDENTIALS)
    machine.write("/etc/fstab", FSTAB)
    machine.write("/etc/tierio/mounts/nfs.env", "ORIGIN=/srv/origin\nMOUNTPOINT=/mnt/the origin\n")
    machine.run("systemctl daemon-reload; systemctl enable tierio-mount@nfs")
    return machine


def node_pid(machine):
    return machine.run("systemctl show --value --property MainPID tierio")


def both_answer(machine):
    return machine.succeeds("cat /mnt/bucket/weights '/mnt/the origin/weights'")


def test_a_start_waits_for_the_mounts_and_a_stop_for_the_origin(machine):
    verify = "systemd-analyze verify --man=no tierio.service tierio-mount@nfs.service"
    assert machine.attempt(verify) == (0, "", "")
    machine.run("systemctl start mnt-bucket.mount tierio-mount@nfs")
    assert both_answer(machine)

    write_checkpoint(machine, "/mnt/bucket")
    # Both are in use, so neither can simply be unmounted.
    machine.run("sleep infinity 3</mnt/bucket 4<'/mnt/the origin' >/dev/null 2>&1 & sleep 0.1")
    machine.run("systemctl stop tierio")
    assert has_checkpoint(machine)
    assert machine.mounts() == []
    states = machine.run("systemctl show --value --property ActiveState tierio tierio-mount@nfs")
    assert states.split() == ["inactive", "inactive"]


def test_the_mounts_come_back_after_a_restart_and_after_a_crash(machine):
    machine.run("mount /mnt/bucket")
    assert machine.succeeds("systemctl is-active tierio")
    machine.run("systemctl start tierio-mount@nfs")
    for command in ["systemctl restart tierio", "systemctl kill --signal KILL tierio"]:
        old = node_pid(machine)
        machine.run(command)
        eventually(lambda old=old: node_pid(machine) not in (old, "0") and both_answer(machine))
        assert machine.mounts() == BOTH


def serving_pid(machine):
    return json.loads(machine.run("tierio stats --json"))["node"]["pid"]


def test_open_files_outlast_a_crash_and_an_upgrade_and_a_removal_stops_the_node(machine):
    machine.run("systemctl start mnt-bucket.mount tierio-mount@nfs")
    units = "systemctl show --value --property MainPID tierio tierio-mount@nfs"
    before = machine.run(units)
    for command in [
        "dpkg --no-triggers --install /srv/dist/*.deb",
        "systemctl reload tierio",
        "kill -KILL {}",
    ]:
        old = serving_pid(machine)
        opening = "exec 3</mnt/bucket/weights 4<'/mnt/the origin/weights'"
        machine.run(f"{opening}; {command.format(old)} 3<&- 4<&- && cat <&3 && cat <&4")
        assert serving_pid(machine) != old and machine.run(units) == before

    write_checkpoint(machine, "/mnt/bucket")
    machine.run("dpkg --no-triggers --remove tierio")
    assert has_checkpoint(machine)
    assert machine.mounts() == []
    assert machine.path("/etc/tierio/credentials.env").read_text() == CREDENTIALS
    machine.run("dpkg --no-triggers --purge tierio")
    assert machine.run("find /etc/systemd/system -name 'tierio*'") == ""
