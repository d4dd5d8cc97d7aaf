//! What happens in a pool, by its seed.

use std::collections::BTreeSet;
use std::time::Duration;

use tierio_types::version::KvVersion;

use super::attrition::Attrition;
use super::node::weight_of;
use super::pool::{Checked, Pool};
use super::promises::MENDS_WITHIN;
use super::store::{fingerprint_of, is_immutable};
use super::storm::Storm;
use crate::Slot;
use crate::placement::ranked;

pub const SECOND: Duration = Duration::from_secs(1);

pub fn changes_under_faults(seed: u64) {
    Storm::new(seed, |random| random.usize(1..=6)).run(80);
}

pub fn digest_of(seed: u64) -> (u64, u64, u64) {
    let pool = Storm::new(seed, |_| 4).run(80);
    let (steps, hits) = (pool.world.executor.step_count(), pool.world.promises.lock().hits);
    (steps, hits, pool.world.wires.lock().head_bytes)
}

pub fn losses_with_time_to_repair(seed: u64) {
    let mut pool = Pool::new(seed, usize::try_from(seed % 3).unwrap() + 1);
    pool.world.wires.lock().late_one_in = [0, 100][pool.random.usize(..2)];
    let count = pool.replicas + pool.random.usize(1..5);
    Attrition::new(pool, count).run(6);
}

pub fn among_many(seed: u64, members: usize) {
    // Each change of members has every node call every other.
    let faults = (300 / members).max(1);
    Attrition::new(Pool::new(seed, 2), members).run(faults);
    let mut storm = Storm::new(seed, |_| members);
    if members > 100 {
        storm.strike_one_node_at_a_time();
    }
    // At the small pools' rate, some link would be failing all the time.
    storm.pool.world.wires.lock().lost_one_in = 100 * u32::try_from(members * members).unwrap();
    storm.run(15 * faults);
}

/// The first nodes are the members, and two more only use them.
fn settled(seed: u64, replicas: usize, members: usize) -> Pool {
    let (mut pool, list) = (Pool::new(seed, replicas), BTreeSet::from_iter(0..members));
    for number in 0..members + 2 {
        pool.set_list(number, &list);
        pool.start(number, false);
    }
    pool.run_for(MENDS_WITHIN);
    pool
}

fn put(pool: &Pool, number: usize, slot: Slot) -> Option<KvVersion> {
    pool.wait_for(number, |client| async move { Checked(client).write(&[slot], true).await.pop() })
}

fn get(pool: &Pool, number: usize, slot: Slot) -> Option<KvVersion> {
    pool.wait_for(number, |client| async move { Checked(client).get(slot, false).await })
}

fn flush(pool: &Pool, number: usize) -> bool {
    pool.wait_for(number, |client| async move { client.flush().await })
}

/// The first writer still has the old value when the members evict the new one.
pub fn a_writer_that_dies_in_a_replace(seed: u64) {
    let (mut pool, [first, second]) = (settled(seed, 1, 3), [3, 4]);
    put(&pool, first, 0);
    pool.spawn(second, |client| async move { drop(client.write(&[0], true).await) });
    pool.run_for(pool.world.micros(0..3000));
    let (writer, comes_back) = (pool.world.node(second).unwrap(), seed.is_multiple_of(2));
    pool.disks[&second].lock().copies = writer.host().values.lock().copies.clone();
    pool.crash(second, false);
    if comes_back {
        pool.start(second, false);
    }
    let seen = get(&pool, if comes_back { second } else { 0 }, 0);
    assert!(seen.is_some(), "a read has found neither value");
    for member in 0..3 {
        pool.world.node(member).unwrap().host().values.lock().set(0, None);
    }
    let later = get(&pool, first, 0);
    assert!(later.is_none() || later >= seen, "{later:?} was read after {seen:?}");
}

pub fn a_device_lost_under_two_writers(seed: u64) {
    let (pool, writers) = (settled(seed, 1, 1), [1, 2]);
    assert!(writers.iter().zip(0..).all(|(&writer, slot)| put(&pool, writer, slot).is_some()));
    let member = pool.world.node(0).unwrap();
    member.host().values.lock().copies.clear();
    member.note_loss();
    // The nodes' own flushes in the meantime must leave the report for their clients.
    pool.run_for(12 * SECOND);
    for writer in writers {
        assert_eq!([flush(&pool, writer), flush(&pool, writer)], [false, true]);
        assert!(put(&pool, writer, 0).is_some() && flush(&pool, writer));
    }
}

pub fn one_member_down(seed: u64) {
    let members = 2 + usize::try_from(seed % 8).unwrap();
    let (mut pool, all) = (settled(seed, 1, members), Vec::from_iter(0..members));
    let versions = Vec::from_iter((0..12).map(|slot| put(&pool, members, slot)));
    let (dead, is_power_cut) = (pool.random.usize(..members), pool.random.bool());
    pool.crash(dead, is_power_cut);
    for (slot, version) in (0..).zip(versions) {
        let running = pool.running();
        let [reader, writer] = [(); 2].map(|()| running[pool.random.usize(..running.len())]);
        if !pool.replicas_among(&all, slot).contains(&dead) {
            assert_eq!(get(&pool, reader, slot), version, "key {slot}");
        }
        // One of two members is no majority.
        let version = put(&pool, writer, slot);
        assert_eq!(version.is_some(), members > 2 || is_immutable(slot), "key {slot}");
        assert!(version.is_none() || get(&pool, reader, slot).is_some(), "key {slot}");
    }
}

/// The reader asks other members than the writer tells, and has just heard from half of them.
pub fn a_reader_that_cannot_reach_the_quorum(seed: u64) {
    let mut pool = settled(seed, 1, 9);
    let weights = Vec::from_iter((0..9).map(weight_of));
    let quorum = BTreeSet::from_iter(ranked(&weights, fingerprint_of(0), 2));
    let mut others = Vec::from_iter((0..9).filter(|member| !quorum.contains(member)));
    pool.random.shuffle(&mut others);
    let [reader, writer] = [others[0], others[1]];
    put(&pool, writer, 0);
    pool.wait_for(reader, |client| async move { client.get(0, true).await });
    pool.cut([[reader].into(), quorum], 20 * SECOND);
    assert!(get(&pool, reader, 0).is_some());
    pool.run_for(MENDS_WITHIN);
    assert!(get(&pool, reader, 0).is_some());
    pool.wait_for(writer, |client| async move { Checked(client).write(&[0], false).await });
    assert_eq!(get(&pool, reader, 0), None);
}

/// The reader has just heard from half of the members, and the writer can reach neither it nor, on
/// even seeds, the members that it asks. On odd ones it asks others than the writer would.
pub fn a_reader_that_the_writer_cannot_reach(seed: u64) {
    let (pool, reader) = (settled(seed, 1, 9), 9);
    let weights = Vec::from_iter((0..9).map(weight_of));
    let quorum = BTreeSet::from_iter(ranked(&weights, fingerprint_of(0), 2));
    let writer = (0..9).find(|member| !quorum.contains(member)).unwrap();
    put(&pool, reader, 0);
    let hidden_from = if seed.is_multiple_of(2) { writer } else { reader };
    pool.cut([[writer].into(), [reader].into()], 60 * SECOND);
    pool.cut([[hidden_from].into(), quorum], 60 * SECOND);
    for _ in 0..2 {
        pool.run_for(MENDS_WITHIN);
        put(&pool, writer, 1);
        assert!(get(&pool, reader, 0).is_some());
    }
    pool.wait_for(writer, |client| async move { Checked(client).write(&[0], false).await });
    assert_eq!(get(&pool, reader, 0), None);
}
