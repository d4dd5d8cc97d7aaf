//! Which item lies where in the log, and what each segment still holds.
//!
//! An *item* is a number that the caller chooses. The store never learns what it stands for, and so
//! knows nothing of keys or of what should be evicted. [`Placements`] keeps three things in step:
//! each item's [`Placement`], the live bytes of each segment, and the validity bitmap, which says
//! what a restart will find. A record *counts* while its bit there is set.
//!
//! An item has more than one record that counts in two cases, and a restart then takes the newest.
//! One that has been moved keeps its old record until the new one is synced. One that replaces a
//! synced file keeps the [former records](formers) until it is safe itself.
//!
//! No I/O happens here. Start with [`Placements::replace`].

mod absences;
mod evictions;
mod formers;
mod placement;
mod segments;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use crate::extents::{DIRECTORY, Ledger, RecordAt, SegmentId, device_of};
use absences::Absences;
pub use absences::Standing;
use evictions::UnsyncedEvictions;
pub use formers::FormerRecord;
use placement::Shares;
pub use placement::{Placement, disk_bytes};
pub use segments::{ReclaimScope, Segments};

/// A dense number, which the caller may use again once its placement is [`Placement::Nowhere`].
pub type Item = u32;

#[derive(Default)]
pub struct Placements {
    by_item: Vec<Placement>,
    /// The length of the name in each item's record, which takes room in its segment too.
    label_lens: Vec<u16>,
    segments: Segments,
    /// The old records of items that have just been moved.
    superseded: HashMap<Item, RecordAt>,
    formers: HashMap<Item, Vec<FormerRecord>>,
    absences: Absences,
    evictions: UnsyncedEvictions,
    ledger: Option<Arc<Ledger>>,
}

impl Index<Item> for Placements {
    type Output = Placement;

    fn index(&self, item: Item) -> &Placement {
        self.by_item.get(item as usize).unwrap_or(&Placement::Nowhere)
    }
}

impl Placements {
    pub fn bytes_per_item(&self) -> usize {
        usize::from(self.has_disk()) * (size_of::<Placement>() + size_of::<u16>())
    }

    /// Until this is called there is no disk. It makes room for `items` at once.
    pub fn attach(&mut self, ledger: Arc<Ledger>, items: usize) {
        self.by_item.reserve(items);
        self.label_lens.reserve(items);
        self.ledger = Some(ledger);
    }

    pub fn has_disk(&self) -> bool {
        self.ledger.is_some()
    }

    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    pub fn segments_mut(&mut self) -> &mut Segments {
        &mut self.segments
    }

    fn shares(&self, item: Item) -> Shares {
        self[item].shares(self.label_lens.get(item as usize).map_or(0, |&len| len.into()))
    }

    /// The segments that have the item's bytes or its record.
    pub fn segments_of(&self, item: Item) -> impl Iterator<Item = SegmentId> + use<> {
        self.shares(item).into_iter().map(|(segment, _)| segment)
    }

    pub fn is_on_raw_device(&self, item: Item) -> bool {
        self[item].record().is_some_and(|at| device_of(at.segment) != DIRECTORY)
    }

    /// The items that are in the segment, each with its bytes there.
    pub fn members(&self, segment: SegmentId) -> Vec<(Item, usize)> {
        let mut items = self.segments.past_members(segment);
        items.sort_unstable();
        items.dedup();
        let share = |item| self.shares(item).iter().filter(|s| s.0 == segment).map(|s| s.1).sum();
        items.into_iter().map(|item| (item, share(item))).filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// Gives the item a placement, and returns its old one. The old record goes on counting until
    /// [`Self::retire`]. The item must not be marked as evictable.
    pub fn replace(&mut self, item: Item, placement: Placement, label_len: usize) -> Placement {
        let at = item as usize;
        if at >= self.by_item.len() {
            if matches!(placement, Placement::Nowhere) {
                return placement;
            }
            self.by_item.resize_with(at + 1, Placement::default);
            self.label_lens.resize(at + 1, 0);
        }
        self.segments.refund(&self.shares(item));
        self.label_lens[at] = label_len.try_into().expect("labels are short");
        let old = std::mem::replace(&mut self.by_item[at], placement);
        self.segments.charge(item, &self.shares(item));
        old
    }

    /// Makes a record of the item stop counting, together with any that it had before a move.
    pub fn retire(&mut self, item: Item, record: RecordAt) {
        self.set_live(record, false);
        self.superseded.remove(&item).into_iter().for_each(|old| self.set_live(old, false));
    }

    /// Makes every record of the item stop counting, though it keeps its place.
    pub fn retire_all(&mut self, item: Item) {
        let records = [self[item].record(), self.superseded.remove(&item)];
        records.into_iter().flatten().for_each(|record| self.set_live(record, false));
        self.release_formers(item);
    }

    /// Recharges an item whose name has a new length. It must not be marked as evictable.
    pub fn set_label_len(&mut self, item: Item, label_len: usize) {
        if self[item].record().is_some() {
            self.segments.refund(&self.shares(item));
            self.label_lens[item as usize] = label_len.try_into().expect("labels are short");
            self.segments.reserve(&self.shares(item));
        }
    }

    /// An evictable item's bytes do not make its segments dearer to reclaim.
    pub fn set_evictable(&mut self, item: Item, is_evictable: bool) {
        self.segments.set_evictable(&self.shares(item), is_evictable);
    }

    pub fn set_live(&self, record: RecordAt, is_live: bool) {
        self.ledger.iter().for_each(|ledger| ledger.bitmap().set(record, is_live));
    }

    pub fn is_live(&self, record: RecordAt) -> bool {
        self.ledger.as_ref().is_some_and(|ledger| ledger.bitmap().is_live(record))
    }

    /// Tells this use of the segment from all others. A segment that is not in use has none.
    pub fn generation(&self, segment: SegmentId) -> Option<u64> {
        Some(self.ledger.as_ref()?.bitmap().head(segment)?.generation)
    }

    /// Whether the ledger has a bit for the record, set or not.
    pub fn has_record(&self, record: RecordAt) -> bool {
        let head = self.ledger.as_ref().and_then(|ledger| ledger.bitmap().head(record.segment));
        head.is_some_and(|head| usize::from(record.index) < head.records)
    }

    /// Notes that the item has moved from `old`. Both records count until [`Self::end_move`].
    pub fn begin_move(&mut self, item: Item, old: RecordAt) {
        let new = self[item].record().expect("the item has its new place");
        // The old record of an item that has just been renamed may count no more.
        self.set_live(new, self.is_live(old));
        self.superseded.insert(item, old);
    }

    pub fn is_moving(&self, item: Item) -> bool {
        self.superseded.contains_key(&item)
    }

    /// Makes the old record stop counting. Call it once the new record is synced.
    pub fn end_move(&mut self, item: Item, old: RecordAt) {
        if self.superseded.get(&item) == Some(&old) {
            self.superseded.remove(&item);
            self.ledger.iter().for_each(|ledger| ledger.bitmap().give_up(old));
        }
    }

    /// Forgets a segment, which must be empty.
    pub fn erase(&mut self, segment: SegmentId) {
        self.segments.remove(segment);
        self.ledger.iter().for_each(|ledger| ledger.bitmap().erase(segment));
    }
}
