//! Which ranges of the arena are free.

use std::collections::BTreeSet;

use super::{MAX_BUFFER_BYTES, PAGE_BYTES};

const ORDERS: usize = (MAX_BUFFER_BYTES / PAGE_BYTES).ilog2() as usize + 1;

/// A buddy allocator. It hands out low offsets first, so pages beyond the peak use of the arena
/// are never touched and cost no memory.
pub struct Buddy {
    free: [BTreeSet<usize>; ORDERS],
    pub used_bytes: usize,
}

/// The bytes that a buffer of `len` takes from the arena.
pub fn footprint(len: usize) -> usize {
    len.max(PAGE_BYTES).next_power_of_two()
}

fn order_of(len: usize) -> usize {
    (footprint(len) / PAGE_BYTES).ilog2() as usize
}

impl Buddy {
    pub fn new(capacity_bytes: usize) -> Self {
        let mut free: [BTreeSet<usize>; ORDERS] = Default::default();
        free[ORDERS - 1] = (0..capacity_bytes).step_by(MAX_BUFFER_BYTES).collect();
        Self { free, used_bytes: 0 }
    }

    pub fn take(&mut self, len: usize) -> Option<usize> {
        let wanted = order_of(len);
        let (found, offset) =
            (wanted..ORDERS).find_map(|order| Some((order, self.free[order].pop_first()?)))?;
        for order in wanted..found {
            self.free[order].insert(offset + (PAGE_BYTES << order));
        }
        self.used_bytes += footprint(len);
        Some(offset)
    }

    pub fn give_back(&mut self, mut offset: usize, len: usize) {
        let mut order = order_of(len);
        while order + 1 < ORDERS && self.free[order].remove(&(offset ^ (PAGE_BYTES << order))) {
            offset &= !(PAGE_BYTES << order);
            order += 1;
        }
        self.free[order].insert(offset);
        self.used_bytes -= footprint(len);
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
            let mut buddy = Buddy::new(capacity);
            let mut live: Vec<(usize, usize)> = Vec::new();
            for (bits, pick, free) in steps {
                let len = pick % (1 << bits) + 1;
                if free && !live.is_empty() {
                    let (offset, len) = live.swap_remove(pick % live.len());
                    buddy.give_back(offset, len);
                } else if let Some(offset) = buddy.take(len) {
                    let end = offset + footprint(len);
                    prop_assert!(offset % PAGE_BYTES == 0 && end <= capacity);
                    prop_assert!(live.iter().all(|&(o, l)| end <= o || o + footprint(l) <= offset));
                    live.push((offset, len));
                }
            }
            for (offset, len) in live {
                buddy.give_back(offset, len);
            }
            prop_assert_eq!(buddy.used_bytes, 0);
            prop_assert_eq!(std::iter::from_fn(|| buddy.take(MAX_BUFFER_BYTES)).count(), 4);
        }
    }
}
