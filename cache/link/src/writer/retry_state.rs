//! Timeouts and retries for one request of an upload, which count sent bytes as progress.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tierio_types::error::{Error, Result};
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, timeout_at};

use super::OriginWriter;
use super::upload_body::BodyProgress;
use crate::retry::FIRST_TIMEOUT;
use crate::{Retry, ended};

/// The least time allowed for an object store to join parts or copy, during which it is silent.
const SHORTEST_WORK: Duration = Duration::from_secs(120);
const LONGEST_WORK: Duration = Duration::from_secs(900);
const WORK_BYTES_PER_SECOND: u64 = 50 << 20;

pub struct RetryState<'a> {
    writer: &'a OriginWriter,
    retry: Retry<'a>,
    pub progress: Arc<BodyProgress>,
    furthest: u64,
}

impl OriginWriter {
    /// How long a request may go without moving a byte. Socket buffers hide some movement, so it is
    /// longer than for a read. A file system gets the whole timeout, as retrying a hung call gains
    /// nothing.
    pub(super) fn stall_timeout(&self) -> Duration {
        let timeout = self.link.timeout;
        if self.link.is_file_system() { timeout } else { (timeout / 2).max(FIRST_TIMEOUT) }
    }

    /// How long the origin may be silent while it works on `size` bytes by itself.
    pub(super) fn server_work_timeout(&self, size: u64) -> Duration {
        if self.link.is_file_system() {
            return self.link.timeout;
        }
        let work = SHORTEST_WORK + Duration::from_secs(size / WORK_BYTES_PER_SECOND);
        work.min(LONGEST_WORK).max(self.link.timeout)
    }
}

impl<'a> RetryState<'a> {
    pub fn new(writer: &'a OriginWriter) -> Self {
        let retry = Retry::new(&writer.link, writer.link.timeout);
        Self { writer, retry, progress: Arc::default(), furthest: 0 }
    }

    /// Waits for an upload permit. Time spent behind other uploads does not count as a stall.
    pub async fn permit(&mut self) -> Result<SemaphorePermit<'a>> {
        let since = Instant::now();
        let permit =
            self.writer.link.stop.run_until_cancelled(self.writer.upload_requests.acquire()).await;
        self.retry.last_progress += since.elapsed();
        permit.and_then(std::result::Result::ok).ok_or_else(ended)
    }

    pub fn progressed(&mut self) {
        self.retry.progressed();
    }

    /// Waits for a request until its body has not moved for `stall_timeout`, or the mount ends.
    pub async fn watch<T>(
        &self,
        stall_timeout: Duration,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.writer.link.counters.requests.add(1);
        let mut request = pin!(self.writer.link.stop.run_until_cancelled(request));
        let mut since = Instant::now();
        loop {
            if let Ok(answer) = timeout_at(since + stall_timeout, &mut request).await {
                return answer.unwrap_or_else(|| Err(ended()));
            }
            let moved = self.progress.last_move.lock().filter(|moved| *moved > since);
            since = moved.ok_or(Error::Stalled(stall_timeout))?;
        }
    }

    /// Returns any error from reading the local body, which HTTP would report as a broken
    /// connection.
    pub fn check_upload_body(&self) -> Result<()> {
        self.progress.local_failure.lock().clone().map_or(Ok(()), Err)
    }

    /// Waits until the next attempt is due, or gives an error if there should be none.
    pub async fn pause(&mut self, error: Error) -> Result<()> {
        self.check_upload_body()?;
        let furthest = self.progress.furthest.load(Relaxed);
        if std::mem::replace(&mut self.furthest, furthest) < furthest {
            let moved = self.progress.last_move.lock().unwrap_or(self.retry.last_progress);
            self.retry.last_progress = self.retry.last_progress.max(moved);
        }
        self.retry.pause(error).await
    }

    /// Makes an idempotent request, with retries.
    pub async fn with_retries<T, F>(
        &mut self,
        stall_timeout: Duration,
        request: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        loop {
            let permit = self.permit().await?;
            let answer = self.watch(stall_timeout, request()).await;
            drop(permit);
            match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => self.pause(error).await?,
            }
        }
    }
}
