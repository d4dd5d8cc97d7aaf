//! Files and KV in one node.

use std::process::Stdio;

use std::collections::BTreeMap;

use super::*;

#[test]
fn a_directory_that_is_large_enough_to_be_cleaned_ahead_loses_no_value_that_fits() {
    let tiers = ["--memory", "32M", "--disk", "560M"];
    let (world, kv) = served(&tiers);
    let (mut random, mut latest) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    for step in 0..1200 {
        let (key, byte) = (format!("key-{}", random.usize(..380)), step.to_string().into_bytes());
        kv.put(&key, [&byte[..], &vec![0; MIB - byte.len()]].concat()).unwrap();
        latest.insert(key, byte);
    }
    kv.flush().unwrap();
    assert!(world.stat("/kv/rewritten_bytes") > 20 * MIB);
    world.restart(Signal::KILL, &tiers);
    for (key, start) in latest {
        assert!(
            kv.get(&key)
                .unwrap()
                .is_some_and(|value| value.starts_with(&[&start[..], &[0]].concat())),
            "{key}"
        );
    }
}

/// The writer and the cleaner each move one end of a value, and only the first move can count.
#[test]
fn a_flush_finds_room_while_values_that_span_segments_are_moved() {
    let (world, kv) = served(&["--memory", "256M", "--disk", "560M"]);
    let (mut random, bytes) = (fastrand::Rng::with_seed(1), vec![7; 17 * MIB]);
    for step in 0..240 {
        let len = if step % 2 == 0 { 16 * MIB } else { random.usize(MIB..3 * MIB) };
        kv.put(format!("lasting-{step}"), &bytes[..len]).unwrap();
        kv.put(format!("brief-{}", step % 8), &bytes[..random.usize(12 * MIB..17 * MIB)]).unwrap();
        if step % 6 == 5 {
            kv.flush().unwrap();
        }
    }
    assert!(world.stat("/kv/rewritten_bytes") > 50 * MIB);
}

#[test]
fn loading_a_model_larger_than_memory_and_disk_flushes_no_hot_value() {
    for (disk, count) in [("0", 56), ("60M", 56), ("160M", 110)] {
        let (world, bucket) = World::with_bucket();
        world.mount("s3://b", &["--memory", "64M", "--disk", disk]);
        let kv = open(&world);
        fill(&kv, 0..count, MIB);
        kv.flush().unwrap();
        assert_eq!(hits(&kv, 0..count, MIB), count);
        for (name, bytes) in bucket.put_shards(4, 60 * MIB) {
            assert_holds(&world.mnt.join(name), &bytes);
        }
        assert_eq!(hits(&kv, 0..count, MIB), count, "--disk {disk}");
        assert!(allocated_bytes(&world) <= world.stat("/disk/capacity_bytes").max(MIB));
    }
}

#[test]
fn each_side_wins_back_half_of_the_disk_from_what_is_cold() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--memory", "32M", "--disk", "200M"]);
    let kv = open(&world);
    let assert_within_budget = || {
        assert!(allocated_bytes(&world) <= 200 * MIB);
        assert!(world.stat("/disk/used_bytes") <= 200 * MIB);
    };
    for number in 0..9 {
        bucket.put(&format!("old-{number}"), 20 * MIB);
        world.run(&["warm", &format!("mnt/old-{number}")]);
    }
    world.run(&["pin", "mnt/old-0"]);
    fill(&kv, 0..200, MIB);
    kv.flush().unwrap();
    assert!((90 * MIB..121 * MIB).contains(&world.stat("/kv/disk_bytes")));
    assert!(world.complete().len() >= 4 && world.complete().contains(&"old-0".into()));
    assert_within_budget();

    world.run(&["unpin", "mnt/old-0"]);
    world.run(&["evict", "s3://b"]);
    fill(&kv, 200..400, MIB);
    kv.flush().unwrap();
    assert!(world.stat("/kv/disk_bytes") > 190 * MIB);
    bucket.put("model", 90 * MIB);
    world.run(&["warm", "mnt/model"]);
    assert!(world.stat("/kv/disk_bytes") > 96 * MIB, "files took more than they needed");
    assert_eq!(hits(&kv, 350..400, MIB), 50);
    assert_within_budget();
}

#[test]
fn a_warm_that_is_killed_while_kv_makes_room_loses_no_value_or_segment() {
    let (world, bucket) = World::with_bucket();
    let tiers = ["--memory", "32M", "--disk", "200M"];
    world.mount("s3://b", &tiers);
    let kv = open(&world);
    fill(&kv, 0..640, 256 * KIB);
    kv.flush().unwrap();
    let every_other: Vec<_> = keys(0..640).into_iter().step_by(2).collect();
    kv.delete_many(&every_other).unwrap();
    assert_eq!(hits(&kv, 0..640, 256 * KIB), 320);
    bucket.put("model", 80 * MIB);
    for pause_ms in (0..200).step_by(10) {
        let _killed = Process::start(world.tierio(&["warm", "mnt/model"]).stdout(Stdio::null()));
        std::thread::sleep(std::time::Duration::from_millis(pause_ms));
    }
    world.run(&["warm", "mnt/model"]);
    assert!(world.stat("/kv/rewritten_bytes") > 0);
    kv.flush().unwrap();
    let disk_bytes = world.stat("/kv/disk_bytes");
    world.restart(Signal::KILL, &tiers);
    assert_eq!(hits(&kv, 0..640, 256 * KIB), 320);
    assert!(disk_bytes <= world.stat("/kv/disk_bytes") + 17 * MIB);
}

#[test]
fn kv_takes_memory_back_from_files() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--memory", "64M", "--disk", "0"]);
    let bytes = bucket.put("f", 100 * MIB);
    assert_holds(&world.mnt.join("f"), &bytes);
    let kv = open(&world);
    fill(&kv, 0..56, MIB);
    assert_eq!(hits(&kv, 0..56, MIB), 56);
}

#[test]
fn a_node_that_mount_started_stays_for_its_kv_clients() {
    let (world, _bucket) = World::with_bucket();
    world.mount("s3://b", &[]);
    let kv = open(&world);
    world.unmount();
    fill(&kv, 0..3, MIB);
    drop(kv);
    eventually("the node has ended", || !world.has_node());
    world.serve(&[]);
    assert_eq!(hits(&open(&world), 0..3, MIB), 3);
}

#[test]
fn kv_keeps_its_free_segment_over_a_restart_and_can_still_move_pinned_values() {
    let tiers = ["--memory", "32M", "--disk", "100M"];
    let (world, kv) = served(&tiers);
    fill(&kv, 0..200, MIB);
    kv.flush().unwrap();
    let before = world.stat("/kv/disk_bytes");
    world.restart(Signal::KILL, &tiers);
    eventually("it has as much as before", || world.stat("/kv/disk_bytes") >= before);
    kv.pin_many(&Vec::from_iter(keys(0..200).into_iter().step_by(4))).unwrap();
    fill(&kv, 200..300, MIB);
    kv.flush().unwrap();
}
