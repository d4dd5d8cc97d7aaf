//! Finds a key's entry, through hash tables that are sharded by the key's fingerprint.

use std::hash::{BuildHasher, RandomState};
use std::ops::{Index, IndexMut};
use std::sync::{Arc, LazyLock};

use hashbrown::HashTable;
use tierio_policy::{Group, RESERVED_SLOTS, Slot};
use tierio_types::fingerprint::fingerprint;

use crate::accounts::{Account, account_of, index_charge};
use crate::entry::KeyEntry;
use crate::keys::Keys;
use crate::namespaces::Namespaces;

/// A table rehashes all at once when it grows, so many small ones keep the pauses short.
const SHARDS: usize = 256;
/// A key's part of the hash tables and of its segment's list.
const OVERHEAD_BYTES: usize = 24;

pub struct KeyTable {
    pub namespaces: Namespaces,
    entries: Vec<KeyEntry>,
    free: Vec<Slot>,
    shards: Vec<HashTable<HashBucket>>,
    keys: Keys,
    /// The key that came last, with its fingerprint. A put needs that again, and a tenant's is slow.
    newest: Option<(Slot, u64)>,
}

/// A bucket keeps bits of the fingerprint, so that a table can grow without visiting any key.
#[derive(Clone, Copy)]
struct HashBucket {
    tag: u32,
    slot: Slot,
}

fn split(fingerprint: u64) -> (usize, u32) {
    let [a, b, c, d, shard, ..] = fingerprint.to_le_bytes();
    (shard.into(), u32::from_le_bytes([a, b, c, d]))
}

/// Makes a hash whose high and low bits both vary, as the table needs. Anyone can compute a
/// fingerprint, so a secret keeps a tenant from choosing keys that all probe one place.
fn spread(tag: u32) -> u64 {
    static SECRET: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0) | 1);
    let product = u64::from(tag).wrapping_mul(*SECRET);
    product ^ product >> 32
}

impl Default for KeyTable {
    fn default() -> Self {
        Self {
            namespaces: Namespaces::default(),
            entries: Vec::with_capacity(RESERVED_SLOTS),
            free: Vec::new(),
            shards: vec![HashTable::new(); SHARDS],
            keys: Keys::default(),
            newest: None,
        }
    }
}

impl KeyTable {
    pub fn len(&self) -> usize {
        self.entries.len() - self.free.len()
    }

    /// One more than the highest slot.
    pub fn end(&self) -> Slot {
        self.entries.len().try_into().expect("the index's limit keeps slots within 32 bits")
    }

    pub fn memory_bytes(&self) -> usize {
        self.len() * (size_of::<KeyEntry>() + OVERHEAD_BYTES) + self.keys.bytes
    }

    pub fn key(&self, slot: Slot) -> &[u8] {
        self.keys.get(self[slot].key)
    }

    pub fn namespace_name(&self, slot: Slot) -> &Arc<str> {
        &self.namespaces[self[slot].namespace].name
    }

    pub fn fingerprint_of(&self, slot: Slot) -> u64 {
        match self.newest {
            Some((newest, hash)) if newest == slot => hash,
            _ => fingerprint(self.namespaces[self[slot].namespace].seed, self.key(slot)),
        }
    }

    pub fn find(&self, namespace: Group, key: &[u8]) -> Option<Slot> {
        self.find_hashed(namespace, key, fingerprint(self.namespaces[namespace].seed, key))
    }

    /// Finds keys by their fingerprints, and is faster than a `find` for each. With nothing else
    /// between the probes, the processor has many of their cache misses under way at once.
    pub fn find_all(&self, namespace: Group, hashed: &[(&[u8], u64)]) -> Vec<Option<Slot>> {
        let guesses: Vec<_> = hashed.iter().map(|&(_, hash)| self.probe(hash, |_| true)).collect();
        let confirm = |(&(key, hash), guess): (_, Option<Slot>)| match guess? {
            slot if self.is_at(slot, namespace, key) => Some(slot),
            _ => self.find_hashed(namespace, key, hash),
        };
        hashed.iter().zip(guesses).map(confirm).collect()
    }

    /// Finds one of the keys with this fingerprint that pass the test.
    pub fn find_by_fingerprint(&self, hash: u64, is_wanted: impl Fn(Slot) -> bool) -> Option<Slot> {
        self.probe(hash, |slot| self.fingerprint_of(slot) == hash && is_wanted(slot))
    }

    pub fn account(&self, slot: Slot) -> &Account {
        &self.namespaces.accounts[account_of(self[slot].namespace)]
    }

    pub fn account_mut(&mut self, slot: Slot) -> &mut Account {
        let id = account_of(self[slot].namespace);
        &mut self.namespaces.accounts[id]
    }

    fn find_hashed(&self, namespace: Group, key: &[u8], hash: u64) -> Option<Slot> {
        self.probe(hash, |slot| self.is_at(slot, namespace, key))
    }

    fn is_at(&self, slot: Slot, namespace: Group, key: &[u8]) -> bool {
        self[slot].namespace == namespace && self.key(slot) == key
    }

    fn probe(&self, hash: u64, is_it: impl Fn(Slot) -> bool) -> Option<Slot> {
        let (shard, tag) = split(hash);
        let found = self.shards[shard].find(spread(tag), |one| one.tag == tag && is_it(one.slot));
        found.map(|bucket| bucket.slot)
    }

    /// The key must not be there. Returns its slot and its fingerprint.
    pub fn insert(&mut self, namespace: Group, key: &[u8]) -> (Slot, u64) {
        let (slot, hash) = self.push(namespace, key);
        self.add_bucket(slot, hash);
        (slot, hash)
    }

    /// The new key must not be there.
    pub fn rename(&mut self, slot: Slot, key: &[u8]) {
        self.remove_bucket(slot);
        let new = self.keys.add(key);
        let old = std::mem::replace(&mut self[slot].key, new);
        let account = self.account_mut(slot);
        account.index_bytes = account.index_bytes - old.len() + key.len();
        self.keys.remove(old);
        self.add_bucket(slot, self.fingerprint_of(slot));
    }

    fn add_bucket(&mut self, slot: Slot, hash: u64) {
        let (shard, tag) = split(hash);
        self.shards[shard]
            .insert_unique(spread(tag), HashBucket { tag, slot }, |one| spread(one.tag));
    }

    /// Returns the key's fingerprint.
    fn remove_bucket(&mut self, slot: Slot) -> u64 {
        let hash = self.fingerprint_of(slot);
        self.newest = None;
        let (shard, tag) = split(hash);
        if let Ok(found) = self.shards[shard].find_entry(spread(tag), |one| one.slot == slot) {
            found.remove();
        }
        hash
    }

    /// As [`Self::insert`], but the key cannot be found before [`Self::index_all`].
    pub fn push(&mut self, namespace: Group, key: &[u8]) -> (Slot, u64) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.entries.push(KeyEntry::default());
            self.end() - 1
        });
        self[slot] = KeyEntry::new(namespace, self.keys.add(key));
        self.namespaces[namespace].keys += 1;
        let account = self.account_mut(slot);
        account.keys += 1;
        account.index_bytes += index_charge(key.len());
        *self.newest.insert((slot, fingerprint(self.namespaces[namespace].seed, key)))
    }

    /// Builds the hash tables from each slot's fingerprint and sequence. Going a shard at a time
    /// stays within the processor's cache, however many keys there are. Returns the slots whose key
    /// is also in one with a later sequence.
    pub fn index_all(&mut self, fingerprints: &[u64], sequences: &[u64]) -> Vec<Slot> {
        let mut by_shard = vec![Vec::new(); SHARDS];
        for (slot, &hash) in (0..).zip(fingerprints) {
            let (shard, tag) = split(hash);
            by_shard[shard].push(HashBucket { tag, slot });
        }
        let mut outdated = Vec::new();
        for (shard, buckets) in by_shard.into_iter().enumerate() {
            let mut table = HashTable::with_capacity(buckets.len());
            for new @ HashBucket { tag, slot } in buckets {
                let is_same = |old: &HashBucket| {
                    old.tag == tag && self.is_at(old.slot, self[slot].namespace, self.key(slot))
                };
                match table.find_mut(spread(tag), is_same) {
                    Some(old) if sequences[old.slot as usize] > sequences[slot as usize] => {
                        outdated.push(slot);
                    }
                    Some(old) => outdated.push(std::mem::replace(old, new).slot),
                    None => _ = table.insert_unique(spread(tag), new, |one| spread(one.tag)),
                }
            }
            self.shards[shard] = table;
        }
        outdated
    }

    /// Returns the key's fingerprint.
    pub fn remove(&mut self, slot: Slot) -> u64 {
        let (hash, key_len) = (self.remove_bucket(slot), self[slot].key.len());
        let account = self.account_mut(slot);
        account.keys -= 1;
        account.index_bytes -= index_charge(key_len);
        let entry = std::mem::take(&mut self[slot]);
        self.free.push(slot);
        self.keys.remove(entry.key);
        self.namespaces[entry.namespace].keys -= 1;
        self.namespaces.drop_if_unused(entry.namespace);
        hash
    }
}

impl Index<Slot> for KeyTable {
    type Output = KeyEntry;

    fn index(&self, slot: Slot) -> &KeyEntry {
        &self.entries[slot as usize]
    }
}

impl IndexMut<Slot> for KeyTable {
    fn index_mut(&mut self, slot: Slot) -> &mut KeyEntry {
        &mut self.entries[slot as usize]
    }
}
