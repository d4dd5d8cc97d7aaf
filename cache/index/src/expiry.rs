//! Where to look for values whose TTL has run out, at no cost for each key.

use std::ops::Range;
use std::sync::Arc;

use tierio_policy::Slot;
use tokio::sync::Notify;

const SLOTS_PER_STRETCH: u32 = 4096;

#[derive(Default)]
pub struct Expiry {
    /// For each stretch of slots, a time before which nothing in it expires.
    earliest_ms: Vec<Option<u64>>,
    /// Wakes the sweeper when one of those times has become earlier.
    pub changed: Arc<Notify>,
}

impl Expiry {
    pub fn note(&mut self, slot: Slot, at_ms: u64) {
        let stretch = (slot / SLOTS_PER_STRETCH) as usize;
        self.earliest_ms.resize(self.earliest_ms.len().max(stretch + 1), None);
        if self.earliest_ms[stretch].is_none_or(|known_ms| at_ms < known_ms) {
            self.earliest_ms[stretch] = Some(at_ms);
            self.changed.notify_one();
        }
    }

    pub fn next_ms(&self) -> Option<u64> {
        self.earliest_ms.iter().flatten().copied().min()
    }

    /// The caller notes again the slots in each stretch that have yet to expire.
    pub fn take_due(&mut self, now_ms: u64) -> Vec<Range<Slot>> {
        let starts = (0..).step_by(SLOTS_PER_STRETCH as usize);
        let due = self.earliest_ms.iter_mut().zip(starts).filter_map(|(earliest, start)| {
            earliest.take_if(|at_ms| *at_ms <= now_ms).map(|_| start..start + SLOTS_PER_STRETCH)
        });
        due.collect()
    }
}
