//! The members that have taken values from this node, and have not been flushed since.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::gossip::each_at_once;
use crate::host::Host;
use crate::messages::Intact;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Written {
    /// The member's id, by which it is found after either node has got a new process.
    member: u64,
    /// The member as it was before the first of those values.
    since: Intact,
    /// The fewest copies of any value that the member took. That many members must fail before one
    /// of those values can be lost.
    least_copies: usize,
    serial: u64,
}

/// The members go by their instance.
#[derive(Default)]
pub struct Unflushed(Mutex<BTreeMap<u64, Written>>);

fn leave_to_successor(host: &impl Host, all: &BTreeMap<u64, Written>) {
    host.leave_to_successor(|handover| handover.unflushed = all.values().copied().collect());
}

impl Unflushed {
    pub fn note(&self, host: &impl Host, member: u64, since: Intact, copies: usize) {
        let mut all = self.0.lock();
        let first = Written { member, since, least_copies: usize::MAX, serial: 0 };
        let written = all.entry(since.instance).or_insert(first);
        written.serial += 1;
        if since.losses < written.since.losses || copies < written.least_copies {
            written.since.losses = since.losses.min(written.since.losses);
            written.least_copies = copies.min(written.least_copies);
            leave_to_successor(host, &all);
        }
    }

    pub fn inherit(&self, all: Vec<Written>) {
        self.0.lock().extend(all.into_iter().map(|one| (one.since.instance, one)));
    }

    fn forget(&self, host: &impl Host, flushed: Written) {
        let (mut all, instance) = (self.0.lock(), flushed.since.instance);
        if all.get(&instance).is_some_and(|written| written.serial == flushed.serial) {
            all.remove(&instance);
            leave_to_successor(host, &all);
        }
    }

    /// A failure is left for the next flush to report.
    pub async fn flush_one(&self, host: &impl Host, instance: u64) {
        let written = self.0.lock().get(&instance).copied();
        self.flush_each(host, Vec::from_iter(written)).await;
    }

    /// Flushes the members, and fails if a value may have lost all its copies. With `is_reported`,
    /// that is said only once, as by `fsync`.
    pub async fn flush(&self, host: &impl Host, is_reported: bool) -> Result<(), String> {
        let all = Vec::from_iter(self.0.lock().values().copied());
        let failures = self.flush_each(host, all).await;
        failures
            .iter()
            .filter(|_| is_reported)
            .for_each(|(written, _)| self.forget(host, *written));
        let count = failures.len();
        let loss = failures.into_iter().find(|(written, _)| written.least_copies <= count);
        loss.map_or(Ok(()), |(_, cause)| Err(cause))
    }

    /// Gives those that have failed, each with the cause.
    async fn flush_each(&self, host: &impl Host, all: Vec<Written>) -> Vec<(Written, String)> {
        if all.is_empty() {
            return Vec::new();
        }
        host.until_listed().await;
        let members = host.listing().into_iter().flat_map(|listing| listing.members);
        let routes = BTreeMap::from_iter(members.map(|one| (one.weight.id, one.route)));
        let flush = async |written: Written| {
            let outcome = match routes.get(&written.member) {
                Some(Some(route)) => host.flush(route, written.since).await,
                _ => Err("it is not in the pool".into()),
            };
            if outcome.is_ok() {
                self.forget(host, written);
            }
            outcome.err().map(|cause| (written, cause))
        };
        each_at_once(all.into_iter().map(flush).collect()).await.into_iter().flatten().collect()
    }
}
