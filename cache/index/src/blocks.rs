//! Which blocks of files the devices hold, and which file goes first.
//!
//! A block is an entry like a value's, in a namespace that no client can name, so it is moved,
//! drained and recovered like one. Its key is its object's id, its index, and the object's size and
//! name. But the policy does not know it: files go whole, least recently used first.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use tierio_local::wire::kv::MAX_KEY_BYTES;
use tierio_policy::Slot;
use tierio_store::open_objects::OpenObjects;
use tierio_types::load::LoadId;
use tierio_types::object::{BlockKey, Object, ObjectId};

pub const BLOCKS: &str = "\0blocks";
const NAME_AT: usize = 32;

pub fn key_of_block(object: &Object, index: usize) -> Vec<u8> {
    let name = &object.name[..object.name.floor_char_boundary(MAX_KEY_BYTES - NAME_AT)];
    let numbers = [index as u64, object.size].map(u64::to_le_bytes);
    [&object.id.0, numbers.as_flattened(), name.as_bytes()].concat()
}

fn parse(key: &[u8]) -> Option<(BlockKey, u64, &[u8])> {
    let (id, rest) = key.split_first_chunk()?;
    let (index, rest) = rest.split_first_chunk()?;
    let (size, name) = rest.split_first_chunk()?;
    let index = tierio_io::to_usize(u64::from_le_bytes(*index));
    Some(((ObjectId(*id), index), u64::from_le_bytes(*size), name))
}

struct FileOnDevices {
    object: Object,
    cached_bytes: u64,
    slots: BTreeMap<usize, Slot>,
    used_at: u64,
    load: Option<LoadId>,
}

#[derive(Default)]
pub struct BlockIndex {
    files: HashMap<ObjectId, FileOnDevices>,
    pinned: HashSet<ObjectId>,
    bytes: usize,
    by_age: BTreeSet<(u64, ObjectId)>,
    open: OpenObjects,
    clock: u64,
}

impl BlockIndex {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn object(&self, id: ObjectId) -> Option<&Object> {
        self.files.get(&id).map(|file| &file.object)
    }

    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.files.values().map(|file| &file.object)
    }

    pub fn cached_bytes(&self, id: ObjectId) -> u64 {
        self.files.get(&id).map_or(0, |file| file.cached_bytes)
    }

    /// A file may be pinned before it has any block here.
    pub fn pinned(&self) -> &HashSet<ObjectId> {
        &self.pinned
    }

    /// Returns whether that changed anything.
    pub fn set_pinned(&mut self, id: ObjectId, is_pinned: bool) -> bool {
        if is_pinned { self.pinned.insert(id) } else { self.pinned.remove(&id) }
    }

    pub fn slot(&self, (id, index): BlockKey) -> Option<Slot> {
        self.files.get(&id)?.slots.get(&index).copied()
    }

    pub fn touch(&mut self, id: ObjectId, load: Option<LoadId>) {
        let Some(file) = self.files.get_mut(&id) else { return };
        self.clock += 1;
        self.by_age.remove(&(std::mem::replace(&mut file.used_at, self.clock), id));
        self.by_age.insert((self.clock, id));
        file.load = load.or(file.load);
    }

    pub fn add_reader(&mut self, id: ObjectId) {
        self.open.add_reader(id);
    }

    pub fn remove_reader(&mut self, id: ObjectId) {
        self.open.remove_reader(id);
    }

    pub fn is_in_use(&self, id: ObjectId) -> bool {
        self.pinned.contains(&id) || self.open.contains(id)
    }

    /// `key` must be a block's.
    pub fn is_of_pinned_file(&self, key: &[u8]) -> bool {
        parse(key).is_some_and(|((id, _), ..)| self.pinned.contains(&id))
    }

    /// Returns `false` if the key is malformed, or the block is there under another name.
    pub(crate) fn add(&mut self, key: &[u8], slot: Slot, len: usize) -> bool {
        let Some(((id, index), size, name)) = parse(key).filter(|one| self.slot(one.0).is_none())
        else {
            return false;
        };
        let file = self.files.entry(id).or_insert_with(|| {
            let object = Object { id, size, name: String::from_utf8_lossy(name).into() };
            FileOnDevices {
                object,
                cached_bytes: 0,
                slots: BTreeMap::new(),
                used_at: 0,
                load: None,
            }
        });
        file.slots.insert(index, slot);
        file.cached_bytes += len as u64;
        self.bytes += len;
        self.touch(id, None);
        true
    }

    pub(crate) fn remove(&mut self, key: &[u8], slot: Slot, len: usize) {
        let Some(((id, index), ..)) = parse(key).filter(|one| self.slot(one.0) == Some(slot))
        else {
            return;
        };
        let file = self.files.get_mut(&id).expect("the block is in it");
        file.slots.remove(&index);
        file.cached_bytes -= len as u64;
        self.bytes -= len;
        if file.slots.is_empty() {
            self.by_age.remove(&(file.used_at, id));
            self.files.remove(&id);
        }
    }

    pub(crate) fn slots_of(&self, id: ObjectId) -> Vec<Slot> {
        self.files.get(&id).iter().flat_map(|file| file.slots.values().copied()).collect()
    }

    /// As with mirrors, a load never evicts its own files.
    pub(crate) fn victim(&self, load: Option<LoadId>) -> Option<ObjectId> {
        let mut by_age = self.by_age.iter().map(|&(_, id)| id);
        by_age.find(|&id| !self.is_in_use(id) && (load.is_none() || self.files[&id].load != load))
    }
}
