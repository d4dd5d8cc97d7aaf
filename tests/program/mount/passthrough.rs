//! The kernel serves only pages that the node has checked, however the disk decays.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use rustix::fs::{Advice, OFlags};
use rustix::process::Signal;

use crate::support::disk::Disk;
use crate::support::*;

pub fn await_passthrough(world: &World, path: &Path, bytes: &[u8]) {
    let before = world.stat("/mounts/0/passthrough_opens");
    eventually("it is opened by passthrough", || {
        assert_holds(path, bytes);
        world.stat("/mounts/0/passthrough_opens") > before
    });
}

pub fn await_unlocked(world: &World) {
    eventually("no pages are locked", || {
        world.node_status("VmLck:") + world.supervisor_status("VmLck:") == 0
    });
}

/// `mnt/f` is in the page cache and goes by passthrough, and its copy on the disk has a flipped bit.
fn hot_and_decayed() -> (World, Bucket, Disk, Arc<Vec<u8>>) {
    let (mut world, bucket) = World::with_bucket();
    let disk = Disk::for_cache(&mut world, 64 * MIB);
    let bytes = bucket.put("f", 6 * MIB);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    await_passthrough(&world, &world.mnt.join("f"), &bytes);
    disk.flip(&bytes[4 * MIB..][..4096]);
    (world, bucket, disk, bytes)
}

fn evict_pages(mirror: &File) {
    rustix::fs::fadvise(mirror, 0, None, Advice::DontNeed).unwrap();
}

fn open_mirror(world: &World) -> File {
    File::open(&world.mirror_files("data")[0]).unwrap()
}

#[test]
fn a_file_that_was_read_from_the_disk_is_served_by_the_kernel_from_then_on() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 20 * MIB + 77), world.mnt.join("f"));
    world.mount("s3://b", &[]);
    assert_holds(&path, &bytes);
    world.unmount();

    world.mount("s3://b", &[]);
    assert_eq!(read_at(&File::open(&path).unwrap(), 0, 8).unwrap(), bytes[..8]);
    await_unlocked(&world);
    assert!(world.stat("/disk/read_bytes") + world.stat("/disk/verified_bytes") < 10 * MIB);
    await_passthrough(&world, &path, &bytes);
    await_unlocked(&world);

    let counts = || ["/mounts/0/served_bytes", "/disk/read_bytes"].map(|name| world.stat(name));
    let (before, file) = (counts(), File::open(&path).unwrap());
    assert!(read_mapped(&path) == *bytes);
    assert_eq!((counts(), bucket.server.sent_bytes()), (before, bytes.len()));
    world.signal_node(Signal::KILL);
    assert_eq!(read_at(&file, 20 * MIB, 4096).unwrap(), bytes[20 * MIB..]);
}

#[test]
fn a_file_that_becomes_whole_while_open_can_still_be_opened() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 3 * MIB), world.mnt.join("f"));
    world.mount("s3://b", &[]);
    let first = File::open(&path).unwrap();
    world.run(&["warm", "mnt/f"]);
    assert_holds(&path, &bytes);
    assert_eq!(world.stat("/mounts/0/passthrough_opens"), 0);
    drop(first);
    await_passthrough(&world, &path, &bytes);
}

#[test]
fn pages_that_another_program_has_read_back_are_checked_again() {
    let (world, _bucket, _disk, bytes) = hot_and_decayed();
    await_unlocked(&world);
    evict_pages(&open_mirror(&world));
    assert!(std::fs::read(&world.mirror_files("data")[0]).unwrap() != *bytes);
    assert_holds(&world.mnt.join("f"), &bytes);
    assert_eq!(world.stat("/disk/damage_found"), 1);
}

/// Has `mnt/f` mapped and not open during `work`, and reads the mapping only afterwards.
fn while_mapped(world: &World, bytes: &[u8], work: impl FnOnce()) {
    write(&world.root.join("truth"), bytes);
    // Python's own mapping would keep a descriptor.
    let script = "
import ctypes, os
libc, truth = ctypes.CDLL(None), open('truth', 'rb').read()
libc.mmap.restype = ctypes.c_void_p
file = os.open('mnt/f', os.O_RDONLY)
start = libc.mmap(None, ctypes.c_size_t(len(truth)), 1, 1, file, ctypes.c_long(0))
os.close(file)
print(flush=True); input()
assert ctypes.string_at(start, len(truth)) == truth";
    let mut mapper = python(script);
    mapper.current_dir(&world.root).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut mapper = Process::start(&mut mapper);
    BufReader::new(mapper.0.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    work();
    writeln!(mapper.0.stdin.take().unwrap()).unwrap();
    assert!(mapper.finish().success());
}

fn keep_evicting_pages(mirror: &Path) {
    for _ in 0..5 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        evict_pages(&File::open(mirror).unwrap());
    }
}

#[test]
fn pages_stay_for_as_long_as_a_mapping_outlives_its_descriptor() {
    let (world, _bucket, _disk, bytes) = hot_and_decayed();
    while_mapped(&world, &bytes, || keep_evicting_pages(&world.mirror_files("data")[0]));
    await_unlocked(&world);
}

#[test]
fn pages_stay_during_and_after_a_crash_and_an_upgrade() {
    for is_evicted in [false, true] {
        let (world, _bucket, _disk, bytes) = hot_and_decayed();
        let mut mirror = world.mirror_files("data").remove(0);
        while_mapped(&world, &bytes, || {
            if is_evicted {
                let link = world.cache.with_file_name("link");
                std::fs::hard_link(std::mem::replace(&mut mirror, link.clone()), link).unwrap();
                world.run(&["evict", "mnt/f"]);
            }
            world.crash_for(|| keep_evicting_pages(&mirror));
            keep_evicting_pages(&mirror);
            world.upgrade();
            keep_evicting_pages(&mirror);
        });
        await_unlocked(&world);
    }
}

#[test]
fn the_locks_end_of_a_file_that_another_mount_has_renamed_while_it_was_mapped() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 6 * MIB);
    world.mount("s3://b", &["--ttl", "0"]);
    await_passthrough(&world, &world.mnt.join("f"), &bytes);
    std::fs::create_dir(world.root.join("written")).unwrap();
    world.run(&["mount", "s3://b", "written", "--write", "through"]);
    while_mapped(&world, &bytes, || {
        let [from, to] = ["written/f", "written/g"].map(|name| world.root.join(name));
        std::fs::rename(from, to).unwrap();
        assert!(bucket.get("f").is_none());
        await_passthrough(&world, &world.mnt.join("g"), &bytes);
    });
    await_unlocked(&world);
}

#[test]
fn direct_reads_do_not_go_past_the_checked_pages() {
    let (world, _bucket, _disk, bytes) = hot_and_decayed();
    let path = world.mnt.join("f");
    let turned_direct = File::open(&path).unwrap();
    rustix::fs::fcntl_setfl(&turned_direct, OFlags::DIRECT).unwrap();
    for file in [open_direct(&path).unwrap(), turned_direct] {
        assert!(read_at(&file, 0, bytes.len()).unwrap() == *bytes);
    }
}

#[test]
fn no_more_is_locked_than_the_memory_budget() {
    let (world, bucket) = World::with_bucket();
    let files = ["a", "b"].map(|name| (world.mnt.join(name), bucket.put(name, 20 * MIB)));
    world.mount("s3://b", &["--memory", "32M"]);
    world.run(&["warm", "mnt"]);
    let _open = files.each_ref().map(|(path, _)| File::open(path).unwrap());
    files.iter().for_each(|(path, bytes)| assert_holds(path, bytes));
    assert_eq!(world.node_status("VmLck:"), 20 << 10);
}

#[test]
fn verify_scrub_hands_over_a_complete_file_at_once() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 300_000);
    world.mount("s3://b", &["--verify", "scrub"]);
    world.run(&["warm", "mnt"]);
    assert_holds(&world.mnt.join("f"), &bytes);
    assert_eq!(
        (world.stat("/mounts/0/passthrough_opens"), world.stat("/mounts/0/served_bytes")),
        (1, 0)
    );
}

#[test]
fn a_loader_gets_its_later_shards_checked_and_by_passthrough_at_its_first_open() {
    // The first shard and the damaged one come through the node, and the others are opened twice.
    // On a busy machine the loader may reach a shard before its check has begun.
    assert!((0..4).any(|_| passthrough_opens_of_a_load() == 4));
}

fn passthrough_opens_of_a_load() -> usize {
    let (mut world, bucket) = World::with_bucket();
    let disk = Disk::for_cache(&mut world, 400 * MIB);
    let shards = bucket.put_shards(4, 32 * MIB);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    world.unmount();
    disk.flip(&shards[3].1[9 * MIB..][..4096]);

    world.mount("s3://b", &[]);
    let open = |name: &String| File::open(world.mnt.join(name)).unwrap();
    for (name, bytes) in &shards {
        assert_eq!(read_at(&open(name), 0, 8).unwrap(), bytes[..8]);
    }
    assert_eq!(world.stat("/disk/verified_bytes"), 0);
    world.unmount();

    world.mount("s3://b", &[]);
    let mut kept_open = Vec::new();
    for (name, bytes) in &shards {
        kept_open.push(open(name));
        assert!(read_mapped(&world.mnt.join(name)) == **bytes);
    }
    assert_eq!(world.stat("/disk/damage_found"), 1);
    world.stat("/mounts/0/passthrough_opens")
}
