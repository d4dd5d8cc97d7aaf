//! Choosing a segment to use again, and which of its values to keep.
//!
//! Where the disk is the larger tier, keys are evicted in the policy's order until some segment is
//! nearly empty. Values of an age lie together and mostly go together, so little is left to move.
//! Where memory is the larger, the oldest segment goes, and its values live on in memory. On
//! devices, keys are only [made evictable](KeyIndex::make_evictable) until then, and files go first
//! while they have more of the room.

use std::io;

use tierio_index::{Flag, KEYS_PER_STEP, KeyIndex, Need, Now};
use tierio_policy::Slot;
use tierio_store::extents::{DIRECTORY, DeviceId, SEGMENT_BYTES, SegmentId, Stream, device_of};
use tierio_store::placements::{ReclaimScope, Segments};
use tierio_types::load::LoadId;

use super::{Allocator, Disk, Move, WriteClass, commit_bytes};

/// Moving this much costs a quarter more writing than the puts alone.
const CHEAP_MOVE_BYTES: usize = SEGMENT_BYTES / 5;
/// On devices, a segment that moves less than this leaves the difference as credit for later ones.
/// Values then stay longer, for the same bound on writing.
const USUAL_MOVE_BYTES: usize = SEGMENT_BYTES / 16 * 3;
const MAX_MOVE_CREDIT_BYTES: usize = 4 * SEGMENT_BYTES;
/// Moving more would gain next to nothing.
const MAX_MOVE_BYTES: usize = SEGMENT_BYTES / 8 * 7;
/// Bounds the time under the lock when every value has been read.
const MAX_SPARED_SEGMENTS: usize = 64;

/// What the room is for, which decides what may give way to it.
#[derive(Clone, Copy, PartialEq)]
pub enum ReclaimFor {
    /// Only a segment that is empty already is taken.
    Tidy,
    /// Values may move, but none is evicted.
    Pack,
    Values,
    /// Mirrors may evict keys too, but not hot ones.
    Files,
    /// Room for a load's blocks on devices, which likewise may not evict hot keys.
    Blocks(LoadId),
}

impl ReclaimFor {
    fn spares_hot_keys(self) -> bool {
        matches!(self, Self::Files | Self::Blocks(_))
    }
}

enum Choice {
    Segment(SegmentId),
    NotYet,
    None,
}

/// One search for the segment to reclaim, under the index's lock.
struct SegmentSearch<'a> {
    index: &'a mut KeyIndex,
    scope: &'a ReclaimScope,
    purpose: ReclaimFor,
    /// The room that the log has for survivors.
    movable_bytes: usize,
    move_credit_bytes: &'a mut usize,
    /// Most keys are on other devices, where evicting them would gain nothing.
    is_left_behind: bool,
    now: Now,
}

impl SegmentSearch<'_> {
    fn segments(&self) -> &Segments {
        self.index.placements().segments()
    }

    /// Nothing is evicted while a quarter of the segments' room is dead and can be had by moving.
    fn is_crowded(&self) -> bool {
        let ReclaimScope { devices, open } = self.scope;
        let unfinished = open.len().max(1) + self.segments().holds(devices);
        let segments = self.segments().len(devices).saturating_sub(unfinished);
        self.segments().live_bytes(devices) > segments * SEGMENT_BYTES / 4 * 3
    }

    /// Makes the policy's next victim evictable if it is in `segment`, since moving it would be
    /// wasted work. Returns whether it was there.
    fn give_up_next_if_in(&mut self, segment: SegmentId) -> bool {
        let victim = self.index.next_disk_victim(Need::plain(self.now));
        let is_in =
            |&slot: &Slot| self.index.placements().segments_of(slot).any(|one| one == segment);
        victim.filter(is_in).map(|slot| self.index.make_evictable(slot)).is_some()
    }

    fn choose(&mut self) -> Choice {
        let Self { scope, purpose, movable_bytes, now, .. } = *self;
        let load = if let ReclaimFor::Blocks(load) = purpose { Some(load) } else { None };
        let on_devices = scope.devices != [DIRECTORY];
        let has_files = |this: &Self| this.index.blocks().bytes() > 0 && on_devices;
        for _ in 0..KEYS_PER_STEP {
            let Some((segment, live_bytes)) = self.segments().emptiest(scope) else {
                return Choice::None;
            };
            let is_crowded = self.is_crowded();
            match purpose {
                _ if self.segments().is_empty(segment) => return Choice::Segment(segment),
                ReclaimFor::Tidy => return Choice::None,
                _ => {}
            }
            let can_move = live_bytes == 0 || commit_bytes(live_bytes) <= movable_bytes;
            let is_evicting = is_crowded && on_devices && purpose == ReclaimFor::Values;
            let credit_bytes = if is_evicting { *self.move_credit_bytes } else { 0 };
            let cheap_bytes = CHEAP_MOVE_BYTES + credit_bytes.min(CHEAP_MOVE_BYTES);
            if can_move && (live_bytes <= cheap_bytes || !is_crowded) {
                if is_evicting && live_bytes > 0 && self.give_up_next_if_in(segment) {
                    continue;
                }
                if is_evicting {
                    let left_bytes = (credit_bytes + USUAL_MOVE_BYTES).saturating_sub(live_bytes);
                    *self.move_credit_bytes = left_bytes.min(MAX_MOVE_CREDIT_BYTES);
                }
                return Choice::Segment(segment);
            }
            let last_resort = if can_move { Choice::Segment(segment) } else { Choice::None };
            if purpose == ReclaimFor::Pack {
                return Choice::None;
            }
            if has_files(self) && self.index.blocks().bytes() > self.index.value_bytes() {
                match self.index.evict_file(load) {
                    true => return Choice::NotYet,
                    false if load.is_some() => return last_resort,
                    false => {}
                }
            }
            if !self.index.disk_is_larger() || self.is_left_behind {
                return match self.thin_oldest() {
                    Choice::None if has_files(self) && self.index.evict_file(load) => {
                        Choice::NotYet
                    }
                    other => other,
                };
            }
            let victim = self.index.next_disk_victim(Need::plain(now));
            match victim
                .filter(|&slot| !(purpose.spares_hot_keys() && self.index[slot].is_hot(now)))
            {
                Some(slot) => self.index.make_evictable(slot),
                None if has_files(self) && self.index.evict_file(load) => return Choice::NotYet,
                None => return last_resort,
            }
        }
        Choice::NotYet
    }

    /// Picks the oldest segment that can be freed, and drops most of its values from the disk. A
    /// value that was read since it was written gets one more round.
    fn thin_oldest(&mut self) -> Choice {
        let Self { scope, purpose, movable_bytes, now, .. } = *self;
        let segments = self.segments().len(&scope.devices);
        let first_round = segments.min(MAX_SPARED_SEGMENTS);
        for round in 0..first_round + segments {
            let Some(segment) = self.segments().oldest(scope) else { break };
            let is_first_round = round < first_round;
            let (kept, others): (Vec<_>, _) =
                self.index.placements().members(segment).into_iter().partition(|&(slot, _)| {
                    let entry = &self.index[slot];
                    let must_stay = entry.is(Flag::Pinned)
                        || entry.is_block()
                        || (is_first_round && entry.is_held(now))
                        || (purpose.spares_hot_keys() && entry.is_hot(now));
                    (must_stay && !entry.is_in_memory())
                        || (is_first_round
                            && (entry.is(Flag::ReadSinceWritten) || entry.is(Flag::Pinned)))
                });
            kept.iter()
                .for_each(|&(slot, _)| self.index.set_flag(slot, Flag::ReadSinceWritten, false));
            let kept_bytes = kept.iter().map(|&(_, bytes)| bytes).sum();
            if kept.is_empty() || commit_bytes(kept_bytes) <= movable_bytes.min(SEGMENT_BYTES / 2) {
                others.into_iter().for_each(|(slot, _)| self.index.drop_from_disk(slot));
                return Choice::Segment(segment);
            }
            self.index.placements_mut().segments_mut().make_newest(segment);
        }
        Choice::None
    }
}

pub fn evict_evictable_in(index: &mut KeyIndex, segment: SegmentId) {
    if index.has_evictable_keys() {
        for (slot, _) in index.placements().members(segment) {
            if index.is_evictable(slot) {
                index.evict(slot);
            }
        }
    }
}

/// The segments of a device that is away pass for empty once its keys are offline.
fn require_up(disk: &Disk, devices: &[DeviceId]) -> io::Result<()> {
    match devices.iter().all(|&one| disk.store.is_up(one)) {
        true => Ok(()),
        false => Err(io::Error::other("a device has been set aside")),
    }
}

/// Forgets a segment whose survivors have moved. Returns `false` if something is still in it.
pub(super) fn erase_if_empty(
    disk: &Disk,
    index: &mut KeyIndex,
    segment: SegmentId,
) -> io::Result<bool> {
    require_up(disk, &[device_of(segment)])?;
    index.placements_mut().release_formers_in(segment);
    let is_empty = index.placements().segments().is_empty(segment);
    if is_empty {
        index.placements_mut().erase(segment);
    }
    Ok(is_empty)
}

impl Allocator<'_> {
    /// Chooses a segment on one of the devices `among`, evicts what need not stay, and plans to move
    /// the rest within `group`.
    pub(super) async fn choose_segment(
        &mut self,
        among: &[DeviceId],
        group: &[DeviceId],
        purpose: ReclaimFor,
    ) -> io::Result<Option<(SegmentId, Move)>> {
        let disk = self.disk;
        disk.store.health.require_not_hung()?;
        let available_bytes = self.log().available_bytes(group, Stream::Survivors);
        let is_left_behind = group == [DIRECTORY] && disk.device_segments() > 0;
        let scope = ReclaimScope { devices: among.into(), open: self.log().open_segments(among) };
        loop {
            {
                let mut index = disk.index();
                require_up(disk, group)?;
                let mut search = SegmentSearch {
                    index: &mut index,
                    scope: &scope,
                    purpose,
                    movable_bytes: available_bytes.min(MAX_MOVE_BYTES),
                    move_credit_bytes: &mut self.space.move_credit_bytes,
                    is_left_behind,
                    now: Now::read(),
                };
                match search.choose() {
                    Choice::Segment(segment) => {
                        evict_evictable_in(&mut index, segment);
                        return Ok(Some((segment, Move::out_of(&index, segment, |_| true))));
                    }
                    Choice::NotYet => {}
                    Choice::None => return Ok(None),
                }
            }
            tokio::task::yield_now().await;
        }
    }

    /// Reclaims a segment while every other commit waits, which a [`Cleaner`](super::Cleaner) tries
    /// to spare them. Returns whether the log has gained room on these devices.
    pub async fn reclaim(&mut self, group: &[DeviceId], purpose: ReclaimFor) -> io::Result<bool> {
        let (disk, available_bytes) =
            (self.disk, self.log().available_bytes(group, Stream::Survivors));
        let Some((segment, mut plan)) = self.choose_segment(group, group, purpose).await? else {
            return Ok(false);
        };
        plan.read(disk).await?;
        if !plan.is_empty() {
            let underway = plan.lay_out(self, group, WriteClass::Survivors);
            plan.finish(disk, WriteClass::Survivors, underway).await?;
        }
        if !erase_if_empty(disk, &mut disk.index(), segment)? {
            return Ok(false);
        }
        self.log().free(segment);
        // The erasure is written before the segment is reused, or after a crash its old summary
        // would describe bytes that have been overwritten.
        disk.store.ledger.write().await?;
        Ok(self.log().available_bytes(group, Stream::Survivors) > available_bytes)
    }
}
