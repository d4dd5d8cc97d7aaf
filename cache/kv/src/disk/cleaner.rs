//! Reclaiming a device's segments ahead of the writer.
//!
//! Reclaiming reads, writes and syncs. Under the allocator that would hold up every device for each
//! one's sake, so a device has a *cleaner* of its own, which takes the allocator only to choose a
//! segment and to lay out its survivors. It runs while data is being written and the device has few
//! free segments. The directory's file counts as a device here. A small one cannot spare those, and
//! is reclaimed under the allocator.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use tierio_store::extents::{DIRECTORY, Device, DeviceId, SEGMENT_BYTES, SegmentId, Stream};
use tierio_store::health::is_full;
use tokio::sync::watch;

use super::reclaim::erase_if_empty;
use super::space::directory_segments;
use super::{
    Allocator, Disk, LogSpace, Move, ReclaimFor, WriteClass, commit_bytes, wanted_segments,
};

/// A cleaner keeps this part of its device free, besides what the allocator insists on.
const SPARE_SHARE: usize = 64;
const MAX_SPARE_SEGMENTS: usize = 16;
const ALLOCATORS_SEGMENTS: usize = 3;

fn spare_segments(space: &LogSpace, device: DeviceId) -> usize {
    let all = if device == DIRECTORY { space.held() } else { space.log.all_segments(&[device]) };
    MAX_SPARE_SEGMENTS.min(all / SPARE_SHARE)
}

pub fn has_cleaner(space: &LogSpace, device: DeviceId) -> bool {
    spare_segments(space, device) > 0
}

fn is_due(Allocator { disk, space, .. }: &Allocator<'_>, device: DeviceId) -> bool {
    has_cleaner(space, device)
        && space.log.free_segments(&[device]) < ALLOCATORS_SEGMENTS + spare_segments(space, device)
        // The directory's file grows instead, for as long as the budget lets it.
        && (device != DIRECTORY || space.held() >= directory_segments(disk))
}

/// The devices that evict for room. Fast ones move their values down instead, if there are others.
fn evicting_group(disk: &Disk) -> Vec<DeviceId> {
    match disk.classes() {
        _ if !disk.store.has_raw_devices() => vec![DIRECTORY],
        classes if classes.has_both() => classes.capacity,
        classes => classes.all(),
    }
}

/// Tells whether a search for room that has failed is worth repeating. A cleaner may hold the very
/// segment that would make room, or spoil a move by moving another extent of the same value.
pub struct CleanerWatch(Option<watch::Receiver<BTreeMap<DeviceId, ReclaimFor>>>);

impl CleanerWatch {
    /// To be made before the search. No cleaner starts while the allocator is held.
    pub fn new(allocator: &Allocator<'_>) -> Self {
        let cleaning = Some(allocator.disk.cleaning.subscribe());
        Self(cleaning.filter(|cleaning| !cleaning.borrow().is_empty()))
    }

    pub fn may_mend<T>(&self, made: &io::Result<T>) -> bool {
        self.0.is_some() && made.as_ref().is_err_and(is_full)
    }

    /// Gives the allocator back once a cleaner has freed a segment or ended.
    pub async fn wait(self, allocator: Allocator<'_>) -> Allocator<'_> {
        let disk = allocator.disk;
        drop(allocator);
        if let Some(mut cleaning) = self.0 {
            let _ = cleaning.changed().await;
        }
        disk.allocator().await
    }
}

pub struct Cleaner {
    disk: Arc<Disk>,
    device: Arc<Device>,
}

impl Cleaner {
    /// Gives the allocator for new data, once the devices have room or no cleaner can make any.
    pub async fn allocator_with_room(disk: &Arc<Disk>, purpose: ReclaimFor) -> Allocator<'_> {
        let (mut allocator, mut cleaning) = (disk.allocator().await, disk.cleaning.subscribe());
        for number in evicting_group(disk) {
            if let Some(device) = disk.store.device(number).filter(|_| is_due(&allocator, number))
                && disk.cleaning.send_if_modified(|busy| busy.insert(number, purpose).is_none())
            {
                tokio::spawn(Self { disk: disk.clone(), device }.run());
            }
        }
        loop {
            let (log, bytes) = (allocator.log(), commit_bytes(SEGMENT_BYTES));
            let has_room = |group: &Vec<DeviceId>| {
                log.available_bytes(group, Stream::Values) >= bytes + SEGMENT_BYTES
                    && log.free_segments(group) >= wanted_segments(log, group, bytes)
            };
            let groups = [disk.classes().fast, evicting_group(disk)];
            if cleaning.borrow_and_update().is_empty() || groups.iter().any(has_room) {
                return allocator;
            }
            drop(allocator);
            let _ = cleaning.changed().await;
            allocator = disk.allocator().await;
        }
    }

    async fn run(self) {
        // What fails here has been counted, and the allocator then tries by itself.
        while self.clean_one().await.unwrap_or(false) {
            self.disk.cleaning.send_modify(|_| ());
        }
        self.disk.cleaning.send_modify(|busy| _ = busy.remove(&self.device.number));
    }

    /// Returns whether a segment has been freed.
    async fn clean_one(&self) -> io::Result<bool> {
        let (disk, number) = (&*self.disk, self.device.number);
        // The device's turn keeps an outage or a drain from rebuilding its free list meanwhile.
        let Ok(_turn) = self.device.turn.try_lock() else { return Ok(false) };
        let (mut allocator, group) = (disk.allocator().await, evicting_group(disk));
        if !group.contains(&number) || !is_due(&allocator, number) {
            return Ok(false);
        }
        let purpose = disk.cleaning.borrow()[&number];
        let chosen = allocator.choose_segment(&[number], &group, purpose).await?;
        // Moving more than this would gain too little to ever catch up.
        let Some((segment, plan)) = chosen.filter(|(_, plan)| plan.bytes < SEGMENT_BYTES / 8 * 7)
        else {
            return Ok(false);
        };
        disk.index().placements_mut().segments_mut().hold(segment);
        drop(allocator);
        let moved = self.move_survivors(plan).await;
        if !self.erase(segment, moved)? {
            return Ok(false);
        }
        // As in `Allocator::reclaim`, the erasure is written before the segment is reused.
        let written = disk.store.ledger.write().await;
        disk.allocator().await.log().free(segment);
        written.map(|()| true)
    }

    async fn move_survivors(&self, mut plan: Move) -> io::Result<()> {
        let disk = &*self.disk;
        plan.read(disk).await?;
        if plan.is_empty() {
            return Ok(());
        }
        let (mut allocator, group) = (disk.allocator().await, evicting_group(disk));
        let (log, needed_bytes) = (allocator.log(), commit_bytes(plan.bytes));
        let has_room =
            |devices: &&[DeviceId]| log.available_bytes(devices, Stream::Survivors) >= needed_bytes;
        // Survivors stay on their device if they can, so that only that has to be synced.
        let own = group.chunks(1).filter(|one| *one == [self.device.number]);
        let Some(devices) = own.chain([&group[..]]).find(has_room) else { return Ok(()) };
        let underway = plan.lay_out(&mut allocator, devices, WriteClass::Survivors);
        drop(allocator);
        plan.finish(disk, WriteClass::Survivors, underway).await.map(drop)
    }

    fn erase(&self, segment: SegmentId, moved: io::Result<()>) -> io::Result<bool> {
        let mut index = self.disk.index();
        index.placements_mut().segments_mut().release(segment);
        moved.and_then(|()| erase_if_empty(&self.disk, &mut index, segment))
    }
}
