//! KV files through a pool.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use super::{Cluster, pool};
use crate::support::device::Loop;
use crate::support::disk::Disk;
use crate::support::*;

/// A [`pool`] whose nodes each have the namespace mounted.
fn mounted() -> Cluster {
    let cluster = pool(&[]);
    cluster.iter().for_each(|node| node.mount("kv://model", &["--ttl", "0"]));
    cluster
}

#[test]
fn files_reach_every_node_under_their_final_names() {
    let cluster = mounted();
    let names: Vec<_> = (0..12).map(|number| format!("{number:02}.bin")).collect();
    for (number, name) in names.iter().enumerate() {
        let (mount, bytes) = (&cluster[number % 4].mnt, random_bytes(number as u64, MIB + number));
        let suffix = ["", ".tmp", ".staged"][number % 3];
        write(&mount.join(format!("rank-0/ab/{name}{suffix}")), &bytes);
        fs::rename(
            mount.join(format!("rank-0/ab/{name}{suffix}")),
            mount.join("rank-0/ab").join(name),
        )
        .unwrap();
        for node in cluster.iter() {
            assert_holds(&node.mnt.join("rank-0/ab").join(name), &bytes);
        }
        assert!(cluster[3].kv().get(format!("rank-0/ab/{name}")).unwrap() == Some(bytes));
    }
    for node in cluster.iter() {
        assert_eq!(names_in(&node.mnt), ["rank-0"]);
        assert_eq!(names_in(&node.mnt.join("rank-0/ab")), names);
        assert_eq!(node.kv().list("").unwrap().len(), names.len());
        assert_eq!(node.json("stats")["kv"]["namespaces"].as_array().unwrap().len(), 1);
    }

    write(&cluster[0].mnt.join(".hidden"), b"it keeps its name");
    eventually("it is shared all the same", || cluster[3].mnt.join(".hidden").exists());
    cluster[1].kv().put("put/by/the/sdk", b"a value").unwrap();
    assert_holds(&cluster[3].mnt.join("put/by/the/sdk"), b"a value");
}

#[test]
fn every_node_sees_a_replace_a_rename_a_change_of_mode_and_a_delete() {
    let cluster = mounted();
    for round in 0..8 {
        let on = |step: usize, name: &str| {
            cluster[(round + step) % 4].mnt.join(format!("{name}-{round}"))
        };
        let assert_all_hold =
            |name, bytes: &[u8]| (0..4).for_each(|step| assert_holds(&on(step, name), bytes));
        write(&on(0, "a"), b"first");
        assert_all_hold("a", b"first");
        let open = File::open(on(2, "a")).unwrap();
        write(&on(1, "a"), b"other");
        assert_all_hold("a", b"other");
        assert_eq!(read_at(&open, 0, 10).unwrap(), b"first");
        File::options().append(true).open(on(2, "a")).unwrap().write_all(b" bytes").unwrap();
        assert_all_hold("a", b"other bytes");

        write(&on(0, "b"), b"to be replaced");
        fs::rename(on(3, "a"), on(3, "b")).unwrap();
        assert_all_hold("b", b"other bytes");
        fs::set_permissions(on(1, "b"), PermissionsExt::from_mode(0o640)).unwrap();
        for step in 0..4 {
            assert_eq!(on(step, "b").metadata().unwrap().permissions().mode() & 0o777, 0o640);
        }
        fs::remove_file(on(2, "b")).unwrap();
        assert!((0..4).all(|step| !on(step, "a").exists() && !on(step, "b").exists()));
    }
    assert!(cluster.iter().all(|node| names_in(&node.mnt).is_empty()));
}

#[test]
fn a_change_of_mode_reaches_a_replica_that_was_away() {
    let cluster = Cluster::on_loopback(3);
    cluster.start_members(0..3, &["--replicas", "3"]);
    cluster[0].mount("kv://model", &[]);
    write(&cluster[0].mnt.join("file"), b"bytes");
    cluster[0].kv().flush().unwrap();
    cluster[2].kill();
    fs::set_permissions(cluster[0].mnt.join("file"), PermissionsExt::from_mode(0o600)).unwrap();
    cluster.iter().for_each(|node| node.restart());
    for node in cluster.iter().rev() {
        node.await_members(3);
        node.mount("kv://model", &[]);
        assert_eq!(node.mnt.join("file").metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert_holds(&node.mnt.join("file"), b"bytes");
    }
}

#[test]
fn a_directory_goes_only_when_no_node_has_anything_in_it() {
    let cluster = mounted();
    (0..20).for_each(|number| {
        write(&cluster[0].mnt.join(format!("top/{}/{number}", number % 3)), b"x")
    });
    fs::create_dir(cluster[1].mnt.join("empty")).unwrap();
    assert!(cluster[3].mnt.join("empty").is_dir());
    assert_eq!(errno(fs::remove_dir(cluster[3].mnt.join("top/1"))), Some(Errno::NOTEMPTY));
    fs::remove_dir_all(cluster[3].mnt.join("top")).unwrap();
    fs::remove_dir(cluster[2].mnt.join("empty")).unwrap();
    for node in cluster.iter() {
        assert!(names_in(&node.mnt).is_empty());
        assert!(!node.mnt.join("top").exists() && !node.mnt.join("empty").exists());
    }
}

#[test]
fn a_synced_file_survives_its_writer_and_a_restart_of_all_members() {
    let cluster = mounted();
    let bytes = random_bytes(1, 3 * MIB);
    let mut file = File::create(cluster[3].mnt.join("slot.tmp")).unwrap();
    file.write_all(&bytes).and_then(|()| file.sync_all()).unwrap();
    drop(file);
    fs::rename(cluster[3].mnt.join("slot.tmp"), cluster[3].mnt.join("slot")).unwrap();
    cluster.iter().for_each(|node| node.kill());
    cluster[..3].iter().for_each(|node| node.restart());
    cluster[0].await_members(3);
    cluster[0].mount("kv://model", &[]);
    assert_eq!(names_in(&cluster[0].mnt), ["slot"]);
    assert_holds(&cluster[0].mnt.join("slot"), &bytes);
}

#[test]
fn a_removal_that_is_sent_again_spares_the_value_of_another_member() {
    let mut cluster = Cluster::on_loopback(3);
    let disk = Disk::for_cache(&mut cluster.nodes[0].world, 256 * MIB);
    cluster.start_members(0..3, &[]);
    cluster.iter().for_each(|node| node.mount("kv://model", &["--ttl", "0"]));
    let (ours, theirs) = (cluster[0].mnt.join("f"), cluster[1].mnt.join("f"));
    write(&ours, b"ours");
    File::open(&cluster[0].mnt).unwrap().sync_all().unwrap();
    let serving = Pid::from_raw(cluster[0].stat("/node/pid").try_into().unwrap()).unwrap();
    // The removal then waits for its own disk, after the other members have taken it.
    disk.freeze();
    let removal = std::thread::spawn(|| fs::remove_file(ours));
    eventually("it has gone", || !theirs.exists());
    write(&theirs, b"theirs");
    assert_holds(&cluster[2].mnt.join("f"), b"theirs");
    kill_process(serving, Signal::KILL).unwrap();
    disk.thaw();
    assert_eq!(Errno::from_io_error(&removal.join().unwrap().unwrap_err()), Some(Errno::IO));
    cluster[0].adopt_node();
    cluster.iter().for_each(|node| assert_holds(&node.mnt.join("f"), b"theirs"));
}

#[test]
fn a_file_whose_device_has_just_gone_comes_from_its_replica() {
    let cluster = Cluster::on_loopback(2);
    let device = Loop::new(&cluster[0], "device", 100 * MIB);
    let list = cluster.list(0..2);
    for (node, own) in cluster.iter().zip([&["--disk", "0", "--device", &device.path][..], &[]]) {
        let pooled = ["--listen", &node.url(), "--pool", &list, "--replicas", "2"];
        node.start(&[&pooled[..], own].concat());
    }
    cluster.iter().for_each(|node| node.await_members(2));
    let kv = cluster[1].kv();
    kv.put("file", b"bytes").unwrap();
    kv.flush().unwrap();
    cluster[0].restart();
    cluster.iter().for_each(|node| node.await_members(2));
    cluster[0].mount("kv://model", &[]);
    device.unplug();
    assert_holds(&cluster[0].mnt.join("file"), b"bytes");
}

#[test]
fn a_rename_leaves_the_report_of_a_loss_to_the_next_sync() {
    let cluster = Cluster::on_loopback(2);
    cluster[0].start(&["--listen", &cluster[0].url()]);
    let user = cluster.start_user(1, 0..1, &[]);
    user.mount("kv://model", &[]);
    let is_told = |round: u8| {
        write(&user.mnt.join("lost"), &[round]);
        user.kv().get("lost").unwrap();
        cluster[0].restart();
        user.await_members(1);
        write(&user.mnt.join("old"), &[round]);
        user.kv().get("old").unwrap();
        fs::rename(user.mnt.join("old"), user.mnt.join("new")).unwrap();
        File::open(&user.mnt).unwrap().sync_all().is_err()
    };
    // The node's own flush, every few seconds, may get there first.
    assert!((0..3).any(is_told));
    // A crash in the instant after the answer would rightly repeat it.
    File::open(&user.mnt).unwrap().sync_all().unwrap();
    user.crash();
    File::open(&user.mnt).unwrap().sync_all().unwrap();
}
