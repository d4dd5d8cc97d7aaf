//! Where to look for values whose TTL has run out, at no cost for each key.

use std::ops::Range;

use super::policy::Slot;

const SLOTS_PER_STRETCH: u32 = 4096;

#[derive(Default)]
pub struct Expiry {
    /// For each stretch of slots, a time before which nothing in it expires.
    earliest_ms: Vec<Option<u64>>,
}

fn earlier(known: Option<u64>, at_ms: u64) -> Option<u64> {
    Some(known.map_or(at_ms, |known| known.min(at_ms)))
}

impl Expiry {
    pub fn note(&mut self, slot: Slot, at_ms: u64) {
        let stretch = (slot / SLOTS_PER_STRETCH) as usize;
        self.earliest_ms.resize(self.earliest_ms.len().max(stretch + 1), None);
        self.earliest_ms[stretch] = earlier(self.earliest_ms[stretch], at_ms);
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
