import json

from bucket import CREDENTIALS, serve_bucket, stop_bucket, write_checkpoint
from machine import eventually
from main_job import MODEL, WEIGHT_BYTES, fetched_bytes, load_model

NODE_HAS_ENDED = "flock --nonblock /var/lib/tierio/node.lock true"


def test_a_model_is_loaded_from_a_line_in_fstab_and_a_purge_leaves_nothing(boot):
    machine = boot(online=True)
    files = machine.run("dpkg --listfiles tierio | grep tierio").splitlines()
    options = "allow_other,nofail,_netdev,x-systemd.requires=tierio.service"
    machine.write("/etc/fstab", f"{MODEL} /mnt/model tierio {options} 0 0\n")
    machine.run("mount --all")
    # The second time, mount(8) has to know the mount for the line's.
    machine.run("mount --all")
    load_model(machine, "/mnt/model", "ordinary")
    assert fetched_bytes(machine, "tierio", "root") > WEIGHT_BYTES
    machine.run("umount /mnt/model")
    assert machine.mounts() == []

    machine.run("dpkg --no-triggers --purge tierio")
    assert [name for name in files if machine.path(name).exists()] == []
    assert list(machine.path("/var/lib/tierio").iterdir()) == []


def test_a_purge_keeps_a_cache_that_is_in_use_or_holds_owed_files(boot):
    machine = boot()
    serve_bucket(machine)
    machine.write("/etc/tierio/credentials.env", CREDENTIALS)
    machine.run("mount -t tierio -o write=back s3://bucket /mnt/bucket")
    node = json.loads(machine.run("tierio stats --json"))["node"]["supervisor_pid"]
    machine.run("touch /mnt/bucket/checkpoint")
    stop_bucket(machine)
    write_checkpoint(machine, "/mnt/bucket")
    assert "still running" in machine.attempt("dpkg --no-triggers --purge tierio")[2]

    machine.run(f"kill -KILL {node}")
    eventually(lambda: machine.succeeds(NODE_HAS_ENDED))
    machine.run("dpkg --no-triggers --install /srv/dist/*.deb")
    assert "still owed" in machine.attempt("dpkg --no-triggers --purge tierio")[2]
    machine.run("cmp /tmp/checkpoint $(find /var/lib/tierio/writes -name '*.data' -size +0)")
