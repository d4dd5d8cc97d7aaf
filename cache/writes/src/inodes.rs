//! The inodes of a writable mount that the kernel knows, by their numbers.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::error::{Error, Result};

pub type InodeId = u64;
pub const ROOT_INODE: InodeId = 1;

/// A hash, so that a file keeps its number when the kernel forgets it, and across mounts.
pub fn number_for(identity: &[u8]) -> InodeId {
    (xxhash_rust::xxh3::xxh3_64(identity) >> 2) + 2
}

pub fn number_at(path: &Path) -> InodeId {
    number_for(path.as_os_str().as_bytes())
}

/// Says which file has a number. The entry's first word counts the lookups that the kernel has yet
/// to give back.
#[derive(Serialize, Deserialize)]
struct StashedNumber {
    id: InodeId,
    key: u64,
}

impl Stashed for StashedNumber {
    const KIND: [u8; 8] = *b"wr-inode";
}

/// The inodes by number.
pub struct Inodes<T> {
    root: Arc<T>,
    others: HashMap<InodeId, (Arc<T>, StashEntry)>,
    stash: Stash,
}

impl<T> Inodes<T> {
    pub fn new(root: Arc<T>, stash: Stash) -> Self {
        Self { root, others: HashMap::new(), stash }
    }

    /// Takes over the predecessor's numbers. `inode_for` is given each with its file's key.
    pub fn resume(&mut self, mut inode_for: impl FnMut(InodeId, u64) -> Option<Arc<T>>) {
        for (entry, StashedNumber { id, key }) in self.stash.take() {
            self.others.extend(inode_for(id, key).map(|inode| (id, (inode, entry))));
        }
    }

    pub fn get(&self, id: InodeId) -> Result<Arc<T>> {
        let other = || self.others.get(&id).map(|(inode, _)| inode);
        (id == ROOT_INODE).then_some(&self.root).or_else(other).cloned().ok_or(Error::Changed)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<T>> {
        self.others.values().map(|(inode, _)| inode).chain([&self.root])
    }

    /// Counts a lookup of the file that the stash has under `key`. Gives `wanted` as the number,
    /// unless another inode has that.
    pub fn remember(&mut self, mut wanted: InodeId, inode: &Arc<T>, key: u64) -> InodeId {
        loop {
            let new = || (inode.clone(), self.stash.add(&StashedNumber { id: wanted, key }));
            let (known, entry) = self.others.entry(wanted).or_insert_with(new);
            if Arc::ptr_eq(known, inode) {
                entry.set_word(0, entry.word(0) + 1);
                return wanted;
            }
            wanted = number_for(&fastrand::u64(..).to_le_bytes());
        }
    }

    pub fn forget(&mut self, id: InodeId, lookups: u64) {
        match self.others.get(&id).map(|(_, entry)| (entry, entry.word(0).saturating_sub(lookups)))
        {
            Some((entry, left @ 1..)) => entry.set_word(0, left),
            _ => drop(self.others.remove(&id)),
        }
    }
}
