//! A mount's requests to its origin: timeouts, retries, concurrency limits and uploads.
//!
//! An origin makes single attempts. A [`Link`] makes them reliable: it times them out, retries
//! them, and limits how many are in flight, putting waiting readers ahead of prefetch ([`RequestSlots`]).
//! A writable mount changes the origin through an [`OriginWriter`].
//!
//! On top of that, the [`catalog`] caches lookups and listings for the TTL, and keeps them on disk
//! so that cached files stay readable while the origin is down.
//!
//! Start with [`Link::ask`], the retry loop of every metadata request.

pub mod catalog;
mod concurrency;
mod outstanding;
mod retry;
mod rules;
mod slots;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tierio_io::descriptor_limit;
use tierio_local::report::OriginStats;
use tierio_origin::Origin;
use tierio_types::counter::Counter;
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use outstanding::OutstandingRequests;
pub use retry::Retry;
pub use slots::{RequestSlot, RequestSlots};
pub use writer::{
    CONFLICT, Committed, Copied, Expected, OriginWriter, OwnCopy, Replace, Sent, Upload, UploadBody,
};

/// A range request should last this many times its latency, so that it mostly flows. Within these
/// bounds, a reader whose block comes last does not wait long.
const SPAN_LATENCIES: u32 = 6;
const SHORTEST_SPAN: Duration = Duration::from_millis(400);
const LONGEST_SPAN: Duration = Duration::from_secs(2);
const MAX_SPAN_BLOCKS: usize = 16;
/// The limit on concurrent metadata requests. A lookup in a bucket takes three connections, so it
/// is lowered where descriptors are scarce.
const METADATA_REQUESTS: usize = 256;

pub struct Link {
    pub id: u64,
    name: String,
    pub origin: Box<dyn Origin>,
    pub slots: Arc<RequestSlots>,
    /// Fires when the mount ends.
    pub stop: CancellationToken,
    pub counters: LinkCounters,
    pub timeout: Duration,
    metadata_requests: Semaphore,
    pub outstanding: OutstandingRequests,
    /// How long one request takes for a block, as a moving average.
    block_time: Mutex<Duration>,
}

#[derive(Default)]
pub struct LinkCounters {
    pub requests: Counter,
    pub retries: Counter,
    pub fetched_bytes: Counter,
    pub prefetched_bytes: Counter,
    pub remembered_answers: Counter,
}

impl Link {
    pub fn new(
        name: String,
        origin: Box<dyn Origin>,
        slots: RequestSlots,
        timeout: Duration,
    ) -> Self {
        Self {
            id: fastrand::u64(..),
            name,
            origin,
            slots: Arc::new(slots),
            stop: CancellationToken::new(),
            counters: LinkCounters::default(),
            timeout,
            metadata_requests: Semaphore::new(METADATA_REQUESTS.min(descriptor_limit() / 12)),
            outstanding: OutstandingRequests::default(),
            block_time: Mutex::new(SHORTEST_SPAN / 4),
        }
    }

    pub async fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        self.ask(path, self.timeout, || self.origin.stat(path)).await
    }

    /// Makes a metadata request about `path` until it is answered or `limit` has passed.
    pub async fn ask<T, F>(
        &self,
        path: &Path,
        limit: Duration,
        request: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut outstanding, mut retry) = (self.outstanding.open(path), Retry::new(self, limit));
        loop {
            let place = self.metadata_requests.acquire().await;
            self.counters.requests.add(1);
            tracing::debug!(origin = ?self.name, ?path, "asking the origin about a name");
            let answer = retry.with_timeout(request()).await;
            drop(place);
            match answer {
                Err(error) if error.is_outage() => {
                    outstanding.failed();
                    retry.pause(error).await?;
                }
                Err(error @ (Error::Rotating { .. } | Error::Preparing)) => {
                    outstanding.answered();
                    retry.pause(error).await?;
                    outstanding = self.outstanding.open(path);
                }
                answer => {
                    outstanding.answered();
                    return answer;
                }
            }
        }
    }

    pub fn note_block_time(&self, time: Duration) {
        let mut average = self.block_time.lock();
        *average = (*average * 15 + time.min(LONGEST_SPAN)) / 16;
    }

    /// How many blocks to ask for at once, given `memory_blocks` for all requests together.
    pub fn span_blocks(&self, memory_blocks: usize) -> usize {
        let span_time = (self.slots.latency() * SPAN_LATENCIES).clamp(SHORTEST_SPAN, LONGEST_SPAN);
        let by_time = span_time.as_micros() / self.block_time.lock().as_micros().max(1);
        let by_memory = memory_blocks / self.slots.prefetch_limit();
        usize::try_from(by_time).unwrap_or(usize::MAX).min(by_memory).clamp(1, MAX_SPAN_BLOCKS)
    }

    /// How many blocks one request gets in the time that it first has to wait.
    pub fn blocks_per_latency(&self) -> usize {
        let blocks = self.slots.latency().as_micros() / self.block_time.lock().as_micros().max(1);
        usize::try_from(blocks).unwrap_or(usize::MAX)
    }

    /// How far ahead of a reader prefetch has to be to keep the link full, in blocks.
    pub fn window_blocks(&self) -> usize {
        2 * self.slots.prefetch_limit() * MAX_SPAN_BLOCKS
    }

    pub fn stats(&self) -> OriginStats {
        OriginStats {
            name: self.name.clone(),
            requests: self.counters.requests.get(),
            retries: self.counters.retries.get(),
            fetched_bytes: self.counters.fetched_bytes.get(),
            prefetched_bytes: self.counters.prefetched_bytes.get(),
            remembered_answers: self.counters.remembered_answers.get(),
        }
    }
}

pub fn ended() -> Error {
    Error::Invalid("the mount has ended".into())
}
