//! Tenants of one name on several members.

use std::sync::atomic::{AtomicBool, Ordering};

use super::*;
use crate::pool::Cluster;

#[test]
fn tenants_of_one_name_share_their_values_and_nobody_else_has_them() {
    let cluster = Cluster::on_loopback(3);
    cluster.start_members(0..3, &["--disk", "512M"]);
    let [first, second] = [0, 1].map(|number| add(&cluster[number], "a", &["--disk", "200M"]));
    let other = add(&cluster[1], "b", &[]);
    fill(&first, 0..150, MIB);
    fill(&first.clone().immutable(), 150..200, 100);
    first.flush().unwrap();
    assert_eq!([hits(&second, 0..150, MIB), hits(&other, 0..150, MIB)], [150, 0]);
    (0..4).for_each(|_| assert_eq!(hits(&second.clone().immutable(), 150..200, 100), 50));
    assert_eq!((hits(&cluster[2].kv(), 0..150, MIB), second.list("").unwrap().len()), (0, 200));
    assert_eq!(connect(&cluster[1], "a").unwrap().namespaces().unwrap()[0].name, "model");
    assert!(crate::kv::connect(&cluster[2]).namespaces().unwrap().is_empty());
    // Only the member without the tenant keeps its values in the node's own memory.
    eventually("the reads are over", || cluster[1].stat("/kv/memory_bytes") == 0);
    assert!(cluster[2].stat("/kv/memory_bytes") > 0);

    let third = add(&cluster[2], "a", &[]);
    second.delete_many(&keys(0..50)).unwrap();
    assert_eq!([&first, &third].map(|kv| hits(kv, 0..150, MIB)), [100; 2]);
    third.clear().unwrap();
    assert_eq!(hits(&first, 0..150, MIB), 0);
}

#[test]
fn what_a_tenant_scribbles_breaks_no_connection() {
    let cluster = Cluster::on_loopback(2);
    cluster.start_members(0..2, &[]);
    let [writer, reader] = [0, 1].map(|number| add(&cluster[number], "a", &[]));
    let clients =
        [0, 1].map(|number| Stepper::connect_as_tenant(&socket_of(&cluster[number], "a")));
    let is_done = AtomicBool::new(false);
    let lengths = std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..=255).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)).for_each(|byte| {
                clients.iter().for_each(|client| client.scribble(&[client.whole], byte));
            });
        });
        let put = writer.put_many(&keys(0..60), &vec![vec![0; MIB]; 60], &Default::default());
        let got = put.and_then(|_| reader.get_many_into(&keys(0..60), &mut vec![vec![0; MIB]; 60]));
        is_done.store(true, Ordering::Relaxed);
        got.unwrap()
    });
    assert_eq!(lengths, [Some(MIB); 60]);
    assert!(cluster.iter().all(|node| node.stat("/pool/damage_found") == 0));
}
