//! Reading summaries, at start and when a device returns. The values themselves are not read.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::runtime::Handle;

use super::format::{DeviceId, Frame, Record, RecordAt, SEGMENT_BYTES, SegmentId, device_of};
use super::sectors::SegmentHead;
use super::{ExtentStore, ReadError};

const SMALL_SUMMARIES_AT_ONCE: usize = 64;
const SUMMARY_BYTES_AT_ONCE: usize = 24 << 20;

/// A record whose bit was set when its summary was read.
pub struct Scanned<'a> {
    pub at: RecordAt,
    pub record: Record<'a>,
    /// The sequence number of the commit that wrote the record.
    pub sequence: u64,
    generation: u64,
}

impl Scanned<'_> {
    /// The devices that hold the record or some of its value, possibly with repeats.
    pub fn devices(&self) -> impl Iterator<Item = DeviceId> {
        let segments = self.record.extents.iter().map(|extent| extent.segment);
        segments.chain([self.at.segment]).map(device_of)
    }
}

impl ExtentStore {
    /// The segments in use, oldest first.
    pub fn segments(&self) -> Vec<(SegmentId, SegmentHead)> {
        let mut segments: Vec<_> = self.ledger.bitmap().heads().collect();
        segments.sort_by_key(|(_, head)| head.opened);
        segments
    }

    /// Whether the record has not been cleared, overwritten in part, or outdated while a device was
    /// away.
    pub fn still_counts(
        &self,
        found: &Scanned<'_>,
        fingerprints: impl FnOnce() -> [u64; 4],
    ) -> bool {
        let (bitmap, Scanned { at, record, sequence, .. }) = (self.ledger.bitmap(), found);
        let is_intact = |segment| {
            segment == at.segment
                || bitmap.head(segment).is_some_and(|head| head.opened <= *sequence)
        };
        let is_on = |device| found.devices().any(|one| one == device);
        let is_voided = |fingerprint| bitmap.missed.voids(fingerprint, *sequence, is_on);
        bitmap.head(at.segment).is_some_and(|head| head.generation == found.generation)
            && bitmap.is_live(*at)
            && record.extents.iter().all(|extent| is_intact(extent.segment))
            && !(bitmap.missed.is_kept() && fingerprints().into_iter().any(is_voided))
    }

    /// Blocks while it shows `keep` the records of the segments that `is_wanted` picks, oldest
    /// segment first. Those that it does not keep, and those that are damaged, stop counting.
    pub fn scan(
        self: &Arc<Self>,
        is_wanted: impl Fn(SegmentId) -> bool,
        mut keep: impl FnMut(Scanned<'_>) -> bool,
    ) {
        let mut segments = self.segments();
        segments.retain(|&(segment, _)| is_wanted(segment));
        let largest = segments.iter().map(|(_, head)| head.summary_bytes).max().unwrap_or(0);
        let reads = segments.into_iter().map(|(segment, head)| {
            // Allocated here, since what other threads' heaps have grown to is not given back.
            let (this, room) = (self.clone(), Vec::with_capacity(head.summary_bytes));
            // The live bits are taken first, since an open segment may be gaining a frame.
            let live = self.ledger.bitmap().live(segment, &head);
            // A task, so that it goes on while this thread is busy with the summary before.
            let reading = tokio::spawn(async move {
                let start = SEGMENT_BYTES - head.summary_bytes;
                this.read_into(room, segment, start, head.summary_bytes).await
            });
            async move { (segment, head, live, reading.await.unwrap_or(Err(ReadError::Hung))) }
        });
        let at_once = SMALL_SUMMARIES_AT_ONCE.min(SUMMARY_BYTES_AT_ONCE / largest.max(1));
        let mut summaries = stream::iter(reads).buffered(at_once);
        while let Some((segment, head, live, read)) = Handle::current().block_on(summaries.next()) {
            if read.is_err() && !self.is_attached(device_of(segment)) {
                continue;
            }
            let (mut live, mut dropped) = (live.into_iter().peekable(), Vec::new());
            let (mut is_damaged, generation) = (false, head.generation);
            for frame in Frame::all_in(&read.unwrap_or_default(), generation) {
                for (index, record) in (frame.first_index..).zip(frame.records()) {
                    while let Some(lost) = live.next_if(|&next| usize::from(next) < index) {
                        is_damaged = true;
                        dropped.push(lost);
                    }
                    let Some(index) = live.next_if(|&next| usize::from(next) == index) else {
                        continue;
                    };
                    let at = RecordAt { segment, index };
                    if !keep(Scanned { at, record, sequence: frame.sequence, generation }) {
                        dropped.push(index);
                    }
                }
            }
            is_damaged |= live.peek().is_some();
            let mut bitmap = self.ledger.bitmap();
            // The segment may have been reused since its summary was read.
            if bitmap.head(segment).is_some_and(|now| now.generation == generation) {
                let lost = dropped.into_iter().chain(live);
                lost.for_each(|index| bitmap.set(RecordAt { segment, index }, false));
                drop(bitmap);
                if is_damaged {
                    self.found_damage(segment, "a summary of the KV store");
                }
            }
        }
    }
}
