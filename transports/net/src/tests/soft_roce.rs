//! Real verbs as a transport, and what only a real kernel and wire can show.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::Arc;

use futures::future::{join, join_all};
use tierio_io::arena::Arena;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, Lines};
use tokio::process::Command;

use super::guest::{Change, assert_in_guest};
use super::lanes::MARKED;
use super::node::{Link, NodeBuilder};
use super::{Cabled, KIB, MIB, Side, TEST_TIMEOUT, Transport, service, until};
use crate::{Fabric, Lane, NicSet, verbs};

pub struct SoftRoce;

/// The dialer has the even-numbered devices, and the listener the odd ones.
fn device_number(side: Side, nic: usize) -> usize {
    2 * nic + side as usize
}

impl Transport for SoftRoce {
    fn fabric(&self) -> Fabric {
        Fabric::Rdma
    }

    fn nic_set(&self, side: Side, nics: usize, arena: &Arc<Arena>) -> Option<Arc<NicSet>> {
        assert_in_guest();
        let devices = (0..nics).map(|nic| format!("rxe{}", device_number(side, nic))).collect();
        let (settings, own) =
            (verbs::VerbsSettings { devices, ..Default::default() }, arena.clone());
        let open = move |_, bounce_region| verbs::open(&settings, &own, bounce_region);
        Some(NicSet::with_opener(Some(Fabric::Rdma), arena, Box::new(open)))
    }
}

impl Cabled for SoftRoce {
    fn pull_cable(&self, side: Side, nic: usize) -> impl Sized {
        Change::pull_cable(device_number(side, nic))
    }
}

async fn next_line(lines: &mut Lines<BufReader<impl AsyncRead + Unpin>>) -> String {
    let line = tokio::time::timeout(TEST_TIMEOUT, lines.next_line()).await;
    line.expect("nothing is printed").unwrap().expect("the output has ended")
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_each_lanes_traffic_class_is_on_the_wire_in_both_directions() {
    const PACKETS: usize = 8;
    let link = Link::with(&SoftRoce, 1, |side, settings| {
        if side == Side::Dialer {
            settings.lanes = MARKED;
        }
    });
    // Channels are opened first, so that their probes are not taken for payloads.
    for lane in [Lane::Demand, Lane::Background] {
        link.read(lane, 0, 1).await.unwrap();
    }
    let mut capture = Command::new("tcpdump")
        .args(["-i", "sw0", "-Z", "root", "-s", "96", "-lntqv", "--immediate-mode"])
        .arg("udp port 4791 and greater 4096")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut notes = BufReader::new(capture.stderr.take().unwrap()).lines();
    while !next_line(&mut notes).await.contains("listening on") {}
    for lane in [Lane::Demand, Lane::Background] {
        link.read(lane, 0, PACKETS * 4096).await.unwrap();
        link.store(lane, 0, PACKETS * 4096).await.unwrap();
    }

    // Each packet is a line such as `IP (tos 0x68, ...`, and one such as `192.0.2.1.49152 > ...`.
    let mut packets = BufReader::new(capture.stdout.take().unwrap()).lines();
    let mut counts = BTreeMap::<String, usize>::new();
    while counts.len() < 4 || counts.values().any(|&count| count < PACKETS) {
        let (header, addresses) = (next_line(&mut packets).await, next_line(&mut packets).await);
        let class = header.split_once("tos ").unwrap().1.split_once(',').unwrap().0;
        let source = addresses.split_whitespace().next().unwrap().rsplit_once('.').unwrap().0;
        assert!(["0x20", "0x68"].contains(&class), "{header}");
        *counts.entry(format!("{source} {class}")).or_default() += 1;
    }
    let expected = ["192.0.2.1 0x20", "192.0.2.1 0x68", "192.0.2.2 0x20", "192.0.2.2 0x68"];
    assert_eq!(counts.keys().collect::<Vec<_>>(), expected);
}

#[tokio::test]
#[ignore = "needs tools/rxe-vm"]
async fn in_guest_a_process_killed_mid_transfer_fails_reads_and_holds_no_buffer() {
    const AS_LISTENER: &str = "TIERIO_TEST_LISTENER";
    if std::env::var_os(AS_LISTENER).is_some() {
        let node = NodeBuilder::new(&SoftRoce, Side::Listener, 1).start();
        eprintln!("{}", node.address());
        tokio::time::sleep(TEST_TIMEOUT).await;
        panic!("it was not killed");
    }
    let mut listener = Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "in_guest_a_process_killed_mid_transfer"])
        .env(AS_LISTENER, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let mut output = BufReader::new(listener.stderr.take().unwrap()).lines();
    let dialer = NodeBuilder::new(&SoftRoce, Side::Dialer, 1).start();
    let unused_bytes = dialer.arena.used_bytes();
    let peer = dialer.dial(next_line(&mut output).await.parse().unwrap(), 2);

    let readers = (0..3).map(async |start| {
        while service::read(&peer.connection_pool, &dialer.arena, Lane::Demand, start, MIB)
            .await
            .is_ok()
        {}
    });
    let kill = async {
        until("payloads arrive", || dialer.channel_bytes()[0] > 0).await;
        listener.kill().await.unwrap();
    };
    join(join_all(readers), kill).await;
    peer.connection_pool.until_down().await;
    assert_eq!(dialer.arena.used_bytes(), unused_bytes);

    // Both bounce slots are back, or the second of these would never arrive.
    let link = Link::between(dialer, NodeBuilder::new(&SoftRoce, Side::Listener, 1).start());
    link.listener.values.set_held(true);
    let reads = join_all((0..2).map(|start| link.read(Lane::Demand, start, 64 * KIB)));
    let release = async {
        until("both have arrived", || link.listener.values.reads_begun() == 2).await;
        link.listener.values.set_held(false);
    };
    join(reads, release).await.0.into_iter().for_each(Result::unwrap);
}
