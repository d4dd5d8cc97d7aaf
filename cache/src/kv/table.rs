//! Finds a key's entry.

use std::ops::{Index, IndexMut};

use hashbrown::HashTable;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::entry::Entry;
use super::namespaces::Namespaces;
use super::policy::{Group, Slot};

/// A table rehashes all at once when it grows, so many small ones keep the pauses short.
const SHARDS: usize = 256;
/// The allocator's cost of a key, and the key's part of the hash tables and of its segment's list.
const OVERHEAD_BYTES: usize = 32;

/// Of a namespace's name. Fingerprints are on the disk, so neither hash may ever change.
pub fn seed_of(namespace: &str) -> u64 {
    xxh3_64(namespace.as_bytes())
}

pub fn fingerprint(seed: u64, key: &[u8]) -> u64 {
    xxh3_64_with_seed(key, seed)
}

pub struct Table {
    pub namespaces: Namespaces,
    entries: Vec<Entry>,
    free: Vec<Slot>,
    shards: Vec<HashTable<Slot>>,
    key_bytes: usize,
}

/// From bits that the tables themselves do not use.
fn shard_of(fingerprint: u64) -> usize {
    usize::from(fingerprint.to_le_bytes()[5])
}

impl Table {
    pub fn with_capacity(keys: usize) -> Self {
        let per_shard = keys / SHARDS;
        Self {
            namespaces: Namespaces::default(),
            entries: Vec::new(),
            free: Vec::new(),
            shards: (0..SHARDS).map(|_| HashTable::with_capacity(per_shard)).collect(),
            key_bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// One more than the highest slot.
    pub fn end(&self) -> Slot {
        self.entries.len().try_into().expect("the index's limit keeps slots within 32 bits")
    }

    pub fn memory_bytes(&self) -> usize {
        self.len() * (size_of::<Entry>() + OVERHEAD_BYTES) + self.key_bytes
    }

    pub fn fingerprint_of(&self, slot: Slot) -> u64 {
        fingerprint(self.namespaces[self[slot].namespace].seed, &self[slot].key)
    }

    pub fn find(&self, namespace: Group, key: &[u8]) -> Option<Slot> {
        let hash = fingerprint(self.namespaces[namespace].seed, key);
        let is_it = |&slot: &Slot| self[slot].namespace == namespace && *self[slot].key == *key;
        self.shards[shard_of(hash)].find(hash, is_it).copied()
    }

    pub fn find_by_fingerprint(&self, hash: u64) -> Option<Slot> {
        self.shards[shard_of(hash)].find(hash, |&slot| self.fingerprint_of(slot) == hash).copied()
    }

    /// The key must not be there. Returns its slot and its fingerprint.
    pub fn insert(&mut self, namespace: Group, key: &[u8]) -> (Slot, u64) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Entry::default());
            self.end() - 1
        });
        self[slot] = Entry::new(namespace, key);
        self.key_bytes += key.len();
        self.namespaces[namespace].keys += 1;
        let Self { entries, namespaces, shards, .. } = self;
        let hash_of = |&slot: &Slot| {
            let entry: &Entry = &entries[slot as usize];
            fingerprint(namespaces[entry.namespace].seed, &entry.key)
        };
        let hash = hash_of(&slot);
        shards[shard_of(hash)].insert_unique(hash, slot, hash_of);
        (slot, hash)
    }

    /// Returns the key's fingerprint.
    pub fn remove(&mut self, slot: Slot) -> u64 {
        let hash = self.fingerprint_of(slot);
        if let Ok(found) = self.shards[shard_of(hash)].find_entry(hash, |&other| other == slot) {
            found.remove();
        }
        let entry = std::mem::take(&mut self[slot]);
        self.free.push(slot);
        self.key_bytes -= entry.key.len();
        self.namespaces[entry.namespace].keys -= 1;
        self.namespaces.drop_if_unused(entry.namespace);
        hash
    }
}

impl Index<Slot> for Table {
    type Output = Entry;

    fn index(&self, slot: Slot) -> &Entry {
        &self.entries[slot as usize]
    }
}

impl IndexMut<Slot> for Table {
    fn index_mut(&mut self, slot: Slot) -> &mut Entry {
        &mut self.entries[slot as usize]
    }
}
