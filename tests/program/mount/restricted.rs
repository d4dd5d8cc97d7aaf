//! The main job without root, without passthrough, and without io_uring.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use rustix::fs::{CWD, FileType, Mode};
use rustix::process::Signal;

use crate::support::*;

/// `nobody`, whom fusermount3 can find in the password file.
const USER: u32 = 65534;

/// Gives this test's namespace a `/dev/fuse` that all may open, as most distributions do.
pub fn become_user(world: &mut World) {
    let devices = world.root.join("dev");
    fs::create_dir(&devices).unwrap();
    rustix::mount::mount("tmpfs", &devices, "tmpfs", rustix::mount::MountFlags::empty(), None)
        .unwrap();
    let (fuse, number) = (devices.join("fuse"), fs::metadata("/dev/fuse").unwrap().rdev());
    rustix::fs::mknodat(CWD, &fuse, FileType::CharacterDevice, Mode::empty(), number).unwrap();
    fs::set_permissions(&fuse, PermissionsExt::from_mode(0o666)).unwrap();
    rustix::mount::mount_bind(&fuse, "/dev/fuse").unwrap();
    rustix::mount::unmount(&devices, rustix::mount::UnmountFlags::DETACH).unwrap();

    // The build may be in a home directory that is closed to others.
    let program = world.root.join("tierio");
    fs::copy(&world.program, &program).unwrap();
    chown(&world.root, Some(USER), Some(USER)).unwrap();
    (world.program, world.user) = (program, Some(USER));
}

fn load_restart_and_load_again(world: &World, bucket: &Bucket) {
    let bytes = bucket.put("f", 40 * MIB + 3);
    write(&world.root.join("truth"), &bytes);
    for _ in 0..2 {
        world.mount("s3://b", &["--memory", "32M"]);
        succeed(world.command("cmp").args(["mnt/f", "truth"]));
        succeed(
            world
                .command("sh")
                .args(["-c", "dd if=mnt/f iflag=direct bs=3M status=none | cmp - truth"]),
        );
        world.unmount();
    }
    assert_eq!(bucket.server.sent_bytes(), bytes.len());
    assert!(world.mounts().is_empty() && !world.has_node());
    world.mount("s3://b", &["--memory", "64M"]);
    (0..2).for_each(|_| drop(succeed(world.command("cmp").args(["mnt/f", "truth"]))));
}

#[test]
fn an_ordinary_user_mounts_and_caches_without_passthrough() {
    let (mut world, bucket) = World::with_bucket();
    become_user(&mut world);
    load_restart_and_load_again(&world, &bucket);
    world.await_logged("going on without passthrough");

    world.signal_node(Signal::KILL);
    world.mount("s3://b", &[]);
    let holder = Process::start(world.command("sleep").arg("100").current_dir(&world.mnt));
    world.refused(&["unmount", "mnt"], &["in use"]);
    drop(holder);
    world.signal_node(Signal::TERM);
    assert!(world.mounts().is_empty());
}

#[test]
fn an_ordinary_user_is_told_what_stands_in_the_way() {
    let (mut world, _bucket) = World::with_bucket();
    become_user(&mut world);
    let rules = world.root.join("fuse.conf");
    write(&rules, b"");
    rustix::mount::mount_bind(&rules, "/etc/fuse.conf").unwrap();
    world.mount_refused("s3://b", &["--allow-other"], &["user_allow_other"]);
    fs::set_permissions("/dev/fuse", PermissionsExt::from_mode(0o600)).unwrap();
    world.mount_refused("s3://b", &[], &["/dev/fuse"]);
    world.mount_refused(
        "s3://b",
        &["--cache-dir", "/usr/tierio"],
        &["Permission denied", "--cache-dir"],
    );
}

#[test]
fn threads_do_the_disks_work_where_io_uring_is_denied() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &[]);
    assert_eq!(world.json("stats")["disk"]["engine"], "io_uring");
    world.unmount();

    forbid_io_uring();
    load_restart_and_load_again(&world, &bucket);
    assert_eq!(world.json("stats")["disk"]["engine"], "threads");
}
