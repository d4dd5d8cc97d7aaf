//! Reading the summaries at start. The values themselves are not read.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::runtime::Handle;

use super::Store;
use super::format::{self, Frame, Record, RecordAt, SEGMENT_BYTES, SegmentId};
use super::sectors::Head;

const SMALL_SUMMARIES_AT_ONCE: usize = 64;
const SUMMARY_BYTES_AT_ONCE: usize = 24 << 20;

impl Store {
    /// The segments in use, oldest first.
    pub fn segments(&self) -> Vec<(SegmentId, Head)> {
        let mut segments: Vec<_> = self.ledger.book().heads().collect();
        segments.sort_by_key(|(_, head)| head.opened);
        segments
    }

    /// Blocks while it shows `take` every record that counts, oldest first. Those that it does not
    /// take, and those that cannot be read, stop counting.
    pub fn scan(self: &Arc<Self>, mut take: impl FnMut(RecordAt, Record<'_>) -> bool) {
        let segments = self.segments();
        let opened: HashMap<_, _> = segments.iter().map(|(id, head)| (*id, head.opened)).collect();
        let largest = segments.iter().map(|(_, head)| head.summary_bytes).max().unwrap_or(0);
        let reads = segments.into_iter().map(|(segment, head)| {
            // Allocated here, since what other threads' heaps have grown to is not given back.
            let (this, room) = (self.clone(), Vec::with_capacity(head.summary_bytes));
            // A task, so that it goes on while this thread is busy with the summary before.
            let reading = tokio::spawn(async move {
                let start = format::position(segment, SEGMENT_BYTES - head.summary_bytes);
                this.read_into(room, start, head.summary_bytes).await
            });
            async move { (segment, head, reading.await.map_err(io::Error::other).flatten()) }
        });
        let at_once = SMALL_SUMMARIES_AT_ONCE.min(SUMMARY_BYTES_AT_ONCE / largest.max(1));
        let mut summaries = stream::iter(reads).buffered(at_once);
        while let Some((segment, head, summary)) = Handle::current().block_on(summaries.next()) {
            let live: Vec<u16> = self.ledger.book().live(segment).collect();
            let (mut live, mut dropped) = (live.into_iter().peekable(), Vec::new());
            let mut is_damaged = false;
            for frame in Frame::all_in(&summary.unwrap_or_default(), head.generation) {
                for (index, record) in (frame.first_index..).zip(frame.records()) {
                    while let Some(lost) = live.next_if(|&next| usize::from(next) < index) {
                        is_damaged = true;
                        dropped.push(lost);
                    }
                    let Some(index) = live.next_if(|&next| usize::from(next) == index) else {
                        continue;
                    };
                    let is_intact = record.extents.iter().all(|extent| {
                        extent.segment == segment
                            || opened.get(&extent.segment).is_some_and(|&at| at <= frame.opened)
                    });
                    if !(is_intact && take(RecordAt { segment, index }, record)) {
                        dropped.push(index);
                    }
                }
            }
            if is_damaged || live.peek().is_some() {
                self.health.found_damage("a summary of the KV store");
            }
            let mut book = self.ledger.book();
            dropped
                .into_iter()
                .chain(live)
                .for_each(|index| book.set(RecordAt { segment, index }, false));
        }
    }

    /// Blocks while it gives back the room of all segments that are not in use.
    pub fn trim(&self) {
        let in_use: Vec<_> = self.ledger.book().heads().map(|(segment, _)| segment).collect();
        let end = format::segments_in(self.file.metadata().map_or(0, |metadata| metadata.len()));
        let mut start = 0;
        for segment in in_use.into_iter().chain([end]) {
            if start < segment {
                let _ = self.punch(start..segment);
            }
            start = segment.saturating_add(1);
        }
    }
}
