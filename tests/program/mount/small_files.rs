//! Small files share packs on the disk, and behave like any others.

use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::process::Signal;

use crate::support::*;

type Files = Vec<(String, Arc<Vec<u8>>)>;

fn put_files(bucket: &Bucket, folder: &str, count: usize, len: usize) -> Files {
    let put = |n| {
        let name = format!("{folder}/{n:04}");
        (name.clone(), bucket.put(&name, len + n))
    };
    (0..count).map(put).collect()
}

fn read_all(world: &World, files: &[(String, Arc<Vec<u8>>)]) {
    files.iter().for_each(|(name, bytes)| assert_holds(&world.mnt.join(name), bytes));
    eventually("the disk has them", || world.stat("/memory/unwritten_bytes") == 0);
}

/// The data file that has these bytes, and where.
fn find_on_disk(world: &World, bytes: &[u8]) -> Option<(std::path::PathBuf, usize)> {
    world.mirror_files("data").into_iter().find_map(|path| {
        let at = std::fs::read(&path).ok()?.windows(64).position(|some| some == &bytes[..64])?;
        Some((path, at))
    })
}

fn kill_and_mount_again(world: &World, options: &[&str]) {
    world.signal_node(Signal::KILL);
    world.detach_mounts();
    world.mount("s3://b", options);
}

#[test]
fn they_take_few_files_and_little_room_and_outlive_the_node() {
    let (world, bucket) = World::with_bucket();
    let files = put_files(&bucket, "set", 300, 100);
    world.mount("s3://b", &[]);
    read_all(&world, &files);
    assert_eq!(world.mirror_files("data").len(), 1);
    let (sent_bytes, used_bytes) = (bucket.server.sent_bytes(), world.stat("/disk/used_bytes"));
    assert!(used_bytes < 2 * sent_bytes, "{used_bytes} for {sent_bytes}");

    kill_and_mount_again(&world, &[]);
    assert_eq!((world.complete().len(), world.stat("/disk/files")), (300, 300));
    read_all(&world, &files);
    assert_eq!(bucket.server.sent_bytes(), sent_bytes);
    assert_eq!((world.stat("/disk/used_bytes"), world.stat("/disk/damage_found")), (used_bytes, 0));
}

#[test]
fn an_evicted_one_leaves_the_disk_for_good_and_the_last_takes_its_pack_along() {
    let (world, bucket) = World::with_bucket();
    let files = put_files(&bucket, "set", 3, 20_000);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    assert!(find_on_disk(&world, &files[1].1).is_some());
    world.run(&["evict", "mnt/set/0001"]);
    assert_eq!(find_on_disk(&world, &files[1].1), None);
    let used_bytes = world.stat("/disk/used_bytes");

    kill_and_mount_again(&world, &[]);
    assert_eq!(world.complete(), ["0000", "0002"]);
    assert_eq!(world.stat("/disk/used_bytes"), used_bytes);
    world.run(&["evict", "mnt"]);
    assert_eq!((world.stat("/disk/used_bytes"), world.mirror_files("data").len()), (0, 0));
}

#[test]
fn a_damaged_one_is_fetched_again_and_its_neighbours_are_not() {
    let (world, bucket) = World::with_bucket();
    let files = put_files(&bucket, "set", 3, 5000);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    let (path, at) = find_on_disk(&world, &files[1].1).unwrap();
    let pack = std::fs::File::options().write(true).open(path).unwrap();
    pack.write_all_at(&[!files[1].1[4000]], at as u64 + 4000).unwrap();
    let sent_bytes = bucket.server.sent_bytes();

    kill_and_mount_again(&world, &[]);
    read_all(&world, &files);
    assert_eq!(bucket.server.sent_bytes() - sent_bytes, files[1].1.len());
    assert_eq!(world.stat("/disk/damage_found"), 1);
}

#[test]
fn a_pack_that_has_lost_its_end_keeps_the_files_before_that() {
    let (world, bucket) = World::with_bucket();
    let files = put_files(&bucket, "set", 20, 5000);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    let pack = std::fs::File::options().write(true).open(&world.mirror_files("data")[0]).unwrap();
    pack.set_len(pack.metadata().unwrap().len() - 6000).unwrap();
    let sent_bytes = bucket.server.sent_bytes();

    kill_and_mount_again(&world, &[]);
    world.run(&["warm", "mnt"]);
    assert_eq!((world.complete().len(), world.stat("/disk/damage_found")), (20, 2));
    read_all(&world, &files);
    assert!(bucket.server.sent_bytes() - sent_bytes < 11_000);
}

#[test]
fn a_flood_of_them_keeps_to_the_budget_and_spares_those_that_are_pinned_or_open() {
    let (world, bucket) = World::with_bucket();
    let (kept, flood) =
        (put_files(&bucket, "kept", 2, 9000), put_files(&bucket, "flood", 200, 60_000));
    world.mount("s3://b", &["--disk", "4M"]);
    read_all(&world, &kept);
    world.run(&["pin", "mnt/kept/0000"]);
    let _open = std::fs::File::open(world.mnt.join("kept/0001")).unwrap();
    read_all(&world, &flood);

    assert!(world.stat("/disk/evicted_files") > 100 && world.stat("/disk/used_bytes") <= 4 * MIB);
    assert!(
        kept.iter().chain(flood.last()).all(|(_, bytes)| find_on_disk(&world, bytes).is_some())
    );
    assert_eq!(find_on_disk(&world, &flood[20].1), None);
    let allocated =
        |path| std::os::unix::fs::MetadataExt::blocks(&std::fs::metadata(path).unwrap());
    let blocks: u64 = files_under(&world.cache.join("mirrors")).into_iter().map(allocated).sum();
    assert!(blocks * 512 <= 4 * MIB as u64, "{blocks} blocks");
}
