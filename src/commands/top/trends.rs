//! Rates between one sample and the next.

use std::collections::VecDeque;
use std::time::Instant;

use tierio_transports::report::Stats;

/// More than a terminal has columns.
const SAMPLES: usize = 512;
pub const KV_GETS: usize = 4;
pub const KV_PUTS: usize = 5;

/// The bytes read from each tier, and then the keys of KV's gets and puts.
pub struct Trends {
    /// Each newest first.
    pub per_second: [VecDeque<u64>; 6],
    last: (Instant, [u64; 6]),
}

fn totals(stats: &Stats) -> [u64; 6] {
    let [memory, disk, pool, origin] = stats.tiers.named().map(|(_, tier)| tier.read_bytes);
    [memory, disk, pool, origin, stats.kv_gets().iter().sum(), stats.kv.events.puts]
}

impl Trends {
    pub fn new(stats: &Stats) -> Self {
        Self { per_second: Default::default(), last: (Instant::now(), totals(stats)) }
    }

    pub fn add(&mut self, at: Instant, stats: &Stats) {
        let (then, before) = std::mem::replace(&mut self.last, (at, totals(stats)));
        let elapsed_ms = at.duration_since(then).as_millis().max(1);
        for ((rates, before), now) in self.per_second.iter_mut().zip(before).zip(self.last.1) {
            // A node that has restarted counts from nothing.
            let rate = u128::from(now.checked_sub(before).unwrap_or(now)) * 1000 / elapsed_ms;
            rates.push_front(rate.try_into().unwrap_or(u64::MAX));
            rates.truncate(SAMPLES);
        }
    }
}
