//! Fetching blocks before readers ask for them.
//!
//! Loaders map files and jump about in them from many ranks, so read-ahead for each descriptor
//! would guess badly. Prefetch belongs instead to a *load*: a file, or all the shards of a model
//! (its *subject*), with everyone reading them. A file's *place* is its number within the load.
//!
//! Each read of a block is a *touch*. Touches *earn* an allowance of blocks that may be fetched and
//! not yet read, so a program that reads only headers costs no prefetch. The allowance is spent
//! along a *route*: the order in which the load was read last time, or else the order of the
//! model's layers, which its headers give. A route is a series of *stops*, such as layers, each
//! made of *legs*, which are runs of blocks. Without a route, prefetch follows each reader through
//! its file. A *gap* is the next run that is still missing, and the one nearest to a reader goes
//! first.
//!
//! What the disk has is brought into memory along the same route, a short way ahead of the reader,
//! and whole shards are made ready for passthrough by [`shard_checks`].
//!
//! Small files belong to no such load, and [`directories`] has their prefetch.
//!
//! Start with `PrefetchPlan::next` in `plan.rs`, which decides without any I/O. A [`Prefetcher`]
//! carries the plan out, and each open file reports to it through a [`LoadMember`].

mod cursors;
mod directories;
mod guide;
mod history;
mod marks;
mod member;
mod model;
mod plan;
mod prefetcher;
mod replay;
mod route;
mod shard_checks;
mod shards;
mod study;
mod subject;
mod tensors;
#[cfg(test)]
mod tests;
mod trail;

use std::collections::HashMap;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tierio_types::object::ObjectId;

use crate::view::View;
pub use directories::DirectoryPrefetch;
use history::OrderHistory;
pub use member::LoadMember;
use prefetcher::Prefetcher;
pub use replay::remembered_runs;
use subject::LoadSubject;
pub use subject::Subjects;

/// A node's loads, by the link and the name that they are read through.
pub struct Loads {
    by_subject: Mutex<HashMap<(u64, LoadSubject), Weak<Prefetcher>>>,
    /// How many loads are prefetching, and so share the memory for it.
    running: AtomicUsize,
    history: Arc<OrderHistory>,
}

impl Loads {
    /// `folder` is where their orders are remembered.
    pub fn new(folder: &Path) -> Self {
        let (by_subject, running) = Default::default();
        Self { by_subject, running, history: OrderHistory::open(folder) }
    }

    /// Stops fetching the objects that `is_evicted` picks, until a reader earns it again.
    pub async fn reset(&self, is_evicted: impl Fn(ObjectId) -> bool) {
        for prefetcher in self.all() {
            let sources = prefetcher.state.lock().sources.clone();
            if sources.iter().flatten().any(|source| is_evicted(source.object.id)) {
                prefetcher.save_order().await;
                prefetcher.start_over(&mut prefetcher.state.lock());
            }
        }
    }

    /// Saves the orders of the loads that read through a link which is about to end.
    pub async fn save_orders(&self, link: u64) {
        for prefetcher in self.all().into_iter().filter(|it| it.link.id == link) {
            prefetcher.save_order().await;
        }
    }

    fn all(&self) -> Vec<Arc<Prefetcher>> {
        self.by_subject.lock().values().filter_map(Weak::upgrade).collect()
    }

    fn prefetcher(&self, view: &View, subject: LoadSubject) -> Arc<Prefetcher> {
        let mut by_subject = self.by_subject.lock();
        let known = by_subject.entry((view.link.id, subject.clone())).or_default();
        let prefetcher = known.upgrade().unwrap_or_else(|| Prefetcher::new(view, subject));
        *known = Arc::downgrade(&prefetcher);
        prefetcher
    }

    /// Drops the subject's entry, unless another prefetcher has taken it up.
    fn forget(&self, link: u64, subject: &LoadSubject) {
        let (key, mut by_subject) = ((link, subject.clone()), self.by_subject.lock());
        if by_subject.get(&key).is_some_and(|known| known.strong_count() == 0) {
            by_subject.remove(&key);
        }
    }
}
