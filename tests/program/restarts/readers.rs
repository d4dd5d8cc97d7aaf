//! Read-only mounts, and all that programs hold of them.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::io::Errno;
use rustix::process::Signal;

use super::on_both;
use crate::mount::passthrough::{await_passthrough, await_unlocked};
use crate::mount::restricted::become_user;
use crate::support::*;

#[test]
fn files_directories_and_bind_mounts_stay_what_they_were() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("d/f", 40 * MIB);
    let mut names: Vec<_> =
        (0..400).map(|number| format!("{number:03}{}", "x".repeat(200))).collect();
    names.iter().for_each(|name| drop(bucket.put(&format!("many/{name}"), 1)));
    world.mount("s3://b", &["--disk", "0", "--memory", "32M", "--ttl", "0"]);
    let bound = world.root.join("bound");
    std::fs::create_dir(&bound).unwrap();
    rustix::mount::mount_bind(world.mnt.join("d"), &bound).unwrap();
    let file = File::open(bound.join("f")).unwrap();
    let mut listing = world.mnt.join("many").read_dir().unwrap().map(|it| it.unwrap().file_name());
    let identity = || {
        [bound.join("f"), bound.clone()]
            .map(|it| it.metadata().unwrap())
            .map(|it| (it.ino(), it.mtime_nsec()))
    };
    let (before, mut offset) = (identity(), 0);
    assert_eq!(listing.next().unwrap(), *names.remove(0));
    on_both(&world, || {
        offset += 15 * MIB;
        assert!(read_at(&file, offset, MIB).unwrap() == bytes[offset..][..MIB]);
        assert_eq!(identity(), before);
        for name in names.drain(..150) {
            assert_eq!(listing.next().unwrap(), *name);
            bucket.delete(&format!("many/{name}"));
        }
    });
    assert!(listing.eq(names.iter().map(String::as_str)));
    assert!(read_mapped(&bound.join("f")) == *bytes);
    world.assert_nowhere("dummy-secret");
    assert_eq!(world.stat("/node/crashes"), 1);
    world.await_logged_once("the serving process has ended (signal: 9 (SIGKILL))");
}

#[test]
fn an_open_file_keeps_its_version() {
    let (world, bucket) = World::with_bucket();
    let (old, path) = (bucket.put("cached", 3 * MIB), world.mnt.join("cached"));
    bucket.put("cold", 3 * MIB);
    world.mount("s3://b", &["--ttl", "0", "--verify", "always"]);
    world.run(&["warm", "mnt/cached"]);
    let [cached, cold] = [&path, &world.mnt.join("cold")].map(|path| open_direct(path).unwrap());
    ["cached", "cold"].iter().for_each(|key| bucket.put_bytes(key, random_bytes(7, 3 * MIB)));
    on_both(&world, || {
        assert!(read_at(&cached, 0, 3 * MIB).unwrap() == *old);
        assert_eq!(errno(read_at(&cold, 0, 4096)), Some(Errno::STALE));
    });
    assert_holds(&path, &random_bytes(7, 3 * MIB));
}

#[test]
fn a_page_fault_that_is_under_way_is_served_by_the_successor() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 3 * MIB);
    world.mount("s3://b", &[]);
    bucket.server.misbehave(|request| request.is_read().then_some(Fault::Stall));
    let path = world.mnt.join("f");
    let reader = std::thread::spawn(move || read_mapped(&path));
    let mut stalls = 0;
    let mut await_reader = || {
        eventually("the reader waits", || bucket.server.stalls() > stalls);
        stalls = bucket.server.stalls();
    };
    await_reader();
    on_both(&world, await_reader);
    bucket.server.behave();
    world.crash();
    assert!(reader.join().unwrap() == *bytes);
}

#[test]
fn a_file_keeps_its_number_and_its_pages_over_evict_and_restarts() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 3 * MIB), world.mnt.join("f"));
    world.mount("s3://b", &["--verify", "always"]);
    world.run(&["warm", "mnt"]);
    assert_holds(&path, &bytes);
    // The machine may reclaim idle pages at any time, unless they are locked.
    let script = "import ctypes, mmap, sys\n\
                  file = open(sys.argv[1], 'rb')\n\
                  pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)\n\
                  ctypes.CDLL(None).mlockall(1); sys.stdin.read()";
    let holder = Process::start(python(script).arg(&path).stdin(std::process::Stdio::piped()));
    let status = format!("/proc/{}/status", holder.0.id());
    eventually("the pages are locked", || {
        !std::fs::read_to_string(&status).unwrap().contains("VmLck:\t       0 kB")
    });
    let number = path.metadata().unwrap().ino();
    world.run(&["evict", "mnt/f"]);
    on_both(&world, || {
        assert_holds(&path, &bytes);
        assert_eq!(
            (path.metadata().unwrap().ino(), world.stat("/mounts/0/served_bytes")),
            (number, 0)
        );
    });
    drop(holder);
    world.unmount();
    world.mount("s3://b", &[]);
    assert_eq!(path.metadata().unwrap().ino(), number);
}

#[test]
fn passthrough_goes_on_with_checked_pages_and_takes_more_openers() {
    let (world, bucket) = World::with_bucket();
    let (bytes, path) = (bucket.put("f", 6 * MIB), world.mnt.join("f"));
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    await_passthrough(&world, &path, &bytes);
    await_unlocked(&world);
    let first = File::open(&path).unwrap();
    on_both(&world, || {
        assert_eq!(world.supervisor_status("VmLck:"), 6 << 10);
        let second = File::open(&path).unwrap();
        assert_eq!(second.metadata().unwrap().ino(), first.metadata().unwrap().ino());
        let counts = ["/mounts/0/passthrough_opens", "/disk/verified_bytes"];
        assert_eq!(counts.map(|name| world.stat(name)), [1, 0]);
        assert!([&first, &second].iter().all(|file| read_at(file, 0, 6 * MIB).unwrap() == *bytes));
    });
    drop(first);
    await_unlocked(&world);
}

#[test]
fn an_ordinary_user_and_a_foreground_mount_get_the_same() {
    let (mut world, bucket) = World::with_bucket();
    become_user(&mut world);
    write(&world.root.join("truth"), &bucket.put("f", 5 * MIB));
    let mut commands = ["mnt", "joined"].map(|path| {
        let before = world.mounts().len();
        let command = Process::start(&mut world.tierio(&["mount", "s3://b", path, "--foreground"]));
        eventually("it is mounted", || {
            world.mounts().len() > before && world.json("stats")["mounts"][before].is_object()
        });
        command
    });
    world.adopt_node();
    let read = || {
        succeed(
            world
                .command("sh")
                .args(["-c", "dd if=joined/f iflag=direct bs=1M status=none | cmp - truth"]),
        )
    };
    on_both(&world, || drop(read()));
    assert!(commands.iter_mut().all(Process::is_running));
    world.run(&["unmount", "joined"]);
    assert!(commands[1].finish().success());
    commands[0].signal(Signal::INT);
    assert!(commands[0].finish().success() && world.mounts().is_empty());
}

#[test]
fn a_direct_reader_carries_on_by_itself() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 5 * MIB);
    world.mount("s3://b", &[]);
    let file = tierio_sdk::File::open(world.mnt.join("f")).unwrap();
    on_both(&world, || {
        let mut buffer = vec![0; bytes.len()];
        file.read_into(&mut buffer[..], 0).unwrap();
        assert!(buffer == *bytes && world.stat("/mounts/0/served_bytes") == 0);
    });
}

#[test]
#[ignore = "`make test-old-kernel` runs it"]
fn linux_6_1_keeps_mounts_too() {
    let mut guest = std::process::Command::new(repository().join("tools/rxe-vm"));
    guest.env("RXE_VM_KERNEL", "linux-image-amd64").arg(std::env::current_exe().unwrap());
    let log = succeed(guest.args(["--ignored", "a_kernel_that_cannot_resend"]));
    assert!(log.contains("test result: ok. 1 passed"), "{log}");
}

#[test]
#[ignore = "linux_6_1_keeps_mounts_too runs it"]
fn a_kernel_that_cannot_resend_fails_only_the_calls_under_way() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 2 * MIB);
    world.mount("s3://b", &["--disk", "0", "--memory", "32M", "--timeout", "20s"]);
    let file = open_direct(&world.mnt.join("f")).unwrap();
    bucket.server.misbehave(|request| request.is_read().then_some(Fault::Stall));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| read_at(&file, 0, 4096));
        eventually("the reader waits", || bucket.server.stalls() > 0);
        world.crash();
        assert_eq!(errno(reader.join().unwrap()), Some(Errno::CONNABORTED));
    });
    bucket.server.behave();
    on_both(&world, || assert!(read_at(&file, 0, 2 * MIB).unwrap() == *bytes));
    let said = world.tierio(&["doctor"]).output().unwrap().stdout;
    assert!(String::from_utf8_lossy(&said).contains("cannot send FUSE requests again"));
}
