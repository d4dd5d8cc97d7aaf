//! The ways by which an old value could come back. `tierio-replication` simulates many more.

use std::fs;
use std::io::Write;

use rustix::io::Errno;
use rustix::process::Signal;
use tierio_sdk::ErrorKind;

use super::{Cluster, Node, pool};
use crate::kv::{KIB, fill, hits, keys};
use crate::support::*;

fn stop(node: &Node) {
    node.signal_node(Signal::TERM);
}

/// Of 200 keys of 1 KiB, the first half have been deleted and the rest given 2 KiB.
fn change_all(node: &Node) {
    node.kv().delete_many(&keys(0..100)).unwrap();
    fill(&node.kv(), 100..200, 2 * KIB);
}

#[track_caller]
fn assert_none_is_old(node: &Node) {
    let lengths = node.kv().lengths(&keys(0..200)).unwrap();
    assert_eq!(lengths.iter().filter(|&&len| len == Some(KIB)).count(), 0);
}

fn filled(options: &[&str]) -> Cluster {
    let cluster = pool(options);
    fill(&cluster[0].kv(), 0..200, KIB);
    cluster[0].kv().flush().unwrap();
    cluster
}

#[test]
fn changes_outlast_the_restarts_of_all_who_knew_of_them_and_the_end_of_their_writer() {
    for (replicas, signal) in [("1", Signal::TERM), ("2", Signal::KILL)] {
        // Each cluster needs a thread of its own.
        std::thread::spawn(move || {
            let cluster = filled(&["--replicas", replicas]);
            stop(&cluster[2]);
            change_all(&cluster[3]);
            [3, 0, 1].iter().for_each(|&number| cluster[number].signal_node(signal));
            [1, 2].iter().for_each(|&number| cluster[number].restart());
            assert_none_is_old(&cluster[2]);
            // By now it has them on its own disk.
            stop(&cluster[2]);
            stop(&cluster[1]);
            cluster[2].restart();
            assert_eq!(hits(&cluster[2].kv().immutable(), 0..100, KIB), 0);
        })
        .join()
        .unwrap();
    }
}

#[test]
fn a_member_that_is_cut_off_misses_and_refuses_changes_but_keeps_its_immutable_hits() {
    let cluster = Cluster::on_bridge(3).impatient();
    cluster.start_members(0..3, &["--replicas", "3"]);
    let (kv, files) = (cluster[2].kv(), &cluster[2].mnt);
    let hashes = crate::kv::connect(&cluster[2]).kv("hashes").unwrap().immutable();
    fill(&hashes, 0..20, KIB);
    fill(&kv, 0..201, KIB);
    cluster[2].mount("kv://model", &[]);

    cluster[2].cut_off();
    change_all(&cluster[0]);
    assert_eq!((hits(&kv, 0..200, KIB), kv.longest_prefix(&keys(0..200)).unwrap()), (0, 0));
    assert_none_is_old(&cluster[2]);
    let mut buffer = tierio_sdk::SharedBuffer::allocate(MIB).unwrap();
    assert_eq!(kv.get_direct_into(&["key-0"], None, &mut [&mut buffer[..]]).unwrap(), [None]);
    assert_eq!((kv.pin_many(&keys(0..1)).unwrap(), kv.list("").unwrap().len()), (vec![false], 0));
    assert_eq!(errno(fs::read(files.join("key-100"))), Some(Errno::NOENT));
    assert_eq!(errno(fs::write(files.join("key-200"), b"new")), Some(Errno::IO));
    for error in [kv.put("key-200", b"new").unwrap_err(), kv.delete("key-200").unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Disk);
        assert!(error.to_string().contains("2 of the pool's 3 members"), "{error}");
    }
    cluster[2].refused(&["kv", "clear", "model"], &["2 of the pool's 3 members"]);
    cluster[2].await_logged("2 of the pool's 3 members");
    fill(&hashes, 10..30, KIB);
    assert_eq!(hits(&hashes, 0..30, KIB), 30);

    cluster[2].reconnect();
    cluster[2].await_members(3);
    assert_eq!((hits(&kv, 100..200, 2 * KIB), hits(&kv, 200..201, KIB)), (100, 1));
}

#[test]
fn a_member_that_has_missed_changes_and_starts_first_does_not_serve_its_old_values() {
    let cluster = filled(&[]);
    stop(&cluster[2]);
    change_all(&cluster[3]);
    [3, 0, 1].iter().for_each(|&number| cluster[number].kill());
    cluster[2].restart();
    assert_none_is_old(&cluster[2]);
}

#[test]
fn deletes_and_renames_on_a_node_that_runs_without_its_pool_reach_the_pool() {
    let cluster = filled(&["--replicas", "3"]);
    stop(&cluster[0]);
    cluster[0].start(&[]);
    cluster[0].kv().delete_many(&keys(0..100)).unwrap();
    cluster[0].mount("kv://model", &[]);
    fs::rename(cluster[0].mnt.join("key-100"), cluster[0].mnt.join("renamed")).unwrap();
    fs::remove_file(cluster[0].mnt.join("key-101")).unwrap();
    cluster[0].kv().flush().unwrap();
    cluster[0].kill();
    cluster[0].detach_mounts();

    cluster[0].start(&[
        "--listen",
        &cluster[0].url(),
        "--pool",
        &cluster.list(0..3),
        "--replicas",
        "3",
    ]);
    assert_eq!(hits(&cluster[0].kv(), 0..200, KIB), 98);
    cluster.iter().for_each(|node| assert_eq!(hits(&node.kv(), 0..200, KIB), 98));
    eventually("it is shared", || cluster[1].stat("/kv/keys") == 99);
}

#[test]
fn a_value_that_only_its_writer_has_goes_when_another_node_changes_its_key() {
    let cluster = Cluster::on_loopback(3);
    let small = ["--listen", &cluster[0].url(), "--disk", "0", "--memory", "32M"];
    cluster[0].start(&small);
    // One value is from before the node joined, and no member has room for the other.
    cluster[1].start(&[]);
    fill(&cluster[1].kv(), 0..1, 40 * MIB);
    stop(&cluster[1]);
    let [old, new] = [1, 2].map(|number| cluster.start_user(number, 0..1, &[]).kv());
    fill(&old, 1..2, 40 * MIB);
    stop(&cluster[1]);

    fill(&new, 0..2, KIB);
    new.flush().unwrap();
    stop(&cluster[2]);
    // With that the new values are gone, and only their changes are left.
    stop(&cluster[0]);
    cluster[0].restart();
    cluster[1].restart();
    assert_eq!(old.lengths(&keys(0..2)).unwrap(), [None; 2]);
}

#[test]
fn a_member_that_has_missed_more_than_the_pool_remembers_drops_that_namespace() {
    let cluster = Cluster::on_loopback(3);
    cluster.start_members(0..3, &[]);
    let other = crate::kv::connect(&cluster[0]).kv("other").unwrap();
    other.put_many(&keys(0..200), &[b"value"; 200], &Default::default()).unwrap();
    fill(&cluster[0].kv(), 0..200, KIB);
    cluster[0].kv().flush().unwrap();
    stop(&cluster[1]);
    change_all(&cluster[0]);
    for start in [1000, 200_000] {
        cluster[0].kv().delete_many(&keys(start..start + 140_000)).unwrap();
    }
    [0, 2, 1].iter().for_each(|&number| cluster[number].restart());
    assert_none_is_old(&cluster[1]);
    cluster[1].await_logged("has forgotten changes that this node missed");
    cluster[0].await_members(3);
    assert_eq!(other.longest_prefix(&keys(0..200)).unwrap(), 200);
}

#[test]
fn a_member_whose_journal_is_damaged_learns_it_again() {
    let cluster = filled(&[]);
    stop(&cluster[2]);
    change_all(&cluster[0]);
    write(&cluster[2].cache.join("pool-journal"), b"something else");
    cluster[2].restart();
    assert_none_is_old(&cluster[2]);

    stop(&cluster[2]);
    write(&cluster[2].cache.join("pool-journal"), b"tierio journal\x02\0");
    cluster[2].refused(&["serve"], &["pool journal", "format 2"]);
}

#[test]
fn a_clear_empties_the_namespace_on_every_node_also_on_one_that_is_away() {
    let cluster = filled(&["--replicas", "2"]);
    fill(&cluster[3].kv(), 200..300, KIB);
    crate::kv::connect(&cluster[1]).kv("other").unwrap().put("key", b"stays").unwrap();
    assert_eq!(cluster[3].run(&["kv", "ls"]), "model\nother\n");
    let listed: serde_json::Value =
        serde_json::from_str(&cluster[0].run(&["kv", "ls", "--json"])).unwrap();
    assert_eq!(listed[1], serde_json::json!({ "name": "other", "keys": 2, "value_bytes": 10 }));

    stop(&cluster[2]);
    assert_eq!(cluster[1].run(&["kv", "clear", "model"]), "");
    assert!([0, 1, 3].iter().all(|&number| cluster[number].stat("/kv/keys") <= 1));
    fill(&cluster[0].kv(), 0..1, 2 * KIB);
    cluster[0].kv().flush().unwrap();
    [1, 0, 2].iter().for_each(|&number| cluster[number].restart());
    let listed = cluster[2].kv().list("").unwrap();
    assert_eq!(Vec::from_iter(listed.iter().map(|one| one.len)), [2 * KIB]);
    assert_eq!(cluster[2].run(&["kv", "get", "other", "key"]), "stays");
}

#[test]
fn neither_of_two_members_that_are_parted_takes_a_change_and_both_still_read() {
    let cluster = Cluster::on_bridge(2).impatient();
    cluster.start_members(0..2, &["--replicas", "2"]);
    fill(&cluster[0].kv(), 0..20, KIB);
    cluster[0].mount("kv://model", &[]);
    let mut file = fs::File::create(cluster[0].mnt.join("key-0")).unwrap();
    file.write_all(b"new").unwrap();

    cluster[1].cut_off();
    assert_eq!(nix::unistd::close(file), Err(nix::errno::Errno::EIO));
    for node in cluster.iter() {
        let error = node.kv().put("key-1", b"new").unwrap_err();
        assert!(error.to_string().contains("2 of the pool's 2 members"), "{error}");
        assert_eq!(hits(&node.kv(), 0..20, KIB), 20);
    }
}
