//! What keys need to be files, for the namespaces that are mounted.
//!
//! A key is a path, and the slashes in the keys imply the [`Folders`]. A value
//! that was written as a file also has a [`ValueStamp`] with its owner, mode and times. The index
//! keeps all this in step with every change to the namespace, whether that comes from a mount, the
//! SDK, another node or an eviction. The file system itself is in the crate `tierio-writes`.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use tierio_folders::directory_log::DirectoryLog;
use tierio_folders::folders::Folders;
use tierio_policy::{Group, Slot};
use tierio_store::extents::FileFields;
use tierio_types::attributes::Attributes;
use tierio_types::entry::Access;

use crate::{OwnPins, VersionedValue};

/// The memory that a stamp, which is a key's [`ValueStamp`], takes with its hash table entry.
const STAMP_BYTES: usize = 112;

#[derive(Clone, Copy)]
pub struct ValueStamp {
    /// This changes with the value's bytes. It is zero for a value that is older than the mount.
    pub version: u64,
    pub attributes: Attributes,
    /// How many flushes had begun when the key got its value.
    pub(crate) flushes: u64,
}

impl ValueStamp {
    /// The metadata of another node's value. Its version is the same whether or not this node has a
    /// copy, and is above the range of those that are counted here.
    pub fn of(VersionedValue { version, value }: &VersionedValue) -> Self {
        let written =
            DateTime::from_timestamp_micros(version.time_us.cast_signed()).unwrap_or_default();
        let attributes =
            value.file.map_or_else(|| Attributes::at(written, Access::own(0o644)), attributes_of);
        let hash =
            xxhash_rust::xxh3::xxh3_64_with_seed(&version.writer.to_le_bytes(), version.time_us);
        Self { version: 1 << 62 | hash >> 2, attributes, flushes: 0 }
    }
}

fn attributes_of(FileFields { mode, uid, gid, modified }: FileFields) -> Attributes {
    let modified = DateTime::from_timestamp(modified.0, modified.1).unwrap_or_default();
    Attributes::at(modified, Access { mode, uid, gid })
}

pub struct MountedNamespace {
    pub folders: Folders,
    /// The room that closed files are about to take, by their handles.
    pub reserved: HashMap<u64, u64>,
    /// The log is absent until a mount has read it.
    pub log: Arc<tokio::sync::Mutex<Option<DirectoryLog>>>,
    since: DateTime<Utc>,
    /// How many mounts want no key evicted, and the pins that see to that.
    pub(crate) keeping_mounts: usize,
    pub(crate) kept: OwnPins,
}

impl MountedNamespace {
    pub fn keeps_every_key(&self) -> bool {
        self.keeping_mounts > 0
    }

    /// The attributes of a directory that only other nodes have anything in.
    pub fn directory_elsewhere(&self, path: &str) -> Attributes {
        Attributes::at(self.since, self.folders.access_of(path))
    }
}

#[derive(Default)]
pub(crate) struct MountedNamespaces {
    mounted: HashMap<Group, MountedNamespace>,
    stamps: HashMap<Slot, ValueStamp>,
    last_version: u64,
}

impl MountedNamespaces {
    pub fn memory_bytes(&self) -> usize {
        self.stamps.len() * STAMP_BYTES
    }

    pub fn get(&self, namespace: Group) -> Option<&MountedNamespace> {
        self.mounted.get(&namespace)
    }

    pub fn get_mut(&mut self, namespace: Group) -> Option<&mut MountedNamespace> {
        self.mounted.get_mut(&namespace)
    }

    pub fn get_or_add(&mut self, namespace: Group) -> &mut MountedNamespace {
        self.mounted.entry(namespace).or_insert_with(|| {
            let (folders, reserved, log, keeping_mounts, kept) = Default::default();
            MountedNamespace { folders, reserved, log, since: Utc::now(), keeping_mounts, kept }
        })
    }

    pub fn remove(&mut self, namespace: Group) {
        self.mounted.remove(&namespace);
    }

    pub fn stamp(&self, slot: Slot) -> Option<ValueStamp> {
        self.stamps.get(&slot).copied()
    }

    /// The stamp of a value that has none of its own, in a namespace that is mounted.
    pub fn default_stamp(&self, namespace: Group) -> ValueStamp {
        let attributes = Attributes::at(self.mounted[&namespace].since, Access::own(0o644));
        ValueStamp { version: 0, attributes, flushes: 0 }
    }

    pub fn set_stamp(&mut self, slot: Slot, stamp: ValueStamp) {
        self.stamps.insert(slot, stamp);
    }

    /// Stamps a value that has just been set. `flushes` is how many flushes have begun.
    pub fn renew_stamp(&mut self, slot: Slot, flushes: u64) {
        self.last_version += 1;
        let attributes = Attributes::at(Utc::now(), Access::own(0o644));
        self.set_stamp(slot, ValueStamp { version: self.last_version, attributes, flushes });
    }

    pub fn forget_stamp(&mut self, slot: Slot) {
        if !self.stamps.is_empty() {
            self.stamps.remove(&slot);
        }
    }

    pub fn fields(&self, slot: Slot) -> Option<FileFields> {
        let Attributes { access: Access { mode, uid, gid }, modified, .. } =
            self.stamps.get(&slot)?.attributes;
        let modified = (modified.timestamp(), modified.timestamp_subsec_nanos());
        Some(FileFields { mode, uid, gid, modified })
    }

    pub fn restore(&mut self, slot: Slot, fields: FileFields) {
        self.stamps
            .insert(slot, ValueStamp { version: 0, attributes: attributes_of(fields), flushes: 0 });
    }
}
