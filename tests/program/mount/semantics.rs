//! What `docs/semantics.md` says of ordinary calls.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rustix::io::Errno;

use crate::support::*;

#[test]
fn every_way_of_reading_is_right_at_every_edge() {
    let (world, bucket) = World::with_bucket();
    let sizes = [0, 1, 4095, 4096, MIB - 1, MIB, MIB + 1, 3 * MIB + 4097];
    let files = sizes.map(|size| bucket.put(&size.to_string(), size));
    // From the origin, then by passthrough, then from the disk through the node.
    for options in [&[][..], &[], &["--verify", "always"]] {
        world.mount("s3://b", options);
        for bytes in &files {
            let (path, size) = (world.mnt.join(bytes.len().to_string()), bytes.len());
            let direct = open_direct(&path).unwrap();
            for (offset, len) in
                [(MIB - 4096, 8192), (size / 4096 * 4096, 4096), (0, 4 * MIB), (8 * MIB, 4096)]
            {
                assert!(
                    read_at(&direct, offset, len).unwrap()
                        == bytes[offset.min(size)..size.min(offset + len)]
                );
            }
            assert_holds(&path, bytes);
            assert!(size == 0 || read_mapped(&path) == **bytes);
        }
        world.unmount();
    }
    assert_eq!(bucket.server.sent_bytes(), sizes.iter().sum::<usize>());
}

#[test]
fn the_mount_is_read_only_and_shows_the_cache_to_df() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", 1);
    world.mount("s3://b", &["--disk", "64M"]);
    let (old, new) = (world.mnt.join("f"), world.mnt.join("new"));
    for attempt in [
        fs::write(&old, ""),
        fs::write(&new, ""),
        fs::remove_file(&old),
        fs::rename(&old, &new),
        fs::create_dir(&new),
        fs::set_permissions(&old, PermissionsExt::from_mode(0o600)),
    ] {
        assert_eq!(errno(attempt), Some(Errno::ROFS));
    }
    let space = rustix::fs::statvfs(&world.mnt).unwrap();
    assert_eq!(
        (space.f_blocks * space.f_frsize, space.f_bsize, space.f_namemax),
        (64 << 20, 4096, 255)
    );
    let file = old.metadata().unwrap();
    assert_eq!((file.mode() & 0o777, file.uid(), file.mtime()), (0o644, 0, 1_788_264_000));
    File::open(&old).unwrap().lock_shared().unwrap();
}

#[test]
fn names_are_cached_for_the_ttl_and_no_longer() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--ttl", "1h"]);
    assert!(!world.mnt.join("f").exists());
    let requests = bucket.server.requests().len();
    bucket.put("f", 1);
    assert!(!world.mnt.join("f").exists());
    assert_eq!(bucket.server.requests().len(), requests);
    world.unmount();

    for (ttl, wait) in [("0", 0), ("300ms", 350)] {
        world.mount("s3://b", &["--ttl", ttl]);
        assert!(!world.mnt.join(ttl).exists() && !names_in(&world.mnt).contains(&ttl.into()));
        bucket.put(ttl, 1);
        std::thread::sleep(Duration::from_millis(wait));
        assert!(world.mnt.join(ttl).exists() && names_in(&world.mnt).contains(&ttl.into()));
        world.unmount();
    }
}

#[test]
fn the_origins_modes_and_owners_are_shown_and_enforced() {
    let world = World::new();
    let origin = world.root.join("origin");
    for (name, mode, owner) in
        [("open", 0o644, 0), ("mine", 0o600, 1234), ("secret", 0o640, 0), ("shut/f", 0o644, 0)]
    {
        write(&origin.join(name), b"x");
        fs::set_permissions(origin.join(name), PermissionsExt::from_mode(mode)).unwrap();
        chown(origin.join(name), Some(owner), Some(owner)).unwrap();
    }
    fs::set_permissions(origin.join("shut"), PermissionsExt::from_mode(0o700)).unwrap();
    succeed(world.command("mkfifo").arg("origin/pipe"));
    let stranger_reads = |name: &str| {
        world
            .command("cat")
            .arg(world.mnt.join(name))
            .uid(1234)
            .gid(1234)
            .output()
            .unwrap()
            .status
            .success()
    };

    world.mount("origin", &[]);
    assert!(!stranger_reads("open"));
    world.unmount();

    world.mount("origin", &["--allow-other", "--ttl", "0"]);
    world.run(&["warm", "mnt"]);
    assert_eq!(names_in(&world.mnt), ["mine", "open", "secret", "shut"]);
    for name in ["", "mine", "secret", "shut"] {
        let describe = |m: fs::Metadata| (m.mode(), m.uid(), m.gid(), m.modified().unwrap());
        let [shown, real] =
            [&world.mnt, &origin].map(|root| describe(root.join(name).metadata().unwrap()));
        assert_eq!(shown, real);
    }
    assert_eq!(
        ["open", "mine", "secret", "shut/f"].map(stranger_reads),
        [true, true, false, false]
    );
    fs::set_permissions(origin.join("open"), PermissionsExt::from_mode(0o600)).unwrap();
    assert!(!stranger_reads("open"));
}

#[test]
fn a_directory_swapped_for_a_link_is_not_followed() {
    let world = World::new();
    let (origin, closed) = (world.root.join("origin"), world.root.join("closed"));
    fs::create_dir_all(origin.join("d")).unwrap();
    write(&closed.join("secret"), b"x");
    world.mount("origin", &["--allow-other"]);
    let inside = File::open(world.mnt.join("d")).unwrap();
    fs::remove_dir(origin.join("d")).unwrap();
    std::os::unix::fs::symlink(closed, origin.join("d")).unwrap();
    let found = rustix::fs::statat(&inside, "secret", rustix::fs::AtFlags::empty());
    assert_eq!(found.err(), Some(Errno::NOENT));
    assert!(
        rustix::fs::Dir::new(inside).unwrap().flatten().all(|entry| entry.file_name() != c"secret")
    );
}

#[test]
fn a_node_is_private_even_in_a_directory_that_is_not() {
    let (mut world, bucket) = World::with_bucket();
    bucket.put("f", 1);
    fs::create_dir(&world.cache).unwrap();
    world.mount("s3://b", &["--allow-other"]);
    world.run(&["warm", "mnt"]);
    for entry in
        world.cache.read_dir().unwrap().flatten().filter(|entry| entry.file_name() != "format")
    {
        assert_eq!(entry.metadata().unwrap().mode() & 0o077, 0, "{entry:?}");
    }
    super::restricted::become_user(&mut world);
    world.refused(&["stats"], &["Permission denied"]);
}
