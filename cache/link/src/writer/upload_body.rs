//! The bytes of an upload, and the tracking of their progress.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tierio_io::to_usize;
use tierio_origin::Body;
use tierio_types::counter::Counter;
use tierio_types::error::{Error, Result};
use tierio_types::object::{BLOCK_BYTES, blocks_of};
use tokio::time::Instant;

/// A snapshot of a file on the local disk or in memory.
#[async_trait]
pub trait UploadBody: Send + Sync {
    fn size(&self) -> u64;

    /// `checksum::digest` of the size and the checksum of each block.
    async fn digest(&self) -> Result<u64>;

    /// Reads and verifies one block. An error here ends the upload, and is not retried.
    async fn block(&self, index: usize) -> Result<Bytes>;
}

/// Turns an upload's body into request streams, and counts the bytes sent.
#[derive(Clone)]
pub struct BodyStreamer {
    pub upload_body: Arc<dyn UploadBody>,
    pub sent: Arc<Counter>,
    /// How much is handed to the transport at a time, which is how finely progress is seen.
    pub slice_bytes: usize,
}

/// How far a request's body has been sent, over all attempts.
#[derive(Default)]
pub struct BodyProgress {
    pub last_move: Mutex<Option<Instant>>,
    /// The most bytes that any attempt has sent. Resending them is movement, but not progress.
    pub furthest: AtomicU64,
    pub local_failure: Mutex<Option<Error>>,
}

impl BodyStreamer {
    /// Streams `range`, which must end at a block boundary or at the end of the file.
    pub fn body(&self, range: Range<u64>, progress: &Arc<BodyProgress>) -> Body {
        let Self { upload_body, sent, slice_bytes } = self.clone();
        let blocks = stream::iter(blocks_of(range.clone())).then(move |index| {
            let (upload_body, skipped) =
                (upload_body.clone(), to_usize(range.start).saturating_sub(index * BLOCK_BYTES));
            async move { Ok(upload_body.block(index).await?.slice(skipped..)) }
        });
        let slices = blocks.flat_map(move |block: Result<Bytes>| {
            stream::iter(match block {
                Ok(block) => block.chunks(slice_bytes).map(|s| Ok(block.slice_ref(s))).collect(),
                Err(error) => vec![Err(error)],
            })
        });
        let (progress, mut done) = (progress.clone(), 0);
        let watched = slices.inspect(move |slice| match slice {
            Ok(slice) => {
                done += slice.len() as u64;
                sent.add(to_usize(done.saturating_sub(progress.furthest.fetch_max(done, Relaxed))));
                *progress.last_move.lock() = Some(Instant::now());
            }
            Err(error) => *progress.local_failure.lock() = Some(error.clone()),
        });
        watched.boxed()
    }
}
