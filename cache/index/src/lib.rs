//! The index of one node's KV: every key, and whether its value is in memory, on the disk or both.
//!
//! [`KeyIndex`] is behind one lock, and no I/O happens under that. A key has a *slot*, a dense
//! number that it keeps until it goes, and all the index's parts go by slot: the [`KeyTable`] that
//! finds it, the [`Policy`] that says when it is evicted, its pins, its expiry and its version. The
//! slot is also its item in the store's [`Placements`], so the index says *that* a value is written
//! or given up and never *where*. Segments are the business of the writer, in `tierio-kv`.
//!
//! The parts know nothing of one another. This type keeps them in step, and its fields are private
//! so that every change goes through it. Start with [`KeyIndex::set_value`] and `unlink`, which
//! between them touch every part.

mod accounts;
mod admission;
mod backlog;
mod blocks;
mod entry;
mod expiry;
mod files;
mod handover;
mod keys;
mod losses;
mod memory;
mod mounts;
mod namespaces;
mod orphans;
mod pins;
mod residents;
mod restoring;
mod retention;
mod shared;
mod slot_map;
mod stashed;
mod table;
mod versions;
mod watches;
mod write_back;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::{Index, Range};
use std::sync::Arc;

use tierio_io::arena::{Draft, Heap};
use tierio_policy::{Group, Policy, Slot};
use tierio_store::placements::{Placement, Placements};
use tierio_types::version::KvVersion;

pub use accounts::charge;
pub use accounts::{AccountId, Budget, MAX_TENANTS, OWNER};
pub use admission::Parent;
use backlog::Backlog;
pub use blocks::{BLOCKS, BlockIndex, key_of_block};
pub use entry::{Flag, KeyEntry, Now};
use expiry::Expiry;
pub use handover::SavedKeys;
pub use losses::LossRecord;
use memory::PendingLoad;
pub use memory::{Lack, Loaded, Loading};
use mounts::MountedNamespaces;
pub use mounts::ValueStamp;
pub use namespaces::too_many_namespaces;
use orphans::Orphans;
pub use pins::OwnPins;
use pins::Pins;
use residents::Residents;
pub use restoring::{Restoration, fingerprints_of_record};
pub use retention::Need;
pub use shared::{IndexGuard, SharedIndex};
use stashed::KeysAhead;
pub use stashed::{StashedKey, WrittenKeys};
use table::KeyTable;
use versions::Versions;
pub use versions::{ValueInfo, VersionedValue};
pub use watches::LossWatch;
use watches::LossWatches;
pub use write_back::KeyLabel;

/// Bounds the time under the index's lock, whatever the size of a batch.
pub const KEYS_PER_STEP: usize = 1024;

pub struct KeyIndex {
    table: KeyTable,
    policy: Policy,
    residents: Residents,
    expiry: Expiry,
    pins: Pins,
    orphans: Orphans,
    /// The keys that the policy has given up and a device still has, each with its parent's
    /// fingerprint. See [`Self::make_evictable`].
    evictable: BTreeMap<(Group, Slot), Option<u64>>,
    /// The held keys that the policy passes over, each with the second at which its hold is over.
    set_aside: VecDeque<(Slot, u32)>,
    placements: Placements,
    backlog: Backlog,
    ahead: KeysAhead,
    /// The reads from the disk of values that are still current.
    loads: HashMap<Slot, PendingLoad>,
    last_load: u64,
    mounts: MountedNamespaces,
    blocks: BlockIndex,
    versions: Versions,
    watches: LossWatches,
    evictions: u64,
    expirations: u64,
    /// The bytes of all entries, blocks of files included.
    entry_bytes: usize,
    /// What the disk is sure to hold, with the room that reclaiming needs taken off.
    disk_holds_bytes: usize,
    /// The node's own heap.
    heap: Arc<Heap>,
}

impl Index<Slot> for KeyIndex {
    type Output = KeyEntry;

    fn index(&self, slot: Slot) -> &KeyEntry {
        &self.table[slot]
    }
}

impl KeyIndex {
    pub fn new(heap: Arc<Heap>) -> Self {
        Self {
            table: KeyTable::default(),
            policy: Policy::default(),
            residents: Residents::default(),
            expiry: Expiry::default(),
            pins: Pins::default(),
            orphans: Orphans::default(),
            evictable: BTreeMap::new(),
            set_aside: VecDeque::new(),
            placements: Placements::default(),
            backlog: Backlog::default(),
            ahead: KeysAhead::default(),
            loads: HashMap::new(),
            last_load: 0,
            mounts: MountedNamespaces::default(),
            blocks: BlockIndex::default(),
            versions: Versions::default(),
            watches: LossWatches::default(),
            evictions: 0,
            expirations: 0,
            entry_bytes: 0,
            disk_holds_bytes: 0,
            heap,
        }
    }

    pub fn table(&self) -> &KeyTable {
        &self.table
    }

    pub fn versions(&self) -> &Versions {
        &self.versions
    }

    pub fn versions_mut(&mut self) -> &mut Versions {
        &mut self.versions
    }

    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    pub fn expirations(&self) -> u64 {
        self.expirations
    }

    pub fn blocks(&self) -> &BlockIndex {
        &self.blocks
    }

    pub fn blocks_mut(&mut self) -> &mut BlockIndex {
        &mut self.blocks
    }

    pub fn expiry_mut(&mut self) -> &mut Expiry {
        &mut self.expiry
    }

    /// What the keys are charged, which falls as they go, though their slots are kept for reuse.
    fn charged_bytes(&self) -> usize {
        self.bytes_beside_policy() + self.table.len() * Policy::BYTES_PER_ENTRY
    }

    /// The memory that the index itself takes.
    pub fn memory_bytes(&self) -> usize {
        self.bytes_beside_policy() + self.policy.memory_bytes()
    }

    fn bytes_beside_policy(&self) -> usize {
        let for_stash = usize::from(self.placements.has_disk()) * KeysAhead::BYTES_PER_KEY;
        let per_key = self.placements.bytes_per_item() + self.versions.bytes_per_key() + for_stash;
        self.table.memory_bytes() + self.table.len() * per_key + self.mounts.memory_bytes()
    }

    /// The bytes of the values, without those of blocks.
    pub fn value_bytes(&self) -> usize {
        self.entry_bytes - self.blocks.bytes()
    }

    pub fn namespace(&self, name: &str) -> Option<Group> {
        self.table.namespaces.find(name)
    }

    /// A key whose time is up is not found, whether or not it has been removed yet.
    pub fn find(&self, namespace: Option<Group>, key: &[u8], now: Now) -> Option<Slot> {
        self.table.find(namespace?, key).filter(|&slot| !self.table[slot].has_expired(now))
    }

    pub fn find_named(&self, namespace: &str, key: &[u8], now: Now) -> Option<Slot> {
        self.find(self.namespace(namespace), key, now)
    }

    /// As [`Self::find`], but clears away a key whose time is up.
    pub fn find_to_replace(&mut self, namespace: &str, key: &[u8], now: Now) -> Option<Slot> {
        let mut existing = self.namespace(namespace).and_then(|id| self.table.find(id, key));
        if let Some(slot) = existing.take_if(|slot| self.table[*slot].has_expired(now)) {
            self.expire(slot);
        }
        existing
    }

    /// The namespace's keys that have these slots and have not expired.
    pub fn keys_among(
        &self,
        namespace: &str,
        slots: Range<Slot>,
        now: Now,
    ) -> impl Iterator<Item = Slot> {
        let namespace = self.namespace(namespace);
        slots.filter(move |&slot| {
            let entry = &self.table[slot];
            Some(entry.namespace) == namespace && !entry.is_free() && !entry.has_expired(now)
        })
    }

    /// What another node is told of the key's value.
    pub fn versioned(&self, slot: Slot) -> VersionedValue {
        let (entry, file) = (&self.table[slot], self.mounts.fields(slot));
        let value = ValueInfo { len: entry.len(), expires_at_ms: entry.expires_at_ms(), file };
        VersionedValue { version: self.versions.tag(slot).version, value }
    }

    /// Gives the key a value in memory, in place of any other. It must be [at home](Self::heap_for).
    pub fn set_value(&mut self, slot: Slot, value: Draft, expires_at_ms: Option<u64>) {
        assert!(Arc::ptr_eq(value.heap(), self.heap_of(slot)), "a value is in another's memory");
        self.note_change_of(slot);
        // A queued key keeps its turn, so one that is often replaced still reaches the disk.
        let keeps_turn = matches!(self.placements[slot], Placement::Queued { .. });
        if keeps_turn {
            self.ahead.forget(slot);
            self.ahead.note_change(slot);
            self.placements.release_formers(slot);
            let backlog_bytes = self.backlog.bytes();
            self.backlog.resize(self.table[slot].len(), value.bytes());
            self.charge_backlog(slot, backlog_bytes);
            value.heap().free(self.table[slot].memory.take().expect("a queued value is in memory"));
        } else {
            self.drop_value(slot);
        }
        self.describe(slot, value.bytes(), expires_at_ms);
        self.table[slot].memory = Some(value.keep().0);
        if !keeps_turn {
            self.residents.add(&mut self.table, slot, &self.placements[slot]);
            self.queue(slot);
        }
        self.versions.clear(slot);
        self.note_new_value(slot);
    }

    fn describe(&mut self, slot: Slot, len: usize, expires_at_ms: Option<u64>) {
        let entry = &mut self.table[slot];
        let (old_len, namespace, is_pinned) =
            (entry.len(), entry.namespace, entry.is(Flag::Pinned));
        entry.set_len(len);
        entry.set_expiry(expires_at_ms);
        let namespace = &mut self.table.namespaces[namespace];
        let resize = |total: &mut usize| *total = *total - old_len + len;
        resize(&mut namespace.value_bytes);
        resize(&mut self.entry_bytes);
        if is_pinned {
            self.resize_pinned(slot, [old_len, len]);
        }
        let account = self.table.account_mut(slot);
        account.charged_bytes = account.charged_bytes - charge(old_len) + charge(len);
        if let Some(at_ms) = expires_at_ms {
            self.expiry.note(slot, at_ms);
        }
    }

    fn drop_value(&mut self, slot: Slot) {
        self.loads.remove(&slot);
        self.place(slot, Placement::Nowhere);
        self.drop_from_memory(slot);
    }

    /// Takes the key out of every part but the policy, and returns its fingerprint.
    fn unlink(&mut self, slot: Slot) -> u64 {
        if self.table[slot].is_block() {
            self.blocks.remove(self.table.key(slot), slot, self.table[slot].len());
            self.placements.give_up(slot, None);
        }
        self.end_evictable(slot);
        self.drop_value(slot);
        self.describe(slot, 0, None);
        self.pins.forget(slot);
        self.orphans.set(&mut self.table[slot], slot, false);
        self.unlist_key(slot);
        self.mounts.forget_stamp(slot);
        self.watches.tell(self.table.namespace_name(slot), self.table.key(slot));
        self.versions.clear(slot);
        self.table.remove(slot)
    }

    /// Removes a key that is deleted, expired or damaged.
    pub fn remove(&mut self, slot: Slot) {
        self.note_change_of(slot);
        self.remove_until_return(slot);
    }

    /// Removes the key with this fingerprint if its value is older than `version`.
    pub fn void_older(&mut self, fingerprint: u64, version: KvVersion) {
        self.placements.note_change(fingerprint);
        let is_older = |index: &Self, slot| index.versions.tag(slot).version < version;
        while let Some(slot) =
            self.table.find_by_fingerprint(fingerprint, |slot| is_older(self, slot))
        {
            self.remove(slot);
        }
    }

    /// Removes a value that is still right, and that other nodes now keep.
    pub fn hand_over(&mut self, slot: Slot) {
        self.note_change_of(slot);
        self.give_up_record(slot);
        self.remove_until_return(slot);
    }

    /// Removes a key whose device has left. It counts as unchanged, and returns with the device.
    pub fn remove_until_return(&mut self, slot: Slot) {
        self.unlink(slot);
        if self.policy.has(slot) {
            self.policy.remove(slot);
        }
    }

    /// Removes a key for lack of room. Unlike a deleted key, the policy remembers it.
    pub fn evict(&mut self, slot: Slot) {
        if self.table[slot].is_block() {
            return self.remove(slot);
        }
        self.note_change_of(slot);
        let (namespace, key) = (self.table.namespace_name(slot), self.table.key(slot));
        tracing::debug!(?namespace, key = %key.escape_ascii(), "evicting a key to make room");
        self.give_up_record(slot);
        self.table.account_mut(slot).evictions += 1;
        let fingerprint = self.unlink(slot);
        if self.policy.has(slot) {
            self.policy.evict(slot, fingerprint);
        }
        self.evictions += 1;
    }

    fn expire(&mut self, slot: Slot) {
        self.remove(slot);
        self.expirations += 1;
    }

    pub fn expire_among(&mut self, slots: Range<Slot>, now: Now) {
        for slot in slots.start..slots.end.min(self.table.end()) {
            match self.table[slot].expires_at_ms() {
                Some(at_ms) if at_ms <= now.epoch_ms => self.expire(slot),
                Some(at_ms) => self.expiry.note(slot, at_ms),
                None => {}
            }
        }
    }
}
