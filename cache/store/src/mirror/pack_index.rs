//! Which small file lies in which pack. No I/O happens here.

use std::collections::HashMap;
use std::ops::Range;

use tierio_io::arena::PAGE_BYTES;
use tierio_types::object::{Object, ObjectId};

use super::pack_format::{PackEntry, entry_bytes, narrow};

/// A larger file hardly notices the cost of a mirror.
const MAX_PACKED_BYTES: u64 = 256 << 10;
const MAX_PACK_BYTES: u64 = 8 << 20;
/// Bounds the time that evicting a pack takes.
const MAX_PACK_FILES: usize = 16384;
/// Bounds this index, which takes about 250 bytes of memory for each.
const MAX_PACKED_FILES: usize = 1 << 24;
/// A pack is evicted whole, so it is no more than this part of the budget.
const MIN_PACKS: u64 = 64;
/// The last page of each of a pack's two files.
pub const EMPTY_PACK_COST: u64 = 2 * PAGE_BYTES as u64;

pub fn is_small(object: &Object) -> bool {
    (1..=MAX_PACKED_BYTES).contains(&object.size)
}

pub fn packed_cost(object: &Object) -> u64 {
    object.size + entry_bytes(object)
}

impl PackEntry {
    pub fn range(&self) -> Range<u64> {
        self.offset.into()..u64::from(self.offset) + self.object.size
    }

    /// What the disk gets back when a hole is punched for the file: the pages that it has alone.
    pub fn refund_bytes(&self) -> u64 {
        let (Range { start, end }, page) = (self.range(), PAGE_BYTES as u64);
        (end - end % page).saturating_sub(start.next_multiple_of(page))
    }
}

#[derive(Default)]
struct PackMembers {
    /// The files that have been entered, including those that have left since.
    past: Vec<ObjectId>,
    /// The files that are here or are being written.
    present: usize,
}

/// The pack that takes new files, and how much of it has been given out.
struct OpenPack {
    pack: ObjectId,
    data_bytes: u64,
    files: usize,
}

#[derive(Default)]
pub struct PackIndex {
    files: HashMap<ObjectId, (ObjectId, PackEntry)>,
    packs: HashMap<ObjectId, PackMembers>,
    filling: Option<OpenPack>,
}

impl PackIndex {
    /// The file's pack, and its place there.
    pub fn get(&self, id: ObjectId) -> Option<&(ObjectId, PackEntry)> {
        self.files.get(&id)
    }

    pub fn entries(&self) -> impl ExactSizeIterator<Item = &PackEntry> {
        self.files.values().map(|(_, entry)| entry)
    }

    pub fn is_full(&self) -> bool {
        self.files.len() >= MAX_PACKED_FILES
    }

    pub fn pack_count(&self) -> usize {
        self.packs.len()
    }

    /// The pack that has room for the object, under a disk budget of `limit_bytes`.
    pub fn pack_for(&self, object: &Object, limit_bytes: u64) -> Option<ObjectId> {
        let OpenPack { pack, data_bytes, files } = self.filling.as_ref()?;
        let most_bytes = MAX_PACK_BYTES.min(limit_bytes / MIN_PACKS);
        (data_bytes + object.size <= most_bytes && *files < MAX_PACK_FILES).then_some(*pack)
    }

    pub fn add_pack(&mut self, pack: ObjectId) {
        self.packs.entry(pack).or_default();
    }

    /// Gives the object's offset in the pack, which from now on takes the new files.
    pub fn reserve(&mut self, pack: ObjectId, object: &Object) -> u32 {
        self.filling.take_if(|filling| filling.pack != pack);
        let filling = self.filling.get_or_insert(OpenPack { pack, data_bytes: 0, files: 0 });
        let offset = narrow(filling.data_bytes);
        (filling.data_bytes, filling.files) = (filling.data_bytes + object.size, filling.files + 1);
        self.expect(pack);
        offset
    }

    /// Counts a file in, which is then either [entered](Self::enter) or [left](Self::leave).
    pub fn expect(&mut self, pack: ObjectId) {
        self.packs.entry(pack).or_default().present += 1;
    }

    pub fn enter(&mut self, pack: ObjectId, entry: PackEntry) {
        self.packs.entry(pack).or_default().past.push(entry.object.id);
        self.files.insert(entry.object.id, (pack, entry));
    }

    /// Counts a file out, and returns whether it was the pack's last.
    pub fn leave(&mut self, pack: ObjectId) -> bool {
        self.packs.get_mut(&pack).is_some_and(|members| {
            members.present -= 1;
            members.present == 0
        })
    }

    /// The file still has to [leave](Self::leave) its pack.
    pub fn take(&mut self, id: ObjectId) -> Option<(ObjectId, PackEntry)> {
        self.files.remove(&id)
    }

    /// Forgets the pack, and returns the files that were in it.
    pub fn remove_pack(&mut self, pack: ObjectId) -> Vec<Object> {
        self.filling.take_if(|filling| filling.pack == pack);
        let past = self.packs.remove(&pack).unwrap_or_default().past;
        let take = |id| {
            self.files.get(&id).filter(|(its_pack, _)| *its_pack == pack)?;
            Some(self.files.remove(&id)?.1.object)
        };
        past.into_iter().filter_map(take).collect()
    }
}
