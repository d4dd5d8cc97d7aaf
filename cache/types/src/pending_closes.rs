//! Handles that have been closed, and that the kernel may be about to release.
//!
//! The kernel tells of a file's last close only after `close` has returned, so the program's next
//! call can overtake the news. Whoever depends on it waits, until the handle is released or so late
//! that it must still be open.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::Instant;

/// `T` says what a close concerns, so that others need not wait for it.
pub struct PendingCloses<T> {
    by_handle: Mutex<HashMap<u64, (Instant, T)>>,
    changed: Notify,
}

impl<T> Default for PendingCloses<T> {
    fn default() -> Self {
        Self { by_handle: Mutex::default(), changed: Notify::new() }
    }
}

impl<T> PendingCloses<T> {
    /// The handle is waited for at most `timeout` from now, so zero ends the wait.
    pub fn set(&self, handle: u64, subject: T, timeout: Duration) {
        let (mut all, now) = (self.by_handle.lock(), Instant::now());
        all.retain(|other, (until, _)| *other != handle && *until > now);
        if !timeout.is_zero() {
            all.insert(handle, (now + timeout, subject));
        }
        self.changed.notify_waiters();
    }

    /// Waits for the closes that there are now, whose handle and subject pass the test. Returns
    /// whether there were any.
    pub async fn wait_for(&self, is_awaited: impl Fn(u64, &T) -> bool) -> bool {
        let awaited: Vec<_> = {
            let all = self.by_handle.lock();
            let live = all.iter().filter(|(_, (until, _))| *until > Instant::now());
            live.filter(|(handle, one)| is_awaited(**handle, &one.1)).map(|one| *one.0).collect()
        };
        for &handle in &awaited {
            loop {
                let changed = self.changed.notified();
                let until = self.by_handle.lock().get(&handle).map(|(until, _)| *until);
                let Some(until) = until.filter(|until| *until > Instant::now()) else { break };
                let _ = tokio::time::timeout_at(until, changed).await;
            }
        }
        !awaited.is_empty()
    }
}
