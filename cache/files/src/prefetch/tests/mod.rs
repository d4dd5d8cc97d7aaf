//! Plans under simulated readers.

mod files;
mod history;
mod models;

use std::ops::Range;

use super::plan::{PrefetchLimits, PrefetchPlan};
use super::route::Leg;

const WHOLE: PrefetchLimits = PrefetchLimits {
    window_blocks: 64,
    whole: true,
    span_blocks: 8,
    least_span_blocks: 0,
    connections: 4,
    is_idle: true,
    has_busy_reader: false,
};
const WINDOW: PrefetchLimits = PrefetchLimits { whole: false, ..WHOLE };
/// Earlier fetches are still under way.
const BUSY: PrefetchLimits = PrefetchLimits { is_idle: false, ..WHOLE };

/// A place and a block.
type At = (usize, usize);

fn plan_of(sizes: &[usize], slack_blocks: usize) -> PrefetchPlan {
    let mut plan = PrefetchPlan::new(sizes.len(), slack_blocks);
    sizes.iter().enumerate().for_each(|(place, &blocks)| plan.add_file(place, blocks));
    plan
}

fn run(place: usize, blocks: Range<usize>) -> impl Iterator<Item = At> {
    blocks.map(move |block| (place, block))
}

fn drain(plan: &mut PrefetchPlan, limits: PrefetchLimits) -> Vec<At> {
    let mut fetched = Vec::new();
    while let Some(Leg { place, blocks }) = plan.next(limits) {
        assert!(!blocks.is_empty());
        fetched.extend(run(place, blocks.clone()));
        plan.cover(place, blocks, true);
    }
    fetched
}

/// How many blocks a reader has to ask for itself, when only a window can be fetched ahead.
fn misses(plan: &mut PrefetchPlan, reads: impl IntoIterator<Item = At>) -> usize {
    let mut had = std::collections::HashSet::new();
    let is_miss = |&(place, block): &At| {
        let is_miss = had.insert((place, block));
        plan.touch(place, block);
        had.extend(drain(plan, WINDOW));
        is_miss
    };
    reads.into_iter().filter(is_miss).count()
}
