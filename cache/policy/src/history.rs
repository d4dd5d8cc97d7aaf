//! Evicted keys, remembered approximately in four bytes each.
//!
//! A mistake here only misjudges a key's class, so the table may confuse keys and may forget.

use super::Tick;
use super::entry::ReuseClass;

const WAYS: usize = 8;
/// Sixteen bytes for each live entry.
const CELLS_PER_ENTRY: usize = 4;
/// Kept low: in a table far larger than the cache, samples seldom find the young keys that matter.
const MIN_CELLS: usize = 64;

/// A cell is a tag (never zero), a class and a coarse time of last use, or zero when empty.
type Cell = u32;
const TIME_BITS: u32 = 13;
const TAG_SHIFT: u32 = 16;
const TIME_MASK: Cell = (1 << TIME_BITS) - 1;
/// Coarse times wrap, so the sweep empties cells of this age long before they would look new.
const MAX_COARSE_AGE: Tick = 3 << (TIME_BITS - 2);
/// A table's worth of inserts takes at most 2,048 coarse ticks.
const RESOLUTION_BITS: u32 = 10;
/// A sweep then takes at most 1,024 coarse ticks, half of those between the limit and the wrap.
const TICKS_PER_SWEPT_BUCKET: Tick = WAYS as Tick / 2;

pub struct Evicted {
    pub class: ReuseClass,
    pub age: Tick,
}

#[derive(Default)]
pub struct GhostHistory {
    /// Buckets of `WAYS` cells, each with its latest eviction first.
    cells: Vec<Cell>,
    time_shift: u32,
    next_to_sweep: usize,
}

impl GhostHistory {
    pub fn cells(&self) -> usize {
        self.cells.len()
    }

    pub fn memory_bytes(&self) -> usize {
        self.cells.capacity() * size_of::<Cell>()
    }

    /// Starts afresh once the cache has doubled or halved: tags are too short to rehash, and
    /// rehashing would stall.
    pub fn release_unless_fit_for(&mut self, live: usize) {
        let wanted = cells_for(live);
        if !self.cells.is_empty() && !(wanted / 2..=wanted * 2).contains(&self.cells()) {
            *self = Self::default();
        }
    }

    pub fn remember(&mut self, fingerprint: u64, evicted: Evicted, now: Tick, live: usize) {
        if self.cells.is_empty() {
            self.cells = vec![0; cells_for(live)];
            self.time_shift = self.cells().ilog2().saturating_sub(RESOLUTION_BITS);
        }
        let age = evicted.age.min((MAX_COARSE_AGE / 2) << self.time_shift);
        let time = self.coarse(now - age);
        let bucket = self.bucket(fingerprint);
        let replaced = bucket.iter().position(|&cell| cell == 0).unwrap_or(WAYS - 1);
        bucket.copy_within(..replaced, 1);
        bucket[0] = tag(fingerprint) << TAG_SHIFT | Cell::from(evicted.class) << TIME_BITS | time;
    }

    pub fn take(&mut self, fingerprint: u64, now: Tick) -> Option<Evicted> {
        if self.cells.is_empty() {
            return None;
        }
        let tag = tag(fingerprint);
        let cell = self.bucket(fingerprint).iter_mut().find(|cell| **cell >> TAG_SHIFT == tag)?;
        let cell = std::mem::take(cell);
        self.decode(cell, now)
    }

    pub fn has(&self, fingerprint: u64) -> bool {
        let bucket = self.cells.get(self.bucket_range(fingerprint)).unwrap_or_default();
        bucket.iter().any(|cell| cell >> TAG_SHIFT == tag(fingerprint))
    }

    pub fn peek(&self, index: usize, now: Tick) -> Option<Evicted> {
        self.decode(*self.cells.get(index)?, now)
    }

    /// To be called at every tick.
    pub fn sweep(&mut self, now: Tick) {
        if self.cells.is_empty() || !now.is_multiple_of(TICKS_PER_SWEPT_BUCKET) {
            return;
        }
        for index in self.next_to_sweep..self.next_to_sweep + WAYS {
            if self.coarse_age(self.cells[index], now) >= MAX_COARSE_AGE {
                self.cells[index] = 0;
            }
        }
        self.next_to_sweep = (self.next_to_sweep + WAYS) % self.cells();
    }

    fn bucket(&mut self, fingerprint: u64) -> &mut [Cell] {
        let range = self.bucket_range(fingerprint);
        &mut self.cells[range]
    }

    fn bucket_range(&self, fingerprint: u64) -> std::ops::Range<usize> {
        let start = scale(fingerprint, self.cells() / WAYS) * WAYS;
        start..start + WAYS
    }

    fn decode(&self, cell: Cell, now: Tick) -> Option<Evicted> {
        (cell != 0).then(|| Evicted {
            class: (cell >> TIME_BITS & 0b111) as ReuseClass,
            age: self.coarse_age(cell, now) << self.time_shift,
        })
    }

    fn coarse(&self, tick: Tick) -> Cell {
        (tick >> self.time_shift & 0xffff) as Cell & TIME_MASK
    }

    fn coarse_age(&self, cell: Cell, now: Tick) -> Tick {
        Tick::from(self.coarse(now).wrapping_sub(cell) & TIME_MASK)
    }
}

fn cells_for(live: usize) -> usize {
    (live * CELLS_PER_ENTRY).max(MIN_CELLS).next_multiple_of(WAYS)
}

/// The low bits, since the high ones choose the bucket.
fn tag(fingerprint: u64) -> Cell {
    ((fingerprint & 0xffff) as Cell).max(1)
}

/// Maps a hash evenly onto `0..len` by its high bits.
#[expect(clippy::cast_possible_truncation, reason = "the result is below `len`")]
pub fn scale(hash: u64, len: usize) -> usize {
    ((u128::from(hash) * len as u128) >> 64) as usize
}
