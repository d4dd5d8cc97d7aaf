//! What keys need to be files. It follows every change to a mounted namespace, whoever makes it.

use std::collections::HashMap;

use chrono::{DateTime, Utc};

use super::folders::Folders;
use super::spelling::path_of;
use crate::attributes::Attributes;
use crate::entry::Access;
use crate::extents::FileFields;
use crate::kv::pins::OwnPins;
use crate::kv::policy::{Group, Slot};
use crate::kv::state::State;
use crate::store::{Shape, Stat};

/// With its part of the hash table.
const STAMP_BYTES: usize = 112;

#[derive(Clone, Copy)]
pub struct Stamp {
    /// Zero for a value that is older than the mount.
    pub version: u64,
    pub attributes: Attributes,
    /// How many flushes had begun when it got its value.
    pub flushes: u64,
}

pub struct Mounted {
    pub folders: Folders,
    since: DateTime<Utc>,
    /// How many mounts want no key evicted, and the pins that see to that.
    pub keepers: usize,
    kept: OwnPins,
}

#[derive(Default)]
pub struct FileIndex {
    pub mounted: HashMap<Group, Mounted>,
    stamps: HashMap<Slot, Stamp>,
    last_version: u64,
}

impl FileIndex {
    pub fn memory_bytes(&self) -> usize {
        self.stamps.len() * STAMP_BYTES
    }

    pub fn fields(&self, slot: Slot) -> Option<FileFields> {
        let Attributes { access: Access { mode, uid, gid }, modified, .. } =
            self.stamps.get(&slot)?.attributes;
        let modified = (modified.timestamp(), modified.timestamp_subsec_nanos());
        Some(FileFields { mode, uid, gid, modified })
    }

    pub fn restore(&mut self, slot: Slot, FileFields { mode, uid, gid, modified }: FileFields) {
        let modified = DateTime::from_timestamp(modified.0, modified.1).unwrap_or_default();
        let attributes = Attributes::at(modified, Access { mode, uid, gid });
        self.stamps.insert(slot, Stamp { version: 0, attributes, flushes: 0 });
    }
}

impl State {
    /// The caller then shows [`Self::list_key`] each key that the namespace has.
    pub fn mount(&mut self, namespace: Group, keeps: bool) {
        self.table.namespaces[namespace].mounts += 1;
        let mounted = self.files.mounted.entry(namespace).or_insert_with(|| {
            let (folders, kept) = Default::default();
            Mounted { folders, since: Utc::now(), keepers: 0, kept }
        });
        mounted.keepers += usize::from(keeps);
    }

    pub fn unmount(&mut self, namespace: Group, keeps: bool) {
        let mounted = self.mounted(namespace);
        mounted.keepers -= usize::from(keeps);
        if mounted.keepers == 0 {
            let kept = std::mem::take(&mut mounted.kept);
            self.unpin_all(kept);
        }
        self.table.namespaces[namespace].mounts -= 1;
        if self.table.namespaces[namespace].mounts == 0 {
            self.files.mounted.remove(&namespace);
            self.table.namespaces.drop_if_unused(namespace);
        }
    }

    pub fn mounted(&mut self, namespace: Group) -> &mut Mounted {
        self.files.mounted.get_mut(&namespace).expect("the namespace is mounted")
    }

    /// Returns whether its namespace is mounted.
    pub fn list_key(&mut self, slot: Slot) -> bool {
        let namespace = self.table[slot].namespace;
        let Some(mounted) = self.files.mounted.get_mut(&namespace) else { return false };
        mounted.folders.add_file(&path_of(self.table.key(slot)), slot);
        if mounted.keepers > 0 {
            let mut kept = std::mem::take(&mut mounted.kept);
            self.pin_regardless(slot, &mut kept);
            self.mounted(namespace).kept = kept;
        }
        true
    }

    pub fn unlist_key(&mut self, slot: Slot) {
        if let Some(mounted) = self.files.mounted.get_mut(&self.table[slot].namespace) {
            mounted.folders.remove_file(&path_of(self.table.key(slot)), slot);
        }
    }

    pub fn note_new_value(&mut self, slot: Slot) {
        if self.list_key(slot) {
            self.files.last_version += 1;
            let attributes = Attributes::at(Utc::now(), Access::own(0o644));
            let (version, flushes) = (self.files.last_version, self.backlog.flushes);
            self.files.stamps.insert(slot, Stamp { version, attributes, flushes });
        } else if !self.files.stamps.is_empty() {
            self.files.stamps.remove(&slot);
        }
    }

    pub fn note_key_gone(&mut self, slot: Slot) {
        self.unlist_key(slot);
        if !self.files.stamps.is_empty() {
            self.files.stamps.remove(&slot);
        }
    }

    /// For a key of a mounted namespace.
    pub fn stamp(&self, slot: Slot) -> Stamp {
        self.files.stamps.get(&slot).copied().unwrap_or_else(|| {
            let since = self.files.mounted[&self.table[slot].namespace].since;
            Stamp { version: 0, attributes: Attributes::at(since, Access::own(0o644)), flushes: 0 }
        })
    }

    pub fn set_attributes(&mut self, slot: Slot, change: impl FnOnce(&mut Attributes)) {
        let mut stamp = self.stamp(slot);
        change(&mut stamp.attributes);
        self.files.stamps.insert(slot, stamp);
    }

    pub fn stat(&self, slot: Slot) -> Stat {
        let Stamp { version, attributes, .. } = self.stamp(slot);
        Stat::new(Shape::File, self.table[slot].len() as u64, attributes, version)
    }
}
