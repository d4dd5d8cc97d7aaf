//! The segments that KV has of the disk budget: getting more, and giving some back to files.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tierio_io::arena::PAGE_BYTES;
use tierio_io::to_usize;
use tierio_store::extents::{
    DIRECTORY, DeviceId, Log, SEGMENT_BYTES, SEGMENT_COST, SegmentId, Stream,
};
use tierio_store::mirror::{Borrower, BudgetClaim, Mirrors};
use tierio_types::clock::Instant;

use super::writer::no_room;
use super::{Allocator, Disk, ReclaimFor};

/// With fewer segments than this, none is kept free for moving values into.
const MIN_SEGMENTS_FOR_RESERVE: usize = 4;
/// After KV has refused room to files, it is not asked again for this long. Every block would ask,
/// and the answer seldom changes.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

const OWN_FILE: &[DeviceId] = &[DIRECTORY];

/// The log, and which segments the directory's file has. Only the [`Allocator`] reaches it.
#[derive(Default)]
pub struct LogSpace {
    pub(super) log: Log,
    /// The bytes that reclaiming on devices was allowed to move and did not, saved for later.
    pub(super) move_credit_bytes: usize,
    /// Every segment of the directory's file below `end` is KV's, but for the `holes`.
    holes: BTreeSet<SegmentId>,
    end: SegmentId,
    refused_files_at: Option<Instant>,
}

impl LogSpace {
    pub fn new(log: Log, in_use: &BTreeSet<SegmentId>) -> Self {
        let end = in_use.last().map_or(0, |last| last + 1);
        let holes = (0..end).filter(|segment| !in_use.contains(segment)).collect();
        Self { log, holes, end, ..Self::default() }
    }

    fn available_bytes(&self) -> usize {
        self.log.available_bytes(OWN_FILE, Stream::Values)
    }

    pub(super) fn held(&self) -> usize {
        self.end as usize - self.holes.len()
    }
}

pub fn reserve_bytes(segments: usize) -> usize {
    if segments >= MIN_SEGMENTS_FOR_RESERVE { SEGMENT_BYTES } else { 0 }
}

/// What values take of the log, with the padding and the summary's frames.
pub fn commit_bytes(value_bytes: usize) -> usize {
    value_bytes + value_bytes / 64 + 4 * PAGE_BYTES
}

/// What KV has or could have of the disk budget.
pub fn directory_segments(disk: &Disk) -> usize {
    let bytes = disk.mirrors.as_ref().map_or(0, |mirrors| match disk.store.health.is_full() {
        true => mirrors.lent_bytes(),
        false => mirrors.lendable_bytes(),
    });
    to_usize(bytes / SEGMENT_COST)
}

impl Allocator<'_> {
    pub(super) async fn make_directory_room(
        &mut self,
        bytes: usize,
        purpose: ReclaimFor,
    ) -> io::Result<()> {
        let disk = self.disk;
        let mirrors = disk.mirrors.as_ref().ok_or_else(no_room)?;
        let mut has_sealed = false;
        while self.space.available_bytes() < bytes + reserve_bytes(self.space.held()) {
            if self.reclaim(OWN_FILE, ReclaimFor::Tidy).await?
                || (bytes <= disk.measure() && self.grow(mirrors).await?)
            {
                continue;
            }
            // Measured again, since growing may have found the file system full.
            if bytes > disk.measure() {
                return Err(no_room());
            }
            if self.reclaim(OWN_FILE, purpose).await? {
                continue;
            }
            // On the smallest disks the open segment may be all that there is to reclaim.
            if has_sealed || self.space.held() >= 2 * MIN_SEGMENTS_FOR_RESERVE {
                return Err(no_room());
            }
            self.space.log.seal(OWN_FILE);
            has_sealed = true;
        }
        Ok(())
    }

    /// A free segment has no summary, so a restart forgets it. Files would then take its room, and
    /// with a pinned value in each of the others, none could be reclaimed.
    pub async fn restore_reserve(&mut self) {
        let disk = self.disk;
        let Some(mirrors) = disk.mirrors.as_ref().filter(|_| disk.device_segments() == 0) else {
            return;
        };
        if self.space.log.free_segments(OWN_FILE) == 0 && reserve_bytes(self.space.held() + 1) > 0 {
            // The next commit meets the same failure, and reports it.
            let _ = self.grow(mirrors).await;
        }
    }

    async fn grow(&mut self, mirrors: &Arc<Mirrors>) -> io::Result<bool> {
        let disk = self.disk;
        if disk.store.health.is_full() || !mirrors.lend(SEGMENT_COST).await {
            return Ok(false);
        }
        let segment = self.space.holes.first().copied().unwrap_or(self.space.end);
        if let Err(error) = disk.store.add_segment(segment).await {
            mirrors.repay(SEGMENT_COST);
            return if tierio_store::health::is_full(&error) && self.space.held() > 0 {
                Ok(false)
            } else {
                Err(error)
            };
        }
        self.space.holes.remove(&segment);
        self.space.end = self.space.end.max(segment + 1);
        self.space.log.free(segment);
        Ok(true)
    }

    /// Gives one segment back to the budget, and leaves `kept_bytes` available in the log.
    async fn shrink(&mut self, kept_bytes: usize, purpose: ReclaimFor) -> io::Result<bool> {
        let disk = self.disk;
        disk.store.health.require_writes()?;
        while self.space.log.free_segments(OWN_FILE) == 0
            || self.space.available_bytes() < kept_bytes + SEGMENT_BYTES
        {
            if !self.reclaim(OWN_FILE, purpose).await? {
                return Ok(false);
            }
        }
        let segment = self.space.log.take_free(DIRECTORY).expect("a segment is free");
        // If this hangs, neither KV nor files get the segment, since the hole may yet be punched.
        if !disk.store.remove_segment(segment).await? {
            self.space.log.free(segment);
            return Ok(false);
        }
        self.space.holes.insert(segment);
        disk.mirrors.iter().for_each(|mirrors| mirrors.repay(SEGMENT_COST));
        Ok(true)
    }

    /// Gives back the free segments of the directory's file, which takes no new values once there
    /// are devices. Returns whether it has any segment left.
    pub async fn shrink_directory(&mut self) -> io::Result<bool> {
        self.space.log.seal(OWN_FILE);
        while self.space.held() > 0 && self.shrink(0, ReclaimFor::Tidy).await? {}
        Ok(self.space.held() > 0)
    }
}

#[async_trait]
impl Borrower for Disk {
    async fn give_back(&self, needed_bytes: u64, claim: BudgetClaim) -> bool {
        let Some(mirrors) = &self.mirrors else { return false };
        let mut allocator = self.allocator().await;
        let has_refused =
            allocator.space.refused_files_at.is_some_and(|at| at.elapsed() < ASK_AGAIN_AFTER);
        if !mirrors.is_short_of(needed_bytes) || (has_refused && claim == BudgetClaim::Caching) {
            return false;
        }
        self.measure();
        let purpose = match claim {
            _ if !mirrors.has_lent_over_half() => ReclaimFor::Tidy,
            BudgetClaim::Caching => ReclaimFor::Files,
            BudgetClaim::Writing => ReclaimFor::Values,
        };
        let kept_bytes = reserve_bytes(allocator.space.held().saturating_sub(1));
        let has_given = allocator.shrink(kept_bytes, purpose).await.unwrap_or(false);
        allocator.space.refused_files_at = (!has_given).then(Instant::now);
        has_given
    }
}
