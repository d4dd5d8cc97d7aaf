//! Moving data between devices: down from the fast ones as it cools, and up when it is read again.

use std::io;

use tierio_index::{Flag, KeyIndex};
use tierio_policy::Slot;
use tierio_store::extents::{DIRECTORY, Extent, SEGMENT_BYTES, SegmentId, device_of};
use tierio_store::placements::ReclaimScope;

use crate::disk::{
    Classes, Disk, Move, ReclaimFor, WriteClass, commit_bytes, evict_evictable_in, wanted_segments,
};

/// This share of the fast devices is kept free, for bursts.
const SPARE_SHARE: usize = 8;

/// One round of moves, among the devices that take new data at its start.
pub struct Tiering<'a> {
    pub disk: &'a Disk,
    pub classes: &'a Classes,
}

impl Tiering<'_> {
    fn plan_out_of(&self, segment: SegmentId, is_wanted: impl Fn(&KeyIndex, Slot) -> bool) -> Move {
        let index = self.disk.index();
        Move::out_of(&index, segment, |slot| is_wanted(&index, slot))
    }

    /// Empties the oldest fast segment if too few are free. What has been read since it was written
    /// gets another round there. Returns whether there may be more to do.
    pub async fn demote(&self) -> io::Result<bool> {
        let Self { disk, classes } = *self;
        let Classes { fast, capacity, .. } = classes;
        let segment = {
            let mut allocator = disk.allocator().await;
            let log = allocator.log();
            let wanted = wanted_segments(log, fast, commit_bytes(SEGMENT_BYTES)) + 1;
            if log.free_segments(fast) >= wanted.max(log.all_segments(fast) / SPARE_SHARE) {
                return Ok(false);
            }
            if allocator.reclaim(fast, ReclaimFor::Tidy).await? {
                return Ok(true);
            }
            let scope =
                ReclaimScope { devices: fast.clone(), open: allocator.log().open_segments(fast) };
            let mut index = disk.index();
            let Some(segment) = index.placements().segments().oldest(&scope) else {
                return Ok(false);
            };
            evict_evictable_in(&mut index, segment);
            segment
        };
        let is_hot = |index: &KeyIndex, slot: Slot| index[slot].is(Flag::ReadSinceWritten);
        let hot = self.plan_out_of(segment, is_hot);
        let cold = self.plan_out_of(segment, |index, slot| !is_hot(index, slot));
        {
            let mut index = disk.index();
            if !index.placements().segments().has(segment) {
                return Ok(true);
            }
            index.placements_mut().segments_mut().make_newest(segment);
            let members = index.placements().members(segment);
            members
                .iter()
                .for_each(|&(slot, _)| index.set_flag(slot, Flag::ReadSinceWritten, false));
        }
        if hot.bytes > SEGMENT_BYTES / 2 {
            return Ok(true);
        }
        let moved_bytes =
            cold.relocate(disk, capacity, WriteClass::Migrants, ReclaimFor::Values).await?;
        if hot.relocate(disk, fast, WriteClass::Survivors, ReclaimFor::Tidy).await.is_err() {
            let rest = self.plan_out_of(segment, |_, _| true);
            rest.relocate(disk, capacity, WriteClass::Migrants, ReclaimFor::Values).await?;
        }
        Ok(moved_bytes > 0 || disk.index().placements().segments().is_empty(segment))
    }

    /// Returns whether there may be more to do.
    pub async fn promote(&self) -> io::Result<bool> {
        let Self { disk, classes } = *self;
        let is_low = |extent: &Extent| classes.capacity.contains(&device_of(extent.segment));
        let plan = {
            let index = &mut *disk.index();
            let (mut rising, mut slots, mut bytes) = (disk.rising.lock(), Vec::new(), 0);
            while let Some(slot) = rising.first().copied().filter(|_| bytes < SEGMENT_BYTES / 2) {
                let low = index.placements()[slot].extents().into_iter().filter(is_low);
                let low_bytes: usize = low.map(|extent| extent.len as usize).sum();
                if low_bytes > 0 && index[slot].is(Flag::ReadFromCapacity) {
                    index.set_flag(slot, Flag::ReadSinceWritten, true);
                    slots.push(slot);
                    bytes += low_bytes;
                }
                // A large value moves in several rounds.
                if bytes < SEGMENT_BYTES {
                    rising.remove(&slot);
                    index.set_flag(slot, Flag::ReadFromCapacity, false);
                }
            }
            Move::plan(index, slots, is_low)
        };
        Ok(plan.relocate(disk, &classes.fast, WriteClass::Migrants, ReclaimFor::Tidy).await? > 0)
    }

    /// Moves a segment of the directory's file to the devices if they have room, and gives back
    /// what is free of it. Returns whether there may be more to do.
    pub async fn leave_directory(&self) -> io::Result<bool> {
        let Self { disk, classes } = *self;
        if !disk.allocator().await.shrink_directory().await? {
            return Ok(false);
        }
        let newest = disk.index().placements().segments().newest_first(DIRECTORY).first().copied();
        let Some(segment) = newest else { return Ok(false) };
        let plan = self.plan_out_of(segment, |_, _| true);
        Ok(plan.relocate(disk, &classes.all(), WriteClass::Migrants, ReclaimFor::Pack).await? > 0)
    }
}
