//! A disk that is damaged, full, failing or hung costs hits, and never a wrong byte.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tierio_sdk::ErrorKind;

use super::*;
use crate::support::disk::Disk;

const SMALL_MEMORY: [&str; 2] = ["--memory", "32M"];

fn flip(world: &World, name: &str, at: u64) {
    let file = File::options().read(true).write(true).open(world.cache.join(name)).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 4], at).unwrap();
}

fn truncate(world: &World, name: &str, len: u64) {
    File::options().write(true).open(world.cache.join(name)).unwrap().set_len(len).unwrap();
}

/// The key goes, but the client is told that a power cut could bring it back.
#[track_caller]
fn assert_may_be_undone(kv: &Kv, key: &str) {
    let error = kv.delete(key).unwrap_err();
    assert!(error.kind() == ErrorKind::Disk && error.to_string().contains("could undo"), "{error}");
    assert!(!kv.exists(key).unwrap());
}

#[test]
fn damage_while_the_node_is_down_is_found_and_revives_nothing() {
    const FIRST_SEGMENT_ENDS: u64 = 9 << 20;
    type Damage = fn(&World);
    let cases: [(&str, Damage, Range<usize>); 8] = [
        ("label", |world| flip(world, "kv/store", 3), 99..100),
        ("data", |world| flip(world, "kv/store", 3 << 20), 98..99),
        ("summary", |world| flip(world, "kv/store", FIRST_SEGMENT_ENDS - 30), 60..99),
        ("short store", |world| truncate(world, "kv/store", 12 << 20), 20..40),
        ("no store", |world| std::fs::remove_file(world.cache.join("kv/store")).unwrap(), 0..1),
        ("ledger", |world| flip(world, "kv/ledger", 24), 60..99),
        ("short ledger", |world| truncate(world, "kv/ledger", 700), 20..40),
        ("no ledger", |world| std::fs::remove_file(world.cache.join("kv/ledger")).unwrap(), 0..1),
    ];
    let (world, kv) = served(&[]);
    for (name, damage, survivors) in cases {
        fill(&kv, 0..100, 256 * KIB);
        kv.flush().unwrap();
        kv.delete("key-2").unwrap();
        world.signal_node(Signal::TERM);
        damage(&world);
        world.serve(&[]);
        let found = hits(&kv, 0..100, 256 * KIB);
        assert!(survivors.contains(&found) && !kv.exists("key-2").unwrap(), "{name}: {found}");
        assert_eq!(world.stat("/kv/keys"), found, "{name}");
        assert!(world.stat("/disk/damage_found") > 0 || ["label", "no ledger"].contains(&name));

        fill(&kv, 0..100, 256 * KIB);
        world.restart(Signal::TERM, &[]);
        assert_eq!(hits(&kv, 0..100, 256 * KIB), 100, "{name}");
        world.signal_node(Signal::KILL);
        std::fs::remove_dir_all(&world.cache).unwrap();
        world.serve(&[]);
    }
}

#[test]
fn when_every_write_fails_service_goes_on_from_memory_and_stats_say_so() {
    let mut world = World::new();
    let disk = Disk::for_cache(&mut world, 256 * MIB);
    world.serve(&SMALL_MEMORY);
    let kv = open(&world);
    fill(&kv, 0..40, MIB);
    kv.flush().unwrap();
    disk.fail();

    fill(&kv, 100..200, MIB);
    assert_eq!(hits(&kv, 190..200, MIB), 10);
    assert_eq!((hits(&kv, 0..10, MIB), kv.longest_prefix(&keys(0..1)).unwrap()), (0, 0));
    assert_may_be_undone(&kv, "key-20");
    // Only what changes a value on the disk is refused.
    fill(&kv, 200..210, KIB);
    assert!(kv.delete("key-200").unwrap());
    let error = kv.flush().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Disk && error.to_string().contains("only in memory"),
        "{error}"
    );
    assert_eq!(world.json("stats")["disk"]["failing"], true);
    assert!(world.run(&["stats"]).contains("FAILING"));
    world.await_logged_once("cannot write");
}

#[test]
fn a_hung_disk_holds_up_no_client_for_good_and_catches_up() {
    let mut world = World::new();
    let disk = Disk::for_cache(&mut world, 256 * MIB);
    world.serve(&SMALL_MEMORY);
    let kv = open(&world);
    fill(&kv, 0..10, MIB);
    kv.flush().unwrap();
    disk.freeze();
    assert_may_be_undone(&kv, "key-0");
    fill(&kv, 100..160, MIB);
    assert_eq!((hits(&kv, 150..160, MIB), hits(&kv, 1..5, MIB)), (10, 4));
    assert_eq!(kv.flush().unwrap_err().kind(), ErrorKind::Disk);

    disk.thaw();
    eventually("the disk takes writes again", || kv.flush().is_ok());
    assert_eq!(world.json("stats")["disk"]["failing"], false);
    world.restart(Signal::KILL, &SMALL_MEMORY);
    assert_eq!((hits(&kv, 0..10, MIB), hits(&kv, 150..160, MIB)), (9, 10));
}

#[test]
fn a_delete_that_the_disk_missed_holds_after_a_restart() {
    let mut world = World::new();
    let disk = Disk::for_cache(&mut world, 64 * MIB);
    world.serve(&SMALL_MEMORY);
    let kv = open(&world);
    fill(&kv, 0..2, 100);
    kv.flush().unwrap();
    let ledger = std::fs::read(world.cache.join("kv/ledger")).unwrap();
    disk.freeze();
    assert_may_be_undone(&kv, "key-0");
    // A process cannot end inside a write to a frozen file system. So the write is let through
    // and then undone, which leaves the disk as if it had never arrived.
    world.send_node(Signal::KILL);
    disk.thaw();
    eventually("the node is gone", || !world.has_node());
    write(&world.cache.join("kv/ledger"), &ledger);

    world.serve(&SMALL_MEMORY);
    assert!(!kv.exists("key-0").unwrap());
    fill(&kv, 5..6, 100);
    world.restart(Signal::TERM, &SMALL_MEMORY);
    assert_eq!(hits(&kv, 0..6, 100), 1);
}

#[test]
fn a_power_cut_keeps_puts_and_deletes_as_of_the_last_flush() {
    let mut world = World::new();
    let mut disks = vec![Disk::for_cache(&mut world, 128 * MIB)];
    for round in 0..3 {
        world.serve(&SMALL_MEMORY);
        let kv = open(&world);
        assert_eq!(hits(&kv, 0..100, 300 * KIB), round * 19);
        fill(&kv, round * 20..round * 20 + 20, 300 * KIB);
        kv.flush().unwrap();
        kv.delete(format!("key-{round}")).unwrap();
        kv.flush().unwrap();
        fill(&kv, 1000..1020, 300 * KIB);
        world.signal_node(Signal::KILL);
        disks.push(disks[round].after_power_cut(&mut world));
    }
    world.serve(&SMALL_MEMORY);
    let kv = open(&world);
    assert_eq!((hits(&kv, 0..3, 300 * KIB), hits(&kv, 3..60, 300 * KIB)), (0, 57));
    assert!(hits(&kv, 1000..1020, 300 * KIB) >= world.stat("/kv/keys") - 57);
}

#[test]
fn on_a_full_file_system_new_values_take_the_place_of_old() {
    let mut world = World::new();
    let _disk = Disk::for_cache(&mut world, 80 * MIB);
    let tiers = ["--memory", "32M", "--disk", "10G"];
    world.serve(&tiers);
    let kv = open(&world);
    fill(&kv, 0..200, MIB);
    kv.flush().unwrap();
    world.await_logged_once("WARN");
    world.restart(Signal::KILL, &tiers);
    assert_eq!(hits(&kv, 180..200, MIB), 20);
}

#[test]
fn a_full_file_system_does_not_shrink_what_memory_holds() {
    let mut world = World::new();
    let _disk = Disk::for_cache(&mut world, 40 * MIB);
    world.serve(&["--memory", "256M", "--disk", "10G"]);
    let kv = open(&world);
    fill(&kv, 0..150, MIB);
    kv.flush().unwrap();
    assert_eq!(hits(&kv, 0..150, MIB), 150);
}

#[test]
fn a_flush_succeeds_as_soon_as_a_full_file_system_has_room_again() {
    let mut world = World::new();
    let _disk = Disk::for_cache(&mut world, 200 * MIB);
    world.serve(&SMALL_MEMORY);
    let kv = open(&world);
    fill(&kv, 0..1, 100);
    kv.flush().unwrap();
    let ballast = world.cache.with_file_name("ballast");
    assert!(std::fs::write(&ballast, vec![1; 200 * MIB]).is_err());
    fill(&kv, 1..2, 12 * MIB);
    assert!(kv.flush().unwrap_err().to_string().contains("only in memory"));
    std::fs::remove_file(ballast).unwrap();
    kv.flush().unwrap();
    world.restart(Signal::KILL, &SMALL_MEMORY);
    assert_eq!(hits(&kv, 1..2, 12 * MIB), 1);
}

#[test]
fn a_disk_too_small_for_a_value_says_so_on_flush() {
    for (budget, len) in [("2M", 100), ("20M", 17 * MIB)] {
        let (_world, kv) = served(&["--memory", "64M", "--disk", budget]);
        fill(&kv, 0..1, len);
        assert!(kv.flush().unwrap_err().to_string().contains("raise --disk"));
        assert_eq!(hits(&kv, 0..1, len), 1);
        kv.delete("key-0").unwrap();
        kv.flush().unwrap();
    }
}

#[test]
fn without_io_uring_values_reach_the_disk_on_threads() {
    let world = World::new();
    forbid_io_uring();
    world.serve(&SMALL_MEMORY);
    let kv = open(&world);
    fill(&kv, 0..20, 3 * MIB + 1);
    fill(&kv, 20..40, 50);
    world.restart(Signal::TERM, &SMALL_MEMORY);
    assert_eq!(hits(&kv, 0..20, 3 * MIB + 1) + hits(&kv, 20..40, 50), 40);
    assert_eq!(world.json("stats")["disk"]["engine"], "threads");
}
