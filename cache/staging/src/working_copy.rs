//! The local copy of an origin's file that is being written, and snapshots of it to upload.
//!
//! Taking a snapshot copies nothing. Appending leaves it as it is, and a write over its bytes first
//! saves those in an undo log.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tierio_io::checksum::{checksum, digest};
use tierio_io::to_usize;
use tierio_link::UploadBody;
use tierio_types::error::Result;
use tierio_types::object::block_range;
use tokio::sync::{OnceCell, RwLock};

use super::{Stage, blocking};

/// The limit on all undo logs. Beyond it, copying the file is a cheaper way to keep snapshots.
const MAX_UNDO_BYTES: usize = 32 << 20;

/// The bytes in all the node's undo logs.
static UNDO_BYTES: AtomicUsize = AtomicUsize::new(0);

pub struct WorkingCopy {
    pub id: u64,
    pub stage: RwLock<Stage>,
    undo: Mutex<UndoLog>,
    /// A hash of its record in the journal, if it has one. Held while that is written.
    pub recorded: tokio::sync::Mutex<Option<u64>>,
    /// The record has its checksums, and so must be written again before any change.
    pub is_sealed: AtomicBool,
}

#[derive(Default)]
struct UndoLog {
    /// The number of snapshots taken so far.
    epoch: u64,
    /// The size of each snapshot that is alive, by its epoch.
    snapshots: BTreeMap<u64, u64>,
    /// The epoch of each write, its offset, and the bytes that it replaced. Oldest first.
    writes: VecDeque<(u64, u64, Vec<u8>)>,
}

pub struct Snapshot {
    pub copy: Arc<WorkingCopy>,
    epoch: u64,
    size: u64,
    /// The checksums that were known when it was taken.
    known_sums: Vec<Option<u64>>,
    sums: OnceCell<Vec<u64>>,
}

impl WorkingCopy {
    pub fn new(stage: Stage) -> Arc<Self> {
        let (undo, recorded, is_sealed) = Default::default();
        Arc::new(Self { id: stage.id(), stage: stage.into(), undo, recorded, is_sealed })
    }

    /// Takes a snapshot. `stage` must be this copy's own, which the caller has locked.
    pub fn snapshot(self: &Arc<Self>, stage: &Stage) -> Arc<Snapshot> {
        let (mut undo, size) = (self.undo.lock(), stage.size());
        undo.epoch += 1;
        let epoch = undo.epoch;
        undo.snapshots.insert(epoch, size);
        let (copy, known_sums) = (self.clone(), stage.known_sums());
        Arc::new(Snapshot { copy, epoch, size, known_sums, sums: OnceCell::new() })
    }

    /// The part of `range` that snapshots have.
    pub fn shared_part(&self, range: &Range<u64>) -> Range<u64> {
        let end = self.undo.lock().snapshots.values().copied().max().unwrap_or(0);
        range.start.min(end)..range.end.min(end)
    }

    pub fn can_preserve(&self, range: &Range<u64>) -> bool {
        let shared = self.shared_part(range);
        shared.is_empty()
            || to_usize(shared.end - shared.start) + UNDO_BYTES.load(Ordering::Relaxed)
                <= MAX_UNDO_BYTES
    }

    /// Saves the bytes of `range` that snapshots need. Call it before changing them in `stage`.
    pub async fn preserve(&self, stage: &Stage, range: &Range<u64>) -> Result<()> {
        let shared = self.shared_part(range);
        if !shared.is_empty() {
            let old = blocking(|| stage.read_unchecked(shared.clone())).await?;
            let mut undo = self.undo.lock();
            // The last snapshot may have gone meanwhile, and nothing would then clear the log.
            let Some(&epoch) = undo.snapshots.keys().next_back() else { return Ok(()) };
            UNDO_BYTES.fetch_add(old.len(), Ordering::Relaxed);
            undo.writes.push_back((epoch, shared.start, old));
        }
        Ok(())
    }
}

impl Snapshot {
    async fn read_block(&self, index: usize) -> Result<Vec<u8>> {
        let (range, stage) = (block_range(index, self.size), self.copy.stage.read().await);
        let mut block = blocking(|| stage.read_unchecked(range.clone())).await?;
        let undo = self.copy.undo.lock();
        for (_, offset, old) in undo.writes.iter().rev().take_while(|write| write.0 >= self.epoch) {
            let part = range.start.max(*offset)..range.end.min(offset + old.len() as u64);
            let within = |base| to_usize(part.start - base)..to_usize(part.end - base);
            if !part.is_empty() {
                block[within(range.start)].copy_from_slice(&old[within(*offset)]);
            }
        }
        Ok(block)
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        let undo = &mut *self.copy.undo.lock();
        undo.snapshots.remove(&self.epoch);
        let oldest = undo.snapshots.keys().next().copied().unwrap_or(u64::MAX);
        while let Some((_, _, old)) = undo.writes.pop_front_if(|write| write.0 < oldest) {
            UNDO_BYTES.fetch_sub(old.len(), Ordering::Relaxed);
        }
    }
}

#[async_trait]
impl UploadBody for Snapshot {
    fn size(&self) -> u64 {
        self.size
    }

    async fn digest(&self) -> Result<u64> {
        let summing = || async {
            let mut sums = Vec::with_capacity(self.known_sums.len());
            for (index, known) in self.known_sums.iter().enumerate() {
                sums.push(match known {
                    Some(sum) => *sum,
                    None => checksum(&[&self.read_block(index).await?]),
                });
            }
            Result::Ok(sums)
        };
        Ok(digest(self.size, self.sums.get_or_try_init(summing).await?))
    }

    async fn block(&self, index: usize) -> Result<Bytes> {
        let block = self.read_block(index).await?;
        let sum = self.sums.get().map(|sums| sums[index]).or(self.known_sums[index]);
        super::stage::require_sum(self.copy.id, &block, sum)?;
        Ok(block.into())
    }
}

#[cfg(test)]
mod tests {
    use tierio_io::anchor::Anchor;
    use tierio_io::arena::Arena;
    use tierio_io::disk::DiskIo;
    use tierio_io::stash::Stash;
    use tierio_kv::RecoveredKv;
    use tierio_kv::handover::KvInheritance;
    use tierio_store::memory::Memory;
    use tierio_store::mirror::Mirrors;

    use super::*;
    use crate::StagingArea;

    fn staging_in(root: &std::path::Path) -> Arc<StagingArea> {
        ["mirrors", "writes"].iter().for_each(|name| std::fs::create_dir(root.join(name)).unwrap());
        let (memory, health) =
            (Arc::new(Memory::new(Arena::new(32 << 20).unwrap())), Arc::default());
        let kv = RecoveredKv::read(root.join("kv"), &memory, false, None, &health).unwrap();
        let (folder, io) =
            (Anchor::open(&root.join("mirrors")).unwrap(), DiskIo::on_ring_or_threads());
        let disk = Mirrors::recover(folder, |_| 1 << 30, 0, io, memory.clone(), health).unwrap();
        StagingArea::new(
            root,
            kv.start(memory, None, &mut KvInheritance::new(Stash::new().unwrap())),
            Some(disk),
            Stash::new().unwrap(),
        )
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn snapshots_keep_their_bytes_whatever_is_written_later() {
        let directory = tempfile::tempdir().unwrap();
        let (copy, mut rng) = (
            WorkingCopy::new(Stage::on_disk(&staging_in(directory.path()))),
            fastrand::Rng::with_seed(1),
        );
        let (mut truth, mut snapshots) = (Vec::new(), Vec::new());
        for step in 0..300u32 {
            let (start, len) = (rng.usize(..3 << 20), rng.usize(..100_000));
            let (mut stage, is_cut) = (copy.stage.write().await, step % 40 == 39);
            let range = start as u64..if is_cut { u64::MAX } else { (start + len) as u64 };
            copy.preserve(&stage, &range).await.unwrap();
            if is_cut {
                stage.set_size(range.start).await.unwrap();
                truth.resize(start, 0);
            } else {
                let bytes = vec![step.to_le_bytes()[0] | 1; len];
                stage.write(range.start, &bytes).await.unwrap();
                truth.resize(truth.len().max(start + len), 0);
                truth[start..start + len].copy_from_slice(&bytes);
            }
            if step % 3 == 0 {
                stage.sums().await.unwrap();
            }
            drop(stage);
            if step % 7 == 0 {
                snapshots.push((copy.snapshot(&*copy.stage.read().await), truth.clone()));
            }
            if snapshots.len() > 4 {
                let (snapshot, truth) = snapshots.swap_remove(rng.usize(..4));
                let blocks = truth.chunks(tierio_types::object::BLOCK_BYTES);
                let sums: Vec<_> = blocks.clone().map(|block| checksum(&[block])).collect();
                assert_eq!(snapshot.digest().await.unwrap(), digest(truth.len() as u64, &sums));
                for (index, block) in blocks.enumerate() {
                    assert!(snapshot.block(index).await.unwrap() == block);
                }
            }
        }
        snapshots.clear();
        assert!(copy.undo.lock().writes.is_empty());
    }
}
