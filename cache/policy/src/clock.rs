//! The policy's clock, which ticks at each insert and does a little upkeep each time.

use super::history::scale;
use super::{Policy, Tick};

/// Exposure is sampled at least this often per cacheful of inserts, or else at every insert.
const SAMPLES_PER_CACHEFUL: usize = 4096;

impl Policy {
    pub(super) fn tick(&mut self) {
        self.now += 1;
        self.history.sweep(self.now);
        if self.now - self.sampled_at >= (self.everyone.len() / SAMPLES_PER_CACHEFUL) as Tick {
            self.sample_exposure();
        }
        self.forecast.revise_if_due(self.now, self.everyone.len());
    }

    /// One slot and one cell of the history, picked at random, stand for all since the last sample.
    fn sample_exposure(&mut self) {
        let ticks = (self.now - self.sampled_at) as f64;
        self.sampled_at = self.now;
        let random = scramble(self.now);
        let (slots, cells) = (self.entries.len(), self.history.cells());
        if let Some(entry) = self.entries.get(scale(random, slots)).filter(|e| e.is_live()) {
            let age = self.now - entry.last_used();
            self.forecast.record_exposure(entry.class(), age, ticks * slots as f64);
        }
        if let Some(evicted) = self.history.peek(scale(random, cells), self.now) {
            self.forecast.record_exposure(evicted.class, evicted.age, ticks * cells as f64);
        }
    }
}

/// Turns a counter into bits that look random.
pub fn scramble(counter: u64) -> u64 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (0..3).fold(counter, |bits, _| (bits ^ bits >> 32).wrapping_mul(GOLDEN_RATIO))
}
