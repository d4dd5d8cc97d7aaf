//! How the cache disk is doing. Each kind of fault is counted, warned of once, and then avoided.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tierio_io::timeout::timeout_ignoring_pauses;
use tierio_types::clock::Instant;
use tierio_types::counter::Counter;

/// An operation that takes longer marks the disk as hung until it ends.
pub const OVERDUE_AFTER: Duration = Duration::from_secs(5);
const REST_AFTER_FAILED_WRITE: Duration = Duration::from_secs(5);
const RETRY_FULL_DISK_AFTER: Duration = Duration::from_secs(60);

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

#[derive(Default)]
pub struct Health {
    pub errors: Counter,
    pub damage_found: Counter,
    pub overdue_reads: Arc<AtomicUsize>,
    pub overdue_writes: Arc<AtomicUsize>,
    state: Mutex<Faults>,
}

#[derive(Default)]
struct Faults {
    warned_of: Vec<&'static str>,
    write_failed_at: Option<Instant>,
    /// Why the last write failed, kept until a write succeeds.
    write_failure: Option<String>,
    full_at: Option<Instant>,
}

impl Health {
    pub fn takes_reads(&self) -> bool {
        self.overdue_reads.load(Ordering::Relaxed) == 0
    }

    pub fn is_hung(&self) -> bool {
        self.overdue_writes.load(Ordering::Relaxed) > 0
    }

    pub fn hung_error() -> io::Error {
        io::Error::new(io::ErrorKind::TimedOut, "the disk is not answering")
    }

    pub fn require_not_hung(&self) -> io::Result<()> {
        if self.is_hung() { Err(Self::hung_error()) } else { Ok(()) }
    }

    pub fn require_writes(&self) -> io::Result<()> {
        let state = self.state.lock();
        match state.write_failed_at {
            _ if self.is_hung() => Err(Self::hung_error()),
            Some(at) if at.elapsed() <= REST_AFTER_FAILED_WRITE => {
                Err(io::Error::other(state.write_failure.clone().unwrap_or_default()))
            }
            _ => Ok(()),
        }
    }

    pub fn takes_writes(&self) -> bool {
        self.require_writes().is_ok()
    }

    pub fn is_failing(&self) -> bool {
        self.is_hung() || self.state.lock().write_failure.is_some()
    }

    /// On a full file system new data takes the place of old, as it does at the budget.
    pub fn is_full(&self) -> bool {
        self.state.lock().full_at.is_some_and(|at| at.elapsed() < RETRY_FULL_DISK_AFTER)
    }

    /// Lets the next write find out anew. Returns whether the file system counted as full.
    pub fn forget_full(&self) -> bool {
        self.state.lock().full_at.take().is_some()
    }

    pub fn write_succeeded(&self) {
        let mut state = self.state.lock();
        (state.write_failure, state.write_failed_at) = (None, None);
    }

    pub fn write_failed(&self, error: &io::Error) {
        self.errors.add(1);
        self.state.lock().write_failure = Some(error.to_string());
        if is_full(error) {
            self.state.lock().full_at = Some(Instant::now());
            self.warn_once(
                "the cache's file system is full; free some space or lower --disk",
                error,
            );
        } else {
            self.state.lock().write_failed_at = Some(Instant::now());
            self.warn_once(
                "cannot write to the cache disk; serving from memory and origins",
                error,
            );
        }
    }

    pub fn read_failed(&self, error: &io::Error) {
        self.errors.add(1);
        self.warn_once("cannot read from the cache disk; what is on it counts as missing", error);
    }

    pub fn found_damage(&self, name: &str) {
        self.damage_found.add(1);
        self.warn_once("found damage in the cache; it counts as missing", &format!("{name:?}"));
    }

    /// Runs `operation` to its end, but waits for it only while it is not overdue.
    pub async fn unless_hung<T: Send + 'static>(
        &self,
        overdue: &Arc<AtomicUsize>,
        operation: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        self.within(OVERDUE_AFTER, overdue, operation).await
    }

    /// As [`Self::unless_hung`], for an operation that may rightly take long.
    async fn within<T: Send + 'static>(
        &self,
        timeout: Duration,
        overdue: &Arc<AtomicUsize>,
        operation: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let mut running = tokio::spawn(operation);
        if let Ok(result) = timeout_ignoring_pauses(timeout, &mut running).await {
            return result.ok();
        }
        let overdue = overdue.clone();
        self.became_overdue(&overdue);
        tokio::spawn(async move {
            let _ = running.await;
            overdue.fetch_sub(1, Ordering::Relaxed);
        });
        None
    }

    /// As [`Self::within`], for a change to the disk, whose failure it notes.
    pub async fn write_within<T: Send + 'static>(
        &self,
        timeout: Duration,
        write: impl Future<Output = io::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let outcome = self.within(timeout, &self.overdue_writes, write).await;
        outcome.ok_or_else(Self::hung_error)?.inspect_err(|error| self.write_failed(error))
    }

    /// Waits for a write however long it takes.
    pub async fn outwait<T>(&self, mut write: impl Future<Output = T> + Unpin) -> T {
        if let Ok(result) = timeout_ignoring_pauses(OVERDUE_AFTER, &mut write).await {
            return result;
        }
        self.became_overdue(&self.overdue_writes);
        let result = write.await;
        self.overdue_writes.fetch_sub(1, Ordering::Relaxed);
        result
    }

    fn became_overdue(&self, overdue: &AtomicUsize) {
        self.errors.add(1);
        self.warn_once("the cache disk is not answering; going on without it", &"timed out");
        overdue.fetch_add(1, Ordering::Relaxed);
    }

    fn warn_once(&self, message: &'static str, cause: &dyn std::fmt::Display) {
        let mut state = self.state.lock();
        if !state.warned_of.contains(&message) {
            state.warned_of.push(message);
            drop(state);
            tracing::warn!("{message}: {cause}");
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    #[tokio::test(start_paused = true)]
    async fn a_disk_rests_after_a_failed_write_and_counts_as_failing_until_one_succeeds() {
        let health = Health::default();
        health.write_failed(&io::Error::other("broken"));
        advance(REST_AFTER_FAILED_WRITE).await;
        assert_eq!(health.require_writes().unwrap_err().to_string(), "broken");
        advance(MILLISECOND).await;
        assert!(health.takes_writes() && health.is_failing());
        health.write_succeeded();
        assert!(!health.is_failing());
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_disk_takes_writes_and_is_tried_beyond_its_limit_again_later() {
        let health = Health::default();
        health.write_failed(&io::ErrorKind::StorageFull.into());
        advance(RETRY_FULL_DISK_AFTER - MILLISECOND).await;
        assert!(health.is_full() && health.takes_writes());
        advance(MILLISECOND).await;
        assert!(!health.is_full());
    }
}
