from bucket import CREDENTIALS, has_checkpoint, serve_bucket, write_checkpoint


def test_mistakes_are_named_and_mount_nothing(boot):
    machine = boot()
    machine.write("/tmp/bad.env", "A=b\nsecret and no name\n")
    for options, status, cause in [
        ("noexec", 1, "cannot use the option noexec"),
        ("memory=1G", 1, "go in its config file"),
        ("write", 1, "cannot use the option write"),
        ("ro,write=back", 1, "contradict"),
        ("env_file=/nowhere", 1, "cannot read /nowhere"),
        ("env_file=/tmp/bad.env", 1, "line 2 of /tmp/bad.env"),
        ("ttl=soon", 32, "--ttl"),
    ]:
        outcome = machine.attempt(f"mount -t tierio -o {options} /srv/origin /mnt/origin")
        assert outcome[0] == status and cause in outcome[2], outcome
        assert "secret" not in outcome[2]
    machine.run("mount --fake -t tierio /srv/origin /mnt/origin")
    assert machine.mounts() == []

    machine.run("mount -s -t tierio -o unheard_of /srv/origin '/mnt/with space'")
    assert machine.run("cat '/mnt/with space/weights'") == "of the origin"
    assert "Read-only" in machine.attempt("touch '/mnt/with space/new'")[2]
    assert "Permission denied" in machine.attempt("ls '/mnt/with space'", "ordinary")[2]
    assert "mount it again" in machine.attempt("mount -t tierio -o remount '/mnt/with space'")[2]


def test_umount_waits_for_what_is_owed_and_keeps_to_its_namespace(boot):
    machine = boot()
    serve_bucket(machine)
    machine.write("/root/bucket.env", CREDENTIALS)
    options = "write=back,env_file=/root/bucket.env,_netdev"
    machine.run(f"mount -t tierio -o {options} s3://bucket /mnt/bucket")
    assert "in use" in machine.attempt("cd /mnt/bucket; umount /mnt/bucket")[2]
    assert machine.mounts() == ["/mnt/bucket"]
    write_checkpoint(machine, "/mnt/bucket")
    machine.run("umount /mnt/bucket")
    assert has_checkpoint(machine)

    machine.run("mount -t tierio -o _netdev /srv/origin /mnt/origin")
    machine.run("unshare --mount umount /mnt/origin")
    assert machine.mounts() == ["/mnt/origin"]
    machine.run("cd /mnt/origin; umount -l /mnt/origin")
    assert machine.mounts() == []


def test_an_ordinary_user_mounts_a_line_that_allows_it(boot):
    machine = boot()
    machine.write("/etc/fstab", "/srv/origin /home/ordinary/origin tierio user,exec,noauto\n")
    machine.run("mkdir origin; mount origin", "ordinary")
    assert machine.run("cat origin/weights", "ordinary") == "of the origin"
    assert "/srv/origin" in machine.run("tierio stats", "ordinary")
    machine.run("umount origin", "ordinary")
    assert machine.mounts() == []
