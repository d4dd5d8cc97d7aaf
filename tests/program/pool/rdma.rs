//! Pools over Soft-RoCE. The tests with `in_guest` in their names need the devices of
//! `tools/rxe-vm`, and run one at a time since they pull its cables.

use std::io::{BufRead, BufReader};
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Command, Stdio};

use tierio_sdk::SharedBuffer;

use super::cluster::ip;
use super::{Cluster, Node, direct};
use crate::kv::{fill, hits};
use crate::support::*;
use crate::watch::doctor::doctor;

#[test]
fn the_guest_tests_pass_on_soft_roce() {
    let mut guest = Command::new(repository().join("tools/rxe-vm"));
    guest.envs([("RXE_VM_NICS", "4"), ("RXE_VM_TIMEOUT", "900")]);
    guest.arg(std::env::current_exe().unwrap());
    let run = guest.args(["--ignored", "in_guest", "--test-threads", "1"]).output().unwrap();
    let log = String::from_utf8_lossy(&run.stdout) + String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success() && log.contains("test result: ok. 4 passed"), "{log}");
}

/// Each node has the devices that are given for it. All but the last are storage servers.
fn started(devices: &[&str], options: &[&str]) -> Cluster {
    let mut cluster = Cluster::in_guest(devices.len());
    for (node, devices) in cluster.nodes.iter_mut().zip(devices) {
        node.world.set("TIERIO_IB_DEVICES", devices);
        // Emulation is slow, and registering memory above all.
        node.world.set("TIERIO_MEMORY", "32M");
        node.world.set("TIERIO_POOL_TIMEOUT", "8s");
        node.world.set("TIERIO_DISK", "0");
    }
    let (user, servers) = cluster.split_last().unwrap();
    let urls: Vec<_> = servers.iter().map(|node| format!("rdma://{}", node.socket)).collect();
    servers.iter().zip(&urls).for_each(|(server, url)| server.start(&["--listen", url]));
    user.start(&[&["--pool", &urls.join(",")], options].concat());
    await_fabric(user, "rdma");
    cluster
}

fn await_fabric(node: &Node, fabric: &str) {
    let is_so = |member: &serde_json::Value| member["up"] == true && member["fabric"] == fabric;
    eventually(fabric, || node.members().iter().all(is_so));
}

/// Ends once a full packet with the traffic class has left the address.
fn watch_for(source: &str, class: u8) -> Process {
    let filter =
        format!("udp port 4791 and src {source} and ip[1] & 0xfc == {class} and greater 1000");
    let mut tcpdump = Command::new("tcpdump");
    tcpdump.args(["-n", "-Z", "root", "--immediate-mode", "-c", "1", "-i", "sw0", &filter]);
    let mut watcher = Process::start(tcpdump.stdout(Stdio::null()).stderr(Stdio::piped()));
    let mut lines = BufReader::new(watcher.0.stderr.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("listening on")));
    watcher
}

#[test]
#[ignore = "the_guest_tests_pass_on_soft_roce runs it"]
fn in_guest_files_and_values_cross_the_wire_in_their_lanes() {
    let cluster = started(&["rxe0", "rxe1"], &["--ib-tc", "104", "--ib-background-tc", "32"]);
    let (server, user) = (&cluster[0], &cluster[1]);
    let mut watchers = [watch_for("192.0.2.1", 104), watch_for("192.0.2.2", 32)];
    eventually("both lanes have carried values over RDMA", || {
        fill(&server.kv(), 0..2, MIB + 7);
        fill(&user.kv(), 2..4, MIB + 7);
        assert_eq!([hits(&user.kv(), 0..4, MIB + 7), hits(&server.kv(), 0..4, MIB + 7)], [4, 4]);
        watchers.iter_mut().all(|watcher| !watcher.is_running())
    });
    assert!(watchers.iter_mut().all(|watcher| watcher.finish().success()));

    let bytes = cluster.bucket.put("file", 5 * MIB + 9000);
    let before = user.received_by(0);
    for node in cluster.iter() {
        // On a busy host, the emulated origin can take longer to answer than a mount waits.
        let mount = || node.tierio(&["mount", "s3://b", "mnt"]).status().unwrap();
        eventually("the bucket is mounted", || mount().success());
        assert_holds(&node.mnt.join("file"), &bytes);
    }
    assert_eq!(user.stat("/mounts/0/origin/fetched_bytes"), 0);
    assert!(user.received_by(0) - before >= bytes.len());
    assert!(user.run(&["stats"]).contains("over rdma"));
    user.await_logged("using rxe1");
    doctor(user, &[]).says("rdma", "ok", "rxe1").says("locked_memory", "ok", "");
    doctor(&World::another(), &[]).says("rdma", "ok", "rxe0");
}

/// Of ordinary memory, from the kernel's udmabuf driver.
#[allow(unsafe_code)]
fn dma_buf(len: usize) -> OwnedFd {
    const UDMABUF_CREATE: nix::libc::Ioctl = 0x4018_7542;
    let memory = SharedBuffer::allocate(len).unwrap();
    let driver = std::fs::File::open("/dev/udmabuf").unwrap();
    let memfd = std::os::fd::AsFd::as_fd(&memory).as_raw_fd().cast_unsigned();
    // The memfd with no flags, the offset and the size.
    let request = [memfd.into(), 0, len as u64];
    // SAFETY: the request is as long as the driver reads.
    let made = unsafe { nix::libc::ioctl(driver.as_raw_fd(), UDMABUF_CREATE, request.as_ptr()) };
    tierio_io::duplicate(made).unwrap()
}

#[test]
#[ignore = "the_guest_tests_pass_on_soft_roce runs it"]
fn in_guest_the_nic_writes_to_a_clients_memfd_and_a_dma_buf_is_filled_too() {
    let cluster = started(&["rxe0", "rxe1"], &[]);
    let (user, mut memfd) = (&cluster[1], SharedBuffer::allocate(direct::BUFFER_BYTES).unwrap());
    eventually("values have landed over RDMA", || {
        let before = user.received_by(0);
        let landed_bytes = direct::assert_files_and_values_land(&cluster, &mut memfd);
        user.received_by(0) - before >= landed_bytes - MIB / 2
    });
    assert_eq!(user.stat("/direct/relayed_bytes"), 0);

    // Soft-RoCE can neither import a dma-buf nor pin its mapping.
    let mut imported = SharedBuffer::import(dma_buf(direct::BUFFER_BYTES)).unwrap();
    direct::assert_files_and_values_land(&cluster, &mut imported);
    assert!(user.stat("/direct/relayed_bytes") > 0);
    user.await_logged("filled by copying");

    // Nor can a disk's driver.
    let (path, bytes) = (user.root.join("disk/f"), random_bytes(1, MIB));
    let device = std::env::var("RXE_VM_NVME").unwrap();
    succeed(Command::new("mkfs.ext4").args(["-q", &device]));
    std::fs::create_dir(user.root.join("disk")).unwrap();
    succeed(Command::new("mount").arg(device).arg(user.root.join("disk")));
    write(&path, &bytes);
    tierio_sdk::File::open(path).unwrap().read_into(&mut imported, 0).unwrap();
    assert!(imported[..MIB] == bytes);
    succeed(Command::new("umount").arg(user.root.join("disk")));
}

#[test]
#[ignore = "the_guest_tests_pass_on_soft_roce runs it"]
fn in_guest_reads_go_on_as_cables_are_pulled() {
    let cluster = started(&["rxe0,rxe1", "rxe2,rxe3"], &[]);
    let user = &cluster[1];
    fill(&cluster[0].kv(), 0..4, MIB);
    user.while_reading(4, || {
        eventually("both NICs are used", || user.received_by(0) > 0 && user.received_by(1) > 0);
        ip("link set sw2 down");
        let before = user.received_by(1);
        eventually("the other NIC goes on", || user.received_by(1) > before + 8 * MIB);
        ip("link set sw3 down");
        eventually("it falls back", || user.run(&["stats"]).contains("FALLING BACK to tcp"));
        ip("link set sw2 up");
        ip("link set sw3 up");
        await_fabric(user, "rdma");
    });
    user.await_logged("falling back to TCP");
}

#[test]
#[ignore = "the_guest_tests_pass_on_soft_roce runs it"]
fn in_guest_reads_go_on_as_a_peer_is_killed() {
    let cluster = started(&["rxe0", "rxe1", "rxe2"], &["--replicas", "2"]);
    let user = &cluster[2];
    fill(&user.kv(), 0..8, MIB);
    // It has no disk, so this leaves it no copies of its own.
    user.restart();
    await_fabric(user, "rdma");
    user.while_reading(8, || {
        cluster[0].kill();
        user.await_members(1);
    });
    assert!(user.received_by(0) >= 8 * MIB);
}
