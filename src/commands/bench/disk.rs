//! Measures the cache directory's disk, with the same I/O engine as the node uses.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use rustix::fs::{FallocateFlags, OFlags};
use tierio_io::arena::{Arena, Buffer, PAGE_BYTES};
use tierio_io::disk::DiskIo;
use tierio_reports::text::size;

use super::{Measurement, PIECE_BYTES, Pattern};
use crate::commands::paths;

const QUEUE_DEPTH: usize = 32;

struct DiskBench {
    io: DiskIo,
    file: Arc<File>,
    arena: Arc<Arena>,
    pattern: Pattern,
    pieces: usize,
}

impl DiskBench {
    fn buffer(&self, len: usize) -> Buffer {
        self.arena.try_allocate(len).expect("there is room for a piece in each lane")
    }

    /// Writes one worker's share of the pieces. All `QUEUE_DEPTH` workers run at once.
    async fn write(&self, worker: usize) -> Result<()> {
        let mut buffer = Arc::new(self.buffer(PIECE_BYTES));
        for number in (worker..self.pieces).step_by(QUEUE_DEPTH) {
            let piece = Arc::get_mut(&mut buffer).context("the last write has kept its buffer")?;
            if number == worker {
                piece.copy_from_slice(&self.pattern.0);
            }
            Pattern::stamp(piece, number);
            let at = (number * PIECE_BYTES) as u64;
            self.io.write(self.file.clone(), at, buffer.clone().into()).await?;
        }
        Ok(())
    }

    async fn read(&self, numbers: impl Iterator<Item = usize>, len: usize) -> Result<()> {
        for number in numbers {
            let at = (number * PIECE_BYTES) as u64;
            let piece = self.io.read(self.file.clone(), at, self.buffer(len)).await?;
            self.pattern.verify(&piece, number, "disk")?;
        }
        Ok(())
    }

    fn run(&self) -> Result<Vec<Measurement>> {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let measured = |operation, began: Instant| {
            let bytes = self.pieces * PIECE_BYTES;
            Measurement::new(["disk", operation], PIECE_BYTES, bytes, began.elapsed())
        };
        let began = Instant::now();
        runtime.block_on(try_join_all((0..QUEUE_DEPTH).map(|worker| self.write(worker))))?;
        self.file.sync_data()?;
        let writes = measured("write", began);

        let worker = |worker| self.read((worker..self.pieces).step_by(QUEUE_DEPTH), PIECE_BYTES);
        let began = Instant::now();
        runtime.block_on(try_join_all((0..QUEUE_DEPTH).map(worker)))?;
        let reads = measured("read", began);

        let any = || std::iter::once(fastrand::usize(..self.pieces));
        let small = || runtime.block_on(self.read(any(), PAGE_BYTES));
        Ok(vec![writes, reads, Measurement::one_at_a_time(["disk", "read"], PAGE_BYTES, small)?])
    }
}

pub fn measure(cache_dir: &Path, pieces: usize) -> Result<(String, Vec<Measurement>)> {
    let directory = paths::nearest_existing(cache_dir);
    let (shown, bytes) = (directory.display(), (pieces * PIECE_BYTES) as u64);
    // The file has no name, so nothing is left behind however the command ends.
    let file = tempfile::tempfile_in(directory)
        .with_context(|| format!("cannot write in {shown}; check --cache-dir"))?;
    let space = rustix::fs::fstatvfs(&file)?;
    let free_bytes = space.f_bavail.saturating_mul(space.f_frsize);
    ensure!(
        bytes <= free_bytes / 2,
        "{} is more than half of the {} that is free in {shown}; give a smaller --size",
        size(bytes),
        size(free_bytes)
    );
    let is_direct = rustix::fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
    // The file is sized first, since writes that extend a file are serialized.
    if rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, bytes).is_err() {
        file.set_len(bytes)?;
    }
    let (io, arena) = (DiskIo::on_ring_or_threads(), Arena::new(QUEUE_DEPTH * PIECE_BYTES)?);
    arena.back(0..arena.capacity_bytes());
    let how = if is_direct { "O_DIRECT" } else { "the page cache, for lack of O_DIRECT" };
    let subject = format!("{} in {shown}, by {} and {how}", size(bytes), io.engine());
    let bench = DiskBench { io, file: file.into(), arena, pattern: Pattern::new(), pieces };
    Ok((subject, bench.run().with_context(|| format!("cannot measure the disk of {shown}"))?))
}
