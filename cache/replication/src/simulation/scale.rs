//! What repair and changes cost in pools of several sizes. `make bench-repair` prints it.

use std::collections::BTreeSet;
use std::time::Duration;

use tierio_types::version::{KvVersion, Role};

use super::pool::{Pool, REPAIR_AFTER};
use super::promises::MENDS_WITHIN;
use super::store::{Copy, fingerprint_of};
use crate::Slot;
use crate::placement::ranked;

const VALUES_PER_MEMBER: usize = 4096;
const VALUE_BYTES: usize = 4 << 20;
const CHANGES: Slot = 1000;

fn traffic(pool: &Pool) -> [u64; 3] {
    let wires = pool.world.wires.lock();
    [wires.calls, wires.head_bytes, wires.value_bytes]
}

fn traffic_during(pool: &mut Pool, work: impl FnOnce(&mut Pool)) -> [u64; 3] {
    let before = traffic(pool);
    work(pool);
    let after = traffic(pool);
    [0, 1, 2].map(|at| after[at] - before[at])
}

fn filled(members: usize) -> Pool {
    let (mut pool, list) = (Pool::new(1, 2), BTreeSet::from_iter(0..members));
    pool.value_bytes = VALUE_BYTES;
    for number in 0..members {
        pool.set_list(number, &list);
        pool.start(number, false);
    }
    pool.run_for(2 * MENDS_WITHIN);
    let weights = Vec::from_iter((0..members).map(super::node::weight_of));
    let copy = Copy { version: KvVersion { time_us: 1, writer: 0 }, role: Role::Kept };
    for slot in (CHANGES * 3..).take(members * VALUES_PER_MEMBER / 2) {
        for member in ranked(&weights, fingerprint_of(slot), 2) {
            pool.world.node(member).unwrap().host().values.lock().set(slot, Some(copy));
        }
    }
    pool
}

#[test]
#[ignore = "it is a benchmark"]
fn repair_at_scale() {
    println!(
        "| Members | Repair takes | Values sent, of those lost | Calls | Bytes besides values | Bytes for each change |"
    );
    for members in [10, 100, 1000] {
        let (mut pool, mut took) = (filled(members), Duration::ZERO);
        let count = |pool: &Pool, number| {
            pool.world.node(number).unwrap().host().values.lock().copies.len()
        };
        let (lost, all) = (count(&pool, 0), members * VALUES_PER_MEMBER);
        let [calls, head_bytes, value_bytes] = traffic_during(&mut pool, |pool| {
            pool.crash(0, false);
            pool.run_for(REPAIR_AFTER);
            while (1..members).map(|number| count(pool, number)).sum::<usize>() < all {
                pool.run_for(Duration::from_millis(10));
                took += Duration::from_millis(10);
            }
        });
        let share = value_bytes as f64 / (lost * VALUE_BYTES) as f64;
        pool.run_for(MENDS_WITHIN);
        let [_, idle_bytes, _] = traffic_during(&mut pool, |pool| pool.run_for(MENDS_WITHIN));
        let [_, busy_bytes, _] = traffic_during(&mut pool, |pool| {
            let slots = Vec::from_iter((0..CHANGES).map(|number| number * 3));
            pool.spawn(1, |client| async move { drop(client.write(&slots, false).await) });
            pool.run_for(MENDS_WITHIN);
        });
        let per_change = busy_bytes.saturating_sub(idle_bytes) / u64::from(CHANGES);
        println!("| {members} | {took:.2?} | {share:.2} | {calls} | {head_bytes} | {per_change} |");
    }
}
