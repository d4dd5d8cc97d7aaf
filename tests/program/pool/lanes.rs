//! Which traffic takes which lane, and falling back to TCP.

use super::Cluster;
use crate::kv::{fill, hits};
use crate::support::*;

#[test]
fn stores_and_prefetch_take_the_background_lane_and_the_values_in_force_are_shown() {
    let cluster = Cluster::on_loopback(3);
    let bytes = cluster.bucket.put("file", 32 * MIB);
    cluster[0].start(&["--listen", &cluster[0].url()]);
    let lanes =
        ["--ib-sl", "3", "--ib-tc", "104", "--ib-background-tc", "32", "--background-rate", "1G"];
    let [writer, reader] = [1, 2].map(|number| cluster.start_user(number, 0..1, &lanes));
    let marks = "demand SL 3, TC 104; background SL 3, TC 32";
    writer.await_logged(marks);
    assert!(writer.run(&["stats"]).contains(marks));

    fill(&writer.kv(), 0..8, MIB);
    assert_eq!(writer.stat("/pool/background_sent_bytes"), 8 * MIB);
    assert_eq!(hits(&reader.kv(), 0..8, MIB), 8);
    assert_eq!(
        [reader.stat("/pool/received_bytes"), reader.stat("/pool/background_received_bytes")],
        [8 * MIB, 0]
    );

    for user in [writer, reader] {
        user.mount("s3://b", &[]);
        user.run(&["warm", "mnt/file"]);
        eventually("the server has it", || cluster[0].complete() == ["file"]);
    }
    assert!(reader.stat("/pool/background_received_bytes") >= 16 * MIB);
    assert_holds(&reader.mnt.join("file"), &bytes);
}

#[test]
fn a_reader_is_not_held_to_the_rate_of_the_background_lane() {
    let cluster = Cluster::on_loopback(2);
    let bytes = cluster.bucket.put("file", 64 * MIB);
    cluster[0].start(&["--listen", &cluster[0].url()]);
    cluster[0].mount("s3://b", &[]);
    cluster[0].run(&["warm", "mnt/file"]);
    let user = cluster.start_user(1, 0..1, &["--background-rate", "1M"]);
    user.mount("s3://b", &[]);
    assert_holds(&user.mnt.join("file"), &bytes);
    assert_eq!(user.stat("/mounts/0/origin/fetched_bytes"), 0);
    assert!(user.stat("/pool/background_received_bytes") < 32 * MIB);
}

#[test]
fn without_an_rdma_device_nodes_fall_back_to_tcp_and_say_so() {
    let cluster = Cluster::on_loopback(2);
    let url = format!("rdma://{}", cluster[0].socket);
    cluster[0].start(&["--listen", &url, "--ib-devices", "absent_0"]);
    cluster[1].start(&["--pool", &url, "--ib-devices", "absent_0"]);
    fill(&cluster[0].kv(), 0..4, MIB);
    assert_eq!(hits(&cluster[1].kv(), 0..4, MIB), 4);
    for node in cluster.iter() {
        node.await_logged("falling back to TCP");
    }
    assert!(cluster[1].run(&["stats"]).contains("FALLING BACK to tcp: "));
}
