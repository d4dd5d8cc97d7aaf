//! Copies of tenants' values for the writer.
//!
//! A tenant can change its values while they are being written. The checksum would then be wrong,
//! and a later read would blame the disk.

use std::sync::{Arc, LazyLock};

use tierio_io::arena::{Arena, Heap, Lease, MAX_SMALL_BYTES};
use tierio_store::extents::CommitSource;

use crate::memory::copy;

/// It is enough for the commits of a few devices, and only what they use takes memory.
const SCRATCH_BYTES: usize = 128 << 20;

pub struct Snapshots {
    scratch: LazyLock<Option<Arc<Heap>>>,
}

impl Default for Snapshots {
    fn default() -> Self {
        let scratch = || Some(Heap::new(Arena::new(SCRATCH_BYTES).ok()?, SCRATCH_BYTES));
        Self { scratch: LazyLock::new(scratch) }
    }
}

impl Snapshots {
    /// Blocks. What fits the scratch heap is written from there, and the rest is copied once more.
    pub fn of(&self, value: &Lease) -> CommitSource {
        let scratch = self.scratch.as_ref().filter(|_| value.bytes() > MAX_SMALL_BYTES);
        match scratch.and_then(|heap| heap.try_allocate(value.bytes()).ok()) {
            Some(room) => {
                room.runs().iter().for_each(|run| room.heap().arena().back(run.range()));
                CommitSource::Value(copy(value, 0, room).into_lease().into())
            }
            None => {
                CommitSource::Copy(Vec::from_iter(value.chunks(0..value.bytes())).concat().into())
            }
        }
    }
}
