//! What the index knows and the disk does not, as it passes to another process.
//!
//! That process first reads the disk as after a crash. The saved keys then put right what it has
//! found: they bring the values in memory, and the names and attributes that have no record yet.
//! The disk may have moved on since they were saved, under the old process's last writes or under a
//! successor that then failed. So a saved position is used only while its segment has not been
//! reused, and a value in memory that is in doubt is written again.
//!
//! An upgrade saves all keys that are in memory. After a crash there are those that were
//! [stashed](crate::stashed).

use std::collections::{BTreeMap, HashMap};
use std::vec::IntoIter;

use serde::{Deserialize, Serialize};
use tierio_io::arena::{Runs, Stored};
use tierio_policy::{Group, Seniority, Slot};
use tierio_store::extents::{DeviceId, Extents, FileFields, RecordAt, SegmentId, device_of};
use tierio_store::placements::{FormerRecord, Placement};
use tierio_types::clock::Instant;
use tierio_types::version::{KvVersion, Tag};

use crate::{AccountId, KeyIndex, StashedKey};

#[derive(Serialize, Deserialize)]
pub struct SavedKey {
    namespace: Group,
    #[serde(with = "serde_bytes")]
    pub key: Box<[u8]>,
    pub len: usize,
    /// This is empty unless the value is in memory.
    pub room: Runs,
    /// The account whose heap that room is in, as the old process numbered it.
    pub home: AccountId,
    expires_at_ms: Option<u64>,
    file: Option<FileFields>,
    tag: Tag,
    is_due_to_others: bool,
    parent: Option<u64>,
    seniority: Seniority,
    /// This is empty unless the value is on the disk.
    extents: Extents,
    /// The value's record, if that has a name or attributes which the key has given up.
    outdated_record: Option<RecordAt>,
    former_records: Vec<RecordAt>,
    /// The generations of the segments that those records refer to.
    generations: Vec<(SegmentId, Option<u64>)>,
    /// The disk has given the value up for lack of room, so it is not to be written again.
    stays_in_memory: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SavedKeys {
    namespaces: BTreeMap<Group, String>,
    /// Those in memory are in the order in which they would leave it, or go to the disk.
    keys: Vec<SavedKey>,
    latest_version: KvVersion,
}

impl SavedKeys {
    pub fn of(index: &mut KeyIndex) -> Self {
        let latest_version = index.versions.observe(KvVersion::default());
        let mut saved = Self { latest_version, ..Self::default() };
        let KeyIndex { table, residents, backlog, placements, .. } = &*index;
        let unlisted = (0..table.end()).filter(|&slot| {
            let entry = &table[slot];
            entry.residence.is_none()
                && !entry.is_free()
                && (entry.is_in_memory()
                    || backlog.has_old_label(slot)
                    || placements.has_formers(slot))
        });
        let all = residents.all_settled(table).chain(unlisted).chain(residents.queued.iter(table));
        for slot in all.filter(|&slot| !table[slot].is_block()) {
            let name = || table.namespace_name(slot).to_string();
            saved.namespaces.entry(table[slot].namespace).or_insert_with(name);
            saved.keys.push(SavedKey::of(index, slot));
        }
        saved
    }

    pub fn from_stash(stashed: Vec<StashedKey>) -> Self {
        let (mut all, mut ids) = (Self::default(), HashMap::new());
        for StashedKey { namespace, saved, .. } in stashed {
            let next = Group::try_from(ids.len()).expect("one index has had all these namespaces");
            let id = *ids.entry(namespace.clone()).or_insert(next);
            all.namespaces.entry(id).or_insert_with(|| namespace.to_string());
            all.keys.push(SavedKey { namespace: id, ..saved });
        }
        all
    }

    /// The length and room of each value in one heap.
    pub fn values(&self, home: AccountId) -> Vec<(usize, &Runs)> {
        let in_memory = self.keys.iter().filter(|one| !one.room.is_empty() && one.home == home);
        in_memory.map(|saved| (saved.len, &saved.room)).collect()
    }

    /// Makes one list of what has become of [`Self::values`] in each heap.
    pub fn in_order(&self, mut by_home: BTreeMap<AccountId, IntoIter<Stored>>) -> Vec<Stored> {
        let in_memory = self.keys.iter().filter(|one| !one.room.is_empty());
        in_memory.filter_map(|saved| by_home.get_mut(&saved.home)?.next()).collect()
    }

    /// `values` are those of the keys that are in memory. `index` has their heaps, and what the disk
    /// says. Returns how many keys could not be restored.
    pub fn restore(
        &self,
        values: Vec<Stored>,
        index: &mut KeyIndex,
        is_up: impl Fn(DeviceId) -> bool,
    ) -> usize {
        index.versions.observe(self.latest_version);
        let (mut values, mut formers) = (values.into_iter(), self.take_old_records(index));
        let mut restored = Vec::with_capacity(self.keys.len());
        for (position, saved) in self.keys.iter().enumerate() {
            let value = (!saved.room.is_empty()).then(|| values.next()).flatten();
            let record = saved.outdated_record.filter(|record| {
                let segments = saved.extents.iter().map(|extent| extent.segment);
                let is_there = |one| saved.is_unchanged(index, one) && is_up(device_of(one));
                segments.chain([record.segment]).all(is_there)
                    && index.placements.has_record(*record)
            });
            let formers = formers.remove(&position).unwrap_or_default();
            let name = &self.namespaces[&saved.namespace];
            restored.extend(saved.restore(index, name, value, record, formers).zip(Some(saved)));
        }
        let mut new = Vec::from_iter(restored.iter().filter(|(slot, _)| !index.policy.has(*slot)));
        new.sort_by_key(|(_, saved)| saved.seniority.born);
        new.into_iter().for_each(|&(slot, saved)| index.enter_policy(slot, saved.parent));
        // Keys that were used between the same two inserts keep their order in memory.
        restored.sort_by_key(|(_, saved)| saved.seniority.last_used);
        restored.iter().for_each(|&(slot, saved)| index.policy.resume(slot, saved.seniority));
        self.keys.len() - restored.len()
    }

    /// Removes the keys that were made from outdated and former records, whose names may be ones
    /// that are gone. The records go on counting, and the former ones are returned by the position
    /// of their saved key.
    fn take_old_records(&self, index: &mut KeyIndex) -> HashMap<usize, Vec<FormerRecord>> {
        let (mut owners, mut formers) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (position, saved) in self.keys.iter().enumerate() {
            let of_formers = saved.former_records.iter().map(|&record| (record, Some(position)));
            let all = of_formers.chain(saved.outdated_record.map(|record| (record, None)));
            owners.extend(all.filter(|&(record, _)| {
                saved.is_unchanged(index, record.segment) && index.placements.has_record(record)
            }));
        }
        let has_any = !owners.is_empty();
        for slot in (0..index.table.end()).take_while(|_| has_any) {
            match index.placements[slot].record().and_then(|record| owners.remove(&record)) {
                Some(Some(owner)) => {
                    formers.entry(owner).or_default().extend(index.take_formers(slot))
                }
                Some(None) => drop(index.replace_placement(slot, Placement::Nowhere)),
                None => continue,
            }
            index.remove_until_return(slot);
        }
        // The others may be on a device that is away, and would return with it.
        owners.into_keys().for_each(|record| index.placements.set_live(record, false));
        formers
    }
}

impl SavedKey {
    pub fn of(index: &KeyIndex, slot: Slot) -> Self {
        let (entry, placements) = (&index.table[slot], &index.placements);
        let mut saved = Self {
            namespace: entry.namespace,
            key: index.table.key(slot).into(),
            len: entry.len(),
            room: entry
                .memory
                .as_ref()
                .map(|it| index.heap_of(slot).room_of(it))
                .unwrap_or_default(),
            home: index.table.namespaces.home_of(entry.namespace),
            expires_at_ms: entry.expires_at_ms(),
            file: index.mounts.fields(slot),
            tag: index.versions.tag(slot),
            is_due_to_others: index.versions.is_due(slot),
            parent: index.parent_fingerprint(slot),
            seniority: index.policy.seniority(slot).unwrap_or_default(),
            extents: placements[slot].extents(),
            outdated_record: placements[slot]
                .record()
                .filter(|_| index.backlog.has_old_label(slot)),
            former_records: placements.former_records(slot).collect(),
            generations: Vec::new(),
            stays_in_memory: placements.has_disk()
                && matches!(placements[slot], Placement::Nowhere),
        };
        let own = saved.outdated_record.into_iter().flat_map(|_| placements.segments_of(slot));
        for segment in own.chain(saved.former_records.iter().map(|record| record.segment)) {
            saved.generations.push((segment, placements.generation(segment)));
        }
        saved
    }

    fn is_unchanged(&self, index: &KeyIndex, segment: SegmentId) -> bool {
        let generation = index.placements.generation(segment);
        generation.is_some() && self.generations.contains(&(segment, generation))
    }

    /// `record` is the outdated one, if the value can still be read by it. The caller enters a new
    /// key in the policy.
    fn restore(
        &self,
        index: &mut KeyIndex,
        name: &str,
        value: Option<Stored>,
        record: Option<RecordAt>,
        mut formers: Vec<FormerRecord>,
    ) -> Option<Slot> {
        let found = index.namespace(name).and_then(|id| index.table.find(id, &self.key));
        let is_written = found.is_some_and(|slot| {
            self.outdated_record.is_none() && index.placements[slot].extents() == self.extents
        });
        let add = |index: &mut KeyIndex| {
            let namespace = index.table.namespaces.find_or_add(name)?;
            Some(index.table.insert(namespace, &self.key).0)
        };
        let has_bytes = value.is_some() || record.is_some() || is_written;
        let Some(slot) = has_bytes.then(|| found.or_else(|| add(index))).flatten() else {
            value.into_iter().for_each(|value| index.heap_for(name).free(value));
            formers.iter().for_each(|former| index.placements.release(former));
            return None;
        };
        if !is_written {
            // A device that is away may have a record of the key too.
            index.note_change_of(slot);
            formers.extend(index.take_formers(slot));
            index.place(slot, Placement::Nowhere);
        }
        index.describe(slot, self.len, self.expires_at_ms);
        index.table[slot].memory = value;
        index.residents.add(&mut index.table, slot, &index.placements[slot]);
        if let Some(record) = record {
            index.place(slot, Placement::on_disk(record, &self.extents));
        } else if !is_written && !self.stays_in_memory {
            index.queue(slot);
        }
        // Former records stop counting when the key's next one is safe, so there has to be one.
        if record.is_some() || !formers.is_empty() {
            index.relabel(slot);
        }
        index.keep_formers(slot, formers);

        index.mounts.forget_stamp(slot);
        self.file.into_iter().for_each(|fields| index.mounts.restore(slot, fields));
        index.versions.clear(slot);
        if self.tag != Tag::default() {
            index.versions.restore(slot, self.tag);
        }
        if self.is_due_to_others {
            index.versions.offer_at(slot, Instant::now());
        }
        Some(slot)
    }
}
