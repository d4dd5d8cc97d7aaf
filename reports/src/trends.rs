//! Rates between one sample and the next.

use std::collections::VecDeque;
use std::time::Instant;

use tierio_local::report::Stats;

/// How many samples are kept, which is more than a terminal has columns.
const SAMPLES: usize = 512;
pub const KV_GETS: usize = 4;
pub const KV_PUTS: usize = 5;
pub const PASSTHROUGH: usize = 6;
pub const SENT: usize = 7;

/// The history of eight rates: the bytes read from each of four tiers, and then what the constants
/// above name.
pub struct Trends {
    /// Each rate's samples, newest first.
    pub per_second: [VecDeque<u64>; 8],
    last: (Instant, [u64; 8]),
}

fn totals(stats: &Stats) -> [u64; 8] {
    let [memory, disk, pool, origin] = stats.tiers.named().map(|(_, tier)| tier.read_bytes);
    let (gets, puts) = (stats.kv_gets().iter().sum(), stats.kv.events.puts);
    let sent = stats.pool.as_ref().map_or(0, |pool| pool.traffic.sent_bytes);
    [memory, disk, pool, origin, gets, puts, stats.files.passthrough_bytes, sent]
}

impl Trends {
    pub fn new(stats: &Stats) -> Self {
        Self { per_second: Default::default(), last: (Instant::now(), totals(stats)) }
    }

    pub fn last_sampled(&self) -> Instant {
        self.last.0
    }

    pub fn total(&self, trend: usize) -> u64 {
        self.last.1[trend]
    }

    pub fn add(&mut self, at: Instant, stats: &Stats) {
        let (then, before) = std::mem::replace(&mut self.last, (at, totals(stats)));
        let elapsed_ms = at.duration_since(then).as_millis().max(1);
        for ((rates, before), now) in self.per_second.iter_mut().zip(before).zip(self.last.1) {
            // A node that has restarted counts from zero again.
            let rate = u128::from(now.checked_sub(before).unwrap_or(now)) * 1000 / elapsed_ms;
            rates.push_front(rate.try_into().unwrap_or(u64::MAX));
            rates.truncate(SAMPLES);
        }
    }
}
