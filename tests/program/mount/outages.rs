//! Origins that fail, stall, change and refuse.

use std::fs::File;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::Signal;

use crate::support::*;

fn a_mapped_load_outlasts(fault: Fault) {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(2, 40 * MIB);
    let late = bucket.put("late", 100);
    world.mount("s3://b", &["--ttl", "1s"]);
    let (mut reads, mut began) = (0, None);
    bucket.server.misbehave(move |request| {
        reads += usize::from(request.is_read());
        let began = (reads >= 6).then(|| *began.get_or_insert_with(Instant::now))?;
        (began.elapsed() < Duration::from_secs(5)).then_some(fault)
    });
    let (mnt, server) = (&world.mnt, &bucket.server);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the fault begins", || {
                server.requests().iter().filter(|r| r.is_read()).count() > 6
            });
            assert_holds(&mnt.join("late"), &late);
        });
        for (name, bytes) in &shards {
            assert!(read_mapped(&mnt.join(name)) == **bytes);
        }
    });
    assert!(world.stat("/mounts/0/origin/retries") > 0);
    assert_eq!(world.stat("/mounts/0/failed_reads"), 0);
}

#[test]
fn a_mapped_load_outlasts_stalls() {
    a_mapped_load_outlasts(Fault::Stall);
}

#[test]
fn a_mapped_load_outlasts_resets_and_cut_bodies() {
    a_mapped_load_outlasts(Fault::Reset);
    a_mapped_load_outlasts(Fault::CutBody);
}

#[test]
fn a_mapped_load_outlasts_429_and_503() {
    a_mapped_load_outlasts(Fault::Status(429));
    a_mapped_load_outlasts(Fault::Status(503));
}

#[test]
fn thirty_stalled_bodies_are_retried_and_hold_up_nothing_else() {
    let (world, bucket) = World::with_bucket();
    let stuck: Vec<_> = (0..30).map(|n| bucket.put(&format!("stuck{n}"), MIB)).collect();
    let other = bucket.put("other", 40 * MIB);
    bucket
        .server
        .misbehave(|r| (r.is_read() && r.path.contains("stuck")).then_some(Fault::StallBody));
    world.mount("s3://b", &["--memory", "128M"]);
    let compare = |(n, bytes): (usize, &bucket::Bytes)| {
        write(&world.root.join(format!("truth{n}")), bytes);
        Process::start(world.command("cmp").args([format!("mnt/stuck{n}"), format!("truth{n}")]))
    };
    let mut readers: Vec<_> = stuck.iter().enumerate().map(compare).collect();
    eventually("all stall", || bucket.server.stalls() >= 30);

    assert_holds(&world.mnt.join("other"), &other);
    assert_eq!(world.mnt.join("stuck0").metadata().unwrap().len(), MIB as u64);
    assert_eq!(names_in(&world.mnt).len(), 31);
    let mut interrupted = readers.remove(0);
    interrupted.signal(Signal::INT);
    assert_eq!(interrupted.finish().signal(), Some(Signal::INT.as_raw()));

    eventually("they are retried", || bucket.server.stalls() >= 60);
    bucket.server.behave();
    assert!(readers.iter_mut().all(|reader| reader.finish().success()));
}

#[test]
fn ctrl_c_frees_every_kind_of_waiter_and_other_signals_disturb_none() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", 8 * MIB);
    world.mount("s3://b", &[]);
    assert!(world.mnt.join("f").exists());
    bucket.server.always(Fault::Stall);
    let start = |action: &str| {
        let script = format!(
            "import mmap, os, signal, sys\n\
             signal.signal(signal.SIGALRM, lambda *_: None)\n\
             signal.signal(signal.SIGINT, lambda *_: os._exit(42))\n\
             signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)\n\
             {action}"
        );
        let stalls = bucket.server.stalls();
        let process = Process::start(python(&script).current_dir(&world.root));
        eventually("it waits", || bucket.server.stalls() > stalls);
        process
    };
    let direct =
        |at| format!("os.preadv(os.open('mnt/f', os.O_DIRECT), [mmap.mmap(-1, 4096)], {at} << 20)");
    for action in
        ["open('mnt/f', 'rb').read(1)", &direct(2), "os.stat('mnt/new')", "os.listdir('mnt')"]
    {
        let mut waiter = start(action);
        waiter.signal(Signal::INT);
        assert_eq!(waiter.finish().code(), Some(42), "{action}");
    }
    for action in [&direct(3), "os.stat('mnt/newer')"] {
        let mut waiter = start(action);
        waiter.signal(Signal::TERM);
        assert_eq!(waiter.finish().signal(), Some(Signal::TERM.as_raw()), "{action}");
    }

    let mut ticking = start(
        "f = open('mnt/f', 'rb'); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)\n\
         m.madvise(mmap.MADV_RANDOM); m[6 << 20]; os._exit(0)",
    );
    std::thread::sleep(Duration::from_secs(2));
    bucket.server.behave();
    assert_eq!(ticking.finish().code(), Some(0));
}

#[test]
fn an_origin_that_stays_down_gives_eio_and_is_not_taken_for_empty() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("f", 100);
    bucket.put("unseen", 1);
    world.mount("s3://b", &["--timeout", "1s"]);
    let file = File::open(world.mnt.join("f")).unwrap();
    bucket.server.always(Fault::Status(503));
    assert_eq!(errno(read_at(&file, 0, 100)), Some(Errno::IO));
    assert_eq!(errno(world.mnt.join("unseen").metadata()), Some(Errno::IO));
    assert_eq!(errno(world.mnt.read_dir().unwrap().next().unwrap()), Some(Errno::IO));
    bucket.server.behave();
    assert_eq!(read_at(&file, 0, 100).unwrap(), *bytes);
    assert!(world.mnt.join("unseen").exists());
}

#[test]
fn a_half_cached_file_that_is_replaced_grown_or_deleted_is_never_mixed() {
    let (world, bucket) = World::with_bucket();
    let directory = world.root.join("origin");
    std::fs::create_dir(&directory).unwrap();
    let put = |name: &str, len| {
        let bytes = bucket.put(name, len);
        write(&directory.join(name), &bytes);
        bytes
    };
    for origin in ["s3://b", "origin"] {
        world.mount(origin, &["--ttl", "200ms"]);
        for (name, new_len) in
            [("replaced", Some(32 * MIB)), ("grown", Some(40 * MIB)), ("deleted", None)]
        {
            let (old, path) = (put(name, 32 * MIB), world.mnt.join(name));
            let file = File::open(&path).unwrap();
            assert_eq!(read_at(&file, 0, 4096).unwrap(), old[..4096]);

            let new = new_len.map(|len| put(name, len));
            if new.is_none() {
                bucket.delete(name);
                std::fs::remove_file(directory.join(name)).unwrap();
            }
            std::thread::sleep(Duration::from_millis(300));
            match new {
                Some(new) => {
                    assert!(read_mapped(&path) == *new);
                    assert_holds(&path, &new);
                }
                None => assert_eq!(errno(File::open(&path)), Some(Errno::NOENT)),
            }
            assert_eq!(file.metadata().unwrap().len(), old.len() as u64);
            assert_eq!(read_at(&file, MIB / 2, 4096).unwrap(), old[MIB / 2..][..4096]);
            assert_eq!(
                errno(read_at(&file, 20 * MIB, 4096)),
                Some(Errno::STALE),
                "{origin} {name}"
            );
        }
        world.unmount();
    }
}

#[test]
fn a_change_that_a_read_has_met_does_not_wait_for_the_ttl() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", 100);
    world.mount("s3://b", &["--ttl", "1h"]);
    let file = File::open(world.mnt.join("f")).unwrap();
    let new = bucket.put("f", 200);
    assert_eq!(errno(read_at(&file, 0, 100)), Some(Errno::STALE));
    assert_holds(&world.mnt.join("f"), &new);
}

#[test]
fn cached_files_stay_readable_with_the_origin_down_also_after_a_restart() {
    let (world, bucket) = World::with_bucket();
    let bytes = bucket.put("d/f", 5 * MIB);
    world.mount("s3://b", &["--ttl", "100ms"]);
    world.run(&["warm", "mnt/d"]);
    let check = || {
        std::thread::sleep(Duration::from_millis(200));
        assert_holds(&world.mnt.join("d/f"), &bytes);
        assert_eq!(names_in(&world.mnt.join("d")), ["f"]);
        assert!(world.stat("/mounts/0/origin/remembered_answers") > 0);
    };
    bucket.server.always(Fault::Stall);
    check();
    world.unmount();

    bucket.server.always(Fault::Reset);
    let output = world.tierio(&["mount", "s3://b", "mnt", "--ttl", "100ms"]).output().unwrap();
    world.adopt_node();
    assert!(String::from_utf8_lossy(&output.stderr).contains("only cached files can be read"));
    check();
    assert_eq!(errno(world.mnt.join("d/absent").metadata()), Some(Errno::NOENT));

    let new = bucket.put("d/f", 100);
    bucket.server.behave();
    eventually("the origin is heard again", || {
        std::fs::read(world.mnt.join("d/f")).unwrap() == *new
    });
}

#[test]
fn remembered_names_cover_neither_a_refusal_nor_another_user() {
    let (mut world, bucket) = World::with_bucket();
    bucket.put("f", 100);
    world.mount("s3://b", &["--ttl", "100ms"]);
    world.run(&["warm", "mnt"]);
    world.unmount();

    bucket.server.always(Fault::Reset);
    world.set("AWS_ACCESS_KEY_ID", "stranger");
    world.mount_refused("s3://b", &[], &["cannot reach"]);
    world.set("AWS_ACCESS_KEY_ID", "tester");

    bucket.server.behave();
    world.mount("s3://b", &["--ttl", "100ms"]);
    bucket.server.always(Fault::Status(403));
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(errno(File::open(world.mnt.join("f"))), Some(Errno::ACCESS));
    world.unmount();
    world.mount_refused("s3://b", &[], &["403"]);
    bucket.server.always(Fault::Reset);
    world.mount_refused("s3://b", &[], &["cannot reach"]);
}

#[test]
fn a_credential_helper_that_fails_is_an_outage_and_no_refusal() {
    let (mut world, bucket) = World::with_bucket();
    let (bytes, keys) = (bucket.put("f", 100), world.root.join("keys.json"));
    world.use_s3(&bucket.server.url(), "", "");
    let profile = format!("[default]\ncredential_process = cat {}\n", keys.display());
    write(&world.root.join("home/.aws/config"), profile.as_bytes());
    write(&keys, br#"{"AccessKeyId": "tester", "SecretAccessKey": "dummy"}"#);
    for _ in 0..2 {
        world.mount("s3://b", &[]);
        assert_holds(&world.mnt.join("f"), &bytes);
        world.unmount();
        write(&keys, b"");
    }
}

#[test]
fn a_directory_origin_that_vanishes_is_down_and_not_empty() {
    let world = World::new();
    write(&world.root.join("share/models/f"), b"weights");
    world.mount("share/models", &["--ttl", "100ms"]);
    world.run(&["pin", "mnt"]);
    std::fs::rename(world.root.join("share"), world.root.join("unmounted")).unwrap();
    for _ in 0..2 {
        std::thread::sleep(Duration::from_millis(200));
        assert_holds(&world.mnt.join("f"), b"weights");
        assert_eq!(names_in(&world.mnt), ["f"]);
        world.unmount();
        world.mount("share/models", &["--ttl", "100ms"]);
    }
}

/// Another node's mount of a stalling bucket stands in for the network file system.
#[test]
fn a_hung_file_of_a_directory_origin_blocks_no_other() {
    let (network, bucket) = World::with_bucket();
    let (hung, other) = (bucket.put("hung", 8 * MIB), bucket.put("other", 20 * MIB));
    bucket.put("unanswered", 1);
    network.mount("s3://b", &[]);
    bucket.server.misbehave(|request| {
        let stalls = request.is_read() && request.path.ends_with("hung")
            || request.path.ends_with("unanswered");
        stalls.then_some(Fault::Stall)
    });
    let world = World::new();
    world.mount(network.mnt.to_str().unwrap(), &[]);
    write(&world.root.join("truth"), &hung);
    let mut reader = Process::start(world.command("cmp").args(["mnt/hung", "truth"]));
    let mut asker = Process::start(
        Command::new("stat").arg(world.mnt.join("unanswered")).stdout(Stdio::null()),
    );
    eventually("the hang is retried", || world.stat("/mounts/0/origin/retries") >= 2);

    assert_holds(&world.mnt.join("other"), &other);
    assert!(reader.is_running() && asker.is_running());
    bucket.server.behave();
    assert!(reader.finish().success() && asker.finish().success());
}
