//! A staged file on the cache's disk, written through the page cache. All but `make_room` blocks.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use tierio_io::arena::PAGE_BYTES;
use tierio_io::checksum::{Running, checksum};
use tierio_io::disk::start_writeback;
use tierio_io::to_usize;
use tierio_types::error::Result;
use tierio_types::object::{BLOCK_BYTES, block_count, block_range, blocks_of};

use super::StagingArea;
use super::budget::{Charge, StagingBudget};
use super::data_file::{DataFile, STAGED};

/// The disk starts on each stretch of this size as soon as it is full, so that it works while the
/// writer does, and the sync at the end finds little left.
const WRITE_BEHIND_BYTES: u64 = 8 << 20;

pub struct StagedOnDisk {
    staging: Arc<StagingArea>,
    pub name: DataFile,
    pub is_created: bool,
    /// The file is open only while in use, since any number of uploads may be pending.
    file: Option<Arc<File>>,
    /// The file's part of the budget. A pending upload on a node that now has no disk has none.
    pub charge: Option<Arc<Charge>>,
    /// The blocks that take room, each with its checksum if it is whole and that is known.
    blocks: BTreeMap<usize, Option<u64>>,
    /// A block that is being written in order, and where that has got to.
    summing: Option<(u64, Running)>,
    /// A size that ends within a block, and the checksum of that part of the block.
    tail: Option<(u64, u64)>,
}

impl StagedOnDisk {
    pub fn new(staging: Arc<StagingArea>, id: u64, budget: &Arc<StagingBudget>) -> Self {
        let name = DataFile::new(staging.clone(), id, STAGED);
        let (is_created, file, blocks, summing, tail) = Default::default();
        Self {
            staging,
            name,
            is_created,
            file,
            charge: Some(budget.charge().into()),
            blocks,
            summing,
            tail,
        }
    }

    /// Takes over a file that an earlier node left. `sums` has a checksum for each block, or none.
    pub fn found(
        staging: Arc<StagingArea>,
        name: DataFile,
        size: u64,
        sums: Option<&[u64]>,
    ) -> Self {
        let charge = staging.budget.as_ref().map(|budget| budget.charge_found(size).into());
        let blocks = blocks_of(0..size).map(|index| (index, None)).collect();
        let (file, summing, tail) = Default::default();
        let mut found =
            Self { staging, name, is_created: true, file, charge, blocks, summing, tail };
        sums.into_iter().for_each(|sums| found.note_sums(size, sums));
        found
    }

    /// What a file with this many written blocks takes of the budget. Holes are free.
    fn cost(blocks: usize, size: u64) -> u64 {
        ((blocks * BLOCK_BYTES) as u64).min(size.next_multiple_of(PAGE_BYTES as u64))
    }

    /// The file's charge, and what that must rise to for a write to `range`. `size` is the file's
    /// size after the write.
    pub fn room_for(&self, range: Range<u64>, size: u64) -> Option<(Arc<Charge>, u64)> {
        let blocks = blocks_of(range);
        let new = blocks.len() - self.blocks.range(blocks).count();
        Some((self.charge.clone()?, Self::cost(self.blocks.len() + new, size)))
    }

    pub async fn make_room(
        &mut self,
        range: Range<u64>,
        size: u64,
        may_overdraw: bool,
    ) -> Result<()> {
        let (charge, total_bytes) = self.room_for(range.clone(), size).ok_or(Errno::NOSPC)?;
        charge.raise_to(total_bytes, may_overdraw).await?;
        blocks_of(range).for_each(|index| _ = self.blocks.entry(index).or_default());
        Ok(())
    }

    pub fn file(&mut self) -> io::Result<&Arc<File>> {
        match &mut self.file {
            Some(file) => Ok(file),
            none => {
                let mut options = OpenOptions::new();
                options.read(true).write(true).create_new(!self.is_created);
                let file = none.insert(options.open(self.name.path())?.into());
                self.is_created = true;
                Ok(file)
            }
        }
    }

    pub fn close(&mut self) {
        self.file = None;
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let end = offset + bytes.len() as u64;
        let summing = self.summing.take_if(|(reached, _)| *reached == offset);
        self.forget_sums(offset..end);
        let file = self.file()?;
        file.write_all_at(bytes, offset)?;
        let [start, stop] = [offset, end].map(|at| at - at % WRITE_BEHIND_BYTES);
        if start < stop {
            let file = file.clone();
            self.staging.runtime.spawn_blocking(move || start_writeback(&file, start..stop));
        }
        self.sum(offset, bytes, summing.map(|(_, running)| running));
        Ok(())
    }

    /// `running` covers the first block up to `offset`.
    fn sum(&mut self, offset: u64, bytes: &[u8], mut running: Option<Running>) {
        let end = offset + bytes.len() as u64;
        for index in blocks_of(offset..end) {
            let block = block_range(index, u64::MAX);
            let fresh = || (block.start >= offset).then(Running::default);
            let Some(mut running) = running.take().or_else(fresh) else { continue };
            let part = block.start.max(offset) - offset..block.end.min(end) - offset;
            running.add(&bytes[to_usize(part.start)..to_usize(part.end)]);
            match block.end <= end {
                true => _ = self.blocks.insert(index, Some(running.sum())),
                false => self.summing = Some((end, running)),
            }
        }
    }

    fn forget_sums(&mut self, range: Range<u64>) {
        let blocks = blocks_of(range);
        self.tail.take_if(|(size, _)| blocks.contains(&(to_usize(*size) / BLOCK_BYTES)));
        self.summing.take_if(|(reached, _)| blocks.contains(&(to_usize(*reached) / BLOCK_BYTES)));
        self.blocks.range_mut(blocks).for_each(|(_, sum)| *sum = None);
    }

    pub fn read_into(&self, offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        let end = offset + into.len() as u64;
        let reopened = match self.file {
            None if self.is_created => Some(File::open(self.name.path())?),
            _ => None,
        };
        while let Some(file) =
            self.file.as_deref().or(reopened.as_ref()).filter(|_| !into.is_empty())
        {
            match file.read_at(into, end - into.len() as u64)? {
                0 => break,
                count => into = &mut into[count..],
            }
        }
        into.fill(0);
        Ok(())
    }

    pub fn clear(&mut self, range: Range<u64>) -> io::Result<()> {
        self.forget_sums(range.clone());
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(self.file()?, hole, range.start, range.end - range.start)?)
    }

    pub fn cut(&mut self, size: u64) -> io::Result<()> {
        self.forget_sums(size..size + 1);
        self.summing.take_if(|(reached, _)| *reached > size);
        self.file()?.set_len(size)?;
        self.blocks.split_off(&block_count(size));
        self.tail = None;
        self.charge.iter().for_each(|charge| charge.lower_to(Self::cost(self.blocks.len(), size)));
        Ok(())
    }

    /// Gives the file the size that holes at its end make it.
    pub fn extend_to(&mut self, size: u64) -> io::Result<&Arc<File>> {
        let file = self.file()?;
        if file.metadata()?.len() < size {
            file.set_len(size)?;
        }
        Ok(file)
    }

    pub fn known_sum(&self, index: usize, size: u64) -> Option<u64> {
        if block_range(index, size) == block_range(index, u64::MAX) {
            return *self.blocks.get(&index)?;
        }
        let summed = self.summing.as_ref().map(|(reached, running)| (*reached, running.sum()));
        summed.into_iter().chain(self.tail).find(|(end, _)| *end == size).map(|(_, sum)| sum)
    }

    /// The checksum of each block, read back only where it was not written in order.
    pub fn sums(&mut self, size: u64) -> io::Result<Vec<u64>> {
        let (mut buffer, mut of_hole) = (Vec::new(), None);
        let sum = |index| {
            let block = block_range(index, size);
            let len = to_usize(block.end - block.start);
            if let Some(sum) = self.known_sum(index, size) {
                return Ok(sum);
            } else if len == BLOCK_BYTES && !self.blocks.contains_key(&index) {
                return Ok(*of_hole.get_or_insert_with(|| checksum(&[&vec![0; len]])));
            }
            buffer.resize(len, 0);
            self.read_into(block.start, &mut buffer).map(|()| checksum(&[&buffer]))
        };
        let sums = blocks_of(0..size).map(sum).collect::<io::Result<Vec<_>>>()?;
        self.note_sums(size, &sums);
        Ok(sums)
    }

    fn note_sums(&mut self, size: u64, sums: &[u64]) {
        let whole_blocks = to_usize(size) / BLOCK_BYTES;
        for (index, sum) in self.blocks.range_mut(..whole_blocks) {
            // A checksum that the record lacks becomes zero, so its block fails the check.
            *sum = Some(sums.get(*index).copied().unwrap_or_default());
        }
        let has_tail = whole_blocks < block_count(size);
        self.tail = has_tail.then(|| (size, sums.get(whole_blocks).copied().unwrap_or_default()));
    }

    pub async fn relieve(&self, since: std::time::Instant) -> bool {
        match &self.staging.budget {
            Some(budget) => budget.relieve(since).await,
            None => false,
        }
    }
}
