//! Making lost copies again, and moving values to where they belong.

use rustix::process::Signal;

use super::{Cluster, Node};
use crate::kv::{KIB, fill, hits, keys};
use crate::support::device::Loop;
use crate::support::*;

const KEYS: usize = 600;
const LEN: usize = 4 * KIB;
const AT_ONCE: [&str; 4] = ["--replicas", "2", "--repair-after", "0"];

fn fill_and_flush(node: &Node) {
    let kv = node.kv();
    fill(&kv, 0..KEYS, LEN);
    kv.flush().unwrap();
}

fn sum(nodes: &[Node], pointer: &str) -> usize {
    nodes.iter().map(|node| node.stat(pointer)).sum()
}

#[track_caller]
fn await_copies(nodes: &[Node], copies: usize) {
    eventually(&format!("there are {copies} copies, and repair has ended"), || {
        sum(nodes, "/kv/keys") == copies && sum(nodes, "/pool/under_replicated_values") == 0
    });
}

#[test]
fn ten_members_are_killed_one_after_another_and_no_flushed_value_is_lost() {
    let cluster = Cluster::on_loopback(12);
    cluster.start_members(0..12, &[&AT_ONCE[..], &["--memory", "32M"]].concat());
    fill_and_flush(&cluster[11]);
    for left in (2..12).rev() {
        cluster[left].kill();
        await_copies(&cluster[..left], 2 * KEYS);
        let kv = if left >= 6 { cluster[0].kv() } else { cluster[0].kv().immutable() };
        assert_eq!(hits(&kv, 0..KEYS, LEN), KEYS, "with {left} members");
    }
    // Other clients miss until the dead are off the list, since those might only be cut off.
    assert_eq!(hits(&cluster[0].kv(), 0..KEYS, LEN), 0);
    cluster[..2].iter().for_each(|node| node.signal_node(Signal::TERM));
    cluster.start_members(0..2, &AT_ONCE);
    assert_eq!(hits(&cluster[0].kv(), 0..KEYS, LEN), KEYS);
}

#[test]
fn a_member_that_goes_silent_is_noticed_without_any_client() {
    let cluster = Cluster::on_bridge(3).impatient();
    cluster.start_members(0..3, &AT_ONCE);
    fill_and_flush(&cluster[0]);
    cluster[2].cut_off();
    await_copies(&cluster[..2], 2 * KEYS);
    cluster[2].reconnect();
    await_copies(&cluster, 2 * KEYS);
}

#[test]
fn a_new_member_takes_its_share_in_the_background_lane() {
    let cluster = Cluster::on_loopback(3);
    let list = cluster.list(0..3);
    let join =
        |node: &Node| node.start(&["--listen", &node.url(), "--pool", &list, "--disk", "1G"]);
    cluster[..2].iter().for_each(join);
    cluster[..2].iter().for_each(|node| node.await_members(2));
    fill_and_flush(&cluster[0]);

    join(&cluster[2]);
    eventually("it has begun", || cluster[2].stat("/kv/keys") > 0);
    await_copies(&cluster, KEYS);
    let taken = cluster[2].stat("/kv/keys");
    assert!((150..250).contains(&taken), "{taken}");
    assert_eq!(cluster[2].stat("/pool/background_received_bytes"), taken * LEN);
    assert_eq!(sum(&cluster, "/kv/memory_hits") + sum(&cluster, "/kv/disk_hits"), 0);
    // The old holders gave theirs up only once it had flushed them.
    cluster[2].restart();
    cluster[0].await_members(3);
    assert_eq!(hits(&cluster[0].kv(), 0..KEYS, LEN), KEYS);
}

#[test]
fn a_member_that_is_back_in_time_costs_no_copying_and_shows_meanwhile() {
    let cluster = Cluster::on_loopback(3);
    cluster.start_members(0..3, &["--replicas", "2", "--repair-after", "1h"]);
    fill_and_flush(&cluster[0]);
    await_copies(&cluster, 2 * KEYS);
    let (held, sent) = (cluster[2].stat("/kv/keys"), sum(&cluster[..2], "/pool/sent_bytes"));
    cluster[2].signal_node(Signal::TERM);
    eventually("its values show", || sum(&cluster[..2], "/pool/under_replicated_values") == held);
    assert!(cluster[0].run(&["stats"]).contains("UNDER-REPLICATED: "));
    cluster[2].restart();
    await_copies(&cluster, 2 * KEYS);
    assert_eq!(sum(&cluster, "/pool/sent_bytes"), sent);
}

#[test]
fn a_member_whose_device_is_lost_is_given_its_values_again() {
    let cluster = Cluster::on_loopback(2);
    let [lost, other] = ["a", "b"].map(|name| Loop::new(&cluster[0], name, 100 * MIB));
    let list = cluster.list(0..2);
    for (node, own) in cluster.iter().zip([&["--disk", "0", "--device", &lost.path][..], &[]]) {
        node.start(&[&["--listen", &node.url(), "--pool", &list], &AT_ONCE[..], own].concat());
    }
    cluster.iter().for_each(|node| node.await_members(2));
    fill_and_flush(&cluster[1]);
    // So that it has them on that device alone.
    cluster[0].restart();
    cluster[0].run(&["device", "add", &other.path]);
    await_copies(&cluster, 2 * KEYS);
    lost.unplug();
    eventually("they are sent again", || cluster[0].stat("/pool/received_bytes") == KEYS * LEN);
    await_copies(&cluster, 2 * KEYS);
}

#[test]
fn pins_pass_to_the_copies_that_repair_makes() {
    let cluster = super::pool(&AT_ONCE);
    fill_and_flush(&cluster[0]);
    let kv = cluster[0].kv();
    for _ in 0..2 {
        assert_eq!(kv.pin_many(&keys(0..100)).unwrap(), [true; 100]);
    }
    let await_pins = |count| {
        eventually(&format!("both have {count} pins"), || {
            cluster[..2].iter().all(|node| node.stat("/kv/pinned_keys") == count)
        });
    };
    cluster[2].kill();
    await_pins(100);
    kv.unpin_many(&keys(0..100)).unwrap();
    await_pins(100);
    kv.unpin_many(&keys(0..60)).unwrap();
    assert_eq!(sum(&cluster[..2], "/kv/pinned_keys"), 80);
    drop(kv);
    await_pins(0);
}

#[test]
fn a_drained_member_can_be_stopped_without_a_loss_though_it_had_the_only_copies() {
    let cluster = super::pool(&[]);
    fill_and_flush(&cluster[3]);
    cluster[3].refused(&["pool", "drain"], &["not a member"]);
    for (left, member) in [(2, &cluster[2]), (1, &cluster[1])] {
        fill(&cluster[0].kv(), 0..KEYS, LEN);
        assert!(member.run(&["pool", "drain"]).contains("can be stopped"));
        assert!(member.stat("/kv/keys") == 0 && member.run(&["stats"]).contains("DRAINING"));
        fill(&member.kv(), KEYS..2 * KEYS, LEN);
        assert_eq!((member.stat("/kv/keys"), sum(&cluster[..left], "/kv/keys")), (0, 2 * KEYS));
        member.kill();
        cluster[0].kv().flush().unwrap();
        assert_eq!(hits(&cluster[0].kv().immutable(), 0..2 * KEYS, LEN), 2 * KEYS);
    }
    cluster[0].await_members(1);
    cluster[0].refused(&["pool", "drain"], &["no other member"]);
}

#[test]
fn a_drain_says_what_the_others_have_no_room_for() {
    let cluster = Cluster::on_loopback(2);
    let list = cluster.list(0..2);
    let join = |node: &Node, memory| {
        node.start(&["--listen", &node.url(), "--pool", &list, "--disk", "0", "--memory", memory]);
    };
    join(&cluster[0], "128M");
    fill(&cluster[0].kv().immutable(), 0..1, 40 * MIB);
    join(&cluster[1], "32M");
    cluster[0].await_members(2);
    cluster[0].refused(&["pool", "drain"], &["not taken 1 of its values", "room"]);
    assert_eq!(hits(&cluster[0].kv(), 0..1, 40 * MIB), 1);
}
