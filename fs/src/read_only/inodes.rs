//! The inodes that the kernel knows. Each version of a file has its own, so the page cache can
//! never mix two.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use chrono::{DateTime, Utc};
use fuser::{Errno, FileAttr, INodeNo};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_files::View;
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::entry::{Entry, Kind};
use tierio_types::stashed::StashedEntry;
use tierio_writes::{Stat, number_for};

use crate::attributes::{ShownOwner, for_kernel};
use crate::passthrough::Openers;

/// The entry's word that counts the lookups which the kernel has yet to give back.
const LOOKUPS: usize = 0;
const IS_RETIRED: usize = 1;

#[derive(Serialize, Deserialize)]
struct StashedInode {
    number: u64,
    path: OsString,
    entry: StashedEntry,
}

impl Stashed for StashedInode {
    const KIND: [u8; 8] = *b"ro-inode";
}

pub struct VersionInode {
    pub number: INodeNo,
    pub path: PathBuf,
    /// The entry from the first lookup. Only a directory's entry can change afterwards.
    pub entry: Entry,
    pub openers: Mutex<Openers>,
    /// The bytes that the kernel has read, which is roughly what its page cache may hold.
    pub served_bytes: AtomicU64,
    /// Held to keep opens out while the kernel drops this inode's pages.
    pub dropping_pages: Arc<tokio::sync::Mutex<()>>,
    was_opened: AtomicBool,
    stashed: StashEntry,
}

impl VersionInode {
    fn new(number: INodeNo, path: PathBuf, entry: Entry, stashed: StashEntry) -> Self {
        let (openers, served_bytes, dropping_pages, was_opened) = Default::default();
        Self { number, path, entry, openers, served_bytes, dropping_pages, was_opened, stashed }
    }

    /// Records an open, and returns whether the inode had been opened before.
    pub fn note_opened(&self) -> bool {
        self.was_opened.swap(true, Ordering::Relaxed)
    }

    /// Makes later opens fail with `ESTALE`, on which the kernel looks the name up again and gets
    /// another inode.
    pub fn retire(&self) {
        self.stashed.set_word(IS_RETIRED, 1);
    }

    pub fn is_retired(&self) -> bool {
        self.stashed.word(IS_RETIRED) != 0
    }
}

pub struct InodeTable {
    table: Mutex<HashMap<INodeNo, Arc<VersionInode>>>,
    mounted_at: DateTime<Utc>,
    owner: ShownOwner,
    stash: Stash,
}

/// Hashes a path and a version, so that a file keeps its number when the kernel forgets it, across
/// mounts, and from one release to the next.
fn number_in(space: u8, path: &Path, kind: &Kind) -> INodeNo {
    let version = match kind {
        Kind::File(version) => &version.object.0,
        Kind::Symlink(target) => target.as_bytes(),
        Kind::Directory | Kind::Special { .. } => &[],
    };
    INodeNo(number_for(&[path.as_os_str().as_bytes(), &[0, space], version].concat()))
}

pub fn natural_number(path: &Path, kind: &Kind) -> INodeNo {
    if path.as_os_str().is_empty() { INodeNo::ROOT } else { number_in(0, path, kind) }
}

impl InodeTable {
    /// Takes up the inodes that are in the stash.
    pub fn open(view: &View, owner: ShownOwner, stash: Stash) -> Self {
        let inherited = stash.take::<StashedInode>().into_iter();
        let known = inherited.filter(|(stashed, _)| stashed.word(LOOKUPS) > 0);
        let table = known.map(|(stashed, StashedInode { number, path, entry })| {
            let inode = VersionInode::new(INodeNo(number), path.into(), entry.into(), stashed);
            inode.note_opened();
            (inode.number, Arc::new(inode))
        });
        let inodes =
            Self { table: Mutex::new(table.collect()), mounted_at: view.opened_at, owner, stash };
        inodes.remember(PathBuf::new(), &view.root);
        inodes
    }

    pub fn get(&self, number: INodeNo) -> Result<Arc<VersionInode>, Errno> {
        self.table.lock().get(&number).cloned().ok_or(Errno::ESTALE)
    }

    /// Counts one lookup, which the kernel will undo with [`Self::forget`].
    pub fn remember(&self, path: PathBuf, entry: &Entry) -> INodeNo {
        self.remember_from(natural_number(&path, &entry.kind), path, entry)
    }

    /// Like [`Self::remember`] for an entry from a listing, and also returns the entry to show. A
    /// bucket's listing lacks modes and times, so such a partial entry must neither replace the
    /// inode that a lookup made nor be found by a later lookup.
    pub fn remember_listed(&self, path: PathBuf, entry: &Entry) -> (INodeNo, Entry) {
        if !entry.is_partial || entry.kind == Kind::Directory {
            return (self.remember(path, entry), entry.clone());
        }
        match self.get(natural_number(&path, &entry.kind)).ok().filter(|known| known.path == path) {
            Some(known) => (self.remember(path, &known.entry), known.entry.clone()),
            None => {
                (self.remember_from(number_in(1, &path, &entry.kind), path, entry), entry.clone())
            }
        }
    }

    fn remember_from(&self, mut number: INodeNo, path: PathBuf, entry: &Entry) -> INodeNo {
        let mut table = self.table.lock();
        while let Some(inode) = table.get(&number) {
            // An object can get another mode and keep its ETag.
            let has_access = entry.kind == Kind::Directory || inode.entry.access == entry.access;
            if inode.path == path
                && inode.entry.kind == entry.kind
                && has_access
                && !inode.is_retired()
            {
                inode.stashed.set_word(LOOKUPS, inode.stashed.word(LOOKUPS) + 1);
                return number;
            }
            number.0 += 1;
        }
        let described =
            StashedInode { number: number.0, path: path.clone().into(), entry: entry.into() };
        let stashed = self.stash.add_with(&described, [1, 0]);
        table.insert(number, Arc::new(VersionInode::new(number, path, entry.clone(), stashed)));
        number
    }

    pub fn forget(&self, number: INodeNo, lookups: u64) {
        let mut table = self.table.lock();
        if let Some(inode) = table.get(&number).filter(|_| number != INodeNo::ROOT) {
            let left = inode.stashed.word(LOOKUPS).saturating_sub(lookups);
            inode.stashed.set_word(LOOKUPS, left);
            if left == 0 {
                table.remove(&number);
            }
        }
    }

    pub fn attributes(&self, number: INodeNo, entry: &Entry) -> FileAttr {
        let attributes = entry.attributes(self.mounted_at);
        for_kernel(number, &Stat::new((&entry.kind).into(), entry.size, attributes, 0), self.owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hash is the reference library's XXH3 of the path and two zero bytes.
    #[test]
    fn numbers_are_the_same_in_every_build() {
        assert_eq!(
            natural_number("models/llama".as_ref(), &Kind::Directory).0,
            (0x4bee_23de_8e51_c757 >> 2) + 2
        );
    }
}
