//! The node's index, as the protocol's store.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use tierio_index::{Flag, KeyIndex, Now, Parent, ValueInfo, VersionedValue};
use tierio_io::arena::Draft;
use tierio_kv::{Kv, SLOTS_PER_LISTING};
use tierio_policy::Slot;
use tierio_replication::{Effect, ReplicaStore, Saving, Settlement, Voids};
use tierio_types::clock::Instant;
use tierio_types::version::{KvVersion, Role, Tag};

use super::NodeHost;
use crate::kv::copies::{adopt, set_role};
use crate::kv::messages::{Chain, KeyOffer, KeyWrite, QueryPurpose};
use crate::kv::sharing::write_of;

const MAX_INTERRUPTED_WRITES: usize = 1 << 14;

/// The slots that have a value with this role. Blocks of files are no business of the protocol's.
fn with_role(index: &KeyIndex, slots: Range<Slot>, role: Role) -> impl Iterator<Item = Slot> {
    let is_value = |slot: Slot| !index[slot].is_free() && !index[slot].is_block();
    slots.filter(move |&slot| is_value(slot) && index.versions().tag(slot).role == role)
}

/// Without a journal, nothing would have told the node of changes to its spare copies.
pub fn drop_spares(kv: &Kv) {
    let mut index = kv.index();
    for slot in Vec::from_iter(with_role(&index, 0..index.table().end(), Role::Spare)) {
        index.remove(slot);
    }
}

/// The values whose puts may have been under way when the last run ended. A node that was cut off
/// may owe millions more, whose changes would crowd all others out of the journals.
pub fn latest_owed(kv: &Kv) -> Vec<(String, KeyWrite)> {
    let index = kv.index();
    let mut owed = Vec::from_iter(with_role(&index, 0..index.table().end(), Role::Owed));
    owed.sort_unstable_by_key(|&slot| Reverse(index.versions().tag(slot).version));
    let name = |slot| index.table().namespace_name(slot).to_string();
    let describe = |slot| (name(slot), write_of(&index, slot, Effect::MayReplace));
    owed.into_iter().take(MAX_INTERRUPTED_WRITES).map(describe).collect()
}

fn settle(index: &mut KeyIndex, slot: Slot, settlement: Settlement) {
    let is_in_use = index[slot].is(Flag::Pinned) || index.is_mounted(index[slot].namespace);
    match settlement {
        Settlement::OfferAgainAfter(time) => {
            index.versions_mut().offer_at(slot, Instant::now() + time)
        }
        Settlement::Keep => set_role(index, slot, Role::Kept),
        _ if index.versions().is_due(slot) => {}
        Settlement::Release if !is_in_use => index.hand_over(slot),
        Settlement::Release | Settlement::Spare => set_role(index, slot, Role::Spare),
    }
}

#[async_trait]
impl ReplicaStore for NodeHost {
    type Details = ValueInfo;
    type Bytes = Draft;
    type Purpose = QueryPurpose;
    type Chain = Chain;

    fn len_of(details: &ValueInfo) -> usize {
        details.len
    }

    fn observe(&self, version: KvVersion) -> KvVersion {
        self.local.index().versions_mut().observe(version)
    }

    fn next_version(&self) -> KvVersion {
        self.local.index().versions_mut().next_version()
    }

    fn report(
        &self,
        name: &str,
        keys: &[&[u8]],
        purpose: QueryPurpose,
    ) -> Vec<Option<VersionedValue>> {
        let (mut index, now) = (self.local.index(), Now::read());
        let namespace = index.namespace(name);
        let report = |key: &&[u8]| {
            let slot = index.find(namespace, key, now);
            let slot = slot.filter(|&slot| index.versions().tag(slot).role != Role::Private)?;
            match purpose {
                QueryPurpose::Lookup => index.note_lookup(slot, now),
                QueryPurpose::Put => index.note_put(slot),
                _ => {}
            }
            Some(index.versioned(slot))
        };
        keys.iter().map(report).collect()
    }

    fn drop_older(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        newest: &[KvVersion],
    ) -> Vec<Option<KvVersion>> {
        let (mut index, now) = (self.local.index(), Now::read());
        let drop_older = |(key, &newest): (&&[u8], _)| {
            index.versions_mut().observe(newest);
            let slot = index.find_named(namespace, key, now)?;
            let version = index.versions().tag(slot).version;
            if version < newest {
                tracing::debug!(?namespace, key = %key.escape_ascii(), "dropping a copy, as the pool has a newer version");
                index.remove(slot);
            }
            Some(version)
        };
        keys.iter().zip(newest).map(drop_older).collect()
    }

    async fn drop_voided(&self, Voids { keys, namespaces }: &Voids) {
        if !keys.is_empty() {
            let mut index = self.local.index();
            keys.iter().for_each(|&(fingerprint, version)| index.void_older(fingerprint, version));
        }
        let fingerprints = namespaces.fingerprints();
        if !fingerprints.is_empty() {
            let dropped =
                self.local.void_older(&fingerprints, |name| namespaces.version_for(name)).await;
            if dropped > 0 && namespaces.has_doubts() {
                tracing::warn!(
                    "dropped {dropped} KV values, since the pool has forgotten changes that this node missed"
                );
            }
        }
    }

    fn keep_present(&self, namespace: &str, writes: &[KeyWrite]) -> Vec<bool> {
        let (mut index, now) = (self.local.index(), Now::read());
        let keep = |&KeyWrite { ref key, version, .. }: &KeyWrite| {
            let Some(slot) = index.find_named(namespace, key, now) else { return false };
            let own = index.versions().tag(slot);
            if own.version < version {
                return false;
            }
            if own.role == Role::Spare {
                set_role(&mut index, slot, Role::Kept);
            }
            true
        };
        let present: Vec<_> = writes.iter().map(keep).collect();
        if present.contains(&true) {
            self.local.wake_writer_for_labels();
        }
        present
    }

    fn adopt(&self, offer: &KeyOffer, values: Vec<(usize, Draft)>) -> Vec<bool> {
        let (mut index, now, KeyOffer { namespace, writes, .. }) =
            (self.local.index(), Now::read(), offer);
        let take = |(place, bytes): (usize, Draft)| {
            let KeyWrite { key, version, value, .. } = &writes[place];
            let before = place.checked_sub(1).map(|before| &writes[before].key);
            let parent = offer.chain.as_ref().and_then(|Chain(after)| before.or(after.as_ref()));
            let parent = parent.map_or(Parent::None, |key| index.parent_named(namespace, key, now));
            let found =
                VersionedValue { version: *version, value: value.expect("it has been fetched") };
            let _ = adopt(&mut index, namespace, key, &found, bytes, Role::Kept, parent);
            let slot = index.find_named(namespace, key, now);
            slot.is_some_and(|slot| index.versions().tag(slot).version >= *version)
        };
        let taken = values.into_iter().map(take).collect();
        drop(index);
        self.local.wake_writer();
        taken
    }

    fn settle(&self, namespace: &str, settlements: &[(&KeyWrite, Settlement)]) {
        let (mut index, now) = (self.local.index(), Now::read());
        for &(KeyWrite { key, version, .. }, settlement) in settlements {
            if let Some(slot) = index.find_named(namespace, key, now)
                && index.versions().tag(slot).version == *version
            {
                if let Settlement::OfferAgainAfter(time) = settlement {
                    tracing::debug!(?namespace, key = %key.escape_ascii(), "a value may lack replicas, and is offered again in {time:?}");
                }
                settle(&mut index, slot, settlement);
            }
        }
        drop(index);
        self.local.wake_writer();
    }

    async fn kept(&self, from: Slot) -> (Vec<(Slot, u64)>, Option<Slot>) {
        tokio::task::yield_now().await;
        let index = self.local.index();
        let end = from.saturating_add(SLOTS_PER_LISTING).min(index.table().end());
        let kept = with_role(&index, from..end, Role::Kept);
        let kept = kept.map(|slot| (slot, index.table().fingerprint_of(slot))).collect();
        (kept, (end < index.table().end()).then_some(end))
    }

    fn take_due(&self, within: Option<Duration>) -> Vec<Slot> {
        self.local.index().versions_mut().take_due(within.map(|time| Instant::now() + time))
    }

    fn due_count(&self) -> usize {
        self.local.index().versions().due_count()
    }

    async fn describe(&self, slots: &[Slot]) -> Vec<(String, KeyWrite)> {
        let mut writes = Vec::with_capacity(slots.len());
        {
            let mut index = self.local.index();
            for &slot in slots {
                // A slot that is due again has been given another value meanwhile.
                if index[slot].is_free() || index[slot].is_block() || index.versions().is_due(slot)
                {
                    continue;
                }
                let effect = match index.versions().tag(slot) {
                    Tag { role: Role::Spare, .. } => continue,
                    Tag { role: Role::Kept, .. } => Effect::Copies,
                    Tag { role: Role::Owed, .. } => Effect::Adds,
                    Tag { role: Role::Private, version } => {
                        index.versions_mut().set(slot, Tag { version, role: Role::Owed });
                        Effect::Replaces
                    }
                };
                let namespace = index.table().namespace_name(slot).to_string();
                writes.push((namespace, write_of(&index, slot, effect)));
            }
        }
        let mut by_namespace = BTreeMap::<&str, Vec<&[u8]>>::new();
        writes
            .iter()
            .for_each(|(name, write)| by_namespace.entry(name).or_default().push(&write.key));
        for (namespace, keys) in by_namespace {
            if let Some(owner) = self.owner.upgrade() {
                owner.announce_directories_of(namespace, keys).await;
            }
        }
        writes
    }

    async fn make_drops_last(&self) -> Result<(), String> {
        self.local.make_all_changes_last().await.map_err(|error| error.to_string())
    }

    async fn save_journal(&self, saving: Saving, must_sync: bool) -> Result<(), String> {
        self.journal_file.save(saving, must_sync).await.map_err(|error| error.to_string())
    }
}
