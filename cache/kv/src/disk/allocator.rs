//! Which devices a commit goes to, and making room there.

use std::io;

use tierio_io::shared_lock::{LockName, TimedHold};
use tierio_store::extents::{DIRECTORY, DeviceId, Log, MIN_STRIPED_BYTES, SEGMENT_BYTES};
use tokio::sync::MutexGuard;

use super::cleaner::has_cleaner;
use super::{Disk, LogSpace, ReclaimFor, WriteClass, commit_bytes};

/// The sole right to lay commits out in the log, and to reclaim its segments.
pub struct Allocator<'a> {
    pub(super) disk: &'a Disk,
    pub(super) space: MutexGuard<'a, LogSpace>,
    _held: TimedHold,
}

pub fn devices_are_full() -> io::Error {
    let cause = "the devices have no room for them; add one, or unpin something";
    io::Error::new(io::ErrorKind::StorageFull, cause)
}

/// Free segments for the commit wherever its stripes fall, and one to move survivors into. Where
/// the devices can spare more, each has some, so that all of them stay busy.
pub fn wanted_segments(log: &Log, group: &[DeviceId], bytes: usize) -> usize {
    let stripes = if bytes >= MIN_STRIPED_BYTES { group.len() } else { 1 };
    let (needed, all) = (bytes.div_ceil(SEGMENT_BYTES) + stripes, log.all_segments(group));
    needed.max((all / 16).min(3 * group.len())).min(all / 2)
}

fn can_hold(log: &Log, group: &[DeviceId], bytes: usize) -> bool {
    bytes <= log.all_segments(group).saturating_sub(2) * SEGMENT_BYTES
}

impl<'a> Allocator<'a> {
    pub(super) fn new(disk: &'a Disk, space: MutexGuard<'a, LogSpace>) -> Self {
        Self { disk, space, _held: TimedHold::from_now(LockName::Log) }
    }

    pub fn log(&mut self) -> &mut Log {
        &mut self.space.log
    }

    /// Chooses the devices for new data, and makes room there. It goes to fast devices while they
    /// have room, and never waits for them to get some. The directory's file takes values only
    /// while no device can.
    pub async fn allot(
        &mut self,
        value_bytes: usize,
        class: WriteClass,
        purpose: ReclaimFor,
    ) -> io::Result<Vec<DeviceId>> {
        let (disk, log) = (self.disk, &self.space.log);
        let (classes, bytes) = (disk.classes(), commit_bytes(value_bytes));
        let group = if classes.has_both() {
            disk.upkeep.notify_one();
            let fast = &classes.fast;
            let has_room = log.free_segments(fast) >= wanted_segments(log, fast, bytes)
                && log.available_bytes(fast, class.stream()) >= bytes + SEGMENT_BYTES;
            match (has_room, can_hold(log, &classes.capacity, bytes)) {
                (true, _) => classes.fast,
                (false, true) => classes.capacity,
                (false, false) => classes.all(),
            }
        } else if !classes.all().is_empty() {
            classes.all()
        } else if !classes.resting.is_empty() {
            let cause = "the devices have had their writes for today; raise --device-daily-writes";
            return Err(io::Error::other(cause));
        } else if disk.mirrors.is_some() && class == WriteClass::Values {
            vec![DIRECTORY]
        } else {
            return Err(io::Error::other("no device is up; see `tierio device ls`"));
        };
        self.make_room_in(&group, value_bytes, class, purpose).await.map(|()| group)
    }

    pub async fn make_room_in(
        &mut self,
        group: &[DeviceId],
        value_bytes: usize,
        class: WriteClass,
        purpose: ReclaimFor,
    ) -> io::Result<()> {
        let (disk, bytes) = (self.disk, commit_bytes(value_bytes));
        if group == [DIRECTORY] {
            disk.store.health.require_writes()?;
            return self.make_directory_room(bytes, purpose).await;
        }
        if !can_hold(self.log(), group, bytes) {
            return Err(devices_are_full());
        }
        // Each device keeps a free segment to move values into. Without one it could only evict.
        for device in group.chunks(1).filter(|_| group.len() > 1 && purpose != ReclaimFor::Tidy) {
            while self.log().free_segments(device) < 2
                && !has_cleaner(&self.space, device[0])
                && self.reclaim(device, ReclaimFor::Pack).await?
            {}
        }
        let fits = |log: &Log| log.available_bytes(group, class.stream()) >= bytes + SEGMENT_BYTES;
        let has_spare = |log: &Log| log.free_segments(group) >= wanted_segments(log, group, bytes);
        let mut may_seal = purpose == ReclaimFor::Values;
        while !has_spare(self.log()) || !fits(self.log()) {
            let underway = *disk.underway.borrow();
            if self.reclaim(group, purpose).await? {
                continue;
            } else if fits(self.log()) {
                break;
            } else if underway > 0 {
                // No other commit can begin, since that takes the allocator.
                let _ = disk.underway.subscribe().wait_for(|&count| count < underway).await;
            } else if std::mem::take(&mut may_seal) {
                self.log().seal(group);
            } else {
                return Err(devices_are_full());
            }
        }
        Ok(())
    }
}
