//! KV files as the stash has them. An entry refers to a name by the key of its paths.

use std::ffi::OsString;
use std::path::Path;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tierio_io::stash::Stashed;
use tierio_types::attributes::Attributes;
use tierio_types::stashed::{StashedAttributes, StashedTime};
use tierio_types::version::KvVersion;

use crate::inodes::InodeId;
use crate::store::Stat;

/// A body's word with the time of a write since its entry was set.
pub const WRITTEN_AT: usize = 0;
/// An open file's word that says whether it has been closed, and not written since.
pub const WAS_CLOSED: usize = 0;

#[derive(Serialize, Deserialize)]
pub struct StashedKvInode {
    pub dentry: u64,
    pub path: OsString,
    pub is_directory: bool,
    pub size: u64,
    pub attributes: StashedAttributes,
}

/// A directory that `mkdir` has made. While it is empty and has its parent's owner and mode, only
/// the node's memory has it.
#[derive(Serialize, Deserialize)]
pub struct StashedKvDirectory {
    pub dentry: u64,
}

/// A name whose open has been told to try again.
#[derive(Serialize, Deserialize)]
pub struct StashedContention {
    pub path: OsString,
    pub joining: Vec<u32>,
}

impl StashedContention {
    pub fn new(path: &Path, joining: &[u32]) -> Self {
        Self { path: path.into(), joining: joining.into() }
    }
}

#[derive(Serialize, Deserialize)]
pub struct StashedBody {
    pub dentry: u64,
    pub attributes: StashedAttributes,
    pub is_written: bool,
    pub is_dirty: bool,
    pub failure: Option<String>,
    pub changers: Vec<u64>,
    pub threads: Vec<u32>,
    /// The id of its value or its stage.
    pub bytes: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct StashedKvFile {
    pub id: u64,
    pub inode: InodeId,
    pub body: u64,
    pub is_writer: bool,
}

/// The value that a rename under way is moving, so that a successor can tell it from the one that it
/// replaces.
#[derive(Serialize, Deserialize)]
pub struct MovingValue {
    pub from: String,
    pub size: u64,
    pub modified: Option<StashedTime>,
    pub replaced: Option<KvVersion>,
}

impl MovingValue {
    pub fn is(&self, stat: &Stat) -> bool {
        self.size == stat.size
            && self.modified.is_none_or(|it| stat.attributes.modified == DateTime::<Utc>::from(it))
    }
}

impl Stashed for MovingValue {
    const KIND: [u8; 8] = *b"kv-move ";
}

impl Stashed for StashedKvInode {
    const KIND: [u8; 8] = *b"kv-inode";
}

impl Stashed for StashedKvDirectory {
    const KIND: [u8; 8] = *b"kv-mkdir";
}

impl Stashed for StashedContention {
    const KIND: [u8; 8] = *b"kv-again";
}

impl Stashed for StashedBody {
    const KIND: [u8; 8] = *b"kv-body ";
}

impl Stashed for StashedKvFile {
    const KIND: [u8; 8] = *b"kv-file ";
}

impl StashedBody {
    pub fn new(dentry: u64, attributes: Attributes, is_written: bool, bytes: Option<u64>) -> Self {
        let (attributes, (is_dirty, failure, changers, threads)) =
            (attributes.into(), Default::default());
        Self { dentry, attributes, is_written, is_dirty, failure, changers, threads, bytes }
    }
}
