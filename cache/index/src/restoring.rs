//! Making keys from the records on a disk: all at once at a start, or one by one afterwards.

use std::sync::Arc;

use tierio_io::arena::Heap;
use tierio_local::wire::kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES};
use tierio_local::wire::tenant::split_stored_name;
use tierio_policy::Slot;
use tierio_store::extents::{Record, RecordAt, Scanned};
use tierio_store::placements::{Placement, Placements};
use tierio_types::fingerprint::{fingerprint_in, fingerprint_of_namespace};

use crate::{BLOCKS, Flag, KeyIndex, Need, Now};

/// The fingerprints whose change voids the record: its key's, its namespace's, its tenant's and that
/// of all keys.
pub fn fingerprints_of_record(record: &Record<'_>) -> [u64; 4] {
    let namespace = record.namespace.unwrap_or_default();
    let own = fingerprint_in(namespace, record.key);
    let tenant = namespace.strip_suffix(split_stored_name(namespace).1).unwrap_or_default();
    let [of_namespace, of_tenant, of_all] = [namespace, tenant, ""].map(fingerprint_of_namespace);
    match namespace {
        BLOCKS => [own; 4],
        _ => [own, of_namespace, of_tenant, of_all],
    }
}

/// An index that is being filled at a start. No key can be found until [`Self::finish`].
pub struct Restoration {
    index: KeyIndex,
    now: Now,
    /// This and the next two are indexed by slot. A key without a parent has zero in `parents`.
    fingerprints: Vec<u64>,
    parents: Vec<u64>,
    sequences: Vec<u64>,
}

impl Restoration {
    pub fn new(heap: Arc<Heap>) -> Self {
        let (fingerprints, parents, sequences) = Default::default();
        Self { index: KeyIndex::new(heap), now: Now::read(), fingerprints, parents, sequences }
    }

    pub fn placements_mut(&mut self) -> &mut Placements {
        &mut self.index.placements
    }

    /// Returns whether the record has been taken, and so goes on counting.
    pub fn add(&mut self, Scanned { at, record, sequence, .. }: &Scanned<'_>) -> bool {
        let index = &mut self.index;
        let name = record.namespace.filter(|_| index.is_worth_restoring(record, self.now));
        let Some(namespace) = name.and_then(|name| index.table.namespaces.find_or_add(name)) else {
            return false;
        };
        let (slot, fingerprint) = index.table.push(namespace, record.key);
        index.restore_as(slot, *at, record);
        self.fingerprints.push(fingerprint);
        self.parents.push(record.parent.map_or(0, u64::from_le_bytes));
        self.sequences.push(*sequence);
        true
    }

    pub fn finish(mut self) -> KeyIndex {
        // A crash while a value is moved leaves it two records.
        for slot in self.index.table.index_all(&self.fingerprints, &self.sequences) {
            self.index.unlink(slot);
        }
        self.restore_chains();
        for slot in 0..self.index.table.end() {
            if self.index[slot].is_block() {
                self.index.enter_block(slot);
            }
        }
        self.index
    }

    /// A parent that was moved is found after its children, and the policy must hear of it first.
    fn restore_chains(&mut self) {
        let mut is_seen = fixedbitset::FixedBitSet::with_capacity(self.fingerprints.len());
        let mut line: Vec<Slot> = Vec::new();
        for slot in 0..self.index.table.end() {
            let mut next = Some(slot).filter(|&slot| {
                !self.index.table[slot].is_free() && !self.index.table[slot].is_block()
            });
            while let Some(slot) = next.filter(|&slot| !is_seen.put(slot as usize)) {
                line.push(slot);
                next = self.recorded_parent(slot);
            }
            // Keys that were deleted and put again can have come to name one another.
            let mut parent = next.filter(|next| !line.contains(next));
            while let Some(slot) = line.pop() {
                let (namespace, hash) =
                    (self.index.table[slot].namespace, self.fingerprints[slot as usize]);
                self.index.policy.insert(slot, namespace, hash, parent);
                parent = Some(slot);
            }
        }
    }

    fn recorded_parent(&self, slot: Slot) -> Option<Slot> {
        let wanted = Some(self.parents[slot as usize]).filter(|&wanted| wanted != 0)?;
        let is_it = |&at: &Slot| {
            self.fingerprints[at as usize] == wanted && !self.index.table[at].is_free()
        };
        let before = slot.checked_sub(1).filter(is_it);
        let parent = before.or_else(|| self.index.table.find_by_fingerprint(wanted, |_| true))?;
        (self.index.table[parent].namespace == self.index.table[slot].namespace).then_some(parent)
    }
}

impl KeyIndex {
    fn is_worth_restoring(&self, record: &Record<'_>, now: Now) -> bool {
        let len = record.value_bytes();
        let is_sound = (1..=MAX_KEY_BYTES).contains(&record.key.len())
            && !record.extents.is_empty()
            && len <= MAX_VALUE_BYTES;
        // With less memory than before, a value may be too large ever to load.
        let fits = len <= self.heap.limit_bytes();
        is_sound && fits && record.expires_at_ms.is_none_or(|at_ms| at_ms > now.epoch_ms)
    }

    /// Makes a new entry what its record says.
    fn restore_as(&mut self, slot: Slot, at: RecordAt, record: &Record<'_>) {
        self.describe(slot, record.value_bytes(), record.expires_at_ms);
        self.placements.replace(slot, Placement::on_disk(at, &record.extents), record.key.len());
        self.table[slot].set(Flag::Block, record.namespace == Some(BLOCKS));
        record.file.iter().for_each(|&fields| self.mounts.restore(slot, fields));
        record.tag.iter().for_each(|&tag| self.versions.restore(slot, tag));
    }

    /// The block's new entry is removed if the block is there under another name.
    fn enter_block(&mut self, slot: Slot) {
        if !self.blocks.add(self.table.key(slot), slot, self.table[slot].len()) {
            self.remove(slot);
        }
    }

    /// Restores the key of a record whose device has returned. Returns whether it was taken.
    pub fn restore(&mut self, at: RecordAt, record: &Record<'_>, now: Now) -> bool {
        let (need, name) = (Need::plain(now), record.namespace.unwrap_or_default());
        record.namespace.is_some()
            && self.is_worth_restoring(record, now)
            && self.fit_quota(name, None, record.value_bytes(), need)
            && self.fit_budget(
                self.home_of(name),
                None,
                [record.key.len(), record.value_bytes()],
                need,
            )
            && self.fit_index(need)
            && self.insert_record(at, record)
    }

    /// The record's key must not be there. Returns whether there was room for its namespace.
    pub fn insert_record(&mut self, at: RecordAt, record: &Record<'_>) -> bool {
        let name = record.namespace.unwrap_or_default();
        let Some(namespace) = self.table.namespaces.find_or_add(name) else { return false };
        let (slot, _) = self.table.insert(namespace, record.key);
        self.restore_as(slot, at, record);
        if self.table[slot].is_block() {
            self.enter_block(slot);
        } else {
            self.enter_policy(slot, record.parent.map(u64::from_le_bytes));
            self.list_key(slot);
        }
        true
    }
}
