//! Extents on their way off the disk. Only bytes that match their checksum come out.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tierio_transports::arena::{Draft, MAX_BUFFER_BYTES, MAX_SMALL_BYTES, PAGE_BYTES};

use super::Store;
use super::format::{self, Extent, Extents, narrow};
use crate::checksum::checksum_of;
use crate::health::OVERDUE_AFTER;

/// Keeps the disk's queue short, so that a read which is overdue is the disk's fault.
pub const BYTES_AT_ONCE: usize = 32 << 20;
const MIN_CHARGE_BYTES: usize = BYTES_AT_ONCE / 128;
const PATIENCE_PER_EXTENT: Duration = Duration::from_millis(50);
/// Checking more than this would keep a worker from other clients' requests for too long.
const MAX_INLINE_CHECK_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum ReadError {
    /// The bytes are wrong or missing: damaged, or overwritten since they were looked up.
    Mismatch,
    /// These two have been counted.
    Failed,
    Hung,
}

fn position(extent: &Extent) -> u64 {
    format::position(extent.segment, extent.offset as usize)
}

fn check(extents: &[Extent], draft: Draft) -> Result<Draft, ReadError> {
    let mut start = 0;
    for extent in extents {
        let range = start..start + extent.len as usize;
        start = range.end;
        if checksum_of(draft.chunks(range)) != extent.checksum {
            return Err(ReadError::Mismatch);
        }
    }
    Ok(draft)
}

impl Store {
    /// `draft` is as long as the extents together.
    pub async fn read_value(
        self: &Arc<Self>,
        extents: Extents,
        mut draft: Draft,
    ) -> Result<Draft, ReadError> {
        let (this, len, places) = (self.clone(), draft.bytes(), extents.clone());
        let draft = self
            .read_in_turn(len, async move {
                if len > MAX_SMALL_BYTES {
                    let places =
                        places.iter().map(|extent| (position(extent), extent.len as usize));
                    return this.io.read_draft(this.file.clone(), places, draft).await;
                }
                draft.fill(&this.read_bytes_at(position(&places[0]), len).await?);
                Ok(draft)
            })
            .await?;
        self.read_bytes.add(len);
        if len <= MAX_INLINE_CHECK_BYTES {
            return check(&extents, draft);
        }
        let checking = tokio::task::spawn_blocking(move || check(&extents, draft));
        checking.await.unwrap_or(Err(ReadError::Hung))
    }

    /// The bytes of each extent, all of one segment and in order there. Neighbours share a read.
    pub async fn read_extents(
        self: &Arc<Self>,
        mut extents: &[Extent],
    ) -> Vec<Result<Vec<u8>, ReadError>> {
        let mut results = Vec::new();
        while let Some(first) = extents.first() {
            let end_of = |extent: &Extent| (extent.offset + extent.len - first.offset) as usize;
            let count = extents.iter().take_while(|e| end_of(e) <= MAX_BUFFER_BYTES).count();
            let neighbours;
            (neighbours, extents) = extents.split_at(count.max(1));
            let len = neighbours.iter().map(end_of).max().unwrap_or(0);
            let (this, start) = (self.clone(), position(first));
            let read =
                self.read_in_turn(len, async move { this.read_bytes_at(start, len).await }).await;
            results.extend(neighbours.iter().map(|extent| {
                let all = read.as_ref().map_err(|&error| error)?;
                let bytes = &all[(extent.offset - first.offset) as usize..end_of(extent)];
                let is_whole = checksum_of([bytes]) == extent.checksum;
                is_whole.then(|| bytes.into()).ok_or(ReadError::Mismatch)
            }));
        }
        results
    }

    async fn read_in_turn<T: Send + 'static>(
        &self,
        len: usize,
        reading: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> Result<T, ReadError> {
        let _turn =
            self.reads.acquire_many(narrow(len.clamp(MIN_CHARGE_BYTES, BYTES_AT_ONCE))).await;
        if !self.health.takes_reads() {
            return Err(ReadError::Hung);
        }
        let patience = OVERDUE_AFTER + PATIENCE_PER_EXTENT * narrow(len / MAX_BUFFER_BYTES);
        match self.health.within(patience, &self.health.overdue_reads, reading).await {
            Some(Ok(value)) => Ok(value),
            Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(ReadError::Mismatch)
            }
            Some(Err(error)) => {
                self.health.read_failed(&error);
                Err(ReadError::Failed)
            }
            None => Err(ReadError::Hung),
        }
    }

    /// Any range of the file, unchecked.
    pub(super) async fn read_bytes_at(&self, mut position: u64, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(len);
        while bytes.len() < len {
            let lead = tierio_transports::to_usize(position) % PAGE_BYTES;
            let buffer = self.scratch_buffer(MAX_BUFFER_BYTES.min(lead + len - bytes.len())).await;
            let buffer = self.io.read(self.file.clone(), position - lead as u64, buffer).await?;
            bytes.extend_from_slice(&buffer[lead..]);
            position += (buffer.len() - lead) as u64;
        }
        Ok(bytes)
    }
}
