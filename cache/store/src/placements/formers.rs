//! Records that go on counting until what replaces them is safe.
//!
//! A put gives up the old value at once. But a file that was synced must survive a crash in the
//! close, `fsync` or rename that replaces it. If both records are found at a start, the newer wins.

use super::{Item, Placements, Shares};
use crate::extents::{RecordAt, SegmentId};

pub struct FormerRecord {
    record: RecordAt,
    /// These bytes stay charged, so that their segments do not pass for empty.
    shares: Shares,
}

impl Placements {
    /// Takes the item's former records, and its present one if that counts. In that case it returns
    /// `true`, and the caller must [replace](Self::replace) the placement without retiring it.
    pub fn take_formers(&mut self, item: Item) -> (Vec<FormerRecord>, bool) {
        let mut formers = self.formers.remove(&item).unwrap_or_default();
        let present = self[item].record().filter(|&at| self.is_live(at));
        if let Some(record) = present {
            let shares = self.shares(item);
            self.segments.reserve(&shares);
            self.superseded.remove(&item).into_iter().for_each(|old| self.set_live(old, false));
            formers.push(FormerRecord { record, shares });
        }
        (formers, present.is_some())
    }

    /// The records count until the item's next one is safe, if it is to get one.
    pub fn keep_formers(&mut self, item: Item, formers: Vec<FormerRecord>) {
        if !formers.is_empty() {
            self.formers.entry(item).or_default().extend(formers);
        }
        if self[item].is_only_in_memory() {
            self.release_formers(item);
        }
    }

    pub fn former_records(&self, item: Item) -> impl Iterator<Item = RecordAt> {
        self.formers.get(&item).into_iter().flatten().map(|former| former.record)
    }

    pub fn has_formers(&self, item: Item) -> bool {
        self.formers.contains_key(&item)
    }

    pub fn release_formers(&mut self, item: Item) {
        if !self.formers.is_empty() {
            self.formers.remove(&item).into_iter().flatten().for_each(|one| self.release(&one));
        }
    }

    /// A disk that is so full as to need the segment gives up the former records in it.
    pub fn release_formers_in(&mut self, segment: SegmentId) {
        let is_in = |former: &mut FormerRecord| former.shares.iter().any(|one| one.0 == segment);
        let all = self.formers.values_mut();
        let evicted: Vec<_> = all.flat_map(|formers| formers.extract_if(.., is_in)).collect();
        evicted.iter().for_each(|former| self.release(former));
    }

    /// Makes a record that has been [taken](Self::take_formers) stop counting.
    pub fn release(&mut self, former: &FormerRecord) {
        self.set_live(former.record, false);
        self.segments.refund(&former.shares);
    }
}
