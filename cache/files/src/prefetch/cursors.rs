//! Where readers are in a load's files, and what lies ahead of them there.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::marks::{BlockMarks, Gap, first_gap_ahead};
use super::plan::earned;
use super::route::Leg;

const MAX_CURSORS: usize = 16;
/// A touch this near to a cursor belongs to it: ranks and the kernel's read-ahead skip about.
const SLACK_BLOCKS: usize = 32;
pub const IDLE_AFTER: Duration = Duration::from_millis(500);

struct ReadCursor {
    place: usize,
    block: usize,
    /// One, plus the number of times that the cursor has moved forward.
    steps: usize,
    moved: Instant,
}

pub struct Cursors {
    /// The cursors, most recently moved first.
    all: VecDeque<ReadCursor>,
    /// The steps that the kernel may take by itself.
    free_steps: usize,
}

impl Cursors {
    pub fn new(free_steps: usize) -> Self {
        Self { all: VecDeque::new(), free_steps }
    }

    /// Returns whether the reader has moved to another block.
    pub fn follow(&mut self, place: usize, block: usize) -> bool {
        let near = |c: &ReadCursor| c.place == place && c.block.abs_diff(block) <= SLACK_BLOCKS;
        let found = self.all.iter().position(near).and_then(|at| self.all.remove(at));
        // A reader who goes on from the shard before keeps its pace.
        let carried = self.all.front().filter(|c| c.place + 1 == place && block == 0);
        let steps = carried.filter(|c| c.steps > self.free_steps).map_or(1, |cursor| cursor.steps);
        let stepped = found.as_ref().is_none_or(|cursor| cursor.block != block);
        let steps = found.map_or(steps, |cursor| cursor.steps + usize::from(block > cursor.block));
        self.all.push_front(ReadCursor { place, block, steps, moved: Instant::now() });
        self.all.truncate(MAX_CURSORS);
        stepped
    }

    pub fn is_any_busy(&self) -> bool {
        self.all.front().is_some_and(|cursor| cursor.moved.elapsed() < IDLE_AFTER)
    }

    pub fn latest_place(&self) -> usize {
        self.all.front().map_or(0, |cursor| cursor.place)
    }

    /// The first gap before whichever reader is nearest to one, but for those that `is_guided`
    /// picks.
    pub fn gap_ahead(
        &self,
        files: &[BlockMarks],
        window_blocks: usize,
        keeps_to_file: bool,
        is_guided: impl Fn(usize, usize) -> bool,
    ) -> Option<Gap> {
        let busy = self.all.iter().take_while(|c| c.moved.elapsed() < IDLE_AFTER).count().max(1);
        let gap_before = |cursor: &ReadCursor| {
            let reach = self.reach_of(cursor).min(window_blocks / busy);
            let later = cursor.place + 1..if keeps_to_file { 0 } else { files.len() };
            let legs = [rest_of(cursor.place, cursor.block)].into_iter();
            first_gap_ahead(files, legs.chain(later.map(|place| rest_of(place, 0))), reach + 1)
        };
        let unguided = self.all.iter().take(busy).filter(|c| !is_guided(c.place, c.block));
        unguided.filter_map(gap_before).min_by_key(|gap| gap.lead)
    }

    /// The rest of the latest reader's file, then its start, then the following files and round.
    pub fn gap_anywhere(&self, files: &[BlockMarks]) -> Option<Gap> {
        let cursor = self.all.front()?;
        let places = (cursor.place..files.len()).chain(0..cursor.place);
        let legs = [rest_of(cursor.place, cursor.block)].into_iter();
        first_gap_ahead(files, legs.chain(places.map(|place| rest_of(place, 0))), usize::MAX)
    }

    fn reach_of(&self, cursor: &ReadCursor) -> usize {
        earned(cursor.steps.saturating_sub(self.free_steps))
    }
}

fn rest_of(place: usize, block: usize) -> Leg {
    Leg { place, blocks: block..usize::MAX }
}
