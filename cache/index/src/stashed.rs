//! Keeping each key that is ahead of the disk in the stash, so that a crash does not lose it.
//!
//! A key is *ahead* from its put, rename or change of attributes until the ledger's file has the
//! record that says so. For that long it has an entry with what an upgrade would [save](SavedKey) of
//! it. The supervisor holds the heaps, so the successor can copy the values that the entries name.
//!
//! Entries are written as the index is unlocked, when a key's value, version and attributes agree.
//! They are removed at once, since an entry must not name room that has been freed, nor bring back
//! a key that has gone.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::arena::Lease;
use tierio_io::stash::{Stash, StashCell, StashEntry, Stashed};
use tierio_policy::Slot;

use crate::handover::SavedKey;
use crate::losses::LossRecord;
use crate::slot_map::SlotMap;
use crate::{IndexGuard, KeyIndex};

/// Puts wait for the disk at this many bytes of entries, which take up to twice as much of the stash.
const FULL_AT_BYTES: usize = 32 << 20;
/// What an entry takes besides its key and the name of its namespace.
const ENTRY_BYTES: usize = 128;

#[derive(Serialize, Deserialize)]
pub struct StashedKey {
    pub namespace: Arc<str>,
    /// The id of the arena that has the value.
    pub arena: u64,
    pub saved: SavedKey,
}

impl Stashed for StashedKey {
    const KIND: [u8; 8] = *b"kv-key  ";
}

#[derive(Default)]
struct KeyAhead {
    /// The entry with what it is charged. It is dropped before `written`, whose room it may name.
    entry: Option<(StashEntry, usize)>,
    is_changed: bool,
    /// The commit that has given the key a record which the ledger's file still lacks.
    commit: Option<u64>,
    /// Keeps the value's room until then, though the index may drop it from memory.
    written: Option<Arc<Lease>>,
}

/// The keys to which one commit has given records.
pub struct WrittenKeys(u64, Vec<Slot>);

#[derive(Default)]
pub struct KeysAhead {
    keys: SlotMap<KeyAhead>,
    changed: Vec<Slot>,
    written: Vec<Slot>,
    commits: u64,
    entry_bytes: usize,
    has_ledger_failed: bool,
    /// No entry is made until the process has taken over.
    stash: Option<(Stash, Arc<StashCell<LossRecord>>)>,
}

impl KeysAhead {
    pub(crate) const BYTES_PER_KEY: usize = SlotMap::<KeyAhead>::BYTES_PER_SLOT;

    pub fn start_stashing(&mut self, stash: Stash, losses: Arc<StashCell<LossRecord>>) {
        losses.change(|losses| losses.has_ledger_failed = self.has_ledger_failed);
        self.stash = Some((stash, losses));
        Vec::from_iter(self.keys.slots()).into_iter().for_each(|it| self.note_change(it));
    }

    pub(crate) fn note_change(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.keys.get_or_add(slot).is_changed, true) {
            self.changed.push(slot);
        }
    }

    /// Call this before the key's value is freed.
    pub(crate) fn forget(&mut self, slot: Slot) {
        if let Some(KeyAhead { entry: Some((_, bytes)), .. }) = &self.keys.remove(slot) {
            self.entry_bytes -= bytes;
        }
    }

    /// Notes that the key has a new record, and `value` too if its bytes have just been written.
    pub fn note_written(&mut self, slot: Slot, value: Option<&Arc<Lease>>) {
        let key = self.keys.get_or_add(slot);
        key.commit = Some(self.commits);
        key.written = value.cloned().or(key.written.take());
        self.written.push(slot);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.entry_bytes >= FULL_AT_BYTES
    }

    /// Notes how the last write or sync of the ledger has ended.
    pub fn note_ledger(&mut self, has_failed: bool) {
        let is_news = std::mem::replace(&mut self.has_ledger_failed, has_failed) != has_failed;
        if let Some((_, losses)) = self.stash.as_ref().filter(|_| is_news) {
            losses.change(|losses| losses.has_ledger_failed = has_failed);
        }
    }

    pub fn end_commit(&mut self) -> WrittenKeys {
        self.commits += 1;
        WrittenKeys(self.commits - 1, std::mem::take(&mut self.written))
    }
}

impl Drop for KeysAhead {
    /// A start that fails must leave the entries to the next, as a crash does.
    fn drop(&mut self) {
        self.keys.values_mut().for_each(|key| std::mem::forget(key.entry.take()));
    }
}

impl WrittenKeys {
    /// Call this once the ledger has been written, or has failed.
    pub fn confirm(self, mut index: IndexGuard<'_>, has_ledger_failed: bool) {
        index.ahead.note_ledger(has_ledger_failed);
        let mut values = Vec::with_capacity(self.1.len());
        for slot in self.1 {
            let key = index.ahead.keys.get_mut(slot).filter(|key| key.commit == Some(self.0));
            if let Some(key) = key {
                key.commit = None;
                values.extend(key.written.take());
                update_entry(&mut index, slot);
            }
        }
        // No entry names their room now, and puts need not wait while it is given back.
        drop(index);
        drop(values);
    }
}

pub(crate) fn stash_changes(index: &mut KeyIndex) {
    let mut changed = std::mem::take(&mut index.ahead.changed);
    changed.drain(..).for_each(|slot| update_entry(index, slot));
    index.ahead.changed = changed;
}

fn update_entry(index: &mut KeyIndex, slot: Slot) {
    let Some(key) = index.ahead.keys.get(slot) else { return };
    let has_record = index.placements[slot].record().is_some();
    if has_record && key.commit.is_none() && !index.backlog.has_old_label(slot) {
        return index.ahead.forget(slot);
    }
    let namespace = index.table.namespace_name(slot);
    let bytes = ENTRY_BYTES + namespace.len() + index.table.key(slot).len();
    let mut saved = SavedKey::of(index, slot);
    let mut heap = index.heap_of(slot);
    if has_record {
        saved.room = key.written.as_ref().map(|it| it.room().clone()).unwrap_or_default();
        heap = key.written.as_ref().map_or(heap, |it| it.heap());
    }
    let (namespace, arena) = (namespace.clone(), heap.arena().id());
    let stashed = StashedKey { namespace, arena, saved };

    let KeysAhead { keys, entry_bytes, stash, .. } = &mut index.ahead;
    let key = keys.get_mut(slot).expect("it has just been found");
    key.is_changed = false;
    match (&mut key.entry, stash) {
        (Some((entry, _)), _) => entry.set(&stashed),
        (None, Some((stash, _))) => {
            key.entry = Some((stash.add(&stashed), bytes));
            *entry_bytes += bytes;
        }
        (None, None) => {}
    }
}
