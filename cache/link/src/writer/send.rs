//! Sends the parts of a file in parallel. Nothing is visible at the origin until `commit`.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures::{StreamExt, TryStreamExt, stream};
use rustix::io::Errno;
use tierio_io::to_usize;
use tierio_origin::sink::{ObjectMetadata, PendingWrite, WriteSource};
use tierio_types::attributes::Attributes;
use tierio_types::counter::Counter;
use tierio_types::error::{Error, Result};
use tierio_types::object::BLOCK_BYTES;

use super::OriginWriter;
use super::retry_state::RetryState;
use super::upload_body::{BodyStreamer, UploadBody};

/// How often an origin may lose the parts of one upload.
pub(super) const MAX_RESTARTS: usize = 3;
const SLICE_BYTES: usize = 64 << 10;

/// A file that is ready to be committed. Dropping it removes its parts from the origin.
pub struct Sent {
    pub(super) writer: Arc<OriginWriter>,
    pub(super) path: PathBuf,
    pub(super) streamer: BodyStreamer,
    pub(super) id: u64,
    pub(super) state: SendState,
    /// The attributes to commit with. A multipart upload fixes them when it begins.
    pub(super) attributes: Attributes,
}

pub(super) enum SendState {
    Unsent,
    /// The whole file is sent in the request that commits it.
    Whole,
    /// The bytes from this offset on are written into the existing file.
    InPlace(u64),
    Parts {
        draft: Box<dyn PendingWrite>,
        receipts: Vec<String>,
    },
}

pub struct Upload<'a> {
    pub path: &'a Path,
    pub upload_body: Arc<dyn UploadBody>,
    /// Identifies the upload, and stays the same after a restart.
    pub id: u64,
    pub attributes: Attributes,
    /// For a file system: writes into the file that is there, from this offset on.
    pub in_place_from: Option<u64>,
    pub sent: Arc<Counter>,
}

impl OriginWriter {
    /// Sends the file without making it visible. The future may be dropped at any point.
    ///
    /// If a crash would leave parts behind, `on_trace` is given the token that `abandon` needs.
    pub async fn send(
        self: &Arc<Self>,
        Upload { path, upload_body, id, attributes, in_place_from, sent }: Upload<'_>,
        on_trace: &(dyn Fn(String) + Send + Sync),
    ) -> Result<Sent> {
        self.link.check_name(path)?;
        if upload_body.size() > self.link.max_file_bytes() {
            return Err(Error::refused(Errno::FBIG, "the file is larger than the origin can hold"));
        }
        let slice_bytes = if self.link.is_file_system() { BLOCK_BYTES } else { SLICE_BYTES };
        let streamer = BodyStreamer { upload_body, sent, slice_bytes };
        let state = in_place_from.map_or(SendState::Unsent, SendState::InPlace);
        let mut sent =
            Sent { writer: self.clone(), path: path.into(), streamer, id, state, attributes };
        if in_place_from.is_none() {
            sent.send_parts(on_trace).await?;
        }
        Ok(sent)
    }

    /// Makes one attempt to remove what an upload left when the node crashed.
    pub async fn abandon(&self, path: &Path, trace: &str) {
        let Ok(sink) = self.link.sink() else { return };
        if let Err(error) = self.once(sink.abandon(path, trace)).await {
            tracing::debug!(?path, "cannot remove an unfinished upload: {error}");
        }
    }

    /// Runs `work` on each part of `size` bytes, several at once. The results are in order.
    pub(super) async fn each_part<T, F>(
        &self,
        size: u64,
        part_bytes: u64,
        work: impl Fn(usize, Range<u64>) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let parts = (0..size).step_by(to_usize(part_bytes)).enumerate().map(|(part, start)| {
            let work = work(part, start..size.min(start + part_bytes));
            async move { Ok::<_, Error>((part, work.await?)) }
        });
        let mut done: Vec<_> =
            stream::iter(parts).buffer_unordered(self.link.slots.connections).try_collect().await?;
        done.sort_unstable_by_key(|(part, _)| *part);
        Ok(done.into_iter().map(|(_, result)| result).collect())
    }
}

impl Sent {
    pub(super) async fn send_parts(
        &mut self,
        on_trace: &(dyn Fn(String) + Send + Sync),
    ) -> Result<()> {
        let mut restarts = 0;
        loop {
            match self.try_parts(on_trace).await? {
                Ok(state) => {
                    self.state = state;
                    return Ok(());
                }
                Err(lost) if restarts == MAX_RESTARTS => return Err(lost),
                Err(_) => restarts += 1,
            }
            self.forget_parts();
        }
    }

    /// Sends all parts once. The inner error means that the origin lost the draft.
    async fn try_parts(
        &self,
        on_trace: &(dyn Fn(String) + Send + Sync),
    ) -> Result<Result<SendState>> {
        let (writer, size) = (&*self.writer, self.streamer.upload_body.size());
        let sink = writer.link.sink()?;
        let part_bytes = sink.part_bytes(size);
        if sink.object_store().is_some() && size <= part_bytes {
            return Ok(Ok(SendState::Whole));
        }
        let labels = ObjectMetadata::of_file(self.attributes);
        let begin = || sink.begin(&self.path, size, self.id, &labels);
        let Some(draft) =
            RetryState::new(writer).with_retries(writer.stall_timeout(), begin).await?
        else {
            return Ok(Ok(SendState::Whole));
        };
        draft.trace().into_iter().for_each(on_trace);
        let is_lost = &AtomicBool::new(false);
        let target = &*draft;
        let receipts = writer.each_part(size, part_bytes, |part, range| async move {
            let mut retry_state = RetryState::new(writer);
            let progress = retry_state.progress.clone();
            let write = || {
                let body = self.streamer.body(range.clone(), &progress);
                target.write(part, range.clone(), WriteSource::Bytes(body))
            };
            let receipt = retry_state.with_retries(writer.stall_timeout(), write).await;
            retry_state.check_upload_body()?;
            if let Err(Error::NotFound(_)) = receipt {
                is_lost.store(true, Relaxed);
            }
            receipt
        });
        match receipts.await {
            Ok(receipts) => Ok(Ok(SendState::Parts { draft, receipts })),
            Err(error) if is_lost.load(Relaxed) => Ok(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Drops the parts so that they are sent again, without counting their bytes a second time.
    pub(super) fn forget_parts(&mut self) {
        self.state = SendState::Unsent;
        self.streamer.sent = Arc::default();
    }
}
