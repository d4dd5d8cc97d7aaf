//! A set of bytes of the arena.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The ranges are sorted, and no two of them touch.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RangeSet(Vec<Range<usize>>);

impl FromIterator<Range<usize>> for RangeSet {
    fn from_iter<T: IntoIterator<Item = Range<usize>>>(ranges: T) -> Self {
        let mut ranges = Vec::from_iter(ranges.into_iter().filter(|range| !range.is_empty()));
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            kept.end = if touches { kept.end.max(next.end) } else { kept.end };
            touches
        });
        Self(ranges)
    }
}

impl RangeSet {
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    pub fn bytes(&self) -> usize {
        self.iter().map(|range| range.len()).sum()
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        let first = self.0.partition_point(|own| own.end <= range.start);
        self.0.get(first).is_some_and(|own| own.start < range.end)
    }

    /// The bytes of this set that are not in the other.
    pub fn without(&self, other: &Self) -> Self {
        let mut rest = Vec::new();
        for Range { mut start, end } in self.iter() {
            let first = other.0.partition_point(|cut| cut.end <= start);
            for cut in other.0[first..].iter().take_while(|cut| cut.start < end) {
                rest.push(start..cut.start);
                start = cut.end;
            }
            rest.push(start..end);
        }
        rest.retain(|range| !range.is_empty());
        Self(rest)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_set_of_ranges_behaves_as_the_set_of_its_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes = |set: &RangeSet| BTreeSet::from_iter(set.iter().flatten());
        for _ in 0..1000 {
            let mut range = || Some(random.usize(..60)).map(|at| at..at + random.usize(1..9));
            let [a, b] = [(); 2].map(|()| Vec::from_iter((0..6).filter_map(|_| range())));
            let (set, other) = (RangeSet::from_iter(a.clone()), RangeSet::from_iter(b.clone()));
            assert_eq!(bytes(&set), a.into_iter().flatten().collect());
            assert_eq!(set.bytes(), bytes(&set).len());
            assert_eq!(bytes(&set.without(&other)), &bytes(&set) - &bytes(&other));
            assert_eq!(set.overlaps(&b[0]), b[0].clone().any(|at| bytes(&set).contains(&at)));
        }
    }
}
