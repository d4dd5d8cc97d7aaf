//! Members that are killed, frozen or cut off. How long that delays a read is for the benchmark.

use std::time::Duration;

use super::blocks::load;
use super::{Cluster, Node};
use crate::kv::{KIB, fill, hits, keys};
use crate::support::disk::Disk;
use crate::support::*;

#[derive(Clone, Copy)]
enum Mishap {
    Kill,
    Freeze,
    CutOff,
}

impl Mishap {
    fn strike(self, node: &Node) {
        match self {
            Self::Kill => node.kill(),
            Self::Freeze => node.freeze(),
            Self::CutOff => node.cut_off(),
        }
    }

    fn mend(self, node: &Node) {
        match self {
            Self::Kill => node.restart(),
            Self::Freeze => node.thaw(),
            Self::CutOff => node.reconnect(),
        }
    }
}

fn fails_no_read(mishap: Mishap) {
    let cluster = Cluster::on_bridge(3).impatient();
    let model = cluster.bucket.put_shards(3, 48 * MIB);
    cluster.bucket.server.always(Fault::Delay(Duration::from_millis(300)));
    cluster.start_members(0..3, &[]);
    cluster.iter().for_each(|node| node.mount("s3://b", &["--connections", "2"]));
    // So that it holds leases too.
    let warm = &mut cluster[2].tierio(&["warm", "mnt"]);
    let _warming = Process::start(
        warm.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()),
    );
    load(&cluster[..2], &model, || {
        eventually("the load is under way", || cluster.bucket.server.sent_bytes() > 24 * MIB);
        mishap.strike(&cluster[2]);
    });
    for node in &cluster[..2] {
        assert_eq!(node.stat("/mounts/0/failed_reads"), 0);
        node.await_members(2);
        assert!(node.run(&["stats"]).contains("DOWN: "));
    }
    mishap.mend(&cluster[2]);
    cluster.iter().for_each(|node| node.await_members(3));
}

/// Also for those that are put while the member is failing.
fn loses_no_flushed_value(mishap: Mishap) {
    let cluster = Cluster::on_bridge(3).impatient();
    cluster.start_members(0..3, &["--replicas", "2"]);
    let [writer, reader] = [0, 1].map(|number| cluster[number].kv());
    fill(&cluster[2].kv(), 0..100, 100 * KIB);
    cluster[2].kv().flush().unwrap();
    fill(&writer, 100..200, 100 * KIB);

    mishap.strike(&cluster[2]);
    fill(&writer, 200..300, 100 * KIB);
    writer.flush().unwrap();
    assert_eq!(hits(&reader, 0..300, 100 * KIB), 300);

    mishap.mend(&cluster[2]);
    cluster.iter().for_each(|node| node.await_members(3));
    cluster[0].kill();
    // Those in between had lost a copy before they were flushed.
    assert!(
        [0..100, 200..300].into_iter().all(|some| hits(&cluster[2].kv(), some, 100 * KIB) == 100)
    );
}

fn brings_back_nothing_old(mishap: Mishap) {
    let cluster = Cluster::on_bridge(3).impatient();
    cluster.start_members(0..3, &[]);
    let kv = cluster[0].kv();
    fill(&kv, 0..200, KIB);
    kv.flush().unwrap();
    assert!(cluster[2].stat("/kv/keys") > 20);

    mishap.strike(&cluster[2]);
    kv.delete_many(&keys(0..100)).unwrap();
    fill(&kv, 100..200, 2 * KIB);
    assert!(cluster[0].stat("/pool/owed_changes") > 0);
    cluster[0].await_members(2);
    mishap.mend(&cluster[2]);
    cluster.iter().for_each(|node| node.await_members(3));
    for node in cluster.iter().rev() {
        assert_eq!((hits(&node.kv(), 0..100, KIB), hits(&node.kv(), 100..200, 2 * KIB)), (0, 100));
    }
    eventually("it has been told", || cluster[0].stat("/pool/owed_changes") == 0);
    let kv = &cluster[2].json("stats")["kv"];
    assert_eq!(kv["value_bytes"], kv["keys"].as_u64().unwrap() * 2 * KIB as u64);
}

macro_rules! for_each_mishap {
    ($($test:ident),*) => {
        $(mod $test {
            use super::Mishap;

            #[test]
            fn a_kill() {
                super::$test(Mishap::Kill);
            }

            #[test]
            fn a_freeze() {
                super::$test(Mishap::Freeze);
            }

            #[test]
            fn a_cut() {
                super::$test(Mishap::CutOff);
            }
        })*
    };
}

for_each_mishap!(fails_no_read, loses_no_flushed_value, brings_back_nothing_old);

/// Three servers have 100 keys from their user, and then the second is killed.
fn filled_with_a_server_down() -> (Cluster, tierio_sdk::Kv) {
    let cluster = Cluster::on_loopback(4);
    cluster[..3].iter().for_each(|server| server.start(&["--listen", &server.url()]));
    let kv = cluster.start_user(3, 0..3, &[]).kv();
    fill(&kv, 0..100, KIB);
    kv.flush().unwrap();
    cluster[1].kill();
    (cluster, kv)
}

#[test]
fn a_member_is_told_what_it_missed_even_if_the_others_forget() {
    let (cluster, kv) = filled_with_a_server_down();
    kv.delete_many(&keys(0..100)).unwrap();
    [0, 2, 1].iter().for_each(|&number| cluster[number].restart());
    eventually("it has dropped them", || cluster[1].stat("/kv/keys") == 0);
}

#[test]
fn a_member_that_was_down_when_the_writer_started_is_told_too() {
    let (cluster, kv) = filled_with_a_server_down();
    cluster[3].restart();
    kv.delete_many(&keys(0..100)).unwrap();
    cluster[1].restart();
    eventually("it has dropped them", || cluster[1].stat("/kv/keys") == 0);
    eventually("nothing is owed", || cluster[3].stat("/pool/owed_changes") == 0);
}

#[test]
fn a_member_that_never_answers_does_not_vouch_for_a_writers_old_copy() {
    let cluster = Cluster::on_loopback(5);
    cluster[..2].iter().for_each(|server| server.start(&["--listen", &server.url()]));
    for user in &cluster[3..] {
        user.start(&["--pool", &cluster.list(0..3)]);
        user.await_members(2);
    }
    fill(&cluster[3].kv(), 0..16, KIB);
    cluster[4].kv().delete_many(&keys(0..16)).unwrap();
    cluster[..2].iter().for_each(Node::restart);
    cluster[3].await_members(2);
    assert_eq!(hits(&cluster[3].kv(), 0..16, KIB), 0);
}

#[test]
fn what_a_member_stores_while_it_runs_without_its_pool_is_not_undone() {
    let cluster = Cluster::on_loopback(3);
    cluster.start_members(0..3, &[]);
    fill(&cluster[0].kv(), 0..20, KIB);
    cluster[0].signal_node(rustix::process::Signal::TERM);
    cluster[0].start(&[]);
    fill(&cluster[0].kv(), 0..20, 2 * KIB);
    cluster[0].await_logged("has been in a pool");
    cluster[0].signal_node(rustix::process::Signal::TERM);
    cluster[0].start(&["--listen", &cluster[0].url(), "--pool", &cluster.list(0..3)]);
    assert_eq!(hits(&cluster[0].kv(), 0..20, 2 * KIB), 20);
    let has_new = |key: &String| cluster[1].kv().lengths(&[key]).unwrap() == [Some(2 * KIB)];
    eventually("the others have it", || keys(0..20).iter().all(has_new));
}

#[test]
fn immutable_values_that_a_node_stores_while_it_is_cut_off_reach_the_pool_afterwards() {
    let cluster = Cluster::on_bridge(4).impatient();
    let bytes = cluster.bucket.put("file", 3 * MIB);
    cluster.start_members(0..4, &["--replicas", "2"]);
    cluster[0].cut_off();
    fill(&cluster[0].kv().immutable(), 0..100, KIB);
    cluster[0].kv().flush().unwrap();
    cluster[0].mount("s3://b", &[]);
    assert_holds(&cluster[0].mnt.join("file"), &bytes);
    cluster[0].restart();
    assert_eq!(hits(&cluster[0].kv().immutable(), 0..100, KIB), 100);

    cluster[0].reconnect();
    eventually("the others have it", || hits(&cluster[1].kv(), 0..100, KIB) == 100);
    eventually("nothing is owed", || cluster[0].stat("/pool/owed_changes") == 0);
}

#[test]
fn a_flush_says_once_that_the_only_copies_may_be_lost() {
    let cluster = Cluster::on_loopback(2);
    cluster[0].start(&["--listen", &cluster[0].url()]);
    let kv = cluster.start_user(1, 0..1, &[]).kv();
    let error = std::iter::repeat_with(|| {
        fill(&kv, 0..10, KIB);
        cluster[0].restart();
        cluster[1].await_members(1);
        kv.flush().err()
    });
    // The node's own flush, every few seconds, may get there first.
    let error = error.take(3).flatten().next().unwrap().to_string();
    assert!(error.contains("may be lost") && error.contains("restarted"), "{error}");
    kv.flush().unwrap();
}

#[test]
fn the_journal_is_saved_as_soon_as_a_full_file_system_has_room_again() {
    let mut cluster = Cluster::on_loopback(1);
    let _disk = Disk::for_cache(&mut cluster.nodes[0].world, 64 * MIB);
    cluster.start_members(0..1, &["--disk", "0"]);
    let (kv, ballast) = (cluster[0].kv(), cluster[0].cache.with_file_name("ballast"));
    fill(&kv, 0..4001, 10);
    for (first, is_flush) in [(0, true), (2000, false)] {
        let file = std::fs::File::create(&ballast).unwrap();
        let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, 64 << 20);
        let error = kv.delete_many(&keys(first..first + 2000)).unwrap_err().to_string();
        assert!(error.contains("No space left"), "{error}");
        std::fs::remove_file(&ballast).unwrap();
        match is_flush {
            true => kv.flush().unwrap(),
            false => assert_eq!(kv.delete_many(&keys(4000..4001)).unwrap(), [true]),
        }
    }
}
