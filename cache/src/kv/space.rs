//! The segments that KV has of the disk budget: getting more, and giving some back to files.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tierio_transports::arena::PAGE_BYTES;
use tierio_transports::to_usize;

use super::reclaim::Purpose;
use super::writer::no_room;
use super::{Disk, Kv};
use crate::extents::{Log, SEGMENT_BYTES, SEGMENT_COST, SegmentId};
use crate::mirror::{Borrower, Claim};

/// With fewer segments than this, none is kept free for moving values into.
const MIN_SEGMENTS_FOR_RESERVE: usize = 4;
/// Each block of a file asks, and the answer seldom changes.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Whoever holds it may write to the store.
pub struct Space {
    pub log: Log,
    /// Every segment below `end` is KV's, but for the `holes`.
    holes: BTreeSet<SegmentId>,
    end: SegmentId,
    refused_files_at: Option<Instant>,
}

impl Space {
    pub fn new(log: Log, in_use: &BTreeSet<SegmentId>) -> Self {
        let end = in_use.last().map_or(0, |last| last + 1);
        let holes = (0..end).filter(|segment| !in_use.contains(segment)).collect();
        Self { log, holes, end, refused_files_at: None }
    }

    fn held(&self) -> usize {
        self.end as usize - self.holes.len()
    }
}

fn reserve_bytes(segments: usize) -> usize {
    if segments >= MIN_SEGMENTS_FOR_RESERVE { SEGMENT_BYTES } else { 0 }
}

/// With the padding and the summary's frames.
pub fn commit_bytes(value_bytes: usize) -> usize {
    value_bytes + value_bytes / 64 + 4 * PAGE_BYTES
}

impl Kv {
    /// Notes which tier is the larger, and returns what values could have of the disk beside pins.
    pub(super) fn measure_disk(&self, disk: &Disk) -> usize {
        let bytes = match disk.store.health.is_full() {
            true => disk.mirrors.lent_bytes(),
            false => disk.mirrors.lendable_bytes(),
        };
        let segments = to_usize(bytes / SEGMENT_COST);
        let mut state = self.state.lock();
        state.disk_holds_bytes = segments.saturating_sub(2) * SEGMENT_BYTES / 4 * 3;
        let pinned_bytes = if state.disk_is_larger() { state.pins.bytes } else { 0 };
        (segments * SEGMENT_BYTES - reserve_bytes(segments)).saturating_sub(pinned_bytes)
    }

    pub(super) async fn make_disk_room(
        &self,
        disk: &Disk,
        space: &mut Space,
        value_bytes: usize,
    ) -> io::Result<()> {
        let bytes = commit_bytes(value_bytes);
        let mut has_sealed = false;
        while space.log.available_bytes() < bytes + reserve_bytes(space.held()) {
            if self.reclaim(disk, &mut space.log, Purpose::Tidy).await?
                || (bytes <= self.measure_disk(disk) && self.grow(disk, space).await?)
            {
                continue;
            }
            // Measured again, since growing may have found the file system full.
            if bytes > self.measure_disk(disk) {
                return Err(no_room());
            }
            if self.reclaim(disk, &mut space.log, Purpose::Values).await? {
                continue;
            }
            // On the smallest disks the open segment may be all that there is to reclaim.
            if has_sealed || space.held() >= 2 * MIN_SEGMENTS_FOR_RESERVE {
                return Err(no_room());
            }
            space.log.seal();
            has_sealed = true;
        }
        Ok(())
    }

    async fn grow(&self, disk: &Disk, space: &mut Space) -> io::Result<bool> {
        if disk.store.health.is_full() || !disk.mirrors.lend(SEGMENT_COST).await {
            return Ok(false);
        }
        let segment = space.holes.first().copied().unwrap_or(space.end);
        if let Err(error) = disk.store.add_segment(segment).await {
            disk.mirrors.repay(SEGMENT_COST);
            return if crate::health::is_full(&error) && space.held() > 0 {
                Ok(false)
            } else {
                Err(error)
            };
        }
        space.holes.remove(&segment);
        space.end = space.end.max(segment + 1);
        space.log.free.push(segment);
        Ok(true)
    }

    async fn shrink(&self, disk: &Disk, space: &mut Space, purpose: Purpose) -> io::Result<bool> {
        disk.store.health.require_writes()?;
        let kept_bytes = reserve_bytes(space.held().saturating_sub(1));
        while space.log.free.is_empty() || space.log.available_bytes() < kept_bytes + SEGMENT_BYTES
        {
            if !self.reclaim(disk, &mut space.log, purpose).await? {
                return Ok(false);
            }
        }
        let segment = space.log.free.pop().expect("a segment is free");
        // If that hangs the segment is lost to both, since the punch may still happen.
        if !disk.store.remove_segment(segment).await? {
            space.log.free.push(segment);
            return Ok(false);
        }
        space.holes.insert(segment);
        disk.mirrors.repay(SEGMENT_COST);
        Ok(true)
    }
}

#[async_trait]
impl Borrower for Kv {
    async fn give_back(&self, needed_bytes: u64, claim: Claim) -> bool {
        let Some(disk) = &self.disk else { return false };
        let mut space = disk.space.lock().await;
        let has_refused = space.refused_files_at.is_some_and(|at| at.elapsed() < ASK_AGAIN_AFTER);
        if !disk.mirrors.is_short_of(needed_bytes) || (has_refused && claim == Claim::Caching) {
            return false;
        }
        self.measure_disk(disk);
        let purpose = match claim {
            _ if !disk.mirrors.has_lent_over_half() => Purpose::Tidy,
            Claim::Caching => Purpose::Files,
            Claim::Writing => Purpose::Values,
        };
        let has_given = self.shrink(disk, &mut space, purpose).await.unwrap_or(false);
        space.refused_files_at = (!has_given).then(Instant::now);
        has_given
    }
}
