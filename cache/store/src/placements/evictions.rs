//! Records that were given up for lack of room, and that a power cut could still bring back.
//!
//! That is harmless while the value is right, so an eviction waits for no sync. But if its key then
//! changes, the change must wait for one, though the key has no record left to clear.

use std::collections::HashMap;

use super::{Item, Placements};

/// Beyond this many, one sync is cheaper than remembering them.
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
pub(super) struct UnsyncedEvictions {
    /// By fingerprint, the epoch of the ledger in which the record was cleared.
    epochs: HashMap<u64, u64>,
}

impl Placements {
    /// Clears the item's records, whose value is still right. It must leave the disk next. An item
    /// that can change has a fingerprint.
    pub fn give_up(&mut self, item: Item, fingerprint: Option<u64>) {
        let (Some(ledger), Some(record)) = (&self.ledger, self[item].record()) else { return };
        let (mut bitmap, evictions) = (ledger.bitmap(), &mut self.evictions);
        self.superseded
            .remove(&item)
            .into_iter()
            .chain([record])
            .for_each(|one| bitmap.give_up(one));
        if evictions.epochs.len() == MAX_REMEMBERED {
            evictions.epochs.retain(|_, epoch| *epoch > bitmap.synced_epoch);
            if evictions.epochs.len() > MAX_REMEMBERED / 2 {
                bitmap.require_sync();
                evictions.epochs.clear();
            }
        }
        evictions.epochs.extend(fingerprint.map(|fingerprint| (fingerprint, bitmap.epoch)));
    }

    pub(super) fn note_change_after_eviction(&self, fingerprint: u64) {
        if let (Some(ledger), Some(&epoch)) =
            (&self.ledger, self.evictions.epochs.get(&fingerprint))
        {
            let mut bitmap = ledger.bitmap();
            if epoch > bitmap.synced_epoch {
                bitmap.require_sync();
            }
        }
    }
}
