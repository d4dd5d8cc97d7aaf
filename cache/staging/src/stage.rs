//! The bytes of a file that is being written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_files::Piece;
use tierio_io::arena::{Draft, Runs};
use tierio_io::checksum::checksum;
use tierio_io::stash::StashEntry;
use tierio_io::to_usize;
use tierio_types::error::{Error, Result};
use tierio_types::object::{MAX_OBJECT_BYTES, block_range, blocks_of};

use super::data_file::DataFile;
use super::in_memory::InMemory;
use super::on_disk::StagedOnDisk;
use super::stashed::{FILLED, SIZE, StashedBytes};
use super::{Content, OWED, Phase, StagingArea, blocking};

/// A larger file is probably scratch space, and should not push values out of memory.
const SPILL_ABOVE_BYTES: u64 = 256 << 20;

/// What `fallocate` asks for.
pub struct Allocation {
    pub range: Range<u64>,
    pub keeps_size: bool,
    pub clears: bool,
    pub reserves: bool,
}

enum StagePlace {
    Memory(InMemory),
    Disk(Box<StagedOnDisk>),
}

/// A call that is dropped while it waits has changed none of the file's bytes.
pub struct Stage {
    /// This comes first, so that it is dropped before the room that it names.
    entry: StashEntry,
    /// How much room in memory the entry names, or `None` if it names the file.
    stashed_room_bytes: Option<usize>,
    staging: Arc<StagingArea>,
    id: u64,
    size: u64,
    place: StagePlace,
    /// The disk had no room when the file tried to spill, so it stays in memory.
    is_refused: bool,
    /// Room is taken beyond the disk's budget, if it must be.
    pub may_overdraw: bool,
    /// The last block that was checked, with its index and checksum. Small reads would otherwise
    /// check a whole block each.
    last_checked: Mutex<Option<(usize, u64, Bytes)>>,
}

fn in_memory(range: Range<u64>) -> Range<usize> {
    to_usize(range.start)..to_usize(range.end)
}

pub(super) fn require_sum(id: u64, block: &[u8], sum: Option<u64>) -> Result<()> {
    if sum.is_none_or(|sum| checksum(&[block]) == sum) {
        return Ok(());
    }
    let cause = format!("cannot read the local copy {id:016x}.{OWED}: it fails its checksum");
    Err(Error::refused(Errno::IO, cause))
}

impl Stage {
    /// An empty stage in memory, which spills to the disk when it must.
    pub fn in_memory(staging: &Arc<StagingArea>) -> Self {
        let (id, place) = (fastrand::u64(..), StagePlace::Memory(InMemory::new(staging.clone())));
        Self::new(staging, id, 0, place, Some((staging.arena_id, Default::default())))
    }

    fn new(
        staging: &Arc<StagingArea>,
        id: u64,
        size: u64,
        place: StagePlace,
        in_memory: Option<(u64, Runs)>,
    ) -> Self {
        Self {
            stashed_room_bytes: in_memory.is_some().then_some(0),
            entry: staging.stash.add_with(&StashedBytes { id, in_memory }, [size, 0]),
            staging: staging.clone(),
            id,
            size,
            place,
            is_refused: false,
            may_overdraw: false,
            last_checked: Mutex::default(),
        }
    }

    /// An empty stage on the disk, or in memory if the node has no disk.
    pub fn on_disk(staging: &Arc<StagingArea>) -> Self {
        let mut stage = Self::in_memory(staging);
        if let Some(budget) = &staging.budget {
            stage.place =
                StagePlace::Disk(StagedOnDisk::new(staging.clone(), stage.id, budget).into());
        }
        stage
    }

    /// See [`StagedOnDisk::found`].
    pub fn found(
        staging: &Arc<StagingArea>,
        id: u64,
        extension: &'static str,
        size: u64,
        sums: Option<&[u64]>,
    ) -> Self {
        let name = DataFile::new(staging.clone(), id, extension);
        let place = StagePlace::Disk(StagedOnDisk::found(staging.clone(), name, size, sums).into());
        Self::new(staging, id, size, place, None)
    }

    /// Brings the stash up to date after a change. The size comes last, so that a write which is
    /// cut short does not count.
    fn stash(&mut self) {
        let (room_bytes, memory) = match &self.place {
            StagePlace::Memory(memory) => (Some(memory.room_bytes()), Some(memory)),
            StagePlace::Disk(disk) => ((!disk.is_created).then_some(0), None),
        };
        if std::mem::replace(&mut self.stashed_room_bytes, room_bytes) != room_bytes {
            let runs = memory.map(InMemory::runs).unwrap_or_default();
            let in_memory = room_bytes.map(|_| (self.staging.arena_id, runs));
            self.entry.set(&StashedBytes { id: self.id, in_memory });
        }
        self.entry.set_word(FILLED, memory.map_or(0, InMemory::filled_bytes) as u64);
        self.entry.set_word(SIZE, self.size);
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_on_disk(&self) -> bool {
        matches!(self.place, StagePlace::Disk(_))
    }

    async fn make_room(&mut self, range: Range<u64>) -> Result<()> {
        if range.end > MAX_OBJECT_BYTES {
            return Err(Error::TooLarge);
        }
        let size = self.size.max(range.end);
        if let StagePlace::Memory(memory) = &mut self.place {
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
                let StagePlace::Memory(memory) = &mut self.place else { return Err(error) };
                return memory.make_room(end).await.map_err(|_| error);
            }
        }
        match &mut self.place {
            StagePlace::Disk(disk) => disk.make_room(range, size, self.may_overdraw).await,
            StagePlace::Memory(_) => Ok(()),
        }
    }

    /// Waits for the room that a write to `range` needs. It does not borrow the stage, which the
    /// very upload that frees the room may have to read.
    pub fn await_room(
        &self,
        range: Range<u64>,
        may_overdraw: bool,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.enter(Phase::Growing);
        let wanted = match &self.place {
            StagePlace::Disk(disk) if !range.is_empty() => {
                disk.room_for(range.clone(), self.size.max(range.end))
            }
            _ => None,
        };
        async move {
            let Some((charge, total_bytes)) = wanted else { return Ok(()) };
            charge.raise_to(total_bytes, may_overdraw).await
        }
    }

    async fn spill(&mut self, wanted: Range<u64>, size: u64) -> Result<()> {
        let (StagePlace::Memory(memory), Some(budget)) = (&self.place, &self.staging.budget) else {
            return Ok(());
        };
        let mut disk = StagedOnDisk::new(self.staging.clone(), self.id, budget);
        disk.make_room(0..memory.filled().map(|chunk| chunk.len() as u64).sum(), size, false)
            .await?;
        disk.make_room(wanted, size, false).await?;
        let copy = |at: u64, chunk: &[u8]| disk.write(at, chunk).map(|()| at + chunk.len() as u64);
        blocking(|| memory.filled().try_fold(0, copy)).await?;
        let _freed_once_stashed = std::mem::replace(&mut self.place, StagePlace::Disk(disk.into()));
        self.stash();
        Ok(())
    }

    /// Writes if nothing has to be waited for, and returns whether it did.
    pub fn try_write(&mut self, offset: u64, bytes: &[u8], may_use_disk: bool) -> bool {
        let room = self.make_room(offset..offset.saturating_add(bytes.len() as u64));
        matches!(futures::FutureExt::now_or_never(room), Some(Ok(())))
            && (may_use_disk || !self.is_on_disk())
            && self.write_now(offset, bytes).is_ok()
    }

    /// The caller must have made room first. This blocks if the file is on the disk.
    fn write_now(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        match &mut self.place {
            StagePlace::Memory(memory) => memory.write(to_usize(offset), bytes),
            StagePlace::Disk(disk) => disk.write(offset, bytes).inspect_err(|_| {
                // Part of the failed write may be there, and must not show if the file grows.
                let _ = disk.cut(self.size);
            })?,
        }
        self.size = self.size.max(offset + bytes.len() as u64);
        self.stash();
        Ok(())
    }

    pub async fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let since = std::time::Instant::now();
        loop {
            self.make_room(offset..offset.saturating_add(bytes.len() as u64)).await?;
            let written = match self.is_on_disk() {
                true => blocking(|| self.write_now(offset, bytes)).await,
                false => self.write_now(offset, bytes),
            };
            match (&written, &self.place) {
                (Err(Error::Refused { errno: Errno::NOSPC, .. }), StagePlace::Disk(disk))
                    if disk.relieve(since).await => {}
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
        self.stash();
        Ok(())
    }

    pub async fn set_size(&mut self, size: u64) -> Result<()> {
        match &mut self.place {
            _ if size > MAX_OBJECT_BYTES => return Err(Error::TooLarge),
            _ if size >= self.size => {}
            StagePlace::Memory(memory) => {
                self.entry.set_word(SIZE, size);
                memory.cut(to_usize(size));
            }
            StagePlace::Disk(disk) => blocking(|| disk.cut(size)).await?,
        }
        self.size = size;
        self.stash();
        Ok(())
    }

    pub async fn allocate(&mut self, asked: &Allocation) -> Result<()> {
        if asked.reserves {
            self.make_room(asked.range.clone()).await?;
        }
        if asked.clears {
            self.clear(asked.range.clone()).await?;
        }
        self.set_size(if asked.keeps_size { self.size } else { self.size.max(asked.range.end) })
            .await
    }

    /// Makes that part of the file zeros.
    async fn clear(&mut self, range: Range<u64>) -> Result<()> {
        let range = range.start..range.end.min(self.size);
        match &mut self.place {
            _ if range.is_empty() => {}
            StagePlace::Memory(memory) => memory.clear(in_memory(range)),
            StagePlace::Disk(disk) => blocking(|| disk.clear(range)).await?,
        }
        Ok(())
    }

    /// Turns the file into a KV value. The stage is of no further use, unless this fails.
    pub async fn take_value(&mut self) -> Result<Draft> {
        let size = to_usize(self.size);
        let disk = match &mut self.place {
            StagePlace::Memory(memory) => return memory.take_value(size).await,
            StagePlace::Disk(disk) => disk,
        };
        let mut value = InMemory::new(self.staging.clone()).take_room(size).await?;
        let read =
            |at: u64, chunk: &mut [u8]| disk.read_into(at, chunk).map(|()| at + chunk.len() as u64);
        blocking(|| value.chunks_mut(0..size).try_fold(0, read)).await?;
        Ok(value)
    }

    /// Blocks if the file is on the disk. Beyond its end it gives zeros.
    pub fn read_unchecked(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let disk = match &self.place {
            StagePlace::Memory(memory) => return Ok(memory.read(in_memory(range))),
            StagePlace::Disk(disk) => disk,
        };
        let mut bytes = vec![0; in_memory(range.clone()).len()];
        disk.read_into(range.start, &mut bytes)?;
        Ok(bytes)
    }

    fn known_sum(&self, index: usize) -> Option<u64> {
        if let StagePlace::Disk(disk) = &self.place {
            disk.known_sum(index, self.size)
        } else {
            None
        }
    }

    pub fn known_sums(&self) -> Vec<Option<u64>> {
        blocks_of(0..self.size).map(|index| self.known_sum(index)).collect()
    }

    /// `part` lies in the block. It is checked if the block's checksum is known.
    fn read_part(&self, index: usize, part: Range<u64>) -> Result<Bytes> {
        let Some(sum) = self.known_sum(index) else { return Ok(self.read_unchecked(part)?.into()) };
        let range = block_range(index, self.size);
        let last = self.last_checked.lock().take().filter(|last| (last.0, last.1) == (index, sum));
        let block = match last {
            Some((_, _, block)) => block,
            None => {
                let block = self.read_unchecked(range.clone())?;
                require_sum(self.id, &block, Some(sum)).map(|()| block.into())?
            }
        };
        *self.last_checked.lock() = (part.end < range.end).then(|| (index, sum, block.clone()));
        Ok(block.slice(in_memory(part.start - range.start..part.end - range.start)))
    }

    fn disk(&mut self) -> io::Result<&mut StagedOnDisk> {
        match &mut self.place {
            StagePlace::Disk(disk) => Ok(disk),
            StagePlace::Memory(_) => Err(io::Error::other("the file is not on the cache's disk")),
        }
    }

    /// The checksum of each block, for a file on the disk.
    pub async fn sums(&mut self) -> io::Result<Vec<u64>> {
        let size = self.size;
        blocking(|| self.disk()?.sums(size)).await
    }

    /// Blocks. Gives a file on the disk with its whole size, and keeps it open wherever it moves.
    pub fn file(&mut self) -> io::Result<(Arc<File>, PathBuf)> {
        let (size, disk) = (self.size, self.disk()?);
        Ok((disk.extend_to(size)?.clone(), disk.name.path()))
    }

    /// Blocks. See [`super::data_file`].
    pub fn mark(&mut self, extension: &'static str) -> io::Result<()> {
        self.disk()?.name.mark(extension)
    }

    pub fn enter(&self, phase: Phase) {
        if let StagePlace::Disk(disk) = &self.place {
            disk.charge.iter().for_each(|charge| charge.enter(phase));
        }
    }

    /// Gives back the file's charge, once the cache has adopted the file.
    pub fn give_up_room(&mut self) {
        let _ = self.disk().map(|disk| disk.charge.take());
    }

    /// Gives up the descriptor and the buffer, until the next use.
    pub fn rest(&mut self) {
        self.last_checked.get_mut().take();
        let _ = self.disk().map(|disk| disk.charge.is_some().then(|| disk.close()));
    }
}

#[async_trait]
impl Content for Stage {
    fn size(&self) -> u64 {
        self.size
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let range = offset.min(self.size)..self.size.min(offset.saturating_add(len as u64));
        let part = |index| {
            let block = block_range(index, self.size);
            self.read_part(index, block.start.max(range.start)..block.end.min(range.end))
        };
        let read =
            || blocks_of(range.clone()).map(|index| part(index).map(Piece::Copied)).collect();
        if self.is_on_disk() { blocking(read).await } else { read() }
    }
}
