//! A simulated node's values and disk. A value is only its key and its version.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use tierio_types::fingerprint::fingerprint_in;
use tierio_types::version::{KvVersion, Role, Versioned};

use super::node::SimulatedHost;
use crate::{Effect, Offer, Page, ReplicaStore, Saving, Settlement, Slot, Voids, Write};

/// A key's slot is its number, which also says what namespace it is in.
pub const NAMESPACES: [&str; 3] = ["plain", "other", "immutable"];

pub fn namespace_of(slot: Slot) -> &'static str {
    NAMESPACES[slot as usize % NAMESPACES.len()]
}

pub fn is_immutable(slot: Slot) -> bool {
    namespace_of(slot) == "immutable"
}

pub fn slot_of(key: &[u8]) -> Slot {
    Slot::from_le_bytes(key.try_into().unwrap())
}

pub fn fingerprint_of(slot: Slot) -> u64 {
    fingerprint_in(namespace_of(slot), &slot.to_le_bytes())
}

#[derive(Clone, Copy)]
pub struct Copy {
    pub version: KvVersion,
    pub role: Role,
}

/// What outlasts the node's process.
#[derive(Default)]
pub struct Disk {
    pub copies: BTreeMap<Slot, Copy>,
    pub journal: Vec<Page>,
    /// How many of the journal's pages outlast a power cut.
    pub synced_pages: usize,
}

#[derive(Default)]
pub struct Values {
    pub copies: BTreeMap<Slot, Copy>,
    pub due: BTreeMap<Slot, Duration>,
    pub clock: u64,
    pub full_until: Duration,
}

impl Values {
    pub fn set(&mut self, slot: Slot, copy: Option<Copy>) {
        self.due.remove(&slot);
        match copy {
            Some(copy) => _ = self.copies.insert(slot, copy),
            None => _ = self.copies.remove(&slot),
        }
    }

    fn drop_older(&mut self, slot: Slot, version: KvVersion) {
        if self.copies.get(&slot).is_some_and(|copy| copy.version < version) {
            self.set(slot, None);
        }
    }
}

impl SimulatedHost {
    async fn wait_for_disk(&self) {
        self.world.executor.sleep(self.world.micros(100..3000)).await;
    }

    pub async fn flush_values(&self) {
        self.wait_for_disk().await;
        self.disk.lock().copies = self.values.lock().copies.clone();
    }
}

#[async_trait]
impl ReplicaStore for SimulatedHost {
    /// The value's length.
    type Details = usize;
    type Bytes = ();
    type Purpose = ();
    type Chain = ();

    fn len_of(details: &usize) -> usize {
        *details
    }

    fn observe(&self, version: KvVersion) -> KvVersion {
        let mut values = self.values.lock();
        values.clock = values.clock.max(version.time_us);
        KvVersion { time_us: values.clock, writer: 0 }
    }

    fn next_version(&self) -> KvVersion {
        let now_us = (self.world.executor.now() + self.clock_skew).as_micros().try_into().unwrap();
        let mut values = self.values.lock();
        values.clock = (values.clock + 1).max(now_us);
        KvVersion { time_us: values.clock, writer: self.number.try_into().unwrap() }
    }

    fn report(&self, _: &str, keys: &[&[u8]], (): ()) -> Vec<Option<Versioned<usize>>> {
        let values = self.values.lock();
        let found = |copy: &Copy| Versioned { version: copy.version, value: self.value_bytes };
        keys.iter().map(|key| values.copies.get(&slot_of(key)).map(found)).collect()
    }

    fn drop_older(&self, _: &str, keys: &[&[u8]], newest: &[KvVersion]) -> Vec<Option<KvVersion>> {
        let mut values = self.values.lock();
        let drop_older = |(key, &newest): (&&[u8], _)| {
            let version = values.copies.get(&slot_of(key)).map(|copy| copy.version);
            values.drop_older(slot_of(key), newest);
            version
        };
        keys.iter().zip(newest).map(drop_older).collect()
    }

    async fn drop_voided(&self, Voids { keys, namespaces }: &Voids) {
        if keys.is_empty() && namespaces.fingerprints().is_empty() {
            return;
        }
        let mut values = self.values.lock();
        for slot in Vec::from_iter(values.copies.keys().copied()) {
            let own = fingerprint_of(slot);
            let of_key = keys.iter().filter(|one| one.0 == own).map(|one| one.1);
            let of_namespace = namespaces.version_for(namespace_of(slot));
            values.drop_older(slot, of_key.fold(of_namespace, KvVersion::max));
        }
    }

    fn keep_present(&self, _: &str, writes: &[Write<usize>]) -> Vec<bool> {
        let mut values = self.values.lock();
        let keep = |write: &Write<usize>| match values.copies.get_mut(&slot_of(&write.key)) {
            Some(copy) if copy.version >= write.version => {
                copy.role = if copy.role == Role::Spare { Role::Kept } else { copy.role };
                true
            }
            _ => false,
        };
        writes.iter().map(keep).collect()
    }

    fn adopt(&self, offer: &Offer<usize, ()>, fetched: Vec<(usize, ())>) -> Vec<bool> {
        let (now, mut values) = (self.world.executor.now(), self.values.lock());
        let adopt = |(place, ()): (usize, ())| {
            let Write { key, version, .. } = &offer.writes[place];
            let has_newer =
                values.copies.get(&slot_of(key)).is_some_and(|own| own.version > *version);
            let has_room = values.full_until <= now;
            if has_room && !has_newer {
                values.set(slot_of(key), Some(Copy { version: *version, role: Role::Kept }));
            }
            has_room
        };
        fetched.into_iter().map(adopt).collect()
    }

    fn settle(&self, _: &str, settlements: &[(&Write<usize>, Settlement)]) {
        let (now, mut values) = (self.world.executor.now(), self.values.lock());
        for &(&Write { ref key, version, .. }, settlement) in settlements {
            let slot = slot_of(key);
            if values.copies.get(&slot).is_none_or(|copy| copy.version != version) {
                continue;
            }
            let role = match settlement {
                Settlement::OfferAgainAfter(time) => {
                    values.due.insert(slot, now + time);
                    continue;
                }
                Settlement::Keep => Role::Kept,
                _ if values.due.contains_key(&slot) => continue,
                Settlement::Spare => Role::Spare,
                Settlement::Release => {
                    values.set(slot, None);
                    self.disk.lock().copies.remove(&slot);
                    continue;
                }
            };
            values.copies.insert(slot, Copy { version, role });
        }
    }

    async fn kept(&self, _: Slot) -> (Vec<(Slot, u64)>, Option<Slot>) {
        let values = self.values.lock();
        let kept = values.copies.iter().filter(|(_, copy)| copy.role == Role::Kept);
        (kept.map(|(&slot, _)| (slot, fingerprint_of(slot))).collect(), None)
    }

    fn take_due(&self, within: Option<Duration>) -> Vec<Slot> {
        let (now, mut values) = (self.world.executor.now(), self.values.lock());
        values
            .due
            .extract_if(.., |_, at| within.is_none_or(|time| *at <= now + time))
            .map(|(slot, _)| slot)
            .collect()
    }

    fn due_count(&self) -> usize {
        self.values.lock().due.len()
    }

    async fn describe(&self, slots: &[Slot]) -> Vec<(String, Write<usize>)> {
        let values = self.values.lock();
        let describe = |&slot: &Slot| {
            let copy = values.copies.get(&slot).filter(|copy| copy.role != Role::Spare)?;
            let (key, value) = (slot.to_le_bytes().to_vec().into(), Some(self.value_bytes));
            let write = Write { key, version: copy.version, value, effect: Effect::Copies };
            (!values.due.contains_key(&slot)).then(|| (namespace_of(slot).into(), write))
        };
        slots.iter().filter_map(describe).collect()
    }

    async fn make_drops_last(&self) -> Result<(), String> {
        self.wait_for_disk().await;
        let values = self.values.lock();
        let is_held = |slot: &Slot, saved: &mut Copy| {
            values.copies.get(slot).is_some_and(|copy| copy.version == saved.version)
        };
        self.disk.lock().copies.retain(is_held);
        Ok(())
    }

    async fn save_journal(&self, saving: Saving, must_sync: bool) -> Result<(), String> {
        self.wait_for_disk().await;
        let mut disk = self.disk.lock();
        let is_synced = must_sync || matches!(saving, Saving::Replace(_));
        match saving {
            Saving::Append(pages) => disk.journal.extend(pages),
            Saving::Replace(pages) => disk.journal = pages,
        }
        disk.synced_pages = if is_synced { disk.journal.len() } else { disk.synced_pages };
        Ok(())
    }
}
