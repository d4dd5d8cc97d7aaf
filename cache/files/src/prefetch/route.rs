//! An order in which a load's blocks may be read, other than that of its files.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Consecutive blocks of the file at one place in a load.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Leg {
    pub place: usize,
    pub blocks: Range<usize>,
}

/// A sequence of *stops*. A reader is expected to finish one, in any order, before the next.
#[derive(Default)]
pub struct Route {
    legs: Vec<Leg>,
    /// The first leg of each stop.
    stops: Vec<usize>,
    /// The legs' numbers, sorted by where they lie.
    by_position: Vec<usize>,
}

/// Where a block is on a route.
#[derive(Clone, Copy)]
pub struct Point {
    pub stop: usize,
    leg: usize,
    block: usize,
}

impl Route {
    pub fn new(stops: impl Iterator<Item = impl Iterator<Item = Leg>>) -> Self {
        let mut route = Self::default();
        for stop in stops {
            let first = route.legs.len();
            route.stops.push(first);
            for leg in stop {
                // Tensors that lie side by side share a block.
                let goes_on = |last: &&mut Leg| {
                    last.place == leg.place
                        && last.blocks.start <= leg.blocks.start
                        && leg.blocks.start <= last.blocks.end
                };
                match route.legs[first..].last_mut().filter(goes_on) {
                    Some(last) => last.blocks.end = last.blocks.end.max(leg.blocks.end),
                    None => route.legs.push(leg),
                }
            }
        }
        let Self { legs, by_position, .. } = &mut route;
        by_position.extend(0..legs.len());
        by_position.sort_by_key(|&at| (legs[at].place, legs[at].blocks.start));
        // A leg that lies within another would hide the rest of that from a search.
        by_position.dedup_by(|&mut next, &mut kept| {
            legs[next].place == legs[kept].place && legs[next].blocks.end <= legs[kept].blocks.end
        });
        route
    }

    pub fn find(&self, place: usize, block: usize) -> Option<Point> {
        let is_before =
            |&at: &usize| (self.legs[at].place, self.legs[at].blocks.start) <= (place, block);
        let leg = *self.by_position[..self.by_position.partition_point(is_before)].last()?;
        let stop = self.stops.partition_point(|&first| first <= leg) - 1;
        let holds = self.legs[leg].place == place && self.legs[leg].blocks.contains(&block);
        holds.then_some(Point { stop, leg, block })
    }

    pub fn legs(&self) -> &[Leg] {
        &self.legs
    }

    pub fn leg_at(&self, point: Point) -> &Leg {
        &self.legs[point.leg]
    }

    pub fn stop(&self, stop: usize) -> &[Leg] {
        &self.legs[self.stops[stop]..self.end_of(stop)]
    }

    /// The stop from `point` on, its part before `point`, and all later stops. With each leg
    /// comes whether it is of that earlier part.
    pub fn onward(&self, point: Point) -> impl Iterator<Item = (Leg, bool)> {
        let Leg { place, blocks } = self.leg_at(point).clone();
        let legs = |numbers: Range<usize>, is_behind| {
            self.legs[numbers].iter().map(move |leg| (leg.clone(), is_behind))
        };
        let end = self.end_of(point.stop);
        std::iter::once((Leg { place, blocks: point.block..blocks.end }, false))
            .chain(legs(point.leg + 1..end, false))
            .chain(legs(self.stops[point.stop]..point.leg, true))
            .chain([(Leg { place, blocks: blocks.start..point.block }, true)])
            .chain(legs(end..self.legs.len(), false))
    }

    fn end_of(&self, stop: usize) -> usize {
        self.stops.get(stop + 1).copied().unwrap_or(self.legs.len())
    }
}
