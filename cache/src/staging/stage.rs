//! The bytes of a file that is being written.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use rustix::io::Errno;
use tierio_transports::arena::Draft;
use tierio_transports::checksum::checksum;
use tierio_transports::to_usize;

use super::finished::Finished;
use super::in_memory::InMemory;
use super::on_disk::OnDisk;
use super::{Staging, blocking};
use crate::error::{Error, Result};
use crate::object::{MAX_OBJECT_BYTES, block_range, blocks_of};
use crate::reader::Piece;
use crate::store::Content;

/// A larger file is probably scratch space, and should not push values out of memory.
const SPILL_ABOVE_BYTES: u64 = 256 << 20;

enum Place {
    Memory(InMemory),
    Disk(Box<OnDisk>),
}

/// A call that is dropped while it waits has changed none of the file's bytes.
pub struct Stage {
    staging: Arc<Staging>,
    size: u64,
    place: Place,
    /// The disk had no room when it was asked, so memory has to do.
    is_refused: bool,
}

fn in_memory(range: Range<u64>) -> Range<usize> {
    to_usize(range.start)..to_usize(range.end)
}

impl Stage {
    /// It spills to the disk when it must.
    pub(crate) fn in_memory(staging: &Arc<Staging>) -> Self {
        let place = Place::Memory(InMemory::new(staging.clone()));
        Self { staging: staging.clone(), size: 0, place, is_refused: false }
    }

    /// In memory if the node has no disk.
    pub(crate) fn on_disk(staging: &Arc<Staging>) -> Self {
        let mut stage = Self::in_memory(staging);
        if let Some(budget) = &staging.budget {
            stage.place = Place::Disk(OnDisk::new(staging.clone(), budget).into());
        }
        stage
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.place, Place::Disk(_))
    }

    pub async fn make_room(&mut self, range: Range<u64>) -> Result<()> {
        if range.end > MAX_OBJECT_BYTES {
            return Err(Error::TooLarge);
        }
        let size = self.size.max(range.end);
        if let Place::Memory(memory) = &mut self.place {
            let end = to_usize(range.end);
            let missing_bytes = end.saturating_sub(memory.room_bytes());
            let is_crowded =
                range.end > SPILL_ABOVE_BYTES || self.staging.should_spill(missing_bytes);
            let may_spill = self.staging.has_working_disk();
            if missing_bytes == 0 || !may_spill || !is_crowded || self.is_refused {
                match memory.make_room(end).await {
                    Err(_) if may_spill => {}
                    outcome => return outcome,
                }
            }
            if let Err(error) = self.spill(range.clone(), size).await {
                self.is_refused = true;
                let Place::Memory(memory) = &mut self.place else { return Err(error) };
                return memory.make_room(end).await.map_err(|_| error);
            }
        }
        match &mut self.place {
            Place::Disk(disk) => disk.make_room(range, size).await,
            Place::Memory(_) => Ok(()),
        }
    }

    async fn spill(&mut self, wanted: Range<u64>, size: u64) -> Result<()> {
        let (Place::Memory(memory), Some(budget)) = (&self.place, &self.staging.budget) else {
            return Ok(());
        };
        let mut disk = OnDisk::new(self.staging.clone(), budget);
        disk.make_room(0..memory.filled().map(|chunk| chunk.len() as u64).sum(), size).await?;
        disk.make_room(wanted, size).await?;
        let copy = |at: u64, chunk: &[u8]| disk.write(at, chunk).map(|()| at + chunk.len() as u64);
        blocking(|| memory.filled().try_fold(0, copy)).await?;
        self.place = Place::Disk(disk.into());
        Ok(())
    }

    /// Room has been made. It blocks if the file is on the disk.
    pub fn write_now(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        match &mut self.place {
            Place::Memory(memory) => memory.write(to_usize(offset), bytes),
            Place::Disk(disk) => disk.write(offset, bytes).inspect_err(|_| {
                // Some of it may be there, and must not show if the file grows.
                let _ = disk.cut(self.size);
            })?,
        }
        self.size = self.size.max(offset + bytes.len() as u64);
        Ok(())
    }

    pub async fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        loop {
            self.make_room(offset..offset.saturating_add(bytes.len() as u64)).await?;
            let written = match self.is_on_disk() {
                true => blocking(|| self.write_now(offset, bytes)).await,
                false => self.write_now(offset, bytes),
            };
            match (&written, &self.place) {
                (Err(Error::Refused { errno: Errno::NOSPC, .. }), Place::Disk(disk))
                    if disk.relieve().await => {}
                _ => return written,
            }
        }
    }

    /// For an empty stage: starts it as the first `size` bytes of `content`.
    pub async fn fill_from(&mut self, content: &dyn Content, size: u64) -> Result<()> {
        let size = size.min(content.size());
        for block in blocks_of(0..size).map(|index| block_range(index, size)) {
            let mut offset = block.start;
            for piece in content.read(offset, to_usize(block.end - offset)).await? {
                // Zeros need no room, and a sparse file may not fit otherwise.
                if piece.iter().any(|&byte| byte != 0) {
                    self.write(offset, &piece).await?;
                }
                offset += piece.len() as u64;
            }
        }
        self.size = size;
        Ok(())
    }

    pub async fn set_size(&mut self, size: u64) -> Result<()> {
        match &mut self.place {
            _ if size > MAX_OBJECT_BYTES => return Err(Error::TooLarge),
            _ if size >= self.size => {}
            Place::Memory(memory) => memory.cut(to_usize(size)),
            Place::Disk(disk) => blocking(|| disk.cut(size)).await?,
        }
        self.size = size;
        Ok(())
    }

    /// Makes that part of the file zeros.
    pub async fn clear(&mut self, range: Range<u64>) -> Result<()> {
        let range = range.start..range.end.min(self.size);
        match &mut self.place {
            _ if range.is_empty() => {}
            Place::Memory(memory) => memory.clear(in_memory(range)),
            Place::Disk(disk) => blocking(|| disk.clear(range)).await?,
        }
        Ok(())
    }

    /// The stage is of no further use, unless it fails.
    pub(crate) async fn take_value(&mut self) -> Result<Draft> {
        let size = to_usize(self.size);
        let disk = match &mut self.place {
            Place::Memory(memory) => return memory.take_value(size).await,
            Place::Disk(disk) => disk,
        };
        let mut value = InMemory::new(self.staging.clone()).take_room(size).await?;
        let read =
            |at: u64, chunk: &mut [u8]| disk.read_into(at, chunk).map(|()| at + chunk.len() as u64);
        blocking(|| value.chunks_mut(0..size).try_fold(0, read)).await?;
        Ok(value)
    }

    pub(crate) async fn finish(mut self) -> std::result::Result<Finished, (Error, Self)> {
        let size = self.size;
        let sums = blocking(|| match &mut self.place {
            Place::Disk(disk) => disk.sums(size),
            Place::Memory(memory) => {
                let sum = |index| checksum(&[&memory.read(in_memory(block_range(index, size)))]);
                Ok(blocks_of(0..size).map(sum).collect())
            }
        });
        match sums.await {
            Err(error) => Err((error.into(), self)),
            Ok(sums) => Ok(match self.place {
                Place::Disk(disk) => disk.finish(size, sums),
                Place::Memory(memory) => Finished::in_memory(memory, size, sums),
            }),
        }
    }
}

#[async_trait]
impl Content for Stage {
    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let range = offset.min(self.size)..self.size.min(offset.saturating_add(len as u64));
        let bytes = match &self.place {
            Place::Memory(memory) => memory.read(in_memory(range)),
            Place::Disk(disk) => {
                let mut bytes = vec![0; in_memory(range).len()];
                blocking(|| disk.read_into(offset, &mut bytes)).await?;
                bytes
            }
        };
        Ok(vec![Piece::Copied(bytes.into())])
    }
}
