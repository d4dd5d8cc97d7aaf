//! What the mirrors hold, what that costs, and which goes first. No I/O happens here.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;

use tierio_io::arena::PAGE_BYTES;
use tierio_types::clock::now_ms;
use tierio_types::load::LoadId;
use tierio_types::object::{Object, ObjectId};
use tokio_util::sync::CancellationToken;

use super::files::Mirror;
use super::format::{self, Seal};
use super::pack_format::{PackEntry, PackMap};
use super::pack_index::{EMPTY_PACK_COST, PackIndex, is_small, packed_cost};
use crate::open_objects::OpenObjects;

pub struct MirrorState {
    pub mirror: Arc<Mirror>,
    /// Each block's checksum, or zero for a block that is not there.
    pub sums: Vec<u64>,
    pub cached_bytes: u64,
    pub pinned: bool,
    /// Once true, the data file is never written again: the kernel may have mappings of it.
    pub was_sealed: bool,
    /// Present while the data file is as it was when sealed.
    pub seal: Option<Seal>,
    writing: Vec<usize>,
    charged_bytes: u64,
    used_at_ms: u64,
    pub load: Option<LoadId>,
}

impl MirrorState {
    pub fn is_whole(&self) -> bool {
        self.cached_bytes == self.mirror.object.size
    }
}

fn in_pages(bytes: u64) -> u64 {
    bytes.next_multiple_of(PAGE_BYTES as u64)
}

pub fn map_cost(object: &Object) -> u64 {
    in_pages(format::sum_at(object, object.block_count()))
}

fn block_cost(object: &Object, index: usize) -> u64 {
    in_pages(object.block_len(index) as u64)
}

/// What a whole mirror takes of the budget.
pub fn cost(object: &Object) -> u64 {
    map_cost(object) + in_pages(object.size)
}

/// What the object takes of the budget unless it is pinned.
pub fn unpinned_cost(object: &Object) -> u64 {
    if is_small(object) { packed_cost(object) } else { cost(object) }
}

pub enum Reservation {
    /// The mirrors evicted for it are to be removed before the block is written.
    Granted(Arc<Mirror>),
    /// The object goes to this offset of a pack.
    InPack(Arc<Mirror>, u32),
    Present,
    BeingWritten,
    NoRoom,
}

#[derive(Default)]
pub struct MirrorIndex {
    records: HashMap<ObjectId, MirrorState>,
    packs: PackIndex,
    /// The small files that are being written to a pack.
    packing: HashSet<ObjectId>,
    /// The mirrors and packs by last use. Pinned ones are left out, or each eviction would have to skip them.
    by_age: BTreeSet<(u64, ObjectId)>,
    /// These fire as the mirrors that have left the index leave the disk too.
    removals: VecDeque<CancellationToken>,
    pub open: OpenObjects,
    pub used_bytes: u64,
    pub pinned_bytes: u64,
    pub evicted_files: u64,
    /// The part of the budget that KV has.
    pub lent_bytes: u64,
    /// The part of the budget that files take while they are written and until they are uploaded.
    pub staged_bytes: u64,
    /// What the mirrors can hold while the file system is full.
    pub limit_while_full: Option<u64>,
}

impl MirrorIndex {
    pub fn get(&self, id: ObjectId) -> Option<&MirrorState> {
        self.records.get(&id)
    }

    /// The mirrors, without the packs.
    pub fn records(&self) -> impl Iterator<Item = &MirrorState> {
        self.records.values().filter(|record| record.mirror.pack.is_none())
    }

    pub fn packs(&self) -> &PackIndex {
        &self.packs
    }

    pub fn file_count(&self) -> usize {
        self.records.len() - self.packs.pack_count() + self.packs.entries().len()
    }

    /// The record of the object's mirror, or else of its pack.
    pub fn holder(&self, id: ObjectId) -> Option<&MirrorState> {
        self.get(id).or_else(|| self.get(self.packs.get(id)?.0))
    }

    /// The object, and how many of its bytes are cached.
    pub fn cached(&self, id: ObjectId) -> Option<(&Object, u64)> {
        let packed = self.packs.get(id).map(|(_, entry)| (&entry.object, entry.object.size));
        packed.or_else(|| self.get(id).map(|record| (&record.mirror.object, record.cached_bytes)))
    }

    pub fn packed(&self, id: ObjectId) -> Option<(Arc<Mirror>, PackEntry)> {
        let (pack, entry) = self.packs.get(id)?;
        Some((self.records[pack].mirror.clone(), entry.clone()))
    }

    /// The record of `mirror`, unless that has been evicted or replaced.
    pub fn current(&mut self, mirror: &Arc<Mirror>) -> Option<&mut MirrorState> {
        self.records.get_mut(&mirror.object.id).filter(|record| Arc::ptr_eq(&record.mirror, mirror))
    }

    /// `sums` has a place for each block of the mirror's object, which must not be here yet.
    pub fn add(
        &mut self,
        mirror: Arc<Mirror>,
        sums: Vec<u64>,
        used_at_ms: u64,
    ) -> &mut MirrorState {
        let object = &mirror.object;
        let present = || (0..sums.len()).filter(|&index| sums[index] != 0);
        let cached_bytes = present().map(|index| object.block_len(index) as u64).sum();
        let charged_bytes = match mirror.pack {
            Some(_) => EMPTY_PACK_COST,
            None => map_cost(object) + in_pages(cached_bytes),
        };
        mirror.pack.iter().for_each(|_| self.packs.add_pack(object.id));
        self.used_bytes += charged_bytes;
        self.by_age.insert((used_at_ms, object.id));
        self.records.entry(object.id).or_insert(MirrorState {
            mirror,
            sums,
            cached_bytes,
            pinned: false,
            was_sealed: false,
            seal: None,
            writing: Vec::new(),
            charged_bytes,
            used_at_ms,
            load: None,
        })
    }

    pub fn get_or_add(&mut self, object: &Object) -> Arc<Mirror> {
        if let Some(record) = self.get(object.id) {
            return record.mirror.clone();
        }
        let mirror = Mirror::planned(object.clone());
        self.add(mirror.clone(), vec![0; object.block_count()], now_ms());
        mirror
    }

    /// The caller removes the files next, since writes wait for that.
    pub fn remove(&mut self, id: ObjectId) -> Option<MirrorState> {
        let record = self.records.remove(&id)?;
        self.packs.remove_pack(id);
        self.by_age.remove(&(record.used_at_ms, id));
        self.used_bytes -= record.charged_bytes;
        self.pinned_bytes -= if record.pinned { cost(&record.mirror.object) } else { 0 };
        while self.removals.pop_front_if(|removal| removal.is_cancelled()).is_some() {}
        self.removals.push_back(record.mirror.removal().clone());
        Some(record)
    }

    /// The removals whose room counts as free, though the disk may not have it back yet.
    pub fn removals(&mut self) -> Vec<CancellationToken> {
        self.removals.retain(|removal| !removal.is_cancelled());
        self.removals.iter().cloned().collect()
    }

    pub fn set_pinned(&mut self, id: ObjectId, pinned: bool) {
        let Some(record) = self.records.get_mut(&id).filter(|r| r.pinned != pinned) else {
            return;
        };
        record.pinned = pinned;
        let cost = cost(&record.mirror.object);
        if pinned {
            self.pinned_bytes += cost;
            self.by_age.remove(&(record.used_at_ms, id));
        } else {
            self.pinned_bytes -= cost;
            self.by_age.insert((record.used_at_ms, id));
        }
    }

    /// Marks the object as used by `load`. Returns how long it had been unused, in milliseconds.
    pub fn touch(&mut self, id: ObjectId, load: LoadId) -> Option<u64> {
        let id = self.holder(id)?.mirror.object.id;
        let (record, now) = (self.records.get_mut(&id)?, now_ms());
        let before = std::mem::replace(&mut record.used_at_ms, now);
        record.load = Some(load);
        if self.by_age.remove(&(before, id)) {
            self.by_age.insert((now, id));
        }
        Some(now.saturating_sub(before))
    }

    /// Evicts the least recently used mirrors until `used_bytes` is at most `limit_bytes`.
    ///
    /// A load never evicts its own files. A model too large for the disk then keeps its first
    /// shards for next time, where plain LRU would keep exactly those that are needed last.
    pub fn shrink_to(
        &mut self,
        limit_bytes: u64,
        load: Option<LoadId>,
        evicted: &mut Vec<Arc<Mirror>>,
    ) -> bool {
        if self.used_bytes <= limit_bytes {
            return true;
        }
        let open_packs: HashSet<_> =
            self.open.ids().filter_map(|id| Some(self.packs.get(id)?.0)).collect();
        while self.used_bytes > limit_bytes {
            let victim = self.by_age.iter().map(|(_, id)| *id).find(|id| {
                let is_own = load.is_some() && self.records[id].load == load;
                !is_own && !self.open.contains(*id) && !open_packs.contains(id)
            });
            let Some(victim) = victim else { return false };
            let mirror = self.records[&victim].mirror.clone();
            let packed = self.packs.remove_pack(victim);
            for object in packed.iter().chain(mirror.pack.is_none().then_some(&mirror.object)) {
                tracing::debug!(file = ?object.name, "evicting a file from the disk to make room");
                self.evicted_files += 1;
            }
            self.remove(victim);
            evicted.push(mirror);
        }
        true
    }

    pub fn reserve(
        &mut self,
        object: &Object,
        index: usize,
        load: LoadId,
        limit_bytes: u64,
        evicted: &mut Vec<Arc<Mirror>>,
    ) -> Reservation {
        let needed_bytes = match self.get(object.id) {
            Some(record) if record.sums[index] != 0 => return Reservation::Present,
            Some(record) if record.writing.contains(&index) => return Reservation::BeingWritten,
            Some(_) => block_cost(object, index),
            None if is_small(object) => {
                return self.reserve_packed(object, load, limit_bytes, evicted);
            }
            None => block_cost(object, index) + map_cost(object),
        };
        self.touch(object.id, load);
        if !limit_bytes
            .checked_sub(needed_bytes)
            .is_some_and(|n| self.shrink_to(n, Some(load), evicted))
        {
            return Reservation::NoRoom;
        }
        let mirror = self.get_or_add(object);
        if let Some(record) = self.current(&mirror) {
            record.load = Some(load);
            record.writing.push(index);
        }
        self.charge(&mirror, block_cost(object, index));
        Reservation::Granted(mirror)
    }

    fn reserve_packed(
        &mut self,
        object: &Object,
        load: LoadId,
        limit_bytes: u64,
        evicted: &mut Vec<Arc<Mirror>>,
    ) -> Reservation {
        if self.packs.get(object.id).is_some() {
            return Reservation::Present;
        } else if self.packing.contains(&object.id) {
            return Reservation::BeingWritten;
        }
        let filling = self.packs.pack_for(object, limit_bytes);
        filling.iter().for_each(|&pack| _ = self.touch(pack, load));
        let needed_bytes = packed_cost(object) + filling.map_or(EMPTY_PACK_COST, |_| 0);
        let left_bytes = limit_bytes.checked_sub(needed_bytes);
        if !left_bytes.is_some_and(|left| self.shrink_to(left, Some(load), evicted)) {
            return Reservation::NoRoom;
        }
        while self.packs.is_full() {
            if !self.shrink_to(self.used_bytes - 1, Some(load), evicted) {
                return Reservation::NoRoom;
            }
        }
        let pack = match filling {
            Some(pack) => self.records[&pack].mirror.clone(),
            None => self.add(Mirror::planned_pack(), Vec::new(), now_ms()).mirror.clone(),
        };
        self.touch(pack.object.id, load);
        self.charge(&pack, packed_cost(object));
        self.packing.insert(object.id);
        let offset = self.packs.reserve(pack.object.id, object);
        Reservation::InPack(pack, offset)
    }

    /// Ends a reservation in a pack, with the entry if it was written. Gives `Some` if the file has
    /// not been entered, with whether the pack has then been removed for being empty.
    pub fn settle_packed(
        &mut self,
        pack: &Arc<Mirror>,
        id: ObjectId,
        entry: Option<PackEntry>,
    ) -> Option<bool> {
        self.packing.remove(&id);
        self.current(pack)?;
        // A pin may have given the file a mirror meanwhile.
        match entry.filter(|_| self.cached(id).is_none()) {
            Some(entry) => self.packs.enter(pack.object.id, entry),
            None => return Some(self.leave_pack(pack)),
        }
        None
    }

    /// Adds a pack that a start has found. Returns the entries of files that are cached elsewhere
    /// too, and whether that has left the pack empty, and so removed.
    pub fn add_pack(&mut self, pack: &Arc<Mirror>, map: PackMap) -> (Vec<PackEntry>, bool) {
        self.add(pack.clone(), Vec::new(), map.used_at_ms);
        self.packs.expect(pack.object.id);
        let (mut doubles, mut bytes) = (Vec::new(), 0);
        for (entry, is_cached) in map.entries {
            bytes += packed_cost(&entry.object);
            if is_cached && self.cached(entry.object.id).is_none() {
                self.packs.expect(pack.object.id);
                self.packs.enter(pack.object.id, entry);
            } else {
                bytes -= entry.refund_bytes();
                doubles.extend(is_cached.then_some(entry));
            }
        }
        self.charge(pack, bytes);
        (doubles, self.leave_pack(pack))
    }

    /// Gives the file's pack and entry, and whether the pack has been removed with it. The caller
    /// erases them next.
    pub fn remove_packed(&mut self, id: ObjectId) -> Option<(Arc<Mirror>, PackEntry, bool)> {
        let (pack, entry) = self.packs.take(id)?;
        let pack = self.records[&pack].mirror.clone();
        self.refund(&pack, entry.refund_bytes());
        let is_last = self.leave_pack(&pack);
        Some((pack, entry, is_last))
    }

    fn leave_pack(&mut self, pack: &Mirror) -> bool {
        self.packs.leave(pack.object.id) && self.remove(pack.object.id).is_some()
    }

    /// Ends a reservation with the block's checksum, or without if it was not written. Returns
    /// whether that made the mirror whole.
    pub fn settle(&mut self, mirror: &Arc<Mirror>, index: usize, sum: Option<u64>) -> bool {
        let Some(record) = self.current(mirror) else { return false };
        record.writing.retain(|&other| other != index);
        let Some(sum) = sum else {
            self.refund(mirror, block_cost(&mirror.object, index));
            return false;
        };
        record.sums[index] = sum;
        record.cached_bytes += mirror.object.block_len(index) as u64;
        record.is_whole()
    }

    pub fn drop_block(&mut self, mirror: &Arc<Mirror>, index: usize) {
        if let Some(record) = self.current(mirror).filter(|record| record.sums[index] != 0) {
            record.sums[index] = 0;
            record.cached_bytes -= mirror.object.block_len(index) as u64;
            self.refund(mirror, block_cost(&mirror.object, index));
        }
    }

    fn charge(&mut self, mirror: &Arc<Mirror>, bytes: u64) {
        if let Some(record) = self.current(mirror) {
            record.charged_bytes += bytes;
            self.used_bytes += bytes;
        }
    }

    fn refund(&mut self, mirror: &Arc<Mirror>, bytes: u64) {
        if let Some(record) = self.current(mirror) {
            record.charged_bytes -= bytes;
            self.used_bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests;
