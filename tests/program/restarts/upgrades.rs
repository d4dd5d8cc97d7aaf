//! `tierio upgrade`.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::Signal;

use crate::kv::{self, fill, hits};
use crate::pool::Cluster;
use crate::support::*;

fn serving_program(world: &World) -> PathBuf {
    std::fs::read_link(format!("/proc/{}/exe", world.stat("/node/pid"))).unwrap()
}

fn copy_program(world: &World, name: &str) -> PathBuf {
    succeed(world.command("cp").arg(&world.program).arg(name));
    world.root.join(name)
}

#[test]
fn the_new_program_serves_with_the_old_memory_and_after_later_crashes() {
    let (mut world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 5 * MIB);
    world.serve(&["--disk", "0", "--memory", "128M"]);
    world.mount("s3://b", &[]);
    let (client, file) = (kv::open(&world), open_direct(&world.mnt.join("f")).unwrap());
    fill(&client, 0..40, MIB);
    assert!(read_at(&file, 0, 5 * MIB).unwrap() == *bytes);
    assert!(client.delete(&kv::keys(0..1)[0]).unwrap());

    world.program = copy_program(&world, "newer");
    world.upgrade();
    assert_eq!(serving_program(&world), world.program);
    assert_eq!([hits(&client, 0..1, MIB), hits(&client, 1..40, MIB)], [0, 39]);
    assert!(read_at(&file, 0, 5 * MIB).unwrap() == *bytes);
    assert_eq!(bucket.server.sent_bytes(), bytes.len());

    world.crash();
    assert_eq!(serving_program(&world), world.program);
    fill(&client, 0..1, MIB);
    assert_eq!(hits(&client, 0..1, MIB), 1);
    world.signal_node(Signal::TERM);
    world.refused(&["upgrade"], &["no node is running"]);
}

#[test]
fn the_old_program_goes_on_if_the_new_one_cannot_start() {
    let (mut world, bucket) = World::with_bucket();
    let (bytes, built) = (bucket.put("f", MIB), world.program.clone());
    world.program = copy_program(&world, "older");
    world.mount("s3://b", &["--disk", "0"]);
    let (client, file) = (kv::open(&world), open_direct(&world.mnt.join("f")).unwrap());
    fill(&client, 0..4, MIB);
    std::fs::remove_file(std::mem::replace(&mut world.program, built)).unwrap();

    // The first process to read this gets nonsense, and the next one the real file.
    let (path, saved) = (world.cache.join("last-run.json"), world.root.join("last-run.json"));
    std::fs::rename(&path, &saved).unwrap();
    succeed(world.command("mkfifo").arg(&path));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut pipe = std::fs::File::create(&path).unwrap();
            std::fs::rename(&saved, &path).unwrap();
            pipe.write_all(b"nonsense").unwrap();
        });
        world.refused(&["upgrade"], &["not upgraded", "last-run.json is damaged"]);
    });
    assert!(serving_program(&world).ends_with("older (deleted)"));
    assert!(hits(&client, 0..4, MIB) == 4 && read_at(&file, 0, MIB).unwrap() == *bytes);
}

#[test]
fn an_upgrade_that_would_lose_a_mount_is_refused() {
    let (mut world, bucket) = World::with_bucket();
    let (bytes, profiles) = (bucket.put("f", MIB), world.root.join("credentials"));
    write(&profiles, b"[own]\naws_access_key_id = tester\naws_secret_access_key = dummy-secret\n");
    world.env.retain(|name, _| !name.contains("ACCESS_KEY"));
    world.set("AWS_SHARED_CREDENTIALS_FILE", &profiles);
    world.set("AWS_PROFILE", "own");
    world.mount("s3://b", &[]);
    world.upgrade();
    std::fs::remove_file(&profiles).unwrap();
    let before = world.stat("/node/pid");
    world.refused(&["upgrade"], &["not upgraded", "mnt could not be opened again", "own"]);
    assert_eq!(world.stat("/node/pid"), before);
    write(&profiles, b"[own]\naws_access_key_id = tester\naws_secret_access_key = dummy-secret\n");
    assert_holds(&world.mnt.join("f"), &bytes);
}

#[test]
fn a_program_of_another_version_is_refused_by_name_and_disturbs_nothing() {
    let world = World::new();
    let (mut supervisor, theirs) = UnixStream::pair().unwrap();
    let mut successor =
        Process::start(world.tierio(&["serving-process"]).stdin(OwnedFd::from(theirs)));
    let order = br#"{"Prepare": {"version": "0.9.9", "plan": "of another form"}}"#;
    let len = u32::try_from(order.len()).unwrap().to_le_bytes();
    supervisor.write_all(&[&[0][..], &len, order].concat()).unwrap();
    let mut answer = Vec::new();
    supervisor.read_to_end(&mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("hands over in version 0.9.9"));
    assert!(!successor.finish().success() && !world.cache.exists());
}

#[test]
fn busy_clients_lose_no_value_and_see_no_error() {
    let world = World::new();
    world.serve(&["--disk", "0", "--memory", "256M"]);
    let client = kv::open(&world);
    let (passes, is_over) = ([0, 0].map(AtomicUsize::new), AtomicBool::new(false));
    let work = |own: usize| {
        for len in (MIB / 2..).step_by(4099).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            fill(&client, 40 * own..40 * own + 40, len);
            assert_eq!(hits(&client, 40 * own..40 * own + 40, len), 40);
            passes[own].fetch_add(1, Ordering::Relaxed);
        }
    };
    std::thread::scope(|scope| {
        let busy = [0, 1].map(|own| scope.spawn(move || work(own)));
        for _ in 0..12 {
            let before = passes.each_ref().map(|count| count.load(Ordering::Relaxed));
            let has_passed = |own: usize| passes[own].load(Ordering::Relaxed) > before[own];
            eventually("both go on", || {
                [0, 1].map(|own| has_passed(own) || busy[own].is_finished()) == [true; 2]
            });
            world.upgrade();
        }
        is_over.store(true, Ordering::Relaxed);
    });
}

#[test]
fn upgrades_and_mounts_at_the_same_time_all_succeed() {
    let world = World::new();
    world.serve(&["--memory", "64M"]);
    for round in 0..5 {
        let mountpoint = format!("mnt-{round}");
        let commands = [&["mount", "kv://files", &mountpoint][..], &["upgrade"], &["upgrade"]];
        let mut running =
            commands.map(|args| Process::start(world.tierio(args).stdout(Stdio::null())));
        assert_eq!(running.each_mut().map(|it| it.finish().success()), [true; 3]);
    }
    assert_eq!(world.json("stats")["mounts"].as_array().unwrap().len(), 5);
}

#[test]
fn a_member_stays_in_its_pool_with_the_only_copies() {
    let cluster = Cluster::on_loopback(3);
    let options = ["--replicas", "1", "--disk", "0"];
    cluster.start_members(0..2, &options);
    let client = cluster.start_user(2, 0..2, &options).kv();
    fill(&client, 0..40, 100_000);
    let held = || [0, 1].map(|member| cluster[member].stat("/kv/keys"));
    let before = held();
    (0..2).for_each(|member| cluster[member].upgrade());
    cluster[2].await_members(2);
    eventually("all values are there", || hits(&cluster[2].kv(), 0..40, 100_000) == 40);
    assert_eq!(held(), before);
}
