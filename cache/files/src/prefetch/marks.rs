//! What has happened to each block of a load, and the search for the next that is missing.

use std::ops::Range;

use fixedbitset::FixedBitSet;

use super::route::Leg;

/// The state of each block of one file. A file that is not known yet has no blocks, and ranges may
/// reach beyond a file's end.
#[derive(Clone, Default)]
pub struct BlockMarks {
    pub touched: FixedBitSet,
    pub touches: usize,
    /// The blocks that need no prefetch: they were touched, fetched or found in the cache.
    pub covered: FixedBitSet,
    /// The blocks that were prefetched and have not been touched since.
    pub unread: FixedBitSet,
    /// The blocks that were touched before they were covered, so that missing them is no surprise.
    unforeseen: FixedBitSet,
}

/// Blocks that are worth fetching, of which the first is not covered.
pub struct Gap {
    /// How many blocks its reader has to go through before it.
    pub lead: usize,
    pub leg: Leg,
}

impl BlockMarks {
    pub fn new(blocks: usize) -> Self {
        let [touched, covered, unread, unforeseen] = [blocks; 4].map(FixedBitSet::with_capacity);
        Self { touched, touches: 0, covered, unread, unforeseen }
    }

    pub fn block_count(&self) -> usize {
        self.covered.len()
    }

    pub fn within(&self, blocks: &Range<usize>) -> Range<usize> {
        let end = blocks.end.min(self.block_count());
        blocks.start.min(end)..end
    }

    /// Returns whether the block had not been covered.
    pub fn cover_by_touch(&mut self, block: usize) -> bool {
        let is_unforeseen = !self.covered.put(block);
        if is_unforeseen {
            self.unforeseen.insert(block);
        }
        is_unforeseen
    }

    /// A reader has missed `block`. If that was covered, this uncovers those after it, which may have
    /// been evicted too. Blocks that have been read stay covered, unless `is_rereading`.
    pub fn doubt(&mut self, block: usize, window_blocks: usize, is_rereading: bool) -> Vec<usize> {
        let count = if self.unforeseen.contains(block) { 0 } else { window_blocks };
        self.unforeseen.remove(block);
        let is_doubted = |&one: &usize| self.covered[one] && (is_rereading || !self.touched[one]);
        let doubted =
            Vec::from_iter(self.within(&(block + 1..block + 1 + count)).filter(is_doubted));
        doubted.iter().for_each(|&one| self.covered.remove(one));
        doubted
    }

    pub fn touched_in(&self, blocks: &Range<usize>) -> usize {
        self.touched.count_ones(self.within(blocks))
    }

    pub fn uncovered_in(&self, blocks: &Range<usize>) -> usize {
        self.covered.count_zeroes(self.within(blocks))
    }

    fn first_uncovered(&self, blocks: Range<usize>) -> Option<usize> {
        const WORD: usize = usize::BITS as usize;
        let words = self.covered.as_slice();
        let mut at = blocks.start;
        while at < blocks.end {
            let ones = (words[at / WORD] >> (at % WORD)).trailing_ones() as usize;
            if ones == 0 {
                return Some(at);
            }
            at += ones;
        }
        None
    }
}

/// The first gap along `legs` with a lead below `reach`. A leg that comes with `true` lies behind
/// the reader, who will not go through its touched blocks again.
pub fn first_gap(
    files: &[BlockMarks],
    legs: impl IntoIterator<Item = (Leg, bool)>,
    reach: usize,
) -> Option<Gap> {
    let mut lead = 0;
    for (Leg { place, blocks }, is_behind) in legs {
        let file = &files[place];
        let blocks = file.within(&blocks);
        let length = |blocks: Range<usize>| {
            blocks.len() - if is_behind { file.touched_in(&blocks) } else { 0 }
        };
        if let Some(start) = file.first_uncovered(blocks.clone()) {
            let lead = lead + length(blocks.start..start);
            let leg = Leg { place, blocks: start..blocks.end };
            return (lead < reach).then_some(Gap { lead, leg });
        }
        lead += length(blocks);
        if lead >= reach {
            break;
        }
    }
    None
}

/// As [`first_gap`], for legs that all lie ahead of the reader.
pub fn first_gap_ahead(
    files: &[BlockMarks],
    legs: impl IntoIterator<Item = Leg>,
    reach: usize,
) -> Option<Gap> {
    first_gap(files, legs.into_iter().map(|leg| (leg, false)), reach)
}
