//! How much of each segment is still of use, and to which keys.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;
use tierio_transports::arena::{MAX_SMALL_BYTES, PAGE_BYTES};

use super::entry::Entry;
use super::policy::Slot;
use crate::extents::{MIN_RECORD_BYTES, SegmentId};

/// Segments whose use differs by less count as equally empty, which spares most updates.
const FILL_STEP_BYTES: usize = 64 << 10;

/// About what a value takes on the disk, with its record.
pub fn disk_bytes(key_len: usize, len: usize) -> usize {
    data_bytes(len, len) + record_bytes(key_len, len)
}

fn data_bytes(extent_len: usize, len: usize) -> usize {
    // An empty extent still ties its value to its segment.
    if len <= MAX_SMALL_BYTES { extent_len.max(1) } else { extent_len.next_multiple_of(PAGE_BYTES) }
}

fn record_bytes(key_len: usize, len: usize) -> usize {
    (key_len + 40 + len / 32768).max(MIN_RECORD_BYTES.saturating_sub(len))
}

pub type Shares = SmallVec<[(SegmentId, usize); 2]>;

/// What an entry takes of each segment that it is in.
pub fn shares(entry: &Entry) -> Shares {
    let mut shares = Shares::new();
    let Some(record) = entry.placement.record() else { return shares };
    let (extents, len) = (entry.extents(), entry.len());
    let data = extents.iter().map(|extent| (extent.segment, data_bytes(extent.len as usize, len)));
    for (segment, bytes) in data.chain([(record.segment, record_bytes(entry.key.len(), len))]) {
        match shares.last_mut() {
            Some(last) if last.0 == segment => last.1 += bytes,
            _ => shares.push((segment, bytes)),
        }
    }
    shares
}

struct Usage {
    live_bytes: usize,
    /// Higher is newer.
    rank: u64,
    /// Every key that has been in it. Some may have left, or be listed twice.
    members: Vec<Slot>,
}

impl Usage {
    fn fill(&self, segment: SegmentId) -> (usize, u64, SegmentId) {
        (self.live_bytes.div_ceil(FILL_STEP_BYTES), self.rank, segment)
    }
}

/// The segments that have been written to.
#[derive(Default)]
pub struct Segments {
    usage: BTreeMap<SegmentId, Usage>,
    by_fill: BTreeSet<(usize, u64, SegmentId)>,
    by_rank: BTreeMap<u64, SegmentId>,
    last_rank: u64,
    pub live_bytes: usize,
}

impl Segments {
    pub fn len(&self) -> usize {
        self.usage.len()
    }

    pub fn add(&mut self, segment: SegmentId) {
        if !self.usage.contains_key(&segment) {
            self.last_rank += 1;
            let usage = Usage { live_bytes: 0, rank: self.last_rank, members: Vec::new() };
            self.by_fill.insert(usage.fill(segment));
            self.by_rank.insert(usage.rank, segment);
            self.usage.insert(segment, usage);
        }
    }

    pub fn remove(&mut self, segment: SegmentId) {
        let usage = self.usage.remove(&segment).expect("the segment is in use");
        assert_eq!(usage.live_bytes, 0, "a segment is erased only once it is empty");
        self.by_fill.remove(&usage.fill(segment));
        self.by_rank.remove(&usage.rank);
    }

    fn change(&mut self, segment: SegmentId, change: impl FnOnce(&mut Usage)) {
        let usage = self.usage.get_mut(&segment).expect("the segment is in use");
        let before = usage.fill(segment);
        change(usage);
        if usage.fill(segment) != before {
            self.by_fill.remove(&before);
            self.by_fill.insert(usage.fill(segment));
        }
    }

    pub fn charge(&mut self, slot: Slot, entry: &Entry) {
        for (segment, bytes) in shares(entry) {
            self.live_bytes += bytes;
            self.change(segment, |usage| {
                usage.live_bytes += bytes;
                // Doubling would leave up to half of each list unused.
                if usage.members.len() == usage.members.capacity() {
                    usage.members.reserve_exact(4 + usage.members.len() / 8);
                }
                usage.members.push(slot);
            });
        }
    }

    /// For what belongs to no key, and is not moved.
    pub fn reserve(&mut self, shares: &Shares) {
        for &(segment, bytes) in shares {
            self.live_bytes += bytes;
            self.change(segment, |usage| usage.live_bytes += bytes);
        }
    }

    pub fn refund(&mut self, shares: &Shares) {
        for &(segment, bytes) in shares {
            self.live_bytes -= bytes;
            self.change(segment, |usage| usage.live_bytes -= bytes);
        }
    }

    pub fn make_newest(&mut self, segment: SegmentId) {
        self.last_rank += 1;
        let rank = self.last_rank;
        self.by_rank.remove(&self.usage[&segment].rank);
        self.by_rank.insert(rank, segment);
        self.change(segment, |usage| usage.rank = rank);
    }

    pub fn past_members(&self, segment: SegmentId) -> Vec<Slot> {
        self.usage[&segment].members.clone()
    }

    /// With its live bytes.
    pub fn emptiest(&self, besides: Option<SegmentId>) -> Option<(SegmentId, usize)> {
        let mut segments = self.by_fill.iter().map(|&(_, _, segment)| segment);
        let segment = segments.find(|&segment| Some(segment) != besides)?;
        Some((segment, self.usage[&segment].live_bytes))
    }

    pub fn oldest(&self, besides: Option<SegmentId>) -> Option<SegmentId> {
        self.by_rank.values().copied().find(|&segment| Some(segment) != besides)
    }
}
