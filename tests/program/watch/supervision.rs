//! A node under a service manager.

use std::io::{BufRead, BufReader};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use super::metrics::{address, fetch};
use crate::support::*;

fn hear(socket: &UnixDatagram) -> String {
    socket.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    let mut message = [0; 64];
    let len = socket.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..len]).into()
}

#[test]
fn sigterm_unmounts_and_uploads_what_is_owed() {
    let (mut world, bucket) = World::with_bucket();
    let socket = UnixDatagram::bind(world.root.join("notify")).unwrap();
    world.set("NOTIFY_SOCKET", world.root.join("notify"));
    let mount = ["mount", "s3://b", "mnt", "--write", "back", "--foreground"];
    let mut node = Process::start(world.tierio(&mount).args(["--metrics", "127.0.0.1:0"]));
    assert_eq!((hear(&socket), world.mounts().len()), ("READY=1".into(), 1));
    let address = address(&world);
    assert_eq!(fetch(&address, "/ready", &[]).0, 200);

    let bytes = random_bytes(1, 3 * MIB);
    bucket.hold_writes();
    write(&world.mnt.join("f"), &bytes);
    node.signal(Signal::TERM);
    assert_eq!(hear(&socket), "STOPPING=1");
    eventually("it is unmounted", || world.mounts().is_empty());
    assert!(fetch(&address, "/ready", &[]).0 == 503 && node.is_running());
    assert!(world.run(&["stats"]).contains("STOPPING"));
    bucket.release_writes();
    assert!(node.finish().success() && *bucket.get("f").unwrap() == bytes);
    assert_eq!(files_under(&world.cache.join("writes")).len(), 0);
}

#[test]
fn a_second_signal_leaves_the_debt_to_the_next_mount() {
    let (mut world, bucket) = World::with_bucket();
    let name = world.root.display().to_string();
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    world.set("NOTIFY_SOCKET", format!("@{name}"));
    world.serve(&[]);
    assert_eq!(hear(&socket), "READY=1");
    world.mount("s3://b", &["--write", "back"]);
    bucket.hold_writes();
    write(&world.mnt.join("f"), b"owed");
    world.send_node(Signal::TERM);
    world.await_logged("uploading 1 file");
    world.signal_node(Signal::TERM);
    assert_eq!(hear(&socket), "STOPPING=1");

    bucket.release_writes();
    world.mount("s3://b", &["--write", "back"]);
    world.unmount();
    assert_eq!(*bucket.get("f").unwrap(), b"owed");
    socket.set_nonblocking(true).unwrap();
    assert!(socket.recv(&mut [0; 64]).is_err(), "a node in the background spoke for its starter");
}

#[test]
fn a_foreground_mount_fails_if_it_leaves_a_debt_whoever_runs_its_node() {
    for is_joined in [false, true] {
        let (world, bucket) = World::with_bucket();
        if is_joined {
            world.serve(&[]);
        }
        let mount = ["mount", "s3://b", "mnt", "--write", "back", "--foreground"];
        let mut command = Process::start(&mut world.tierio(&mount));
        eventually("it is mounted", || world.mounts().len() == 1);
        bucket.refuse_writes(403);
        write(&world.mnt.join("f"), b"owed");
        command.signal(Signal::TERM);
        assert_eq!((command.finish().code(), world.mounts().len()), (Some(2), 0));
    }
}

#[test]
fn unmount_waits_for_the_uploads_of_a_node_that_it_is_not_told_of() {
    let (world, bucket) = World::with_bucket();
    world.mount("s3://b", &["--write", "back"]);
    bucket.hold_writes();
    write(&world.mnt.join("f"), b"owed");
    let mut unmount = world.tierio(&["unmount", "mnt", "--cache-dir", "else"]);
    let (mut unmount, mut said) = (Process::start(unmount.stderr(Stdio::piped())), String::new());
    BufReader::new(unmount.0.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
    assert!(said.contains("uploading") && world.mounts().is_empty() && unmount.is_running());
    bucket.release_writes();
    assert!(unmount.finish().success() && *bucket.get("f").unwrap() == b"owed");
}

#[test]
fn a_node_in_the_background_keeps_no_lock_of_its_starter() {
    let (world, _bucket) = World::with_bucket();
    succeed(
        world.command("flock").arg("lock").arg(&world.program).args(["mount", "s3://b", "mnt"]),
    );
    world.adopt_node();
    succeed(world.command("flock").args(["--nonblock", "lock", "true"]));
}
