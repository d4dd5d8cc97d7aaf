//! The members that have taken values from this node, and have not been flushed since.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use crate::gossip::each_at_once;
use crate::host::Host;
use crate::messages::Intact;

#[derive(Clone)]
struct Written<R> {
    route: R,
    /// The member as it was before the first of those values.
    since: Intact,
    /// The fewest copies of any value that the member took. That many members must fail before one
    /// of those values can be lost.
    least_copies: usize,
    serial: u64,
}

/// The members go by their instance.
pub struct Unflushed<R>(Mutex<BTreeMap<u64, Written<R>>>);

impl<R: Clone> Unflushed<R> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn note(&self, since: Intact, route: &R, copies: usize) {
        let mut all = self.0.lock();
        let first = || Written { route: route.clone(), since, least_copies: copies, serial: 0 };
        let written = all.entry(since.instance).or_insert_with(first);
        written.route = route.clone();
        written.since.losses = since.losses.min(written.since.losses);
        written.least_copies = copies.min(written.least_copies);
        written.serial += 1;
    }

    fn forget(&self, instance: u64, flushed: &Written<R>) {
        let mut all = self.0.lock();
        if all.get(&instance).is_some_and(|written| written.serial == flushed.serial) {
            all.remove(&instance);
        }
    }

    /// A failure is left for the next flush to report.
    pub async fn flush_one(&self, host: &impl Host<Route = R>, instance: u64) {
        let written = self.0.lock().get(&instance).cloned();
        if let Some(written) = written
            && host.flush(&written.route, written.since).await.is_ok()
        {
            self.forget(instance, &written);
        }
    }

    /// Flushes the members, and fails if a value may have lost all its copies. With `is_reported`,
    /// that is said only once, as by `fsync`.
    pub async fn flush(
        &self,
        host: &impl Host<Route = R>,
        is_reported: bool,
    ) -> Result<(), String> {
        let all = self.0.lock().clone();
        let flush = |(instance, written): (u64, Written<R>)| async move {
            let outcome = host.flush(&written.route, written.since).await;
            if outcome.is_ok() || is_reported {
                self.forget(instance, &written);
            }
            outcome.err().map(|cause| (written.least_copies, cause))
        };
        let failures = each_at_once(all.into_iter().map(flush).collect()).await;
        let failures = Vec::from_iter(failures.into_iter().flatten());
        let count = failures.len();
        let loss = failures.into_iter().find(|&(least_copies, _)| least_copies <= count);
        loss.map_or(Ok(()), |(_, cause)| Err(cause))
    }
}
