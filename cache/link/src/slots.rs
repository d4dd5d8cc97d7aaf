//! Shares a mount's connections between demand reads, which a reader waits for, and prefetch.
//!
//! A demand read never waits for prefetch. Prefetch takes the connections that are left.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tierio_io::descriptor_limit;
use tierio_types::load::LoadId;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::concurrency::{Concurrency, USUAL_LIMIT};

/// The most prefetch requests at once, unless the user names another number.
const DEFAULT_CEILING: usize = 256;
/// How many connections prefetch gives up for each request that another reader is waiting on.
const YIELD_FACTOR: usize = 4;
/// The limit on requests of one kind, stalled ones included, as a multiple of `connections`.
const OVERSUBSCRIPTION: usize = 4;

pub struct RequestSlots {
    /// How many uploads run at once. The limits on stalled and demand reads follow it too.
    pub connections: usize,
    /// This is locked after `by_load`.
    concurrency: Mutex<Concurrency>,
    demands: Arc<Semaphore>,
    /// The limit for one load, so that a hung file cannot take every permit.
    demands_per_load: usize,
    by_load: Mutex<HashMap<LoadId, LoadUsage>>,
    freed: Notify,
}

#[derive(Default, PartialEq)]
struct LoadUsage {
    /// Demand requests, including those that still wait for their permit.
    demands: usize,
    prefetches: usize,
    /// Requests that are receiving data. A stalled one uses no bandwidth, and is not counted.
    flowing_prefetches: usize,
    flowing_demands: usize,
}

/// The right to one request.
pub struct RequestSlot {
    slots: Arc<RequestSlots>,
    load: LoadId,
    is_prefetch: bool,
    permit: Option<OwnedSemaphorePermit>,
    silent: bool,
    last_heard: Option<Instant>,
}

impl RequestSlots {
    /// A stalled demand read may hold a block of memory, so at most half of `memory_blocks` are let
    /// in.
    pub fn new(given: Option<usize>, memory_blocks: usize) -> Self {
        // Reads and uploads may each have several times as many, and others need descriptors too.
        let fit = |wanted: usize| wanted.min(descriptor_limit() / 32).max(1);
        let connections = fit(given.unwrap_or(USUAL_LIMIT));
        let demands = (connections * OVERSUBSCRIPTION).max(64).min(memory_blocks / 2);
        let demands = demands.min(descriptor_limit() / 8);
        Self {
            connections,
            concurrency: Concurrency::new(fit(given.unwrap_or(DEFAULT_CEILING))).into(),
            demands: Arc::new(Semaphore::new(demands)),
            demands_per_load: (demands / 4).max(1),
            by_load: Mutex::default(),
            freed: Notify::new(),
        }
    }

    /// How many prefetch requests may run at once just now.
    pub fn prefetch_limit(&self) -> usize {
        self.concurrency.lock().limit()
    }

    /// The origin's time to the first byte of a read.
    pub fn latency(&self) -> Duration {
        self.concurrency.lock().least_latency()
    }

    pub async fn for_demand(self: &Arc<Self>, load: LoadId) -> RequestSlot {
        let mut slot = self.wait_for(|| self.try_for_demand(load)).await;
        slot.resume().await;
        slot
    }

    pub async fn for_prefetch(self: &Arc<Self>, load: LoadId) -> RequestSlot {
        self.wait_for(|| self.try_for_prefetch(load)).await
    }

    async fn wait_for(&self, attempt: impl Fn() -> Option<RequestSlot>) -> RequestSlot {
        loop {
            let freed = self.freed.notified();
            if let Some(slot) = attempt() {
                return slot;
            }
            freed.await;
        }
    }

    fn try_for_demand(self: &Arc<Self>, load: LoadId) -> Option<RequestSlot> {
        let mut by_load = self.by_load.lock();
        let using = by_load.entry(load).or_default();
        if using.demands >= self.demands_per_load {
            return None;
        }
        using.demands += 1;
        using.flowing_demands += 1;
        Some(RequestSlot::new(self.clone(), load, false))
    }

    fn try_for_prefetch(self: &Arc<Self>, load: LoadId) -> Option<RequestSlot> {
        let mut by_load = self.by_load.lock();
        let (mut all, mut active, mut yielded) = (0, 0, 0);
        for (id, using) in by_load.iter() {
            all += using.prefetches;
            active += using.flowing_prefetches;
            yielded += using.flowing_demands * if *id == load { 1 } else { YIELD_FACTOR };
        }
        // A quarter stays, so that a stream of small reads cannot starve a load.
        let mut concurrency = self.concurrency.lock();
        let limit = concurrency.limit();
        let share = limit.saturating_sub(yielded).max(limit.div_ceil(4));
        let own = by_load.get(&load).map_or(0, |using| using.prefetches);
        if active >= share || own >= limit || all >= limit.max(self.connections) * OVERSUBSCRIPTION
        {
            concurrency.note_limited(active);
            return None;
        }
        let using = by_load.entry(load).or_default();
        using.prefetches += 1;
        using.flowing_prefetches += 1;
        Some(RequestSlot::new(self.clone(), load, true))
    }
}

impl RequestSlot {
    fn new(slots: Arc<RequestSlots>, load: LoadId, is_prefetch: bool) -> Self {
        Self { slots, load, is_prefetch, permit: None, silent: false, last_heard: None }
    }

    pub fn is_prefetch(&self) -> bool {
        self.is_prefetch
    }

    /// The origin has begun to answer a request for `bytes`, so long after it was made.
    pub fn note_answer(&mut self, latency: Duration, bytes: u64) {
        self.slots.concurrency.lock().note_answer(latency, bytes);
        self.last_heard = Some(Instant::now());
    }

    pub fn note_bytes(&mut self, bytes: usize) {
        self.set_silent(false);
        let now = Instant::now();
        let took = self.last_heard.replace(now).map_or(Duration::ZERO, |last| now - last);
        // Waiters try again in each round, which is how it learns whether the limit binds.
        if self.slots.concurrency.lock().note_bytes(bytes, took, now) {
            self.slots.freed.notify_waiters();
        }
    }

    /// For a request that was throttled or has stalled.
    pub fn note_outage(&self) {
        self.slots.concurrency.lock().note_failure(Instant::now());
    }

    /// Gives up the permit between attempts, so that other files get a turn while this one fails.
    pub fn stand_aside(&mut self) {
        self.permit = None;
    }

    pub async fn resume(&mut self) {
        if !self.is_prefetch {
            self.permit = self.slots.demands.clone().acquire_owned().await.ok();
        }
    }

    /// Marks the request as stalled or not. A stalled one does not count against others' prefetch.
    pub fn set_silent(&mut self, silent: bool) {
        if self.silent == silent {
            return;
        }
        self.silent = silent;
        self.update(|using| {
            let flowing = self.flowing_in(using);
            *flowing = if silent { *flowing - 1 } else { *flowing + 1 };
        });
    }

    fn flowing_in<'a>(&self, using: &'a mut LoadUsage) -> &'a mut usize {
        if self.is_prefetch() { &mut using.flowing_prefetches } else { &mut using.flowing_demands }
    }

    fn update(&self, change: impl FnOnce(&mut LoadUsage)) {
        let mut by_load = self.slots.by_load.lock();
        let using = by_load.entry(self.load).or_default();
        change(using);
        if *using == LoadUsage::default() {
            by_load.remove(&self.load);
        }
        self.slots.freed.notify_waiters();
    }
}

impl Drop for RequestSlot {
    fn drop(&mut self) {
        self.update(|using| {
            *self.flowing_in(using) -= usize::from(!self.silent);
            *(if self.is_prefetch { &mut using.prefetches } else { &mut using.demands }) -= 1;
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(slots: &Arc<RequestSlots>, load: u64) -> Vec<RequestSlot> {
        std::iter::from_fn(|| slots.try_for_prefetch(LoadId(load))).collect()
    }

    #[tokio::test]
    async fn prefetch_yields_to_other_readers_but_never_stops() {
        let slots = Arc::new(RequestSlots::new(Some(16), 1024));
        assert_eq!(take_all(&slots, 1).len(), 16);
        let mut demands = vec![slots.for_demand(LoadId(2)).await];
        assert_eq!(take_all(&slots, 1).len(), 12);
        assert_eq!(take_all(&slots, 2).len(), 15);
        for _ in 0..10 {
            demands.push(slots.for_demand(LoadId(2)).await);
        }
        assert_eq!(take_all(&slots, 1).len(), 4);
    }

    #[tokio::test]
    async fn one_file_cannot_take_every_demand() {
        let slots = Arc::new(RequestSlots::new(Some(16), 32));
        let mut hung: Vec<_> = std::iter::from_fn(|| slots.try_for_demand(LoadId(1))).collect();
        for slot in &mut hung {
            slot.resume().await;
        }
        assert_eq!(slots.demands.available_permits(), 12);
        hung.iter_mut().for_each(RequestSlot::stand_aside);
        assert_eq!(slots.demands.available_permits(), 16);
    }

    #[test]
    fn a_stalled_load_leaves_the_link_to_others() {
        let slots = Arc::new(RequestSlots::new(Some(16), 1024));
        let mut stalled = take_all(&slots, 1);
        assert!(take_all(&slots, 2).is_empty());
        stalled.iter_mut().for_each(|slot| slot.set_silent(true));
        assert!(take_all(&slots, 1).is_empty());
        assert_eq!(take_all(&slots, 2).len(), 16);
        drop(stalled);
        assert!(slots.by_load.lock().is_empty());
    }
}
