//! A staged file on the cache's disk, written through the page cache. All but `make_room` blocks.

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::FallocateFlags;
use tierio_transports::arena::PAGE_BYTES;
use tierio_transports::checksum::{Running, checksum};
use tierio_transports::disk::start_writeback;
use tierio_transports::to_usize;

use super::Staging;
use super::budget::{Budget, Charge};
use super::finished::{DataFile, Finished};
use crate::error::Result;
use crate::object::{BLOCK_BYTES, block_count, block_range, blocks_of};

/// The disk starts on each stretch of this size as soon as it is full, so that it works while the
/// writer does, and the sync at the end finds little left.
const WRITE_BEHIND_BYTES: u64 = 8 << 20;

pub struct OnDisk {
    staging: Arc<Staging>,
    name: DataFile,
    file: Option<Arc<File>>,
    charge: Charge,
    /// The blocks that take room, each with its checksum if it was written whole and in order.
    blocks: BTreeMap<usize, Option<u64>>,
    /// A block that is being written in order, and where that has got to.
    summing: Option<(u64, Running)>,
}

impl OnDisk {
    pub fn new(staging: Arc<Staging>, budget: &Arc<Budget>) -> Self {
        let name = DataFile::staged(staging.clone(), fastrand::u64(..));
        let (blocks, charge) = (BTreeMap::new(), budget.charge());
        Self { staging, name, file: None, charge, blocks, summing: None }
    }

    /// Holes are free.
    fn cost(blocks: usize, size: u64) -> u64 {
        ((blocks * BLOCK_BYTES) as u64).min(size.next_multiple_of(PAGE_BYTES as u64))
    }

    /// `size` is the file's once `range` is part of it.
    pub async fn make_room(&mut self, range: Range<u64>, size: u64) -> Result<()> {
        let blocks = blocks_of(range);
        let new = blocks.len() - self.blocks.range(blocks.clone()).count();
        self.charge.raise_to(Self::cost(self.blocks.len() + new, size)).await?;
        blocks.for_each(|index| _ = self.blocks.entry(index).or_default());
        Ok(())
    }

    fn file(&mut self) -> io::Result<&Arc<File>> {
        match &mut self.file {
            Some(file) => Ok(file),
            none => {
                let mut options = OpenOptions::new();
                options.read(true).write(true).create_new(true);
                Ok(none.insert(options.open(self.name.path())?.into()))
            }
        }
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
        self.summing.take_if(|(reached, _)| blocks.contains(&(to_usize(*reached) / BLOCK_BYTES)));
        self.blocks.range_mut(blocks).for_each(|(_, sum)| *sum = None);
    }

    pub fn read_into(&self, offset: u64, mut into: &mut [u8]) -> io::Result<()> {
        let end = offset + into.len() as u64;
        while let Some(file) = self.file.as_ref().filter(|_| !into.is_empty()) {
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
        self.charge.lower_to(Self::cost(self.blocks.len(), size));
        Ok(())
    }

    /// The checksum of each block, read back only where it was not written in order.
    pub fn sums(&mut self, size: u64) -> io::Result<Vec<u64>> {
        self.file()?.set_len(size)?;
        let (mut buffer, mut of_hole) = (Vec::new(), None);
        let sum = |index| {
            let block = block_range(index, size);
            let len = to_usize(block.end - block.start);
            let mut read_back = || {
                buffer.resize(len, 0);
                self.read_into(block.start, &mut buffer).map(|()| checksum(&[&buffer]))
            };
            match (self.blocks.get(&index), &self.summing) {
                (Some(&Some(sum)), _) => Ok(sum),
                (_, Some((reached, running))) if *reached == size && len < BLOCK_BYTES => {
                    Ok(running.sum())
                }
                (None, _) if len == BLOCK_BYTES => {
                    Ok(*of_hole.get_or_insert_with(|| checksum(&[&vec![0; len]])))
                }
                _ => read_back(),
            }
        };
        blocks_of(0..size).map(sum).collect()
    }

    pub fn finish(self, size: u64, sums: Vec<u64>) -> Finished {
        Finished::on_disk(self.name, size, sums, Some(self.charge))
    }

    pub async fn relieve(&self) -> bool {
        match &self.staging.budget {
            Some(budget) => budget.relieve().await,
            None => false,
        }
    }
}
