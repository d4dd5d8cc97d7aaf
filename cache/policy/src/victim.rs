//! Picks the victim from among the oldest entries of the classes.

use super::entry::CLASSES;
use super::{Groups, Policy, Slot};

/// Millions of parents can stand at the front of a queue. While another class has a fair victim,
/// parking them is spread over many evictions.
const PARKS_PER_REMOVAL: usize = 1024;

impl Policy {
    /// The next entry to go, of those in the groups. It has no child and is not set aside.
    pub fn victim(&mut self, groups: Groups) -> Option<Slot> {
        self.least_worth(groups, PARKS_PER_REMOVAL)
            .filter(|(_, worth)| worth.is_finite())
            .or_else(|| self.least_worth(groups, usize::MAX))
            .map(|(slot, _)| slot)
    }

    /// A protected entry's worth is infinite. Between equals, the older goes.
    fn least_worth(&mut self, groups: Groups, park_limit: usize) -> Option<(Slot, f64)> {
        let candidates: [_; CLASSES] =
            std::array::from_fn(|class| self.oldest_evictable(class, groups, park_limit));
        let population = match groups.first == groups.last {
            true => self.groups.get(usize::from(groups.first))?,
            false => &self.everyone,
        };
        let appraised = candidates.into_iter().flatten().map(|slot| {
            let entry = &self.entries[slot as usize];
            let worth = if population.protects(entry.last_used(), self.now) {
                f64::INFINITY
            } else {
                let age = self.now - entry.last_used();
                self.forecast.worth(entry.class(), age, population.lru_lifetime(self.now))
            };
            (slot, worth, entry.last_used())
        });
        let (slot, worth, _) = appraised.min_by(|a, b| a.1.total_cmp(&b.1).then(a.2.cmp(&b.2)))?;
        Some((slot, worth))
    }

    fn oldest_evictable(
        &mut self,
        class: usize,
        groups: Groups,
        park_limit: usize,
    ) -> Option<Slot> {
        loop {
            let slot = self.queues[class].oldest(groups)?;
            if self.entries[slot as usize].is_evictable() {
                return Some(slot);
            }
            if self.parked_since_removal >= park_limit {
                return None;
            }
            self.parked_since_removal += 1;
            self.park(slot);
        }
    }
}
