//! A staged file that changes no more, on its way to an origin.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use rustix::io::Errno;
use tierio_transports::checksum::{checksum, digest};
use tierio_transports::to_usize;

use super::budget::{Charge, Phase};
use super::in_memory::InMemory;
use super::{Staging, blocking};
use crate::error::{Error, Result};
use crate::link::Parcel;
use crate::memory::OnDisk;
use crate::object::{Object, block_range, blocks_of};
use crate::reader::Piece;
use crate::store::Content;
use crate::tiers::Cache;

/// A start removes these.
pub const STAGED: &str = "staged";
/// These hold what an origin is owed, and only the journal removes them.
pub const OWED: &str = "data";

pub struct DataFile {
    staging: Arc<Staging>,
    pub id: u64,
    extension: &'static str,
}

impl DataFile {
    pub fn staged(staging: Arc<Staging>, id: u64) -> Self {
        Self { staging, id, extension: STAGED }
    }

    pub fn owed(staging: Arc<Staging>, id: u64) -> Self {
        Self { staging, id, extension: OWED }
    }

    pub fn path(&self) -> PathBuf {
        self.staging.path_of(self.id, self.extension)
    }
}

impl Drop for DataFile {
    fn drop(&mut self) {
        if self.extension == STAGED {
            // Unlinking a large file takes a while.
            let path = self.path();
            self.staging.runtime.spawn_blocking(|| std::fs::remove_file(path));
        }
    }
}

enum Place {
    Memory(InMemory),
    /// With no descriptor, since any number of files may be owed.
    Disk(DataFile),
    /// The cache has taken it, and may evict it under those who still read it here.
    Cache(File),
}

pub struct Finished {
    pub id: u64,
    pub size: u64,
    pub sums: Vec<u64>,
    pub digest: u64,
    place: RwLock<Place>,
    charge: Option<Charge>,
    /// Small reads would otherwise check a whole block each.
    last_read: Mutex<Option<(usize, Bytes)>>,
}

impl Finished {
    pub fn on_disk(name: DataFile, size: u64, sums: Vec<u64>, charge: Option<Charge>) -> Self {
        let (id, place) = (name.id, Place::Disk(name).into());
        Self { id, size, digest: digest(size, &sums), sums, place, charge, last_read: None.into() }
    }

    pub(super) fn in_memory(bytes: InMemory, size: u64, sums: Vec<u64>) -> Self {
        let (id, place) = (fastrand::u64(..), Place::Memory(bytes).into());
        Self {
            id,
            size,
            digest: digest(size, &sums),
            sums,
            place,
            charge: None,
            last_read: None.into(),
        }
    }

    pub fn enter(&self, phase: Phase) {
        self.charge.iter().for_each(|charge| charge.enter(phase));
    }

    /// Blocks.
    pub fn sync(&self) -> io::Result<()> {
        let file = match &*self.place.read() {
            Place::Disk(name) => File::open(name.path())?,
            _ => return Err(io::Error::other("the file is not on the cache's disk")),
        };
        file.sync_data()
    }

    /// Blocks. `extension` says whether the file outlives the node.
    pub fn mark(&self, extension: &'static str) -> io::Result<()> {
        if let Place::Disk(name) = &mut *self.place.write() {
            std::fs::rename(name.path(), name.staging.path_of(name.id, extension))?;
            name.extension = extension;
        }
        Ok(())
    }

    /// Makes it the cached copy of `object`, which the origin has.
    pub async fn hand_to_cache(&self, cache: &Cache, object: Object) {
        let opened = blocking(|| {
            let place = &mut *self.place.write();
            let Place::Disk(name) = place else { return None };
            let file = File::open(name.path()).ok()?;
            Some(std::mem::replace(place, Place::Cache(file)))
        });
        match (opened.await, &cache.disk) {
            (Some(Place::Disk(name)), Some(disk)) => {
                disk.adopt(object, name.path(), &self.sums).await;
                self.charge.iter().for_each(|charge| charge.lower_to(0));
            }
            _ => {
                for index in 0..object.block_count() {
                    let room = cache.memory.try_allocate_ahead(object.block_len(index));
                    let (Some(mut room), Ok(block)) = (room, self.block(index).await) else {
                        break;
                    };
                    room.copy_from_slice(&block);
                    cache.memory.insert((object.id, index), room.into(), OnDisk::No, false);
                }
            }
        }
    }

    fn read_block(&self, index: usize) -> Result<Bytes> {
        let range = block_range(index, self.size);
        let (start, end) = (to_usize(range.start), to_usize(range.end));
        let file = match &*self.place.read() {
            Place::Memory(bytes) => return Ok(bytes.read(start..end).into()),
            Place::Disk(name) => File::open(name.path()),
            Place::Cache(file) => file.try_clone(),
        };
        let mut block = vec![0; end - start];
        let problem = match file.and_then(|file| file.read_exact_at(&mut block, range.start)) {
            Ok(()) if checksum(&[&block]) == self.sums[index] => return Ok(block.into()),
            Ok(()) => "it fails its checksum".into(),
            Err(error) => error.to_string(),
        };
        let cause = format!("cannot read the local copy {:016x}.{OWED}: {problem}", self.id);
        Err(Error::refused(Errno::IO, cause))
    }
}

#[async_trait]
impl Parcel for Finished {
    fn size(&self) -> u64 {
        self.size
    }

    fn digest(&self) -> u64 {
        self.digest
    }

    async fn block(&self, index: usize) -> Result<Bytes> {
        blocking(|| self.read_block(index)).await
    }
}

#[async_trait]
impl Content for Finished {
    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let end = self.size.min(offset.saturating_add(len as u64));
        let mut pieces = Vec::new();
        for index in blocks_of(offset..end) {
            let known = self.last_read.lock().take().filter(|(last, _)| *last == index);
            let block = match known {
                Some((_, block)) => block,
                None => self.block(index).await?,
            };
            let start = block_range(index, self.size).start;
            let part =
                to_usize(offset.saturating_sub(start))..block.len().min(to_usize(end - start));
            *self.last_read.lock() = (part.end < block.len()).then(|| (index, block.clone()));
            pieces.push(Piece::Copied(block.slice(part)));
        }
        Ok(pieces)
    }
}
