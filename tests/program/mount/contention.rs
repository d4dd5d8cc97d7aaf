//! Commands that meet each other, or a node that is ending, in one cache directory.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn commands_wait_for_one_that_holds_the_directory_and_does_not_answer_yet() {
    let world = World::new();
    world.serve(&[]);
    world.signal_node(Signal::KILL);
    let start_while_held = |command| {
        let lock = File::open(world.cache.join("node.lock")).unwrap();
        lock.lock().unwrap();
        let mut process = Process::start(world.tierio(&[command]).stdout(Stdio::null()));
        eventually("it pauses before another try", || {
            assert!(process.is_running(), "{command} has given up");
            process.describe("wchan").contains("nanosleep")
        });
        lock.unlock().unwrap();
        process
    };
    assert!(start_while_held("ls").finish().success());
    let _node = start_while_held("serve");
    eventually("it serves", || world.tierio(&["stats"]).output().unwrap().status.success());
}

#[test]
fn commands_that_run_at_once_without_a_node_all_finish() {
    let (world, bucket) = World::with_bucket();
    let shards = bucket.put_shards(48, 1000);
    world.mount("s3://b", &[]);
    world.run(&["warm", "mnt"]);
    world.unmount();
    for some in shards.chunks(8) {
        let evictions =
            some.iter().map(|(name, _)| world.tierio(&["evict", &format!("s3://b/{name}")]));
        std::thread::scope(|scope| {
            for mut evict in evictions {
                let mut list = world.tierio(&["ls"]);
                scope.spawn(move || assert!(succeed(&mut evict).starts_with("evicted 1 file")));
                scope.spawn(move || assert!(succeed(&mut list).contains("PINNED")));
            }
        });
    }
    assert_eq!(world.complete(), [""; 0]);
}

#[test]
fn a_command_stands_in_for_a_node_that_hung_for_long_and_then_ended() {
    let world = World::new();
    world.serve(&[]);
    world.freeze_node();
    let mut list = Process::start(world.tierio(&["ls"]).stdout(Stdio::null()));
    // Longer than it tries at a directory that is held.
    std::thread::sleep(std::time::Duration::from_secs(11));
    world.send_node(Signal::KILL);
    assert!(list.finish().success());
}

#[test]
fn a_command_whose_path_goes_with_its_node_says_that_the_node_ended() {
    let world = World::new();
    world.serve(&[]);
    world.signal_node(Signal::KILL);
    let socket = world.cache.join("node.sock");
    std::fs::remove_file(&socket).unwrap();
    let listener = UnixListener::bind(socket).unwrap();
    let dying_node = std::thread::spawn(move || {
        let (mut command, mut greeting) = (listener.accept().unwrap().0, [0; 8]);
        drop(listener);
        command.read_exact(&mut greeting).unwrap();
        command.write_all(&greeting).unwrap();
        command.read_exact(&mut [0; 4]).unwrap();
    });
    world.refused(&["evict", "mnt/f"], &["the node ended before it answered", "not in a mount"]);
    dying_node.join().unwrap();
}
