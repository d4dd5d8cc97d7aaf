//! Devices that are away. Their records go on counting, so each change meanwhile is noted by a
//! fingerprint, and a record that such a change has outdated is void when its device returns.

use std::collections::BTreeSet;

use super::Placements;
use crate::extents::{DeviceId, ExtentStore, Scanned, SegmentId};

#[derive(Default)]
pub(super) struct Absences {
    /// The devices whose items have been taken offline.
    away: BTreeSet<DeviceId>,
    /// The segments with records of striped items that are partly on such a device.
    stripes: BTreeSet<SegmentId>,
    departures: u64,
    notes_changes: bool,
}

/// What is to become of a record that a scan has found.
pub enum Standing {
    Void,
    Offline,
    Counts,
}

impl Placements {
    /// Every change must be told, whether or not an item has that fingerprint now.
    pub fn note_change(&self, fingerprint: u64) {
        self.note_change_after_eviction(fingerprint);
        if let Some(ledger) = self.ledger.as_ref().filter(|_| self.absences.notes_changes) {
            ledger.bitmap().note_changed_key(fingerprint);
        }
    }

    /// As [`Self::note_change`], for a fingerprint that stands for many items.
    pub fn note_change_of_many(&self, fingerprint: u64) {
        self.note_change(fingerprint);
        // Any of them may have been evicted since the last sync.
        self.ledger.iter().for_each(|ledger| ledger.bitmap().require_sync());
    }

    /// Goes on noting changes if the last node was doing so.
    pub fn resume_absences(&mut self) {
        let is_kept = self.ledger.as_ref().is_some_and(|ledger| ledger.bitmap().missed.is_kept());
        self.absences.notes_changes = is_kept;
    }

    /// Notes that the device is away. If it was not before, returns `true`, and the caller takes
    /// its items offline.
    pub fn note_departure(&mut self, device: DeviceId) -> bool {
        let is_news = self.absences.away.insert(device);
        if let Some(ledger) = self.ledger.as_ref().filter(|_| is_news) {
            ledger.bitmap().note_departure(device);
            self.absences.departures += 1;
            self.absences.notes_changes = true;
        }
        is_news
    }

    /// The segment has a record whose bytes are partly on a device that is away.
    pub fn note_offline_stripe(&mut self, segment: SegmentId) {
        self.absences.stripes.insert(segment);
    }

    /// Ends the absence of a device that is back or drained. Returns the segments elsewhere that
    /// may have records of its data.
    pub fn end_absence(&mut self, device: DeviceId) -> BTreeSet<SegmentId> {
        self.absences.away.remove(&device);
        self.absences.stripes.clone()
    }

    /// How often a device has left, if changes are still being noted for any.
    pub fn departures(&self) -> Option<u64> {
        self.absences.notes_changes.then_some(self.absences.departures)
    }

    /// Drops the list of changes, once no device has a record left that a change could void.
    pub fn stop_noting_changes(&mut self) {
        self.absences.notes_changes = false;
        self.absences.stripes.clear();
        self.ledger.iter().for_each(|ledger| ledger.bitmap().end_missed());
    }

    pub fn standing_of(
        &mut self,
        store: &ExtentStore,
        found: &Scanned<'_>,
        fingerprints: impl FnOnce() -> [u64; 4],
    ) -> Standing {
        if !store.still_counts(found, fingerprints) {
            Standing::Void
        } else if found.devices().all(|device| store.is_attached(device)) {
            Standing::Counts
        } else {
            self.note_offline_stripe(found.at.segment);
            Standing::Offline
        }
    }
}
