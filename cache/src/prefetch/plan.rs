//! Which blocks of a load to fetch next. No I/O happens here.
//!
//! Readers earn prefetch by what they touch, so that one who only reads headers gets none, and one
//! who reads a sixteenth of a model gets all of it.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use fixedbitset::FixedBitSet;

const MAX_EARNED_PER_TOUCH: usize = 16;
const MAX_CURSORS: usize = 16;
/// A touch this near to a cursor belongs to it: ranks and the kernel's read-ahead skip about.
const CURSOR_SLACK_BLOCKS: usize = 32;
const CURSOR_IDLE_AFTER: Duration = Duration::from_millis(500);

fn earned(touches: usize) -> usize {
    touches * (2 * touches).min(MAX_EARNED_PER_TOUCH)
}

/// A file of the load, by place. A place whose file is not known has no blocks.
#[derive(Default)]
struct File {
    touched: FixedBitSet,
    touches: usize,
    /// Touched, fetched, or found in the cache.
    covered: FixedBitSet,
    /// Fetched, and not touched since.
    unread: FixedBitSet,
}

/// Where a reader is.
struct Cursor {
    place: usize,
    block: usize,
    /// One, and one more for each move forward.
    steps: usize,
    moved: Instant,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// How far ahead of a reader memory allows.
    pub window_blocks: usize,
    /// The disk can take the whole load, so blocks may be fetched in any order.
    pub whole: bool,
    pub span_blocks: usize,
    pub connections: usize,
}

pub struct Plan {
    files: Vec<File>,
    /// The latest first.
    cursors: VecDeque<Cursor>,
    /// The first touches of each file earn nothing, however many files there are.
    free_touches: usize,
    touches: usize,
    unread_blocks: usize,
    uncovered_blocks: usize,
}

impl Plan {
    pub fn new(places: usize, free_touches: usize) -> Self {
        let files = std::iter::repeat_with(File::default).take(places).collect();
        Self {
            files,
            cursors: VecDeque::new(),
            free_touches,
            touches: 0,
            unread_blocks: 0,
            uncovered_blocks: 0,
        }
    }

    pub fn set_file(&mut self, place: usize, blocks: usize) {
        let blank = || FixedBitSet::with_capacity(blocks);
        let file = File { touched: blank(), touches: 0, covered: blank(), unread: blank() };
        let old = std::mem::replace(&mut self.files[place], file);
        self.unread_blocks -= old.unread.count_ones(..);
        self.uncovered_blocks = self.uncovered_blocks + blocks - old.covered.count_zeroes(..);
        self.cursors.retain(|cursor| cursor.place != place);
    }

    /// Forgets all that readers have done and earned.
    pub fn reset(&mut self) {
        self.touches = 0;
        for place in 0..self.files.len() {
            self.set_file(place, self.files[place].covered.len());
        }
    }

    pub fn is_loading(&self) -> bool {
        self.touches > 0
    }

    pub fn is_touched(&self, place: usize, block: usize) -> bool {
        self.files[place].touched.contains(block)
    }

    /// How many times the latest reader has moved forward.
    pub fn latest_run(&self) -> usize {
        self.cursors.front().map_or(0, |cursor| cursor.steps - 1)
    }

    /// Returns whether the reader has moved to another block.
    pub fn touch(&mut self, place: usize, block: usize) -> bool {
        let file = &mut self.files[place];
        if !file.touched.put(block) {
            file.touches += 1;
            self.touches += usize::from(file.touches > self.free_touches);
        }
        self.unread_blocks -= usize::from(file.unread.contains(block));
        file.unread.remove(block);
        self.uncovered_blocks -= usize::from(!file.covered.put(block));

        let near = |c: &Cursor| c.place == place && c.block.abs_diff(block) <= CURSOR_SLACK_BLOCKS;
        let found = self.cursors.iter().position(near).and_then(|at| self.cursors.remove(at));
        // A reader who goes on from the shard before keeps its pace.
        let carried = self.cursors.front().filter(|c| c.place + 1 == place && block == 0);
        let steps =
            carried.filter(|c| c.steps > self.free_touches).map_or(1, |cursor| cursor.steps);
        let stepped = found.as_ref().is_none_or(|cursor| cursor.block != block);
        let steps = found.map_or(steps, |cursor| cursor.steps + usize::from(block > cursor.block));
        self.cursors.push_front(Cursor { place, block, steps, moved: Instant::now() });
        self.cursors.truncate(MAX_CURSORS);
        stepped
    }

    /// A reader missed `block`, so the blocks after it may have been evicted too.
    pub fn doubt(&mut self, place: usize, block: usize, window_blocks: usize) {
        let file = &mut self.files[place];
        let after = block + 1..file.covered.len().min(block + 1 + window_blocks);
        self.uncovered_blocks += file.covered.count_ones(after.clone());
        self.unread_blocks -= file.unread.count_ones(after.clone());
        file.covered.remove_range(after.clone());
        file.unread.remove_range(after);
    }

    pub fn cover(&mut self, place: usize, blocks: Range<usize>, fetched: bool) {
        let file = &mut self.files[place];
        for block in blocks {
            self.uncovered_blocks -= usize::from(!file.covered.put(block));
            self.unread_blocks += usize::from(fetched && !file.unread.put(block));
        }
    }

    /// The blocks to fetch next, and the place of their file.
    pub fn next(&self, limits: Limits) -> Option<(usize, Range<usize>)> {
        let credit = earned(self.touches).checked_sub(self.unread_blocks).filter(|&n| n > 0)?;
        let (lead, place, start) =
            self.ahead_of_readers(limits).or_else(|| self.elsewhere(limits))?;
        // Short spans come sooner: near a reader, and at the end, where they keep all connections busy.
        let most = limits.span_blocks.min(lead / 2).min(self.uncovered_blocks / limits.connections);
        let covered = &self.files[place].covered;
        let end = covered.len().min(start + most.clamp(1, credit));
        Some((place, start..(start..end).find(|&block| covered.contains(block)).unwrap_or(end)))
    }

    /// The first gap before whichever reader is nearest to one.
    fn ahead_of_readers(&self, limits: Limits) -> Option<(usize, usize, usize)> {
        let is_busy = |c: &&Cursor| c.moved.elapsed() < CURSOR_IDLE_AFTER;
        let busy = self.cursors.iter().take_while(is_busy).count().max(1);
        let gap_before = |cursor: &Cursor| {
            let reach = earned(cursor.steps.saturating_sub(self.free_touches))
                .min(limits.window_blocks / busy);
            let last_place = if limits.whole { cursor.place } else { self.files.len() - 1 };
            let (mut from, mut lead) = (cursor.block, 0);
            for place in cursor.place..=last_place {
                let covered = &self.files[place].covered;
                let end = covered.len().min(from + reach + 1 - lead);
                if let Some(block) = first_gap(covered, from..end) {
                    return Some((lead + block - from, place, block));
                }
                (lead, from) = (lead + end - from, 0);
            }
            None
        };
        self.cursors.iter().take(busy).filter_map(gap_before).min()
    }

    /// The rest of the latest reader's file, then its start, then the following files and round.
    fn elsewhere(&self, limits: Limits) -> Option<(usize, usize, usize)> {
        let cursor = self.cursors.front().filter(|_| limits.whole)?;
        let places = (cursor.place..self.files.len()).chain(0..cursor.place);
        let starts =
            [(cursor.place, cursor.block)].into_iter().chain(places.map(|place| (place, 0)));
        starts.into_iter().find_map(|(place, from)| {
            let covered = &self.files[place].covered;
            Some((usize::MAX, place, first_gap(covered, from..covered.len())?))
        })
    }
}

fn first_gap(covered: &FixedBitSet, within: Range<usize>) -> Option<usize> {
    const WORD: usize = usize::BITS as usize;
    let words = covered.as_slice();
    let mut at = within.start;
    while at < within.end {
        let ones = (words[at / WORD] >> (at % WORD)).trailing_ones() as usize;
        if ones == 0 {
            return Some(at);
        }
        at += ones;
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const WHOLE: Limits = Limits { window_blocks: 64, whole: true, span_blocks: 8, connections: 4 };
    const WINDOW: Limits = Limits { whole: false, ..WHOLE };

    fn model(shards: usize, blocks: usize) -> Plan {
        let mut plan = Plan::new(shards, 2);
        (0..shards).for_each(|place| plan.set_file(place, blocks));
        plan
    }

    fn drain(plan: &mut Plan, limits: Limits) -> Vec<(usize, usize)> {
        let mut fetched = Vec::new();
        while let Some((place, blocks)) = plan.next(limits) {
            fetched.extend(blocks.clone().map(|block| (place, block)));
            plan.cover(place, blocks, true);
        }
        fetched
    }

    #[test]
    fn reading_every_header_earns_nothing() {
        let mut plan = model(163, 4000);
        for place in 0..163 {
            plan.touch(place, 0);
            plan.touch(place, 1);
        }
        assert_eq!(drain(&mut plan, WHOLE), []);
    }

    #[test]
    fn a_loader_gets_its_own_shard_first_and_then_the_others() {
        let mut plan = model(3, 100);
        (50..80).for_each(|block| _ = plan.touch(1, block));
        let rest = |place, blocks: Range<usize>| blocks.map(move |block| (place, block));
        let expected =
            rest(1, 80..100).chain(rest(1, 0..50)).chain(rest(2, 0..100)).chain(rest(0, 0..100));
        assert_eq!(drain(&mut plan, WHOLE), expected.collect::<Vec<_>>());
    }

    #[test]
    fn without_a_disk_only_the_window_is_fetched_and_it_runs_into_the_next_shard() {
        let mut plan = model(2, 100);
        (50..80).for_each(|block| _ = plan.touch(0, block));
        let fetched = drain(&mut plan, WINDOW);
        assert_eq!(fetched[0], (0, 80));
        assert!((64..64 + 8).contains(&fetched.len()) && fetched[63] == (1, 43), "{fetched:?}");
    }

    #[test]
    fn scattered_reads_of_a_file_too_large_for_the_disk_earn_nothing() {
        let mut plan = model(1, 1 << 20);
        (0..1000).for_each(|n| _ = plan.touch(0, n * 7919 % (1 << 20)));
        assert_eq!(drain(&mut plan, WINDOW), []);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nothing_is_fetched_twice_and_waste_is_bounded(
            touches in prop::collection::vec((0..3usize, 0..300usize), 0..100),
            whole: bool,
        ) {
            let mut plan = model(3, 300);
            let mut seen = std::collections::HashSet::new();
            for (count, &(place, block)) in touches.iter().enumerate() {
                plan.touch(place, block);
                seen.insert((place, block));
                for fetched in drain(&mut plan, Limits { whole, ..WHOLE }) {
                    prop_assert!(seen.insert(fetched));
                }
                prop_assert!(seen.len() <= (count + 1) * (MAX_EARNED_PER_TOUCH + 1));
                prop_assert_eq!(plan.uncovered_blocks, 900 - seen.len());
            }
        }
    }
}
