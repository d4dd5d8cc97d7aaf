//! Namespaces whose keys always stand for the same bytes.

use std::time::Duration;

use super::{Cluster, pool};
use crate::kv::{KIB, fill, hits, keys};
use crate::support::*;

#[test]
fn a_hit_on_the_node_itself_asks_no_other() {
    let mut cluster = Cluster::on_loopback(2);
    cluster.nodes.iter_mut().for_each(|node| node.world.set("TIERIO_POOL_TIMEOUT", "10m"));
    cluster.start_members(0..2, &["--replicas", "2"]);
    let kv = cluster[0].kv().immutable();
    fill(&kv, 0..50, KIB);
    assert_eq!(hits(&kv, 0..50, KIB), 50);
    // Any call to it would now outlast the client's patience.
    cluster[1].freeze();
    assert_eq!((hits(&kv, 0..50, KIB), kv.longest_prefix(&keys(0..50)).unwrap()), (50, 50));
}

#[test]
fn a_node_that_was_paused_catches_up_before_it_reads_its_own_copies() {
    let cluster = Cluster::on_loopback(3).impatient();
    cluster.start_members(0..3, &["--replicas", "3"]);
    let reader = cluster[1].kv().immutable();
    fill(&reader, 0..20, KIB);
    assert_eq!(hits(&reader, 0..20, KIB), 20);
    cluster[1].freeze();
    cluster[0].kv().delete_many(&keys(0..20)).unwrap();
    cluster[1].thaw();
    assert_eq!(hits(&reader, 0..20, KIB), 0);
}

#[test]
fn a_value_that_is_read_often_is_kept_where_it_is_read() {
    let cluster = pool(&[]);
    fill(&cluster[0].kv().immutable(), 0..20, 64 * KIB);
    let (reader, node) = (cluster[3].kv().immutable(), &cluster[3]);
    for (read, kept) in [0, 0, 20, 20, 20].into_iter().enumerate() {
        assert_eq!((hits(&reader, 0..20, 64 * KIB), node.stat("/kv/keys")), (20, kept), "{read}");
    }
    assert_eq!(node.stat("/pool/kv_hits"), 60);

    fill(&cluster[0].kv().immutable(), 20..21, MIB);
    let mut buffer = tierio_sdk::SharedBuffer::allocate(MIB).unwrap();
    for _ in 0..3 {
        let lengths = reader.get_direct_into(&["key-20"], None, &mut [&mut buffer[..]]);
        assert_eq!(lengths.unwrap(), [Some(MIB)]);
    }
    eventually("direct reads count too", || node.stat("/kv/keys") == 21);

    // Without the promise, values are read where they lie, however often.
    fill(&cluster[0].kv(), 100..120, KIB);
    (0..5).for_each(|_| assert_eq!(hits(&node.kv(), 100..120, KIB), 20));
    assert_eq!(node.stat("/kv/keys"), 21);
}

#[test]
fn deletes_replaces_and_expiry_reach_the_copies_of_nodes_that_are_not_members() {
    let cluster = Cluster::on_loopback(5);
    cluster.start_members(0..3, &[]);
    let [reader, writer] = [3, 4].map(|number| cluster.start_user(number, 0..3, &[]).kv());
    let reader = reader.immutable();
    fill(&reader, 0..60, KIB);
    assert_eq!(hits(&reader, 0..60, KIB), 60);
    for number in 0..30 {
        // Neither of these clients says that the namespace is immutable.
        let other = if number % 2 == 0 { writer.clone() } else { cluster[0].kv() };
        other.delete(format!("key-{number}")).unwrap();
        assert_eq!(hits(&reader, number..number + 1, KIB), 0);
        fill(&other, number + 30..number + 31, 2 * KIB);
        assert_eq!(hits(&reader, number + 30..number + 31, 2 * KIB), 1);
    }

    let brief = crate::kv::options(|options| options.ttl = Some(Duration::from_secs(1)));
    writer.put_many(&["brief"], &[b"value"], &brief).unwrap();
    eventually("it expires, though it is read often", || reader.get("brief").unwrap().is_none());

    fill(&reader, 100..110, KIB);
    reader.flush().unwrap();
    cluster[3].kill();
    writer.delete_many(&keys(100..105)).unwrap();
    cluster[3].restart();
    assert_eq!(hits(&reader, 100..110, KIB), 5);
}
