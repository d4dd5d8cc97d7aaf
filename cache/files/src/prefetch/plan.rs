//! Which blocks of a load to fetch next. No I/O happens here.
//!
//! Readers earn prefetch by what they touch, so that one who only reads headers gets none, and one
//! who reads a sixteenth of a model gets all of it. It is spent in the order in which the load went
//! last time, or else in the model's, or else in that of the files.

use std::collections::VecDeque;
use std::ops::Range;

use super::cursors::Cursors;
use super::guide::Guide;
use super::marks::{BlockMarks, Gap};
use super::model::Tensor;
use super::route::{Leg, Route};
use super::tensors::Tensors;
use super::trail::{ReadOrder, Trail};

pub const MAX_EARNED_PER_TOUCH: usize = 16;
/// What a touched tensor, or a load that begins as it did before, earns at once.
const MAX_GRANT_BLOCKS: usize = 256;
const MIN_AMPLE_BLOCKS: usize = 256;
/// This many touches are replayed when a route arrives, just after the touch that asked for it.
const RECENT_TOUCHES: usize = 32;

pub fn earned(touches: usize) -> usize {
    touches * (2 * touches).min(MAX_EARNED_PER_TOUCH)
}

#[derive(Clone, Copy)]
pub struct PrefetchLimits {
    /// How far ahead of a reader memory allows.
    pub window_blocks: usize,
    /// The disk can take the whole load, so blocks may be fetched in any order.
    pub whole: bool,
    pub span_blocks: usize,
    /// A span that is shorter would arrive hardly any sooner, for the origin's latency.
    pub least_span_blocks: usize,
    pub connections: usize,
    /// Nothing is on its way for this load.
    pub is_idle: bool,
    /// A reader is at work, with whom prefetch shares the machine.
    pub has_busy_reader: bool,
}

impl PrefetchLimits {
    /// With this much ahead of it, a reader does not wait for the link. Going further would only take
    /// CPU and fresh memory from it, so the rest waits until it pauses.
    fn ample_blocks(self) -> usize {
        MIN_AMPLE_BLOCKS.max(self.span_blocks * self.connections * 3 / 2)
    }
}

pub struct PrefetchPlan {
    files: Vec<BlockMarks>,
    /// The same blocks, which count as covered here once they have been brought into memory.
    near: Vec<BlockMarks>,
    cursors: Cursors,
    tensors: Tensors,
    by_model: Guide,
    by_history: Guide,
    pub trail: Trail,
    recent: VecDeque<(usize, usize)>,
    /// The first touches of each file earn nothing, however many files there are.
    free_touches: usize,
    touches: usize,
    misses_since_new_block: usize,
    granted_blocks: usize,
    unread_blocks: usize,
    pub(super) uncovered_blocks: usize,
    /// The route has ended, and what its readers left out is being fetched.
    is_filling: bool,
}

impl PrefetchPlan {
    pub fn new(places: usize, free_touches: usize) -> Self {
        Self {
            files: vec![BlockMarks::default(); places],
            near: vec![BlockMarks::default(); places],
            cursors: Cursors::new(free_touches),
            tensors: Tensors::new(free_touches),
            by_model: Guide::new(false, free_touches),
            by_history: Guide::new(true, free_touches),
            trail: Trail::default(),
            recent: VecDeque::new(),
            free_touches,
            touches: 0,
            misses_since_new_block: 0,
            granted_blocks: 0,
            unread_blocks: 0,
            uncovered_blocks: 0,
            is_filling: false,
        }
    }

    /// Adds the file at `place`. Call it once for each place.
    pub fn add_file(&mut self, place: usize, blocks: usize) {
        self.files[place] = BlockMarks::new(blocks);
        self.near[place] = BlockMarks::new(blocks);
        self.uncovered_blocks += blocks;
    }

    /// `route` covers these files and all that came before.
    pub fn add_headers(&mut self, headers: &[(usize, Vec<Tensor>)], route: Route) {
        for (place, tensors) in headers {
            self.tensors.set(*place, tensors.iter().map(|tensor| tensor.blocks.clone()));
        }
        self.by_model.route = route;
        self.steer_by_recent();
    }

    pub fn set_history(&mut self, order: &ReadOrder) {
        let size_of = |place: usize| match self.files.get(place) {
            Some(file) => Some(file.block_count()).filter(|&blocks| blocks > 0),
            None => Some(0),
        };
        if order.fits(size_of) {
            self.by_history.route = order.route();
            self.steer_by_recent();
        }
    }

    pub fn order(&self) -> ReadOrder {
        self.trail.order(|place| self.files[place].block_count())
    }

    pub fn is_loading(&self) -> bool {
        self.allowance_blocks() > 0
    }

    /// How much may be fetched and not yet read.
    pub fn allowance_blocks(&self) -> usize {
        earned(self.touches) + self.granted_blocks
    }

    pub fn is_touched(&self, place: usize, block: usize) -> bool {
        self.files[place].touched.contains(block)
    }

    pub fn cursors(&self) -> &Cursors {
        &self.cursors
    }

    /// Returns whether the reader has moved to another block.
    pub fn touch(&mut self, place: usize, block: usize) -> bool {
        let file = &mut self.files[place];
        if !file.touched.put(block) {
            file.touches += 1;
            self.misses_since_new_block = 0;
            self.touches += usize::from(file.touches > self.free_touches);
            let before = block.checked_sub(self.free_touches).map(|start| start..block);
            let skips = before.is_some_and(|before| file.touched_in(&before) == 0);
            self.by_model.is_trusted |= skips;
            self.by_history.is_trusted |= skips;
            self.trail.has_turns |= skips || place < self.cursors.latest_place();
            self.trail.note(place, block);
        }
        self.unread_blocks -= usize::from(file.unread.contains(block));
        file.unread.remove(block);
        self.uncovered_blocks -= usize::from(file.cover_by_touch(block));
        self.near[place].touched.insert(block);
        self.near[place].cover_by_touch(block);
        let has_moved = self.cursors.follow(place, block);
        if has_moved {
            self.recent.truncate(RECENT_TOUCHES - 1);
            self.recent.push_front((place, block));
            self.steer(place, block);
        }
        has_moved
    }

    fn steer(&mut self, place: usize, block: usize) {
        self.by_model.follow(&self.files, place, block);
        self.by_history.follow(&self.files, place, block);
        if let Some(blocks) = self.tensors.touch(place, block) {
            self.granted_blocks += blocks + blocks.min(MAX_GRANT_BLOCKS);
        }
        // Some formats keep their header at the end.
        let end = self.files[place].block_count().saturating_sub(self.free_touches);
        if (self.free_touches..end).contains(&block)
            && self.by_history.route.find(place, block).is_some()
        {
            self.granted_blocks = self.granted_blocks.max(MAX_GRANT_BLOCKS);
        }
    }

    fn steer_by_recent(&mut self) {
        for (place, block) in self.recent.clone().into_iter().rev() {
            self.steer(place, block);
        }
    }

    /// A reader missed `block`. If that was covered, those after it may have been evicted too.
    pub fn doubt(&mut self, place: usize, block: usize, window_blocks: usize) {
        let (is_rereading, file) = (self.note_miss(), &mut self.files[place]);
        for doubted in file.doubt(block, window_blocks, is_rereading) {
            self.uncovered_blocks += 1;
            self.unread_blocks -= usize::from(file.unread[doubted]);
            file.unread.remove(doubted);
        }
    }

    /// As [`Self::doubt`], for a block that was on the disk but not in memory.
    pub fn doubt_near(&mut self, place: usize, block: usize, window_blocks: usize) {
        let is_rereading = self.note_miss();
        self.near[place].doubt(block, window_blocks, is_rereading);
    }

    /// Returns whether the load is being read a second time. A reader on its first pass comes back
    /// only to the few blocks that the kernel strayed into.
    fn note_miss(&mut self) -> bool {
        self.misses_since_new_block += 1;
        self.misses_since_new_block > self.free_touches
    }

    /// The place and index of the next block that should be in memory, wherever it is now, since a
    /// reader is within `window_blocks` of it.
    pub fn next_near(&self, window_blocks: usize) -> Option<(usize, usize)> {
        let reach = window_blocks.min(self.allowance_blocks());
        let of_tensor = self.tensors.gap(&self.near, reach);
        let gaps = of_tensor.into_iter().chain(self.ahead_of_readers(&self.near, reach, false));
        gaps.min_by_key(|gap| gap.lead).map(|gap| (gap.leg.place, gap.leg.blocks.start))
    }

    pub fn cover_near(&mut self, place: usize, block: usize) {
        self.near[place].covered.insert(block);
    }

    pub fn cover(&mut self, place: usize, blocks: Range<usize>, fetched: bool) {
        let file = &mut self.files[place];
        for block in blocks {
            self.uncovered_blocks -= usize::from(!file.covered.put(block));
            self.unread_blocks += usize::from(fetched && !file.unread.put(block));
        }
    }

    /// The blocks to fetch next.
    pub fn next(&mut self, limits: PrefetchLimits) -> Option<Leg> {
        if self.uncovered_blocks == 0 {
            return None;
        }
        let credit = self.allowance_blocks().saturating_sub(self.unread_blocks);
        let reach = if limits.whole { usize::MAX } else { limits.window_blocks };
        let of_tensor = self.tensors.gap(&self.files, reach).map(|gap| (gap, usize::MAX));
        let ahead = || self.ahead_of_readers(&self.files, limits.window_blocks, limits.whole);
        let on_credit = if credit > 0 { ahead() } else { None };
        let near = of_tensor.into_iter().chain(on_credit.map(|gap| (gap, credit)));
        let (gap, credit) = match near.min_by_key(|(gap, _)| gap.lead) {
            Some(nearest) => {
                self.is_filling = false;
                nearest
            }
            None if credit > 0 && limits.whole => (self.left_out(limits)?, credit),
            None => return None,
        };
        if limits.has_busy_reader && gap.lead.min(self.unread_blocks) > limits.ample_blocks() {
            return None;
        }
        // Short spans come sooner: near a reader, and at the end, where they keep all connections
        // busy.
        let enough = limits.span_blocks * limits.connections;
        let guide = self.guide().filter(|_| !self.is_filling);
        let left = guide.and_then(|guide| guide.left_from(&self.files, &gap, enough));
        let left = left.unwrap_or(self.uncovered_blocks);
        let short = (gap.lead / 2).min(left / limits.connections).max(limits.least_span_blocks);
        let most = limits.span_blocks.min(short);
        let Leg { place, blocks } = gap.leg;
        let end = blocks.end.min(blocks.start + most.clamp(1, credit));
        let covered = (blocks.start..end).find(|&block| self.files[place].covered.contains(block));
        Some(Leg { place, blocks: blocks.start..covered.unwrap_or(end) })
    }

    fn guide(&self) -> Option<&Guide> {
        [&self.by_history, &self.by_model].into_iter().find(|guide| guide.leads())
    }

    fn ahead_of_readers(&self, files: &[BlockMarks], window: usize, whole: bool) -> Option<Gap> {
        let (guide, reach) = (self.guide(), if whole { usize::MAX } else { window });
        let is_guided =
            |place, block| guide.is_some_and(|it| it.route.find(place, block).is_some());
        let on_route = guide.and_then(|guide| guide.gap_ahead(files, reach));
        let in_file = self.cursors.gap_ahead(files, window, whole, is_guided);
        on_route.into_iter().chain(in_file).min_by_key(|gap| gap.lead)
    }

    /// The next gap that no reader is heading for. With a route, such gaps wait until the load is
    /// idle, so that they do not compete with the last blocks that readers need.
    fn left_out(&mut self, limits: PrefetchLimits) -> Option<Gap> {
        self.is_filling |= limits.is_idle;
        let on_route = match self.guide() {
            Some(_) if !self.is_filling => return None,
            guide => guide.and_then(|guide| guide.gap_anywhere(&self.files)),
        };
        let gap = on_route.or_else(|| self.cursors.gap_anywhere(&self.files))?;
        Some(Gap { lead: usize::MAX, ..gap })
    }
}
