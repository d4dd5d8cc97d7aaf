//! KV values that the disk does not have yet, and the flushes that wait for them.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::Signal;
use tierio_sdk::{Put, PutOptions, Source};

use super::disturb;
use crate::kv::{self, fill, hits};
use crate::pool::Cluster;
use crate::support::*;

/// Keeps putting values of a new length, flushing and getting them, while `disturbance` runs. That is
/// given a way to wait for some more rounds. Gives the last length. In a pool, a member's values
/// are misses during its pause.
fn flush_during(
    client: &tierio_sdk::Kv,
    (count, first_len): (usize, usize),
    in_pool: bool,
    disturbance: impl FnOnce(&dyn Fn()),
) -> usize {
    let (rounds, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let len = first_len + rounds.fetch_add(1, Ordering::Relaxed);
                fill(client, 0..count, len);
                client.flush().unwrap();
                assert!(in_pool || hits(client, 0..count, len) == count);
            }
        });
        disturbance(&|| {
            let before = rounds.load(Ordering::Relaxed);
            eventually("it writes", || {
                writer.is_finished() || rounds.load(Ordering::Relaxed) > before + 1
            });
        });
        is_over.store(true, Ordering::Relaxed);
    });
    first_len + rounds.into_inner() - 1
}

#[test]
fn a_repeated_call_answers_for_its_first_attempt_too() {
    let world = World::new();
    world.serve(&[]);
    let (client, mut if_absent) = (kv::open(&world), PutOptions::default());
    if_absent.if_absent = true;
    let keys = Vec::from_iter((0..40).map(|number| format!("key-{number}")));
    let (values, is_over) = (vec![vec![7u8; MIB / 2]; keys.len()], AtomicBool::new(false));
    let rounds = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                let puts = client.put_many(&keys, &values, &if_absent).unwrap();
                assert_eq!(puts, [Put::Stored; 40]);
                // A delete of a value on the disk waits for a sync, which gives a crash time.
                client.flush().unwrap();
                keys.iter().for_each(|key| assert!(client.delete(key).unwrap()));
                rounds.fetch_add(1, Ordering::Relaxed);
            }
        });
        disturb(&world, |done| {
            let before = rounds.load(Ordering::Relaxed);
            eventually("it goes on", || {
                caller.is_finished() || rounds.load(Ordering::Relaxed) > before
            });
            done < 24
        });
        is_over.store(true, Ordering::Relaxed);
    });
}

/// A value that upgrades the node the first few times that it is looked at.
struct Upgrading<'a>(&'a World, &'a AtomicUsize);

impl Source for Upgrading<'_> {
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        if self.1.fetch_add(1, Ordering::Relaxed) < 7 {
            self.0.upgrade();
        }
        std::iter::once(&b"bytes"[..])
    }
}

#[test]
fn a_call_outlasts_any_number_of_upgrades() {
    let world = World::new();
    world.serve(&[]);
    let (client, looks) = (kv::open(&world), AtomicUsize::new(0));
    assert_eq!(client.put("key", Upgrading(&world, &looks)).unwrap(), Put::Stored);
    assert!(looks.into_inner() > 7);
    assert_eq!(client.get("key").unwrap().unwrap(), b"bytes");
}

#[test]
fn a_flush_goes_on_and_covers_what_was_put_before() {
    let (world, options) = (World::new(), ["--memory", "64M"]);
    world.serve(&options);
    let client = kv::open(&world);
    let len = flush_during(&client, (100, MIB / 2), false, |go_on| {
        disturb(&world, |rounds| {
            go_on();
            rounds < 12
        });
    });
    world.restart(Signal::KILL, &options);
    assert_eq!(hits(&client, 0..100, len), 100);
}

#[test]
fn clients_of_a_pool_see_only_a_pause_while_each_node_crashes_and_is_upgraded() {
    let (cluster, options) = (Cluster::on_loopback(3), ["--replicas", "1"]);
    cluster.start_members(0..2, &options);
    let client = cluster.start_user(2, 0..2, &options).kv();
    let len = flush_during(&client, (8, 1000), true, |go_on| {
        for (turn, node) in cluster.iter().cycle().take(12).enumerate() {
            go_on();
            if turn % 2 == 0 { node.crash() } else { node.upgrade() }
        }
    });
    cluster.iter().for_each(|node| node.restart());
    cluster.iter().for_each(|node| node.await_members(2));
    assert_eq!(hits(&client, 0..8, len), 8);
}

#[test]
fn a_successors_flush_reports_a_member_that_has_lost_earlier_puts() {
    let cluster = Cluster::on_loopback(2);
    cluster.start_members(0..1, &[]);
    let client = cluster.start_user(1, 0..1, &[]).kv();
    for replace in [World::crash, World::upgrade] {
        // The writer also flushes by itself every few seconds, and may get there first.
        eventually("the loss is reported", || {
            fill(&client, 0..8, 1000);
            cluster[0].restart();
            replace(&cluster[1]);
            client.flush().is_err_and(|error| error.to_string().contains("it has restarted"))
        });
        client.flush().unwrap();
    }
}

#[test]
fn a_flush_reports_the_crash_of_a_member_without_a_disk() {
    let cluster = Cluster::on_loopback(2);
    cluster.start_members(0..1, &["--disk", "0"]);
    let client = cluster.start_user(1, 0..1, &[]).kv();
    eventually("the loss is reported", || {
        fill(&client, 0..8, 1000);
        cluster[0].crash();
        client.flush().is_err_and(|error| error.to_string().contains("it has restarted"))
    });
}

#[test]
fn kv_files_that_were_closed_renamed_and_changed_stay_so() {
    let world = World::new();
    world.mount("kv://files", &[]);
    for round in 0..10 {
        let [draft, file] = [".tmp", ""].map(|end| world.mnt.join(format!("{round}{end}")));
        let bytes = random_bytes(round, 100_000);
        write(&draft, &bytes);
        // Only the disk's pace decides whether the value is queued, being written or written.
        std::thread::sleep(std::time::Duration::from_millis(round * 10));
        std::fs::rename(&draft, &file).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
        world.crash();
        assert_holds(&file, &bytes);
        assert!(file.metadata().unwrap().mode() & 0o777 == 0o600 && !draft.exists());
    }
}

#[test]
fn an_empty_kv_directory_keeps_its_last_mode() {
    let world = World::new();
    world.mount("kv://files", &[]);
    let like_parent = world.mnt.metadata().unwrap().mode() & 0o777;
    let changes = [(0o700, like_parent), (0o777, like_parent), (like_parent, 0o700)];
    let path_of = |first: u32| world.mnt.join(first.to_string());
    for (first, last) in changes {
        std::fs::DirBuilder::new().mode(first).create(path_of(first)).unwrap();
        std::fs::set_permissions(path_of(first), PermissionsExt::from_mode(last)).unwrap();
    }
    // The second mount has no attributes in the kernel's cache.
    let mut mounts = 0..;
    super::on_both(&world, || {
        let other = format!("other-{}", mounts.next().unwrap());
        world.run(&["mount", "kv://files", &other]);
        for (first, last) in changes {
            let path = world.root.join(&other).join(first.to_string());
            assert_eq!(path.metadata().unwrap().mode() & 0o777, last);
        }
    });
}

#[test]
fn a_mount_waits_for_the_only_replica_of_its_files() {
    let (cluster, options) = (Cluster::on_loopback(3), ["--replicas", "1"]);
    cluster.start_members(0..3, &options);
    [0, 2].into_iter().for_each(|node| cluster[node].mount("kv://files", &[]));
    let names = Vec::from_iter((0..24).map(|number| format!("{number:02}")));
    names.iter().for_each(|name| write(&cluster[2].mnt.join(name), b"old"));
    cluster[2].run(&["kv", "flush"]);
    cluster[1].kill_serving_process();
    let mnt = &cluster[0].mnt;
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(names_in(mnt), names));
        for path in names.iter().map(|name| mnt.join(name)) {
            scope.spawn(move || {
                let mut file = File::options().append(true).create(true).open(&path).unwrap();
                file.write_all(b", new").unwrap();
            });
        }
    });
    names.iter().for_each(|name| assert_holds(&mnt.join(name), b"old, new"));
}
