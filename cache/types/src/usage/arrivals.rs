//! Blocks that a lower tier has brought and that readers have yet to take.
//!
//! Nearly every read finds its block in memory, since the block was fetched ahead or the reader
//! waited for it. So a block's first read goes to the credit of the tier that brought it.

use std::collections::HashMap;

use crate::object::{BlockKey, ObjectId};
use lru::LruCache;

use super::Tier;

/// Beyond these the oldest are forgotten, and count as if they had always been cached.
const MAX_OBJECTS: usize = 1 << 14;
const MAX_BLOCKS: usize = 1 << 18;

struct Arrival {
    from: Tier,
    unread_bytes: usize,
    /// The block was prefetched, and no reader has touched it yet.
    is_bet: bool,
}

impl Arrival {
    fn bet_bytes(&self) -> u64 {
        if self.is_bet { self.unread_bytes as u64 } else { 0 }
    }
}

pub struct Arrivals {
    objects: LruCache<ObjectId, HashMap<usize, Arrival>>,
    block_count: usize,
    pub prefetched_bytes: u64,
    pub used_bytes: u64,
    pub wasted_bytes: u64,
}

impl Default for Arrivals {
    fn default() -> Self {
        let (block_count, prefetched_bytes, used_bytes, wasted_bytes) = Default::default();
        let objects = LruCache::unbounded();
        Self { objects, block_count, prefetched_bytes, used_bytes, wasted_bytes }
    }
}

impl Arrivals {
    pub fn add(&mut self, (id, index): BlockKey, len: usize, from: Tier, is_ahead: bool) {
        let blocks = self.objects.get_or_insert_mut(id, HashMap::new);
        // The disk only held the block until its first read, so the earlier tier keeps the credit.
        if from == Tier::Disk && blocks.contains_key(&index) {
            return;
        }
        let arrival = Arrival { from, unread_bytes: len, is_bet: is_ahead };
        self.prefetched_bytes += arrival.bet_bytes();
        match blocks.insert(index, arrival) {
            Some(lost) => self.wasted_bytes += lost.bet_bytes(),
            None => self.block_count += 1,
        }
        while self.objects.len() > MAX_OBJECTS || self.block_count > MAX_BLOCKS {
            self.block_count -= self.objects.pop_lru().map_or(0, |(_, blocks)| blocks.len());
        }
    }

    /// Gives the tier that has credit for some of `len` bytes of the block, and for how many.
    pub fn take(&mut self, (id, index): BlockKey, len: usize) -> Option<(Tier, usize)> {
        let blocks = self.objects.get_mut(&id)?;
        let arrival = blocks.get_mut(&index)?;
        self.used_bytes += arrival.bet_bytes();
        let (from, taken) = (arrival.from, len.min(arrival.unread_bytes));
        (arrival.is_bet, arrival.unread_bytes) = (false, arrival.unread_bytes - taken);
        if arrival.unread_bytes == 0 {
            blocks.remove(&index);
            self.block_count -= 1;
            if blocks.is_empty() {
                self.objects.pop(&id);
            }
        }
        Some((from, taken))
    }

    pub fn tier_of(&self, (id, index): BlockKey) -> Option<Tier> {
        Some(self.objects.peek(&id)?.get(&index)?.from)
    }

    /// As [`Self::take`], for all of an object.
    pub fn take_all(&mut self, id: ObjectId) -> impl Iterator<Item = (Tier, usize)> + use<> {
        let blocks = self.objects.pop(&id).unwrap_or_default();
        self.block_count -= blocks.len();
        self.used_bytes += blocks.values().map(Arrival::bet_bytes).sum::<u64>();
        blocks.into_values().map(|arrival| (arrival.from, arrival.unread_bytes))
    }

    pub fn objects(&self) -> Vec<ObjectId> {
        self.objects.iter().map(|(id, _)| *id).collect()
    }

    /// Writes off those of the object's blocks that have left the cache.
    pub fn keep_only(&mut self, id: ObjectId, is_cached: impl Fn(usize) -> bool) {
        let Some(blocks) = self.objects.peek_mut(&id) else { return };
        for (_, lost) in blocks.extract_if(|&index, _| !is_cached(index)) {
            self.wasted_bytes += lost.bet_bytes();
            self.block_count -= 1;
        }
        if blocks.is_empty() {
            self.objects.pop(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: ObjectId = ObjectId([1; 16]);

    #[test]
    fn only_the_first_read_of_a_block_is_its_bringers() {
        let mut arrivals = Arrivals::default();
        arrivals.add((ID, 0), 100, Tier::Origin, true);
        arrivals.add((ID, 0), 100, Tier::Disk, false);
        let taken = [60; 3].map(|len| arrivals.take((ID, 0), len));
        assert_eq!(taken, [Some((Tier::Origin, 60)), Some((Tier::Origin, 40)), None]);
        assert_eq!((arrivals.used_bytes, arrivals.objects().len()), (100, 0));
    }

    #[test]
    fn prefetch_is_wasted_if_it_is_lost_unread_or_fetched_again() {
        let mut arrivals = Arrivals::default();
        (0..4).for_each(|index| arrivals.add((ID, index), 1 << index, Tier::Pool, true));
        arrivals.add((ID, 0), 1, Tier::Origin, false);
        arrivals.take((ID, 1), 1);
        arrivals.keep_only(ID, |index| index == 3);
        assert_eq!(Vec::from_iter(arrivals.take_all(ID)), [(Tier::Pool, 8)]);
        let Arrivals { prefetched_bytes, used_bytes, wasted_bytes, block_count, .. } = arrivals;
        assert_eq!((prefetched_bytes, used_bytes, wasted_bytes, block_count), (15, 10, 5, 0));
    }

    #[test]
    fn what_is_never_read_takes_bounded_memory() {
        let mut arrivals = Arrivals::default();
        for number in 0..2 * MAX_OBJECTS as u128 {
            arrivals.add((ObjectId(number.to_le_bytes()), 0), 1, Tier::Origin, true);
        }
        assert_eq!(arrivals.objects().len(), MAX_OBJECTS);
        (0..2 * MAX_BLOCKS).for_each(|index| arrivals.add((ID, index), 1, Tier::Origin, true));
        assert!(arrivals.block_count <= MAX_BLOCKS);
    }
}
