//! The write side of an origin. Like reading, it makes single attempts.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::io::Errno;
use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::{Entry, Kind, MAX_NAME_BYTES};
use tierio_types::error::{Error, Result};
use tierio_types::xattrs::Xattrs;

use super::{Body, FileAt};

/// What a path holds at this moment.
#[derive(Clone)]
pub struct Observed {
    pub entry: Entry,
    /// Google's generation number, which its conditions take instead of the ETag.
    pub generation: Option<String>,
    pub labels: ObjectMetadata,
}

/// An object's metadata.
#[derive(Clone, Default)]
pub struct ObjectMetadata {
    pub attributes: Option<Attributes>,
    /// A random number, by which a copy onto itself is recognised if its answer is lost.
    pub copy_id: Option<u64>,
    /// Its other headers, such as its type and what other programs keep there.
    pub headers: Vec<(http::HeaderName, String)>,
}

impl ObjectMetadata {
    pub fn of_file(attributes: Attributes) -> Self {
        Self { attributes: Some(attributes), ..Self::default() }
    }
}

/// The metadata of a file in a file system.
#[derive(Clone)]
pub struct FileMetadata {
    pub attributes: Attributes,
    pub xattrs: XattrSource,
}

#[derive(Clone)]
pub enum XattrSource {
    Given(Arc<Xattrs>),
    /// Keeps the extended attributes of the origin's file at this path, if there is one.
    Of(PathBuf),
}

/// What a path must hold for a write to happen. Otherwise the write fails with `Changed`.
#[derive(Clone, Copy)]
pub enum Condition<'a> {
    Any,
    Absent,
    Holds(&'a Observed),
}

impl Condition<'_> {
    /// Judges what a look has found, for servers that ignore conditions.
    pub fn allows(self, found: Option<&Observed>) -> bool {
        match self {
            Self::Any => true,
            Self::Absent => found.is_none(),
            Self::Holds(known) => found.is_some_and(|found| found.tag() == known.tag()),
        }
    }
}

pub enum WriteSource<'a> {
    Bytes(Body),
    /// Another object of the store, to be copied. The copy fails with `Changed` if its version
    /// differs.
    Object(FileAt<'a>),
}

/// The calls that change an origin. The default methods are those of an object store.
#[async_trait]
pub trait OriginSink: Send + Sync {
    /// The calls that only an object store has, or `None` for a file system.
    fn object_store(&self) -> Option<&dyn ObjectStore>;

    fn check_name(&self, path: &Path) -> Result<()>;

    /// How long the name of a file in `directory` can be.
    fn name_room(&self, _directory: &Path) -> usize {
        MAX_NAME_BYTES
    }

    fn max_file_bytes(&self) -> u64;

    /// The size of each part of an upload, which is a whole number of blocks.
    fn part_bytes(&self, size: u64) -> u64;

    fn same_content(&self, old_tag: &str, new_tag: &str) -> bool {
        old_tag == new_tag
    }

    fn same_version(&self, old_tag: &str, new_tag: &str) -> bool {
        old_tag == new_tag
    }

    /// The size of the old version, if the new one is the same file written in place.
    fn size_if_same_file(&self, _old_tag: &str, _new_tag: &str) -> Option<u64> {
        None
    }

    /// The depth of the mountpoint that the root is under, for [`Self::require_mounting`] in a
    /// later run.
    fn mounting(&self) -> usize {
        0
    }

    /// Makes the origin count as down while its root is only the empty mountpoint at that depth.
    async fn require_mounting(&self, _mounting: usize) {}

    async fn look(&self, path: &Path) -> Result<Option<Observed>>;

    /// Begins an upload in parts. Returns `None` if the server does not support those.
    async fn begin(
        &self,
        path: &Path,
        size: u64,
        id: u64,
        labels: &ObjectMetadata,
    ) -> Result<Option<Box<dyn PendingWrite>>>;

    /// Writes `body` to `range` and ends the file there. Fails with `Changed` for another version.
    async fn write_in_place(
        &self,
        _path: &Path,
        _found: &Observed,
        _range: Range<u64>,
        _body: Body,
        _metadata: &FileMetadata,
    ) -> Result<Entry> {
        Err(Errno::NOTSUP.into())
    }

    /// Removes the draft that left this trace.
    async fn abandon(&self, path: &Path, trace: &str) -> Result<()>;

    /// Finishes a commit whose bytes turn out to be there already.
    async fn adopt(
        &self,
        _path: &Path,
        found: &Observed,
        _attributes: &Attributes,
    ) -> Result<Entry> {
        Ok(found.entry.clone())
    }

    async fn make(&self, path: &Path, kind: &Kind, attributes: Attributes) -> Result<Entry>;

    /// An object store removes only directories this way, and files by [`ObjectStore::delete`].
    async fn remove(&self, path: &Path, is_directory: bool) -> Result<()>;

    async fn hard_link(&self, _from: &Path, _to: &Path) -> Result<Entry> {
        Err(Error::refused(Errno::PERM, "a bucket has no hard links"))
    }

    /// Renames atomically.
    async fn rename(&self, _from: &Path, _to: &Path, _replace: bool) -> Result<Entry> {
        Err(Error::refused(Errno::XDEV, "a bucket cannot rename in one step"))
    }

    async fn change(&self, _path: &Path, _change: &Change) -> Result<Entry> {
        Err(Error::refused(Errno::PERM, "a bucket cannot change an object in place"))
    }

    async fn xattrs(&self, _path: &Path) -> Result<Xattrs> {
        Err(Errno::NOTSUP.into())
    }

    /// Sets an extended attribute, or removes it if the value is `None`.
    async fn set_xattr(&self, _path: &Path, _name: &OsStr, _value: Option<&[u8]>) -> Result<Entry> {
        Err(Errno::NOTSUP.into())
    }

    async fn sync_directory(&self, _path: &Path) -> Result<()> {
        Ok(())
    }
}

/// What only an object store does.
#[async_trait]
pub trait ObjectStore: Send + Sync {
    /// A larger object is copied in parts.
    fn max_copy_bytes(&self) -> u64;

    /// Writes a whole object with one request. Without `labels`, a copy has those of its source.
    async fn put(
        &self,
        path: &Path,
        size: u64,
        source: WriteSource<'_>,
        condition: Condition<'_>,
        labels: Option<&ObjectMetadata>,
    ) -> Result<Entry>;

    /// Deletes this version of an object. If it has gone, that may succeed or fail with `Changed`.
    async fn delete(&self, path: &Path, known: &Observed) -> Result<()>;
}

/// A file that nobody can see yet. Dropping it removes it, in the background.
///
/// `NotFound` from any call means that the origin has lost the draft.
#[async_trait]
pub trait PendingWrite: Send + Sync {
    /// What `OriginSink::abandon` needs, if a crash would leave something behind.
    fn trace(&self) -> Option<String>;

    /// Writes one part, and returns the receipt, such as an ETag, that `commit` needs for it.
    async fn write(
        &self,
        part: usize,
        range: Range<u64>,
        source: WriteSource<'_>,
    ) -> Result<String>;

    /// Only a file system can commit under another `path` than the draft was begun for.
    async fn commit(
        &self,
        path: &Path,
        receipts: &[String],
        condition: Condition<'_>,
        metadata: Option<&FileMetadata>,
    ) -> Result<Entry>;
}

impl Observed {
    pub fn of(entry: Entry) -> Self {
        Self { entry, generation: None, labels: ObjectMetadata::default() }
    }

    /// The file at `path`, or `None` if it is not a regular file.
    pub fn file<'a>(&'a self, path: &'a Path) -> Option<FileAt<'a>> {
        Some(FileAt { path, version: self.entry.version()?, size: self.entry.size })
    }

    pub fn tag(&self) -> Option<&str> {
        self.entry.version().map(|version| version.tag.as_str())
    }
}

pub fn temporary_name(id: u64) -> String {
    format!(".tierio-{id:016x}.part")
}

pub fn is_temporary(name: &OsStr) -> bool {
    let id = name.to_str().and_then(|name| name.strip_prefix(".tierio-")?.strip_suffix(".part"));
    id.is_some_and(|id| id.len() == 16 && id.bytes().all(|digit| digit.is_ascii_hexdigit()))
}
