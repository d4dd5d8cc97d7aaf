//! Carries out one load's plan.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;
use tierio_link::Link;
use tierio_link::catalog::Catalog;
use tierio_store::mirror;
use tierio_types::entry::Entry;
use tierio_types::error::Result;
use tierio_types::load::Load;
use tierio_types::object::BLOCK_BYTES;
use tokio::sync::Notify;

use super::cursors::IDLE_AFTER;
use super::plan::{PrefetchLimits, PrefetchPlan};
use super::route::Leg;
use super::shard_checks::ShardChecks;
use super::study::Study;
use super::subject::{LoadSubject, look_up_early};
use crate::cache::{Ahead, FileCache};
use crate::fetch::{BlockSource, Span};
use crate::view::View;

/// Carries a plan from the close of one shard to the open of the next. It follows the half second
/// after which a reader counts as idle.
const LINGER: Duration = Duration::from_millis(2500);
const SHARD_LOOKUPS_AT_ONCE: usize = 16;

pub struct Prefetcher {
    pub(super) cache: Arc<FileCache>,
    catalog: Arc<Catalog>,
    pub(super) link: Arc<Link>,
    subject: LoadSubject,
    load: Arc<Load>,
    /// How far the kernel may read beyond a program.
    pub(super) slack_blocks: usize,
    pub(super) state: Mutex<PrefetcherState>,
    progressed: Notify,
    /// Held while the order is saved, so that whoever comes second waits for it too.
    saving: tokio::sync::Mutex<()>,
}

pub struct PrefetcherState {
    pub plan: PrefetchPlan,
    pub study: Study,
    pub shard_checks: ShardChecks,
    pub sources: Vec<Option<Arc<BlockSource>>>,
    /// What all the sources would take of the disk.
    disk_cost: u64,
    /// Fetches under way, and the search for shards.
    errands: usize,
    running: bool,
    shards_sought: bool,
}

enum PrefetchStep {
    Fetch(Span),
    WaitForMemory,
    WaitForPause,
    WaitForReaders,
}

impl Prefetcher {
    pub(super) fn new(view: &View, subject: LoadSubject) -> Arc<Self> {
        // The kernel reads up to two of its windows beyond what a program has asked for.
        let slack_blocks = 1 + (2 * view.kernel_read_ahead_bytes()).div_ceil(BLOCK_BYTES).max(1);
        let state = PrefetcherState {
            plan: PrefetchPlan::new(subject.places(), slack_blocks),
            study: Study::new(subject.places()),
            shard_checks: ShardChecks::default(),
            sources: vec![None; subject.places()],
            disk_cost: 0,
            errands: 0,
            running: false,
            shards_sought: false,
        };
        Arc::new(Self {
            cache: view.cache.clone(),
            catalog: view.catalog.clone(),
            link: view.link.clone(),
            subject,
            load: Load::new(true),
            slack_blocks,
            state: Mutex::new(state),
            progressed: Notify::new(),
            saving: tokio::sync::Mutex::default(),
        })
    }

    /// The name under which the load's read order is remembered.
    pub(super) fn name(&self) -> String {
        self.link.origin.name_of(&self.subject.title())
    }

    pub(super) fn look_up_shards_after(&self, place: usize) {
        let state = self.state.lock();
        if !state.shards_sought && state.sources[place].is_none() {
            let later = (place + 1..self.subject.places()).map(|next| self.subject.path(next));
            look_up_early(&self.cache, &self.catalog, later);
        }
    }

    /// A newer version takes the place of an older, whose readers go on without prefetch.
    pub(super) fn add(&self, place: usize, path: &Path, entry: &Entry) -> Result<Arc<BlockSource>> {
        let source = BlockSource::new(&self.catalog, &self.load, path, entry)?;
        let mut state = self.state.lock();
        if let Some(same) =
            state.sources[place].as_ref().filter(|it| it.object.id == source.object.id)
        {
            return Ok(same.clone());
        }
        state.disk_cost += mirror::cost(&source.object);
        match state.sources[place].replace(source.clone()) {
            Some(old) => {
                state.disk_cost -= mirror::cost(&old.object);
                self.start_over(&mut state);
            }
            None => state.plan.add_file(place, source.object.block_count()),
        }
        Ok(source)
    }

    /// Forgets all that readers have done and earned.
    pub(super) fn start_over(&self, state: &mut PrefetcherState) {
        state.study = Study::new(state.sources.len());
        state.shard_checks = ShardChecks::default();
        state.plan = PrefetchPlan::new(state.sources.len(), self.slack_blocks);
        for (place, source) in state.sources.iter().enumerate() {
            source.iter().for_each(|it| state.plan.add_file(place, it.object.block_count()));
        }
    }

    /// Starts whatever has become due.
    pub(super) fn wake(self: &Arc<Self>, state: &mut PrefetcherState) {
        self.study_if_due(state);
        if !state.plan.is_loading() {
            return;
        }
        if !std::mem::replace(&mut state.running, true) {
            tokio::spawn(self.clone().run());
        }
        if !std::mem::replace(&mut state.shards_sought, true) {
            state.errands += 1;
            tokio::spawn(self.clone().find_shards());
        }
        self.progressed.notify_one();
        state.shard_checks.begin_due(&self.cache, &state.sources, state.plan.allowance_blocks());
    }

    /// Brings what the readers need next from the disk into memory.
    pub(super) fn read_disk_ahead(&self, state: &mut PrefetcherState) {
        while self.cache.local.exists()
            && let Some((place, block)) = state.plan.next_near(self.disk_window_blocks())
            && let Some(source) = &state.sources[place]
            && !state.shard_checks.covers(place)
            && self.cache.read_ahead_from_disk(source, block)
        {
            state.plan.cover_near(place, block);
        }
    }

    pub(super) fn disk_window_blocks(&self) -> usize {
        (self.window_blocks() / 2).min(2 * mirror::blocks_at_once())
    }

    pub(super) async fn save_order(&self) {
        let _saving = self.saving.lock().await;
        let (order, has_turns) = {
            let plan = &mut self.state.lock().plan;
            if !plan.is_loading() || !std::mem::take(&mut plan.trail.is_unsaved) {
                return;
            }
            (plan.order(), plan.trail.has_turns)
        };
        self.cache.loads.history.keep(self.name(), order, has_turns).await;
    }

    async fn find_shards(self: Arc<Self>) {
        let this = &self;
        let find = |place: usize| async move {
            if this.state.lock().sources[place].is_none()
                && let Ok(Some((path, entry))) =
                    this.catalog.resolve(&this.subject.path(place)).await
                && let Ok(source) = this.add(place, &path, &entry)
            {
                this.cache.local.touch(source.object.id, this.load.id);
                this.wake(&mut this.state.lock());
            }
        };
        let places = futures::stream::iter(0..self.subject.places());
        places.for_each_concurrent(SHARD_LOOKUPS_AT_ONCE, find).await;
        self.end_errand(&mut self.state.lock());
    }

    fn end_errand(self: &Arc<Self>, state: &mut PrefetcherState) {
        state.errands -= 1;
        if state.errands == 0 {
            self.wake(state);
        }
    }

    async fn run(self: Arc<Self>) {
        self.cache.loads.running.fetch_add(1, Ordering::Relaxed);
        self.link.stop.run_until_cancelled(self.keep_fetching()).await;
        self.cache.loads.running.fetch_sub(1, Ordering::Relaxed);
        // The order is saved now, since a loader may keep its files mapped until it is killed.
        self.save_order().await;
    }

    async fn keep_fetching(self: &Arc<Self>) {
        loop {
            let slot = self.link.slots.for_prefetch(self.load.id).await;
            match self.next_step() {
                PrefetchStep::Fetch(span) => {
                    let this = self.clone();
                    tokio::spawn(async move {
                        let outcome = span.fetch(&this.cache, slot).await;
                        let mut state = this.state.lock();
                        if outcome.is_err() {
                            this.start_over(&mut state);
                        }
                        this.end_errand(&mut state);
                    });
                }
                PrefetchStep::WaitForMemory => {
                    drop(slot);
                    self.cache.memory.changed().await;
                }
                PrefetchStep::WaitForPause => {
                    drop(slot);
                    let _ = tokio::time::timeout(IDLE_AFTER, self.progressed.notified()).await;
                }
                PrefetchStep::WaitForReaders => {
                    drop(slot);
                    if tokio::time::timeout(LINGER, self.progressed.notified()).await.is_err() {
                        self.state.lock().running = false;
                        return;
                    }
                }
            }
        }
    }

    pub(super) fn window_blocks(&self) -> usize {
        let sharers = self.cache.loads.running.load(Ordering::Relaxed).max(1);
        (self.cache.memory.ahead_capacity_bytes() / BLOCK_BYTES / sharers)
            .min(self.link.window_blocks())
    }

    fn next_step(&self) -> PrefetchStep {
        let mut state = self.state.lock();
        let window_blocks = self.window_blocks();
        let fits =
            self.cache.local.exists() && state.disk_cost <= self.cache.local.capacity_bytes();
        let limits = PrefetchLimits {
            window_blocks,
            whole: fits && !self.load.has_disk_refused(),
            span_blocks: self.link.span_blocks(window_blocks),
            least_span_blocks: self.link.blocks_per_latency(),
            connections: self.link.slots.prefetch_limit(),
            is_idle: state.errands == 0 && !state.study.is_running,
            has_busy_reader: state.plan.cursors().is_any_busy(),
        };
        while let Some(Leg { place, blocks }) = state.plan.next(limits)
            && let Some(source) = &state.sources[place]
        {
            let start = blocks.start;
            match self.cache.claim_ahead(source, blocks) {
                Ahead::Claimed(span) => {
                    state.plan.cover(place, start..start + span.block_count(), true);
                    state.errands += 1;
                    return PrefetchStep::Fetch(span);
                }
                Ahead::NotNeeded(count) => state.plan.cover(place, start..start + count, false),
                Ahead::NoMemory => return PrefetchStep::WaitForMemory,
            }
        }
        if limits.has_busy_reader {
            PrefetchStep::WaitForPause
        } else {
            PrefetchStep::WaitForReaders
        }
    }
}

impl Drop for Prefetcher {
    fn drop(&mut self) {
        self.cache.loads.forget(self.link.id, &self.subject);
    }
}
