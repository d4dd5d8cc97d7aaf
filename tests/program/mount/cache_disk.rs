//! Restarts, crashes, and a cache disk that is damaged, full, hung or dead.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;

use super::passthrough::await_passthrough;
use crate::support::disk::Disk;
use crate::support::*;

fn edit(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

fn flip(path: &Path, at: usize) {
    let file = edit(path);
    file.write_all_at(&[read_at(&file, at, 1).unwrap()[0] ^ 1], at as u64).unwrap();
}

#[test]
fn damage_done_while_the_node_is_down_is_found_refetched_and_counted() {
    type Damage = fn(data: &Path, map: &Path);
    let damages: [(&str, Damage); 6] = [
        ("flipped data", |data, _| flip(data, 100)),
        ("truncated data", |data, _| edit(data).set_len(1000).unwrap()),
        ("deleted data", |data, _| std::fs::remove_file(data).unwrap()),
        ("hollow data", |data, _| {
            let len = data.metadata().unwrap().len();
            [0, len].into_iter().for_each(|len| edit(data).set_len(len).unwrap());
        }),
        ("flipped map", |_, map| flip(map, 70)),
        ("flipped checksum", |_, map| flip(map, 104 + "s3://b/f".len())),
    ];
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 12 * MIB + 5), world.mnt.join("f"));
    for whole in [true, false] {
        for (name, damage) in damages {
            world.mount("s3://b", &[]);
            world.evict("mnt");
            assert_eq!(read_at(&File::open(&path).unwrap(), 0, 1).unwrap(), bytes[..1]);
            if whole {
                world.run(&["warm", "mnt"]);
            }
            world.unmount();
            damage(&world.mirror_files("data")[0], &world.mirror_files("map")[0]);

            world.mount("s3://b", &[]);
            assert_holds(&path, &bytes);
            assert!(world.stat("/disk/damage_found") > 0, "{name}, whole: {whole}");
            world.run(&["warm", "mnt"]);
            assert_holds(&world.mirror_files("data")[0], &bytes);
            world.unmount();
        }
    }
}

#[test]
fn a_crash_while_a_mirror_is_made_is_not_damage() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", MIB);
    type Interruption = fn(map: &Path);
    let interruptions: [Interruption; 2] =
        [|map| std::fs::remove_file(map).unwrap(), |map| edit(map).set_len(0).unwrap()];
    for interrupt in interruptions {
        world.mount("s3://b", &[]);
        world.run(&["warm", "mnt"]);
        world.unmount();
        interrupt(&world.mirror_files("map")[0]);

        world.mount("s3://b", &[]);
        assert!(world.mirror_files("map").is_empty() && world.mirror_files("data").is_empty());
        assert_holds(&world.mnt.join("f"), &bytes);
        assert_eq!(world.stat("/disk/damage_found"), 0);
        world.unmount();
    }
}

#[test]
fn a_mirror_that_was_only_touched_is_checked_and_kept() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 5 * MIB);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    world.unmount();
    succeed(world.command("sh").args(["-c", "mv cache old && cp -a old cache"]));
    world.mount("s3://b", &[]);
    eventually("it is sealed again", || world.complete() == ["f"]);
    assert_holds(&world.mnt.join("f"), &bytes);
    assert_eq!((bucket.server.sent_bytes(), world.stat("/disk/damage_found")), (bytes.len(), 0));
}

#[test]
fn a_mirror_changed_under_a_running_node_is_not_handed_out_again() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 3 * MIB), world.mnt.join("f"));
    world.mount("s3://b", &[]);
    world.run(&["pin", "mnt"]);
    await_passthrough(&world, &path, &bytes);
    let _by_passthrough = File::open(&path).unwrap();
    std::thread::sleep(Duration::from_millis(20));
    flip(&world.mirror_files("data")[0], MIB);
    assert_holds(&path, &bytes);
    assert_eq!(world.stat("/disk/damage_found"), 1);
    eventually("the pin is back", || world.json("ls")[0]["pinned"] == true);
}

#[test]
fn silent_decay_is_found_by_the_scrubber_or_by_the_read() {
    let (mut world, bucket) = World::with_bucket();
    let disk = Disk::for_cache(&mut world, 64 * MIB);
    for options in [["--scrub", "1s"], ["--verify", "always"], ["--verify", "auto"]] {
        let bytes = bucket.put("f", 6 * MIB);
        world.mount("s3://b", &options);
        world.run(&["warm", "mnt"]);
        disk.flip(&bytes[4 * MIB..][..4096]);
        if options[0] == "--scrub" {
            eventually("the scrubber finds it", || world.stat("/disk/damage_found") == 1);
        }
        assert_holds(&world.mnt.join("f"), &bytes);
        assert_eq!(
            (world.stat("/disk/damage_found"), world.stat("/mounts/0/passthrough_opens")),
            (1, 0)
        );
        world.unmount();
    }
}

#[test]
fn a_disk_that_returns_eio_is_a_miss() {
    let (mut world, bucket) = World::with_bucket();
    let disk = Disk::for_cache(&mut world, 64 * MIB);
    let (cached, fresh) = (bucket.put("cached", 10 * MIB), bucket.put("fresh", 60 * MIB));
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt/cached"]);
    world.unmount();
    world.mount("s3://b", &["--memory", "32M"]);
    disk.fail();
    assert_holds(&world.mnt.join("cached"), &cached);
    assert_holds(&world.mnt.join("fresh"), &fresh);
    assert!(world.stat("/disk/errors") > 0);
    assert_eq!(world.stat("/mounts/0/failed_reads"), 0);
}

#[test]
fn a_full_file_system_costs_one_warning_and_no_read() {
    let (mut world, bucket) = World::with_bucket();
    let _disk = Disk::for_cache(&mut world, 32 * MIB);
    let files = ["a", "b", "c"].map(|name| (name, bucket.put(name, 50 * MIB)));
    world.mount("s3://b", &["--disk", "1G", "--memory", "32M"]);
    // The log is on that file system too, and the warning will begin a block.
    world.await_logged("mounted");
    let log = File::options().write(true).open(world.cache.join("node.log")).unwrap();
    let end = log.metadata().unwrap().len();
    log.write_all_at(&[b'\n'; 4096][usize::try_from(end).unwrap()..], end).unwrap();
    files.iter().for_each(|(name, bytes)| assert_holds(&world.mnt.join(name), bytes));
    assert!(world.stat("/disk/errors") > 0);
    world.refused(&["warm", "mnt/a"], &["full"]);

    let small = bucket.put("small", 5 * MIB);
    assert_holds(&world.mnt.join("small"), &small);
    eventually("new files displace old", || world.complete() == ["small"]);
    world.unmount();
    assert!(world.await_logged_once("WARN").contains("is full"));
}

#[test]
fn a_hung_disk_holds_up_no_load_and_catches_up_afterwards() {
    let (mut world, bucket) = World::with_bucket();
    let disk = Disk::for_cache(&mut world, 256 * MIB);
    let (fits, overflows) = (bucket.put("fits", 40 * MIB), bucket.put("overflows", 150 * MIB));
    world.mount("s3://b", &["--memory", "64M"]);
    disk.freeze();
    assert_holds(&world.mnt.join("fits"), &fits);
    assert_eq!(world.stat("/disk/written_bytes"), 0);
    disk.thaw();
    world.run(&["warm", "mnt/fits"]);
    assert_eq!(bucket.server.sent_bytes(), fits.len());

    disk.freeze();
    assert_holds(&world.mnt.join("overflows"), &overflows);
    assert_holds(&world.mnt.join("fits"), &fits);
}

#[test]
fn kill_9_while_filling_keeps_what_was_cached_and_nothing_else() {
    let (world, bucket) = World::with_bucket();
    for round in 0..8 {
        let bytes = bucket.put("f", 48 * MIB);
        bucket.server.always(Fault::Delay(Duration::from_millis(20)));
        world.mount("s3://b", &["--connections", "2"]);
        world.evict("mnt");
        let reader =
            Process::start(world.command("sh").args(["-c", "exec cat mnt/f >/dev/null 2>&1"]));
        let mut written = 0;
        eventually("some is cached", || {
            written = world.stat("/disk/written_bytes");
            written > round * 5 * MIB
        });
        world.signal_node(Signal::KILL);
        drop(reader);

        // The dead mount is still there, and the origin now gives names but no data.
        assert_eq!(errno(world.mnt.read_dir()), Some(Errno::NOTCONN));
        bucket.server.misbehave(|request| request.is_read().then_some(Fault::Status(400)));
        world.mount("s3://b", &[]);
        assert_eq!(world.mounts().len(), 1);
        let file = open_direct(&world.mnt.join("f")).unwrap();
        let served = (0..48).filter_map(|block| {
            let got = read_at(&file, block * MIB, MIB).ok()?;
            assert!(got == bytes[block * MIB..][..MIB]);
            Some(MIB)
        });
        assert!(served.sum::<usize>() >= written);

        bucket.server.behave();
        assert_holds(&world.mnt.join("f"), &bytes);
        assert_eq!(world.stat("/disk/damage_found"), 0);
        drop(file);
        world.unmount();
    }
}

#[test]
fn the_least_recently_used_goes_first_also_after_a_restart_with_less_disk() {
    let (world, bucket) = World::with_bucket();
    let files = ["a", "b", "c", "d"].map(|name| bucket.put(name, 8 * MIB));
    world.mount("s3://b", &["--disk", "30M"]);
    for name in ["mnt/a", "mnt/b", "mnt/c"] {
        world.run(&["warm", name]);
    }
    std::thread::sleep(Duration::from_millis(1100));
    assert_holds(&world.mnt.join("a"), &files[0]);
    world.run(&["warm", "mnt/d"]);
    assert_eq!(world.complete(), ["a", "c", "d"]);
    let on_disk: u64 = files_under(&world.cache.join("mirrors"))
        .iter()
        .map(|f| f.metadata().unwrap().blocks())
        .sum();
    assert!(on_disk * 512 <= 30 * MIB as u64);
    world.unmount();
    world.mount("s3://b", &["--disk", "20M"]);
    assert_eq!(world.complete(), ["a", "d"]);
}
