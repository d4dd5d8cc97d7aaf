//! When the supervisor starts a serving process again, and when it does not.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};

use rustix::io::Errno;
use rustix::process::{Pid, Signal};

use crate::support::*;

#[test]
fn a_node_that_keeps_crashing_is_given_up_and_its_readers_get_errors() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", MIB);
    world.mount("s3://b", &[]);
    let file = open_direct(&world.mnt.join("f")).unwrap();
    for _ in 0..5 {
        let serving = Watched::new(world.stat("/node/pid") as u64);
        serving.signal(Signal::USR1);
        serving.await_exit();
    }
    assert_eq!(
        errno(read_at(&file, 0, 4096)).map(|it| [Errno::NOTCONN, Errno::CONNABORTED].contains(&it)),
        Some(true)
    );
    world.await_logged("given up, since it has crashed 5 times in a row");
    eventually("the node is gone", || !world.has_node());
    drop(file);
    world.mount("s3://b", &[]);
    assert_eq!(names_in(&world.mnt), ["f"]);
}

#[test]
fn a_program_that_waits_for_a_successor_can_be_killed() {
    let (world, bucket) = World::with_bucket();
    bucket.put("f", MIB);
    world.mount("s3://b", &[]);
    bucket.server.misbehave(|request| request.is_read().then_some(Fault::Stall));
    let mut reader = Process::start(world.command("dd").args([
        "if=mnt/f",
        "of=/dev/null",
        "iflag=direct",
        "bs=4k",
    ]));
    eventually("the reader waits", || bucket.server.stalls() > 0);
    // The successor hangs on this as it starts.
    let (supervisor, last_run) =
        (world.stat("/node/supervisor_pid"), world.cache.join("last-run.json"));
    std::fs::remove_file(&last_run).unwrap();
    succeed(world.command("mkfifo").arg(&last_run));
    world.kill_serving_process();
    reader.signal(Signal::KILL);
    assert_eq!(reader.finish().signal(), Some(9));

    let supervisor = Watched::new(supervisor as u64);
    eventually("more signals end the node", || {
        supervisor.signal(Signal::TERM);
        !world.has_node()
    });
}

#[test]
fn a_signal_to_both_processes_counts_once() {
    let (world, bucket) = World::with_bucket();
    let log = File::create(world.root.join("serve.log")).unwrap();
    let mount = ["mount", "s3://b", "mnt", "--write", "back", "--foreground"];
    let mut node = Process::start(world.tierio(&mount).process_group(0).stderr(log));
    world.await_logged("mounted");
    bucket.hold_writes();
    write(&world.mnt.join("f"), b"owed");
    rustix::process::kill_process_group(Pid::from_child(&node.0), Signal::TERM).unwrap();
    world.await_logged("uploading 1 file");
    assert!(world.run(&["stats"]).contains("STOPPING"));
    world.refused(&["upgrade"], &["the node is ending"]);
    bucket.release_writes();
    assert!(node.finish().success() && *bucket.get("f").unwrap() == b"owed");
}

#[test]
fn a_mount_that_has_ended_goes_on_uploading_and_then_ends_the_node() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--write", "back"]);
    bucket.hold_writes();
    write(&world.mnt.join("f"), b"owed");
    world.detach_mounts();
    world.crash();
    bucket.release_writes();
    eventually("the node is gone", || !world.has_node());
    assert_eq!(*bucket.get("f").unwrap(), b"owed");
}
