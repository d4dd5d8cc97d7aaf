//! Keeping the disk in step with the index: queueing values for it, and giving up their records.

use std::sync::Arc;

use tierio_policy::Slot;
use tierio_store::extents::{Extents, FileFields, Record};
use tierio_store::placements::{FormerRecord, Placement, Placements};
use tierio_types::fingerprint::fingerprint_in;
use tierio_types::version::Tag;

use crate::backlog::Backlog;
use crate::stashed::KeysAhead;
use crate::{Flag, KeyIndex};

/// What a record says of a key.
pub struct KeyLabel {
    pub namespace: Arc<str>,
    pub key: Box<[u8]>,
    pub expires_at_ms: Option<u64>,
    pub parent: Option<u64>,
    pub file: Option<FileFields>,
    pub tag: Option<Tag>,
}

impl KeyLabel {
    pub fn record(&self, extents: &Extents) -> Record<'_> {
        Record {
            namespace: Some(&self.namespace),
            key: &self.key,
            expires_at_ms: self.expires_at_ms,
            parent: self.parent.map(u64::to_le_bytes),
            extents: extents.clone(),
            file: self.file,
            tag: self.tag,
        }
    }
}

impl KeyIndex {
    pub fn placements(&self) -> &Placements {
        &self.placements
    }

    /// Access to segments and records. A key's placement must change only through [`Self::place`].
    pub fn placements_mut(&mut self) -> &mut Placements {
        &mut self.placements
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn backlog_mut(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    pub fn ahead_mut(&mut self) -> &mut KeysAhead {
        &mut self.ahead
    }

    /// Sets one of the two flags that choose a value's device.
    pub fn set_flag(&mut self, slot: Slot, flag: Flag, is_set: bool) {
        debug_assert!(matches!(flag, Flag::ReadSinceWritten | Flag::ReadFromCapacity));
        self.table[slot].set(flag, is_set);
    }

    /// What a record that is written now says of the key.
    pub fn label(&self, slot: Slot) -> KeyLabel {
        KeyLabel {
            namespace: self.table.namespace_name(slot).clone(),
            key: self.table.key(slot).into(),
            expires_at_ms: self.table[slot].expires_at_ms(),
            parent: self.parent_fingerprint(slot),
            file: self.mounts.fields(slot),
            tag: Some(self.versions.tag(slot)).filter(|tag| *tag != Default::default()),
        }
    }

    /// Notes a change to a key, which may have an old value on a device that is away, or one whose
    /// eviction is not synced yet. Every change to what a key means must call this.
    pub fn note_change(&self, namespace: &str, key: &[u8]) {
        self.placements.note_change(fingerprint_in(namespace, key));
    }

    pub(crate) fn note_change_of(&self, slot: Slot) {
        // A file's block is the same for ever.
        if !self.table[slot].is_block() {
            self.placements.note_change(self.table.fingerprint_of(slot));
        }
    }

    /// Gives the value a placement. The record that it had stops counting.
    pub fn place(&mut self, slot: Slot, placement: Placement) {
        if matches!(placement, Placement::Nowhere) {
            self.ahead.forget(slot);
        }
        if placement.is_only_in_memory() {
            self.backlog.forget_relabels(slot);
            self.placements.release_formers(slot);
        }
        if let Some(old) = self.replace_placement(slot, placement).record() {
            self.placements.retire(slot, old);
        }
    }

    /// As [`Self::place`], but the old record goes on counting.
    pub fn replace_placement(&mut self, slot: Slot, placement: Placement) -> Placement {
        self.readmit(slot);
        self.residents.remove(&mut self.table, slot);
        let old = self.placements.replace(slot, placement, self.table[slot].key.len());
        let backlog_bytes = self.backlog.bytes();
        self.backlog.follow(self.table[slot].len(), &old, &self.placements[slot]);
        self.charge_backlog(slot, backlog_bytes);
        self.residents.add(&mut self.table, slot, &self.placements[slot]);
        old
    }

    /// Charges the key's account with the change since the backlog had `old_bytes`.
    pub(crate) fn charge_backlog(&mut self, slot: Slot, old_bytes: usize) {
        let account = self.table.account_mut(slot);
        account.unwritten_bytes = account.unwritten_bytes + self.backlog.bytes() - old_bytes;
    }

    pub fn drop_from_disk(&mut self, slot: Slot) {
        match self.table[slot].memory {
            Some(_) => {
                self.give_up_record(slot);
                self.place(slot, Placement::Nowhere);
            }
            None => self.evict(slot),
        }
    }

    /// Clears the record of a value that is still right, without anyone waiting for a sync. A record
    /// that has a former name is left to be cleared as a change.
    pub(crate) fn give_up_record(&mut self, slot: Slot) {
        if !self.backlog.has_old_label(slot) {
            self.placements.give_up(slot, Some(self.table.fingerprint_of(slot)));
        }
    }

    /// Puts a value that is in memory in line for the disk, if there is one.
    pub fn queue(&mut self, slot: Slot) {
        if self.placements.has_disk() && self.table.account(slot).uses_disk() {
            let serial = self.backlog.next_serial();
            self.place(slot, Placement::Queued { serial });
            self.ahead.note_change(slot);
        }
    }

    /// Queues the value again, in such a way that a flush which is waiting for it goes on waiting.
    pub fn queue_again(&mut self, slot: Slot) {
        self.queue(slot);
        self.backlog.note_retry();
    }

    /// Queues the values in memory whose placement passes the test.
    pub fn queue_all(&mut self, is_wanted: impl Fn(&Placement) -> bool) {
        let settled = self.residents.all_settled(&self.table);
        let wanted: Vec<_> = settled.filter(|&slot| is_wanted(&self.placements[slot])).collect();
        wanted.into_iter().for_each(|slot| self.queue(slot));
    }

    pub fn queue_refused(&mut self) {
        for slot in self.backlog.take_refused_relabels() {
            self.relabel(slot);
            self.backlog.note_retry();
        }
        if self.backlog.has_refused_values() {
            self.queue_all(|placement| matches!(placement, Placement::Refused));
            self.backlog.note_retry();
        }
    }

    pub fn oldest_queued(&self) -> Option<Slot> {
        self.residents.queued.oldest()
    }

    /// The serial of the first value or relabel that the writer has yet to take.
    pub fn first_waiting(&self) -> Option<u64> {
        let queued = match self.oldest_queued().map(|slot| &self.placements[slot]) {
            Some(&Placement::Queued { serial }) => Some(serial),
            _ => None,
        };
        self.backlog.due_relabels().map(|(_, serial)| serial).chain(queued).min()
    }

    /// The serial of the first value or relabel that the disk has neither taken nor refused.
    pub fn first_unsettled(&self) -> Option<u64> {
        self.backlog.first_being_written().into_iter().chain(self.first_waiting()).min()
    }

    /// Takes the key off the disk while its records go on counting. The caller gives it another
    /// placement or removes it, and hands the records to [`Self::keep_formers`].
    pub fn take_formers(&mut self, slot: Slot) -> Vec<FormerRecord> {
        let (formers, has_taken_present) = self.placements.take_formers(slot);
        if has_taken_present {
            self.replace_placement(slot, Placement::Nowhere);
        }
        formers
    }

    /// The records count until the key's next one is safe, if it is to get one.
    pub fn keep_formers(&mut self, slot: Slot, formers: Vec<FormerRecord>) {
        self.placements.keep_formers(slot, formers);
    }

    pub fn has_formers(&self, slot: Slot) -> bool {
        self.placements.has_formers(slot)
    }

    /// `key` must be free. With `must_last`, the old record counts until the new one does.
    pub fn rename(&mut self, slot: Slot, key: &[u8], must_last: bool) {
        self.unlist_key(slot);
        self.readmit(slot);
        self.note_change_of(slot);
        self.table.rename(slot, key);
        self.note_change_of(slot);
        self.placements.set_label_len(slot, key.len());
        if !must_last {
            self.placements.retire_all(slot);
        }
        self.relabel(slot);
        self.list_key(slot);
    }

    /// Has a new record written for the value. One that is still queued has none yet to replace.
    pub fn relabel(&mut self, slot: Slot) {
        let placement = &self.placements[slot];
        if !matches!(placement, Placement::Nowhere) {
            self.ahead.note_change(slot);
        }
        if placement.record().is_some() || matches!(placement, Placement::Writing) {
            self.backlog.add_relabel(slot);
        }
    }
}
