//! A value that is open as a file. It keeps its bytes whatever becomes of its key.

use std::sync::Arc;

use async_trait::async_trait;
use tierio_files::{Lendable, Piece};
use tierio_index::OwnPins;
use tierio_io::arena::Lease;
use tierio_io::stash::StashEntry;
use tierio_io::to_usize;
use tierio_kv::Kv;
use tierio_staging::{Content, HeldMemory, Stage, StagingArea};
use tierio_types::error::Result;

/// Keeps an open file's key from eviction. It must not be dropped under the lock.
pub struct Pin(pub Arc<Kv>, pub OwnPins);

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.index().unpin_all(std::mem::take(&mut self.1));
    }
}

enum ValueBytes {
    /// The entry comes first, so that it is dropped before the room that it names.
    Lent { _entry: StashEntry, id: u64, value: Arc<Lease>, _held: HeldMemory },
    /// The value has been copied to the disk, so that open files are not limited by memory, or out
    /// of an earlier process.
    Copied(Stage),
}

pub struct OpenValue {
    bytes: ValueBytes,
    _pin: Option<Pin>,
}

impl OpenValue {
    pub async fn hold(
        staging: &Arc<StagingArea>,
        value: Arc<Lease>,
        pin: Option<Pin>,
    ) -> Arc<Self> {
        let is_crowded = staging.should_spill(0);
        let (id, _held) = (fastrand::u64(..), HeldMemory::new(staging.clone(), value.bytes()));
        let bytes = ValueBytes::Lent { _entry: staging.stash_value(id, &value), id, value, _held };
        let mut open = Self { bytes, _pin: pin };
        if is_crowded {
            let mut stage = Stage::on_disk(staging);
            if stage.fill_from(&open, u64::MAX).await.is_ok() {
                open.bytes = ValueBytes::Copied(stage);
            }
        }
        Arc::new(open)
    }

    /// The value that an earlier process had open, whose bytes are in `stage` by now.
    pub fn resume(stage: Stage) -> Arc<Self> {
        Arc::new(Self { bytes: ValueBytes::Copied(stage), _pin: None })
    }

    /// The id under which the stash has the bytes.
    pub fn id(&self) -> u64 {
        match &self.bytes {
            ValueBytes::Lent { id, .. } => *id,
            ValueBytes::Copied(stage) => stage.id(),
        }
    }
}

#[async_trait]
impl Content for OpenValue {
    fn size(&self) -> u64 {
        match &self.bytes {
            ValueBytes::Lent { value, .. } => value.bytes() as u64,
            ValueBytes::Copied(stage) => stage.size(),
        }
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let value = match &self.bytes {
            ValueBytes::Lent { value, .. } => value,
            ValueBytes::Copied(stage) => return stage.read(offset, len).await,
        };
        let mut start = to_usize(offset).min(value.bytes());
        let pieces = value.chunks(start..value.bytes().min(start + len)).map(|chunk| {
            start += chunk.len();
            Piece::InValue(value.clone(), start - chunk.len()..start)
        });
        Ok(pieces.collect())
    }

    fn lendable(&self) -> Option<Lendable> {
        let ValueBytes::Lent { value, .. } = &self.bytes else { return None };
        Some(Lendable::Value(value.clone()))
    }
}
