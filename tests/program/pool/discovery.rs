//! Members that come from etcd or DNS.

use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{Cluster, Node};
use crate::kv::{KIB, fill, hits};
use crate::support::*;

const ETCD: &str = "etcd://127.0.0.1:2379/models";

fn start_etcd(cluster: &Cluster) -> Process {
    let mut etcd = Command::new("etcd");
    etcd.env_clear().env("PATH", "/usr/bin").env("ETCD_UNSUPPORTED_ARCH", "arm64");
    etcd.arg("--data-dir").arg(cluster[0].root.join("etcd"));
    Process::start(etcd.stdout(Stdio::null()).stderr(Stdio::null()))
}

#[test]
fn members_join_and_leave_through_etcd_and_serve_while_it_is_down() {
    let cluster = Cluster::on_loopback(4);
    let etcd = start_etcd(&cluster);
    let join = |node: &Node| node.start(&["--listen", &node.url(), "--pool", ETCD]);
    cluster[..2].iter().for_each(join);
    cluster[3].start(&["--pool", ETCD]);
    [0, 1, 3].iter().for_each(|&number| cluster[number].await_members(2));
    fill(&cluster[0].kv(), 0..100, KIB);
    let bytes = cluster.bucket.put("file", 100 * MIB);
    cluster[0].mount("s3://b", &[]);
    assert_holds(&cluster[0].mnt.join("file"), &bytes);

    join(&cluster[2]);
    cluster.iter().for_each(|node| node.await_members(3));
    assert_eq!(hits(&cluster[3].kv(), 0..100, KIB), 100);
    cluster[3].mount("s3://b", &[]);
    assert_holds(&cluster[3].mnt.join("file"), &bytes);
    assert!(cluster[3].stat("/mounts/0/origin/fetched_bytes") <= 4 * MIB);

    drop(etcd);
    eventually("the outage shows", || cluster[3].run(&["stats"]).contains("FAILING"));
    cluster[3].restart();
    cluster[3].await_members(3);
    fill(&cluster[1].kv(), 100..200, KIB);
    assert_eq!(hits(&cluster[3].kv(), 0..200, KIB), 200);

    let _etcd = start_etcd(&cluster);
    let is_current = |node: &Node| node.json("stats")["pool"]["discovery_error"].is_null();
    eventually("etcd is back", || cluster.iter().all(is_current));
    cluster[2].signal_node(Signal::TERM);
    eventually("it has left", || cluster[3].members().len() == 2);
}

#[test]
fn a_name_gives_the_members() {
    let cluster = Cluster::on_loopback(3);
    cluster[0].start(&["--listen", &cluster[0].url()]);
    for user in &cluster[1..] {
        user.start(&["--pool", &cluster[0].url().replace("tcp://127.0.0.1", "dns://localhost")]);
    }
    fill(&cluster[1].kv(), 0..10, KIB);
    assert_eq!(hits(&cluster[2].kv(), 0..10, KIB), 10);
}

#[test]
fn a_copied_cache_directory_is_not_taken_for_its_original() {
    let cluster = Cluster::on_loopback(3);
    for server in &cluster[..2] {
        write(&server.cache.join("node-id"), b"0123456789abcdef 1\n");
        server.start(&["--listen", &server.url()]);
    }
    fill(&cluster.start_user(2, 0..2, &[]).kv(), 0..50, KIB);
    cluster[2].await_logged("delete the file node-id");
}
