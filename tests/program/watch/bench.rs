use serde_json::Value;

use crate::pool::cluster::Cluster;
use crate::support::disk::Disk;
use crate::support::*;

#[test]
fn the_disk_and_the_pool_are_measured_and_left_empty() {
    let cluster = Cluster::on_loopback(2);
    cluster.start_members(0..2, &["--memory", "64M", "--disk", "192M"]);
    let text = cluster[0].run(&["bench", "--size", "64M", "--json"]);
    let report: Value = serde_json::from_str(&text).unwrap();
    let rows = report["measurements"].as_array().unwrap();
    let names = rows
        .iter()
        .map(|row| format!("{} {} {}", row["tier"], row["operation"], row["call_bytes"]));
    assert_eq!(
        Vec::from_iter(names).join(", ").replace('"', ""),
        "disk write 1048576, disk read 1048576, disk read 4096, pool put 1048576, pool get 1048576, pool get 4096"
    );
    assert!(rows.iter().all(|row| row["bytes_per_second"].as_u64() > Some(0)));
    for moved in ["/pool/received_bytes", "/pool/sent_bytes"] {
        assert!(
            cluster.iter().map(|node| node.stat(moved)).sum::<usize>() / MIB / 8 == 4,
            "a 16th of the pool"
        );
    }
    assert!(cluster.iter().all(|node| node.stat("/kv/keys") == 0));
}

#[test]
fn it_needs_no_node_and_does_not_fill_the_disk() {
    let mut world = World::new();
    let _disk = Disk::for_cache(&mut world, 128 * MIB);
    world.refused(&["bench"], &["half", "--size"]);
    world.refused(&["bench", "--size", "1K"], &["at least 32M"]);
    let text = world.run(&["bench", "--size", "32M"]);
    assert!(text.contains("by io_uring and O_DIRECT") && text.contains("pool    none"), "{text}");
    assert!(!world.cache.exists() || names_in(&world.cache).is_empty());
}
