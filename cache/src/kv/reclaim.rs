//! Choosing a segment to use again, and which of its values to keep.
//!
//! Where the disk is the larger tier, keys are evicted in the policy's order until some segment is
//! nearly empty. Values of an age lie together and mostly go together, so little is left to move.
//! Where memory is the larger, the oldest segment goes, and its values live on in memory.

use std::io;

use super::entry::{Flag, Now, Placement};
use super::policy::Slot;
use super::retention::Need;
use super::segments::shares;
use super::space::commit_bytes;
use super::state::State;
use super::{Disk, KEYS_PER_STEP, Kv};
use crate::extents::{Log, SEGMENT_BYTES, SegmentId};

/// Moving this much costs a quarter more writing than the puts alone.
const CHEAP_MOVE_BYTES: usize = SEGMENT_BYTES / 5;
/// Moving more would gain next to nothing.
const MAX_MOVE_BYTES: usize = SEGMENT_BYTES / 8 * 7;
/// Bounds the time under the lock when every value has been read.
const MAX_SPARED_SEGMENTS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Only a segment that is empty already.
    Tidy,
    Values,
    /// As for values, but hot keys stay.
    Files,
}

enum Choice {
    Segment(SegmentId),
    NotYet,
    None,
}

impl State {
    /// The keys that are in the segment, each with its bytes there.
    pub fn members(&self, segment: SegmentId) -> Vec<(Slot, usize)> {
        let mut slots = self.segments.past_members(segment);
        slots.sort_unstable();
        slots.dedup();
        let share =
            |slot| shares(&self.table[slot]).iter().filter(|s| s.0 == segment).map(|s| s.1).sum();
        slots.into_iter().map(|slot| (slot, share(slot))).filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// Nothing is evicted while a quarter of the segments' room is dead and can be had by moving.
    fn is_crowded(&self) -> bool {
        self.segments.live_bytes > self.segments.len().saturating_sub(1) * SEGMENT_BYTES / 4 * 3
    }

    fn choose(
        &mut self,
        open: Option<SegmentId>,
        movable_bytes: usize,
        purpose: Purpose,
    ) -> Choice {
        let now = Now::read();
        for _ in 0..KEYS_PER_STEP {
            let Some((segment, live_bytes)) = self.segments.emptiest(open) else {
                return Choice::None;
            };
            let can_move = purpose != Purpose::Tidy && commit_bytes(live_bytes) <= movable_bytes;
            let is_worth_it = live_bytes <= CHEAP_MOVE_BYTES || !self.is_crowded();
            if live_bytes == 0 || (can_move && is_worth_it) {
                return Choice::Segment(segment);
            }
            if purpose == Purpose::Tidy {
                return Choice::None;
            }
            let is_expendable = |slot: &Slot, state: &Self| {
                purpose == Purpose::Values || !state.table[*slot].is_hot(now)
            };
            if !self.disk_is_larger() {
                return self.thin_oldest(open, movable_bytes, purpose, now);
            }
            match self.next_victim(None, Need::plain(now)).filter(|slot| is_expendable(slot, self))
            {
                Some(slot) => self.evict(slot),
                None if can_move => return Choice::Segment(segment),
                None => return Choice::None,
            }
        }
        Choice::NotYet
    }

    /// A value that was read since it was written gets one more round on the disk.
    fn thin_oldest(
        &mut self,
        open: Option<SegmentId>,
        movable_bytes: usize,
        purpose: Purpose,
        now: Now,
    ) -> Choice {
        let first_round = self.segments.len().min(MAX_SPARED_SEGMENTS);
        for round in 0..first_round + self.segments.len() {
            let Some(segment) = self.segments.oldest(open) else { break };
            let is_first_round = round < first_round;
            let (kept, others): (Vec<_>, _) =
                self.members(segment).into_iter().partition(|&(slot, _)| {
                    let entry = &self.table[slot];
                    let must_stay = entry.is(Flag::Pinned)
                        || (is_first_round && entry.is_held(now))
                        || (purpose == Purpose::Files && entry.is_hot(now));
                    (must_stay && entry.memory.is_none())
                        || (is_first_round
                            && (entry.is(Flag::ReadSinceWritten) || entry.is(Flag::Pinned)))
                });
            kept.iter().for_each(|&(slot, _)| self.table[slot].set(Flag::ReadSinceWritten, false));
            let kept_bytes = kept.iter().map(|&(_, bytes)| bytes).sum();
            if kept.is_empty() || commit_bytes(kept_bytes) <= movable_bytes.min(SEGMENT_BYTES / 2) {
                others.into_iter().for_each(|(slot, _)| self.drop_from_disk(slot));
                return Choice::Segment(segment);
            }
            self.segments.make_newest(segment);
        }
        Choice::None
    }

    pub fn drop_from_disk(&mut self, slot: Slot) {
        match self.table[slot].memory {
            Some(_) => self.place(slot, Placement::Nowhere),
            None => self.evict(slot),
        }
    }
}

impl Kv {
    /// Returns whether the log has gained room.
    pub(super) async fn reclaim(
        &self,
        disk: &Disk,
        log: &mut Log,
        purpose: Purpose,
    ) -> io::Result<bool> {
        let available_bytes = log.available_bytes();
        let segment = loop {
            let movable_bytes = available_bytes.min(MAX_MOVE_BYTES);
            let choice = self.state.lock().choose(log.open_segment(), movable_bytes, purpose);
            match choice {
                Choice::Segment(segment) => break segment,
                Choice::NotYet => tokio::task::yield_now().await,
                Choice::None => return Ok(false),
            }
        };
        self.move_out(disk, log, segment).await?;
        {
            let mut state = self.state.lock();
            state.release_formers_in(segment);
            state.segments.remove(segment);
        }
        disk.store.ledger.book().erase(segment);
        log.free.push(segment);
        // Or after a crash its old summary would speak of bytes that have been overwritten.
        disk.store.ledger.write().await?;
        Ok(log.available_bytes() > available_bytes)
    }
}
