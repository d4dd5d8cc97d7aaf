use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mount::restricted::become_user;
use crate::pool::cluster::{Cluster, PATIENCE};
use crate::support::disk::Disk;
use crate::support::*;

pub struct Diagnosis(Vec<Value>);

/// Whatever is amiss must have its cost and its cure, and only a failure changes the exit status.
#[track_caller]
pub fn doctor(world: &World, origins: &[&str]) -> Diagnosis {
    let output = world.tierio(&["doctor", "--json"]).args(origins).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().clone();
    for check in checks.iter().filter(|one| one["status"] == "warning" || one["status"] == "failed")
    {
        assert!(check["cost"].is_string() && check["cure"].is_string(), "{check}");
    }
    let has_failed = checks.iter().any(|check| check["status"] == "failed");
    assert_eq!(output.status.code(), Some(has_failed.into()));
    Diagnosis(checks)
}

impl Diagnosis {
    #[track_caller]
    pub fn says(&self, check: &str, status: &str, words: &str) -> &Self {
        let found = Vec::from_iter(self.0.iter().filter(|one| one["check"] == check));
        let fits = |one: &&Value| one["status"] == status && one.to_string().contains(words);
        assert!(found.iter().any(fits), "no {check} {status} {words:?} in {}", json!(found));
        self
    }
}

#[test]
fn a_sound_machine_passes_and_is_left_as_it_was() {
    let (mut world, _bucket) = World::with_bucket();
    world.set("TMPDIR", world.root.clone());
    let found = doctor(&world, &["s3://b", "kv://m"]);
    for check in ["fuse", "passthrough", "io_uring", "o_direct", "locked_memory"] {
        found.says(check, "ok", "");
    }
    found.says("origin", "ok", "s3://b answers in").says("node", "skipped", "none is running");
    assert!(world.run(&["doctor"]).contains("\n0 failures, "));
    assert_eq!(names_in(&world.root), [""; 0]);
}

#[test]
fn each_lack_of_the_machine_is_named() {
    let mut world = World::new();
    become_user(&mut world);
    world.set("TIERIO_MEMROY", "1G");
    doctor(&world, &[])
        .says("fuse", "ok", "")
        .says("passthrough", "warning", "CAP_SYS_ADMIN")
        .says("settings", "warning", "TIERIO_MEMORY");

    forbid_io_uring();
    std::fs::set_permissions("/dev/fuse", PermissionsExt::from_mode(0o600)).unwrap();
    world.set("TIERIO_CACHE_DIR", "/usr/tierio");
    world.set("TIERIO_LISTEN", "rdma://127.0.0.1:0");
    world.set("TIERIO_MEMORY", "1G");
    doctor(&world, &[])
        .says("fuse", "failed", "/dev/fuse")
        .says("io_uring", "warning", "seccomp")
        .says("cache", "failed", "Permission denied")
        .says("rdma", "warning", "falls back to TCP")
        .says("ub", "skipped", "");
    let mut limited = world.command("prlimit");
    let text = limited.arg("--memlock=65536").arg(&world.program).arg("doctor").output().unwrap();
    let text = String::from_utf8_lossy(&text.stdout);
    assert!(
        text.contains("WARNING locked_memory  the limit is 64.0 KiB")
            && text.contains("LimitMEMLOCK"),
        "{text}"
    );
}

#[test]
fn a_cache_in_memory_without_o_direct_is_named() {
    let world = World::new();
    std::fs::create_dir(&world.cache).unwrap();
    let flags = rustix::mount::MountFlags::empty();
    rustix::mount::mount("ramfs", &world.cache, "ramfs", flags, None).unwrap();
    doctor(&world, &[]).says("cache", "warning", "ramfs").says("o_direct", "warning", "page cache");
    rustix::mount::unmount(&world.cache, rustix::mount::UnmountFlags::empty()).unwrap();
}

#[test]
fn origins_are_asked_with_their_mounts_credentials() {
    let (mut world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--write", "back"]);
    world.env.retain(|name, _| !["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].contains(name));
    doctor(&world, &["nowhere", "ftp://user:secret@host/f"])
        .says("origin", "ok", "s3://b")
        .says("origin", "failed", "nowhere")
        .says("node", "ok", "pid");

    bucket.refuse_writes(403);
    write(&world.mnt.join("f"), b"owed");
    eventually("the upload has failed", || world.is_upload_refused());
    bucket.server.always(Fault::Status(403));
    doctor(&world, &[]).says("origin", "failed", "403").says("writes", "failed", "1 file");

    world.signal_node(Signal::KILL);
    doctor(&world, &[])
        .says("mount", "failed", "lost its node")
        .says("writes", "warning", "--write");
}

#[test]
fn a_failing_disk_is_named() {
    let mut world = World::new();
    let disk = Disk::for_cache(&mut world, 128 * MIB);
    world.serve(&[]);
    let kv = crate::kv::open(&world);
    disk.fail();
    crate::kv::fill(&kv, 0..8, MIB);
    assert!(kv.flush().is_err());
    doctor(&world, &[]).says("disk", "failed", "takes no writes");
}

#[test]
fn peers_are_checked_with_or_without_a_node() {
    let cluster = Cluster::on_loopback(2);
    cluster.start_members(0..2, &[]);
    doctor(&cluster[0], &[]).says("peers", "ok", "2 of 2 members up");
    cluster[1].kill();
    eventually("it is seen to be down", || cluster[0].run(&["stats"]).contains("DOWN"));
    doctor(&cluster[0], &[]).says("peers", "warning", "is down").says("peers", "ok", "1 of 2");
    let report = cluster[0].run(&["doctor"]);
    assert_eq!(report.matches(&cluster[1].url()).count(), 1, "{report}");

    let mut world = World::another();
    world.set("TMPDIR", world.root.clone());
    world.set("TIERIO_POOL_TIMEOUT", PATIENCE);
    world.set("TIERIO_POOL", cluster.list(0..2));
    doctor(&world, &[])
        .says("peers", "ok", "1 of 2 members up")
        .says("peers", "warning", "is down");
    world.set("TIERIO_POOL", cluster.list(1..2));
    doctor(&world, &[]).says("peers", "failed", "0 of 1 member up");
    assert_eq!(names_in(&world.root), [""; 0]);
}

#[test]
fn settings_that_nothing_would_start_with_are_failures() {
    let mut world = World::new();
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    write(&world.root.join("f.toml"), b"memroy = 1");
    for (name, value, words) in [
        ("TIERIO_METRICS", &*taken.local_addr().unwrap().to_string(), "in use"),
        ("TIERIO_DEVICE", "missing", "is not there"),
        ("TIERIO_TTL", "banana", "is not a time"),
        ("TIERIO_MEMORY", "lots", "is not a size"),
        ("TIERIO_CONFIG", "f.toml", "did you mean"),
    ] {
        world.set(name, value);
        doctor(&world, &[]).says("settings", "failed", words).says("fuse", "ok", "");
        world.env.remove(name);
    }
    world.set("TIERIO_DISK", "900T");
    doctor(&world, &[]).says("cache", "warning", "lower --disk");
    write(&world.cache.join("format"), b"tierio cache 999");
    doctor(&world, &[]).says("settings", "failed", "format 999");
}

#[test]
fn it_outlasts_a_frozen_mount_and_leaves_nothing_when_interrupted() {
    let (frozen, _bucket) = World::with_bucket();
    let mut world = World::another();
    world.set("TMPDIR", world.root.clone());
    for pause_us in (0..40).map(|step| step * 400) {
        let mut doctor =
            Process::start(world.tierio(&["doctor"]).stdout(std::process::Stdio::null()));
        std::thread::sleep(std::time::Duration::from_micros(pause_us));
        doctor.signal(Signal::INT);
        doctor.finish();
        assert_eq!((world.mounts(), names_in(&world.root)), (vec![], vec![]));
    }
    frozen.serve(&[]);
    frozen.mount("s3://b", &[]);
    frozen.freeze_node();
    doctor(&world, &[]).says("mount", "failed", "does not answer");
}
