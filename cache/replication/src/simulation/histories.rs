//! What happens in a pool, by its seed.

use std::time::Duration;

use super::attrition::Attrition;
use super::pool::Pool;
use super::storm::Storm;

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
