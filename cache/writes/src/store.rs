//! What a writable mount keeps its files in: a KV namespace, or an origin.
//!
//! A store owns the names, the inodes and the open files, since the two kinds differ in just those.
//! An origin behaves as a disk, with one inode for each file. KV has one for each value in use.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_files::{Lendable, Piece};
use tierio_staging::{Allocation, InheritedBytes};
use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::{Access, Kind};
use tierio_types::error::Result;
use tierio_types::xattrs::Xattrs;

use crate::Attempt;
use crate::inodes::InodeId;

/// A close that was the last is followed by the release within this, even on a busy machine.
pub const RELEASED_WITHIN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    #[default]
    File,
    Directory,
    Symlink(OsString),
    Special {
        format: u32,
        device: u32,
    },
}

impl From<&Kind> for Shape {
    fn from(kind: &Kind) -> Self {
        match *kind {
            Kind::File(_) => Self::File,
            Kind::Directory => Self::Directory,
            Kind::Symlink(ref target) => Self::Symlink(target.clone()),
            Kind::Special { format, device } => Self::Special { format, device },
        }
    }
}

#[derive(Clone, Debug)]
pub struct Stat {
    pub shape: Shape,
    pub size: u64,
    pub attributes: Attributes,
    pub links: u32,
    /// The file may change through another inode, so the kernel must not cache its attributes.
    pub is_volatile: bool,
    /// For a KV file, a number that changes with its bytes.
    pub(crate) version: u64,
}

impl Stat {
    pub fn new(shape: Shape, size: u64, attributes: Attributes, version: u64) -> Self {
        Self { shape, size, attributes, links: 1, is_volatile: false, version }
    }
}

/// A directory, and a name in it.
pub type Name<'a> = (InodeId, &'a OsStr);

/// An inode for the kernel, which will give it back with [`Store::forget`].
pub type Found = (InodeId, Stat);

/// What an `open` asks for.
#[derive(Clone, Copy)]
pub struct Intent {
    pub reads: bool,
    pub writes: bool,
    pub truncates: bool,
    /// The calling thread's id, or zero if the node cannot see it.
    pub thread: u32,
}

/// The mode and owner that a program asks for.
#[derive(Clone, Copy)]
pub struct Creation {
    pub access: Access,
    pub umask: u16,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Caching {
    /// Reads and writes go past the page cache, which spares a copy.
    pub bypasses: bool,
    /// What the kernel has cached for the inode may be of another content.
    pub refills: bool,
}

#[derive(Clone, Copy)]
pub enum Position<'a> {
    At(u64),
    /// The end of the file. The function is told where that is, before any byte is written.
    End(&'a (dyn Fn(u64) + Sync)),
    /// The offset of a mapping's page. Its writer has gone on, and cannot be told of a failure.
    Mapped(u64),
}

impl Position<'_> {
    pub(crate) fn range(self, len: usize, size: u64) -> Range<u64> {
        let start = match self {
            Self::At(offset) | Self::Mapped(offset) => offset,
            Self::End(tell) => {
                tell(size);
                size
            }
        };
        start..start.saturating_add(len as u64)
    }
}

/// The `close` of a process that has opened the file or written to it. More may follow.
#[derive(Clone, Copy)]
pub struct Close {
    /// The process has written to the file since its last close.
    pub has_written: bool,
    pub is_killed: bool,
}

#[derive(Default)]
pub struct Names {
    pub names: Vec<(OsString, Shape)>,
    /// Where the listing goes on, if it does.
    pub next: Option<Cursor>,
}

#[derive(Clone)]
pub struct Cursor {
    pub(crate) page: crate::kv::ListingPosition,
    /// The names of drafts, which were in the first page and are left out of the others.
    pub(crate) drafts: Arc<BTreeSet<OsString>>,
}

pub struct Space {
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

/// One `open`, with all its duplicates and mappings. It must be released.
#[async_trait]
pub trait OpenFile: Send + Sync {
    /// The number by which [`Store::start`] finds this file again in a later process.
    fn id(&self) -> u64;

    fn caching(&self) -> Caching;

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>>;

    /// Writes if nothing has to be waited for, which spares a copy. Returns whether it did.
    fn try_write(&self, position: Position<'_>, bytes: &[u8], may_use_disk: bool) -> bool;

    async fn write(&self, position: Position<'_>, bytes: &[u8]) -> Result<()>;

    async fn set_size(&self, size: u64) -> Result<()>;

    async fn allocate(&self, asked: Allocation) -> Result<()>;

    /// Fails if the pages that a mapping has asked for, these included, could not all be kept.
    fn check_mapping(&self, len: usize) -> Result<()>;

    /// Clears the set-ID bits, for a write by a user who may not keep them.
    fn clear_set_id(&self);

    async fn sync(&self) -> Result<()>;

    /// Whether [`Close::is_killed`] would make a difference, which costs something to find out.
    fn minds_a_kill(&self) -> bool;

    async fn close(&self, close: Close) -> Result<()>;

    /// From now on only a sync or a close publishes, so that [`Self::discard`] can undo the rest.
    fn keep_whole(&self);

    async fn discard(&self) -> Result<()>;

    /// The last descriptor and mapping are gone.
    async fn release(&self);

    fn lendable(&self) -> Option<Lendable>;
}

/// Open files by their ids.
pub type OpenFiles = HashMap<u64, Arc<dyn OpenFile>>;

/// A writable mount's names and files. A caller must let a change that it began run to its end.
#[async_trait]
pub trait Store: Send + Sync {
    /// This is called once, before all else. It takes up the inodes that an earlier process had
    /// given the kernel, and those of its open files that have these ids. One that cannot be
    /// restored is left out, and its changes are never published.
    async fn start(&self, inherited: &InheritedBytes, open_files: &HashSet<u64>) -> OpenFiles;

    /// Whether all who open a file share its inode, as on a disk.
    fn has_one_inode_per_file(&self) -> bool;

    /// How long the kernel may trust a directory's name and attributes.
    fn directory_ttl(&self) -> Duration;

    /// Tells the inode's path from those of other stores, for people too. `None` if it has no name.
    fn name_of(&self, inode: InodeId) -> Option<String>;

    /// The number that a lookup of the name would most likely give.
    fn number_of(&self, name: Name<'_>) -> InodeId;

    fn space(&self) -> Space;

    /// How many files' unsynced changes were dropped, since their writers gave up or were killed.
    fn discarded_files(&self) -> u64;

    async fn lookup(&self, name: Name<'_>, thread: u32) -> Result<Option<Found>>;

    fn forget(&self, inode: InodeId, lookups: u64);

    async fn stat(&self, inode: InodeId) -> Result<Stat>;

    async fn list(&self, directory: InodeId, from: Option<Cursor>) -> Result<Names>;

    /// Opens the inode, or fails with `Changed` if its name has to be looked up again.
    async fn open(&self, inode: InodeId, intent: Intent) -> Result<Arc<dyn OpenFile>>;

    async fn create(
        &self,
        name: Name<'_>,
        creation: Creation,
        intent: Intent,
    ) -> Result<(Found, Arc<dyn OpenFile>)>;

    /// Makes anything but a file.
    async fn make(&self, name: Name<'_>, shape: Shape, creation: Creation) -> Result<Found>;

    async fn link(&self, inode: InodeId, name: Name<'_>) -> Result<Found>;

    async fn remove(&self, name: Name<'_>, is_directory: bool, attempt: &Attempt) -> Result<()>;

    async fn rename(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        may_replace: bool,
        attempt: &Attempt,
    ) -> Result<()>;

    async fn change(&self, inode: InodeId, change: &Change) -> Result<Stat>;

    /// Makes the changes of names in it survive a crash.
    async fn sync_directory(&self, directory: InodeId) -> Result<()>;

    /// After `ENOSYS` the kernel asks no more, and tells programs that there are none here.
    async fn xattrs(&self, _inode: InodeId) -> Result<Arc<Xattrs>> {
        Err(Errno::NOSYS.into())
    }

    async fn xattr(&self, inode: InodeId, name: &OsStr) -> Result<Option<Vec<u8>>> {
        Ok(self.xattrs(inode).await?.get(name).map(Vec::from))
    }

    /// Sets an extended attribute, or removes it if the value is `None`.
    async fn set_xattr(&self, _inode: InodeId, _name: &OsStr, _value: Option<&[u8]>) -> Result<()> {
        Err(Errno::NOSYS.into())
    }

    /// The kernel has been sent a change's error, which a successor need therefore not repeat.
    fn note_error_sent(&self) {}

    /// Deals with the writers that are left when a mount ends. No write is taken after this.
    async fn stop_writers(&self);
}
