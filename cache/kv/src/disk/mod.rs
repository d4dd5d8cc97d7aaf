//! KV on the disk: writing values behind their puts, and reclaiming the log's segments.
//!
//! The [`Writer`] takes what the index has queued and makes commits of it. Room in the log comes
//! from the [`Allocator`], of which there is one at a time: it chooses the devices, and when they
//! have no free segment it reclaims one, by evicting keys and [moving](moving) the rest. A commit
//! is laid out under the allocator, but checksummed and written without it, so each device has several
//! under way. A [`Cleaner`] for each device reclaims ahead of the need, also without it.
//!
//! The lock order is allocator, index, validity bitmap. Start with [`writer`], then [`allocator`].

mod allocator;
mod cleaner;
mod commit;
mod flush;
mod moving;
mod reclaim;
mod records;
mod snapshots;
mod space;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tierio_index::{Flag, IndexGuard, KeyIndex, LossRecord, SharedIndex};
use tierio_io::stash::StashCell;
use tierio_local::wire::devices::Class;
use tierio_policy::Slot;
use tierio_store::extents::{DeviceId, Extent, ExtentStore, SEGMENT_BYTES, device_of};
use tierio_store::mirror::Mirrors;
use tierio_types::counter::Counter;
use tokio::sync::{Notify, watch};

use crate::disk_tier::DiskSetup;
pub use allocator::{Allocator, devices_are_full, wanted_segments};
pub use cleaner::Cleaner;
pub use commit::WriteClass;
pub use flush::only_in_memory;
pub use moving::Move;
pub use reclaim::{ReclaimFor, evict_evictable_in};
pub use space::{LogSpace, commit_bytes};
pub use writer::Writer;

const MAX_RISING: usize = 16384;

pub struct Disk {
    pub store: Arc<ExtentStore>,
    /// The budget that the directory's file draws on, if there is one.
    pub mirrors: Option<Arc<Mirrors>>,
    pub daily_write_bytes: Option<u64>,
    pub written_bytes: Counter,
    pub rewritten_bytes: Counter,
    /// Wakes the writer, since something has been queued.
    pub queued: Notify,
    /// Ends the writer's wait for more values to write together.
    pub hurry: Notify,
    /// Wakes the devices' background work.
    pub upkeep: Notify,
    /// The keys that are to move up to a fast device. This is locked after the index.
    pub rising: Mutex<BTreeSet<Slot>>,
    pub losses: Arc<StashCell<LossRecord>>,
    index: Arc<SharedIndex>,
    space: tokio::sync::Mutex<LogSpace>,
    /// Has a receiver for each flush that is waiting.
    flushes: watch::Sender<()>,
    /// Wakes flushes after each commit.
    settled: Notify,
    last_refusal: Mutex<String>,
    /// How many commits have been laid out and not settled.
    underway: watch::Sender<usize>,
    /// The devices whose cleaners are at work, each with what the latest commit wants room for. It
    /// also fires for each segment that they free.
    cleaning: watch::Sender<BTreeMap<DeviceId, ReclaimFor>>,
}

/// The devices that take new data.
#[derive(Default)]
pub struct Classes {
    pub fast: Vec<DeviceId>,
    pub capacity: Vec<DeviceId>,
    /// The devices that would take new data, but have used up their daily write budget.
    pub resting: Vec<DeviceId>,
}

impl Classes {
    pub fn all(&self) -> Vec<DeviceId> {
        [&self.fast[..], &self.capacity].concat()
    }

    pub fn has_both(&self) -> bool {
        !self.fast.is_empty() && !self.capacity.is_empty()
    }
}

impl Disk {
    pub fn new(
        store: Arc<ExtentStore>,
        mirrors: Option<Arc<Mirrors>>,
        space: LogSpace,
        setup: &DiskSetup,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            mirrors,
            daily_write_bytes: setup.daily_write_bytes,
            written_bytes: Counter::default(),
            rewritten_bytes: Counter::default(),
            queued: Notify::new(),
            hurry: Notify::new(),
            upkeep: Notify::new(),
            rising: Mutex::default(),
            losses: setup.losses.clone(),
            index: setup.index.clone(),
            space: space.into(),
            flushes: watch::Sender::default(),
            settled: Notify::new(),
            last_refusal: Mutex::default(),
            underway: watch::Sender::default(),
            cleaning: watch::Sender::default(),
        })
    }

    pub fn index(&self) -> IndexGuard<'_> {
        self.index.lock()
    }

    pub async fn allocator(&self) -> Allocator<'_> {
        Allocator::new(self, self.space.lock().await)
    }

    /// Stops all change to the log for good, and returns once no commit is under way.
    pub async fn stop(&self) {
        std::mem::forget(self.space.lock().await);
        let _ = self.underway.subscribe().wait_for(|&count| count == 0).await;
    }

    #[cfg(test)]
    pub async fn until_cleaned(self: &Arc<Self>) {
        drop(Cleaner::allocator_with_room(self, ReclaimFor::Values).await);
        let _ = self.cleaning.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    pub fn classes(&self) -> Classes {
        let mut classes = Classes::default();
        for device in self.store.raw_devices() {
            let group = match device.class() {
                _ if !device.is_in_service() => continue,
                _ if device.is_resting(self.daily_write_bytes) => &mut classes.resting,
                Class::Fast => &mut classes.fast,
                Class::Capacity => &mut classes.capacity,
            };
            group.push(device.number);
        }
        classes
    }

    /// The segments of the raw devices that are in service.
    fn device_segments(&self) -> usize {
        let serving = self.store.raw_devices().into_iter().filter(|one| one.is_in_service());
        serving.map(|device| device.segments().len()).sum()
    }

    /// Tells the index what the disk holds now, and returns what values could have of it beside
    /// pins.
    pub fn measure(&self) -> usize {
        let segments = match self.device_segments() {
            0 => space::directory_segments(self),
            on_devices => on_devices,
        };
        let mut index = self.index();
        index.set_disk_capacity(segments.saturating_sub(2) * SEGMENT_BYTES / 4 * 3);
        let pinned_bytes = if index.disk_is_larger() { index.pinned_bytes() } else { 0 };
        (segments * SEGMENT_BYTES - space::reserve_bytes(segments)).saturating_sub(pinned_bytes)
    }

    /// Has the writer try once more what the disk has refused.
    pub fn retry_refused(&self) {
        self.index().queue_refused();
        self.queued.notify_one();
    }

    /// A second read from a capacity device earns a value a place on a fast one.
    pub fn note_read(&self, index: &mut KeyIndex, slot: Slot) {
        let is_low = |extent: &Extent| {
            let device = self.store.device(device_of(extent.segment));
            device.is_some_and(|device| device.class() == Class::Capacity)
        };
        if !index.placements()[slot].extents().iter().any(is_low) {
            return;
        }
        if !index[slot].is(Flag::ReadFromCapacity) {
            return index.set_flag(slot, Flag::ReadFromCapacity, true);
        }
        let mut rising = self.rising.lock();
        if rising.len() < MAX_RISING {
            rising.insert(slot);
            self.upkeep.notify_one();
        }
    }
}
