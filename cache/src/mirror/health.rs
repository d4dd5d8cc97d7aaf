//! How the cache disk is doing. Each kind of fault is counted, warned of once, and then avoided.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::counter::Counter;

/// An operation that takes longer marks the disk as hung until it ends.
const OVERDUE_AFTER: Duration = Duration::from_secs(5);
const REST_AFTER_FAILED_WRITE: Duration = Duration::from_secs(5);
const RETRY_FULL_DISK_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Health {
    pub errors: Counter,
    pub damage_found: Counter,
    pub overdue_reads: Arc<AtomicUsize>,
    pub overdue_writes: Arc<AtomicUsize>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    warned_of: Vec<&'static str>,
    write_failed_at: Option<Instant>,
    /// When the file system was last full, and how much of it was ours.
    full: Option<(Instant, u64)>,
}

impl Health {
    pub fn takes_reads(&self) -> bool {
        self.overdue_reads.load(Ordering::Relaxed) == 0
    }

    pub fn takes_writes(&self) -> bool {
        self.overdue_writes.load(Ordering::Relaxed) == 0
            && self
                .state
                .lock()
                .write_failed_at
                .is_none_or(|at| at.elapsed() > REST_AFTER_FAILED_WRITE)
    }

    /// On a full file system new blocks take the place of old ones, as they do at the budget.
    pub fn limit_bytes(&self, budget_bytes: u64) -> u64 {
        let full = self.state.lock().full.filter(|(at, _)| at.elapsed() < RETRY_FULL_DISK_AFTER);
        full.map_or(budget_bytes, |(_, ours)| ours.min(budget_bytes))
    }

    pub fn write_failed(&self, error: &io::Error, used_bytes: u64) {
        self.errors.add(1);
        if matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) {
            self.state.lock().full = Some((Instant::now(), used_bytes - used_bytes / 16));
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
        self.warn_once("cannot read from the cache disk; fetching again instead", error);
    }

    pub fn found_damage(&self, name: &str) {
        self.damage_found.add(1);
        self.warn_once("found damage in the cache; it will be fetched again", &format!("{name:?}"));
    }

    /// Runs `operation` to its end, but waits for it only while it is not overdue.
    pub async fn unless_hung<T: Send + 'static>(
        &self,
        overdue: &Arc<AtomicUsize>,
        operation: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        let mut running = tokio::spawn(operation);
        if let Ok(result) = tokio::time::timeout(OVERDUE_AFTER, &mut running).await {
            return result.ok();
        }
        self.errors.add(1);
        self.warn_once("the cache disk is not answering; going on without it", &"timed out");
        let overdue = overdue.clone();
        overdue.fetch_add(1, Ordering::Relaxed);
        tokio::spawn(async move {
            let _ = running.await;
            overdue.fetch_sub(1, Ordering::Relaxed);
        });
        None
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
