//! The records of one commit of the writer: taking them from the index, and telling the index what
//! became of them. Keys go on changing meanwhile, and a record that is out of date never counts.

use std::sync::Arc;

use tierio_index::{Flag, KeyIndex, KeyLabel};
use tierio_io::arena::Lease;
use tierio_policy::Slot;
use tierio_store::extents::{Commit, CommitSource, Extents, RecordAt};
use tierio_store::placements::{Placement, disk_bytes};

use super::commit::Placed;

const MAX_COMMIT_VALUES: usize = 8192;
const MAX_COMMIT_LABEL_BYTES: usize = 256 << 10;
/// The most that an extent takes of a record.
pub const EXTENT_BYTES: usize = 24;

/// Why a record was not written.
#[derive(Clone, Copy, PartialEq)]
pub enum Setback {
    Refusal,
    /// A device has left, and another may take the record.
    DeviceLeft,
    /// The last device of a node without a disk budget has been drained.
    NoDisk,
}

/// A value on its way to the disk.
pub struct OutgoingValue {
    slot: Slot,
    pub label: KeyLabel,
    pub value: Arc<Lease>,
    /// This is written in place of a tenant's value.
    pub snapshot: Option<CommitSource>,
}

impl OutgoingValue {
    /// Takes one queued value or more, and says what they need of the disk.
    pub fn take(index: &mut KeyIndex, limit_bytes: usize) -> (Vec<Self>, usize) {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(slot) = index.oldest_queued().filter(|_| batch.len() < MAX_COMMIT_VALUES) {
            let needed_bytes = disk_bytes(index.table().key(slot).len(), index[slot].len());
            if !batch.is_empty() && bytes + needed_bytes > limit_bytes {
                break;
            }
            bytes += needed_bytes;
            let value = index.lend(slot).expect("a queued value is in memory").into();
            batch.push(Self { slot, label: index.label(slot), value, snapshot: None });
            index.backlog_mut().cancel_relabel(slot);
            index.place(slot, Placement::Writing);
        }
        (batch, bytes)
    }

    pub fn add_to(&self, commit: &mut Commit<'_>) -> Placed {
        let source =
            self.snapshot.clone().unwrap_or_else(|| CommitSource::Value(self.value.clone()));
        let extents = commit.add_whole(&source)?;
        Ok((commit.add_record(self.label.record(&extents))?, extents))
    }

    /// Tells the index how the write went. Returns the record if it now counts.
    pub fn settle(
        &self,
        index: &mut KeyIndex,
        placed: Option<&(RecordAt, Extents)>,
        setback: Setback,
    ) -> Option<(Slot, RecordAt)> {
        let slot = self.slot;
        // Our lease keeps the address from being reused, so a later value cannot pass for this one.
        if !(matches!(index.placements()[slot], Placement::Writing) && index.has(slot, &self.value))
        {
            return None;
        }
        let Some((record, extents)) = placed else {
            match setback {
                Setback::Refusal => index.place(slot, Placement::Refused),
                Setback::DeviceLeft => index.queue_again(slot),
                Setback::NoDisk => index.place(slot, Placement::Nowhere),
            }
            return None;
        };
        index.place(slot, Placement::on_disk(*record, extents));
        index.ahead_mut().note_written(slot, Some(&self.value));
        index.set_flag(slot, Flag::ReadSinceWritten, false);
        // The record may have a name that the value has given up.
        (!index.backlog().is_relabel_due(slot)).then(|| {
            index.placements().set_live(*record, true);
            (slot, *record)
        })
    }
}

/// A new record for a value that has another key or other attributes. Its bytes stay put.
pub struct Relabel {
    slot: Slot,
    label: KeyLabel,
    old: RecordAt,
    extents: Extents,
}

impl Relabel {
    /// The keys for the next commit, and what their records need of the disk.
    pub fn due(index: &KeyIndex) -> (Vec<Slot>, usize) {
        let mut bytes = 0;
        let slots = index.backlog().due_relabels().map(|(slot, _)| slot).take_while(|&slot| {
            let (fits, extents) =
                (bytes < MAX_COMMIT_LABEL_BYTES, index.placements()[slot].extents());
            bytes += disk_bytes(index.table().key(slot).len(), 0) + extents.len() * EXTENT_BYTES;
            fits
        });
        (slots.collect(), bytes)
    }

    pub fn take(index: &mut KeyIndex, slots: &[Slot]) -> Vec<Self> {
        let take = |&slot: &Slot| {
            let (old, extents) =
                (index.placements()[slot].record()?, index.placements()[slot].extents());
            let was_due = index.backlog_mut().begin_relabel(slot);
            was_due.then(|| Self { slot, label: index.label(slot), old, extents })
        };
        slots.iter().filter_map(take).collect()
    }

    pub fn add_to(&self, commit: &mut Commit<'_>) -> Placed {
        Ok((commit.add_record(self.label.record(&self.extents))?, self.extents.clone()))
    }

    /// Tells the index how the write went. Returns the new record if it now counts.
    pub fn settle(
        &self,
        index: &mut KeyIndex,
        placed: Option<&(RecordAt, Extents)>,
        setback: Setback,
    ) -> Option<(Slot, RecordAt)> {
        let (slot, record) = (self.slot, index.placements()[self.slot].record());
        index.backlog_mut().end_relabel(slot);
        match placed {
            _ if index.backlog().is_relabel_due(slot) || record.is_none() => {}
            // The value has been moved meanwhile, perhaps under its old name.
            _ if record != Some(self.old) || setback == Setback::DeviceLeft => {
                index.relabel(slot);
                index.backlog_mut().note_retry();
            }
            Some((record, extents)) => {
                let formers = index.take_formers(slot);
                index.place(slot, Placement::on_disk(*record, extents));
                index.placements().set_live(*record, true);
                index.keep_formers(slot, formers);
                index.ahead_mut().note_written(slot, None);
                return Some((slot, *record));
            }
            None => {
                index.backlog_mut().refuse_relabel(slot);
                index.placements_mut().release_formers(slot);
            }
        }
        None
    }
}
