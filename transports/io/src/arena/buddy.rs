//! Which ranges of the arena are free.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::{MAX_BUFFER_BYTES, RangeSet};

pub const MIN_BLOCK_BYTES: usize = 16;
const ORDERS: usize = (MAX_BUFFER_BYTES / MIN_BLOCK_BYTES).ilog2() as usize + 1;

/// A buddy allocator. It hands out low offsets first, so pages beyond the peak use of the arena
/// are never touched and cost no memory.
#[derive(Default)]
pub struct Buddy {
    free: [BTreeSet<usize>; ORDERS],
    in_quarantine: Arc<RangeSet>,
    /// The blocks that have been given back and must not be taken yet.
    withheld: Vec<Range<usize>>,
    withheld_bytes: usize,
}

fn order_of(block_bytes: usize) -> usize {
    (block_bytes / MIN_BLOCK_BYTES).ilog2() as usize
}

impl Buddy {
    /// `block_bytes` is a power of two, and the offset is aligned to it.
    pub fn take(&mut self, block_bytes: usize) -> Option<usize> {
        let wanted = order_of(block_bytes);
        let (found, offset) =
            (wanted..ORDERS).find_map(|order| Some((order, self.free[order].pop_first()?)))?;
        for order in wanted..found {
            self.free[order].insert(offset + (MIN_BLOCK_BYTES << order));
        }
        Some(offset)
    }

    /// Frees any range of whole blocks, however it was taken.
    pub fn give(&mut self, mut range: Range<usize>) {
        while !range.is_empty() {
            let alignment = (range.start | MAX_BUFFER_BYTES).trailing_zeros();
            let block_bytes = 1 << alignment.min(range.len().ilog2());
            let block = range.start..range.start + block_bytes;
            if self.in_quarantine.overlaps(&block) {
                self.withheld_bytes += block_bytes;
                self.withheld.push(block);
            } else {
                self.give_block(block.start, order_of(block_bytes));
            }
            range.start += block_bytes;
        }
    }

    fn give_block(&mut self, mut offset: usize, mut order: usize) {
        while order + 1 < ORDERS && self.free[order].remove(&(offset ^ (MIN_BLOCK_BYTES << order)))
        {
            offset &= !(MIN_BLOCK_BYTES << order);
            order += 1;
        }
        self.free[order].insert(offset);
    }

    /// From now on, what is given back within these ranges cannot be taken. They must not overlap
    /// any that are free.
    pub fn withhold(&mut self, in_quarantine: Arc<RangeSet>) {
        (self.in_quarantine, self.withheld_bytes) = (in_quarantine, 0);
        std::mem::take(&mut self.withheld).into_iter().for_each(|block| self.give(block));
    }

    pub fn withheld_bytes(&self) -> usize {
        self.withheld_bytes
    }

    /// The ranges that have no owner, whether free or withheld.
    pub fn unused(&self) -> impl Iterator<Item = Range<usize>> {
        let free = self.free.iter().enumerate().flat_map(|(order, offsets)| {
            offsets.iter().map(move |&offset| offset..offset + (MIN_BLOCK_BYTES << order))
        });
        free.chain(self.withheld.iter().cloned())
    }

    /// Counts only blocks of at least `block_bytes`.
    pub fn free_bytes(&self, block_bytes: usize) -> usize {
        let bytes = |order: usize| self.free[order].len() * (MIN_BLOCK_BYTES << order);
        (order_of(block_bytes)..ORDERS).map(bytes).sum()
    }

    pub fn largest_free_bytes(&self) -> usize {
        let order = self.free.iter().rposition(|blocks| !blocks.is_empty());
        order.map_or(0, |order| MIN_BLOCK_BYTES << order)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn ranges_never_overlap_and_all_space_comes_back(
            steps in prop::collection::vec((0..=20u32, any::<usize>(), any::<bool>()), 0..200),
        ) {
            let capacity = 4 * MAX_BUFFER_BYTES;
            let mut buddy = Buddy::default();
            buddy.give(0..capacity);
            let mut live: Vec<(usize, usize)> = Vec::new();
            for (bits, pick, free) in steps {
                let len = MIN_BLOCK_BYTES.max(1 << bits);
                if free && !live.is_empty() {
                    let (offset, len) = live.swap_remove(pick % live.len());
                    buddy.give(offset..offset + len);
                } else if let Some(offset) = buddy.take(len) {
                    let end = offset + len;
                    prop_assert!(offset % len == 0 && end <= capacity);
                    prop_assert!(live.iter().all(|&(o, l)| end <= o || o + l <= offset));
                    live.push((offset, len));
                }
            }
            for (offset, len) in live {
                buddy.give(offset..offset + len);
            }
            prop_assert_eq!(buddy.free_bytes(MIN_BLOCK_BYTES), capacity);
            prop_assert_eq!(std::iter::from_fn(|| buddy.take(MAX_BUFFER_BYTES)).count(), 4);
        }
    }
}
