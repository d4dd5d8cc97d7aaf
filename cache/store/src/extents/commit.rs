//! Laying values and their records out at the end of the log. No I/O happens here, and no value is
//! read: the extents have a blank for a checksum until the commit is written.

use std::collections::BTreeMap;
use std::ops::Range;

use tierio_io::arena::{MAX_BUFFER_BYTES, MAX_SMALL_BYTES, PAGE_BYTES};
use tierio_io::disk::Pages;

use super::contents::{BLANK, CommitSource, FrameRecords, NewExtent, WriteContent};
use super::format::{self, DeviceId, Extent, Extents, Record, RecordAt, SEGMENT_BYTES, narrow};
use super::log::{Log, Open, Stream, Volume};
use super::sectors::{MAX_RECORDS, SegmentHead};
use super::writes::{MAX_WRITE_BYTES, Writes};

const MAX_EXTENT_BYTES: usize = MAX_WRITE_BYTES;
/// A smaller value is read fast enough from one device, and is lost with fewer.
pub const MIN_STRIPED_BYTES: usize = 4 * MAX_BUFFER_BYTES;
/// A segment has only so many records, so the smallest are charged this much.
pub const MIN_RECORD_BYTES: usize = SEGMENT_BYTES.div_ceil(MAX_RECORDS);

/// The log has no segment left.
pub struct Full;

/// What a commit has for one device's open segment.
#[derive(Default)]
struct OpenWrite {
    /// The new extents that are to be copied, each with its offset in `staged_bytes`, which end where
    /// the segment's data does.
    staged: Vec<(usize, usize)>,
    staged_bytes: usize,
    records: FrameRecords,
    record_count: usize,
    namespace: Option<String>,
}

/// A batch of values and records being laid out. It goes to one device of its group, except for
/// striped values and for what does not fit there.
pub struct Commit<'a> {
    log: &'a mut Log,
    group: &'a [DeviceId],
    stream: Stream,
    sequence: u64,
    current: DeviceId,
    pending: BTreeMap<DeviceId, OpenWrite>,
    writes: Writes,
}

impl<'a> Commit<'a> {
    /// The log has every device of `group`, which is not empty.
    pub fn new(log: &'a mut Log, group: &'a [DeviceId], stream: Stream, sequence: u64) -> Self {
        let (pending, writes) = Default::default();
        let mut commit = Self { log, group, stream, sequence, current: group[0], pending, writes };
        commit.choose(PAGE_BYTES, 0);
        commit
    }

    /// A large value is written from where it lies, unless it is a copy already. `is_small` says
    /// that the bytes are a whole value that may share a page.
    pub fn add_bytes(&mut self, source: &CommitSource, is_small: bool) -> Result<Extents, Full> {
        let len = source.bytes();
        if is_small {
            self.make_room(len, 0)?;
            return Ok([self.add_extent(source, 0..len, true)].into());
        }
        let (mut extents, mut start) = (Extents::new(), 0);
        while start < len {
            if len >= MIN_STRIPED_BYTES {
                self.choose(PAGE_BYTES, 0);
            }
            self.make_room(PAGE_BYTES, 0)?;
            self.pad_staged();
            let room = self.frames_start(self.current, 0) - self.open().data_bytes;
            let range = start..len.min(start + room.min(MAX_EXTENT_BYTES));
            start = range.end;
            extents.push(self.add_extent(source, range, false));
        }
        Ok(extents)
    }

    pub fn add_whole(&mut self, source: &CommitSource) -> Result<Extents, Full> {
        self.add_bytes(source, source.bytes() <= MAX_SMALL_BYTES)
    }

    fn add_extent(&mut self, source: &CommitSource, range: Range<usize>, is_small: bool) -> Extent {
        let (Open { segment, data_bytes, .. }, start, len) =
            (*self.open(), range.start, range.len());
        match source {
            CommitSource::Value(value) if !is_small => {
                self.next_pages(len).push_lease(value.clone(), range)
            }
            CommitSource::Block(block) if !is_small => {
                self.next_pages(len).push_buffer(block.clone(), range)
            }
            _ => {
                let (number, pending) = (self.writes.new_extents.len(), self.pending());
                pending.staged.push((number, pending.staged_bytes));
                self.stage(len);
            }
        }
        self.writes.note_data(self.current, len);
        let extent =
            Extent { segment, offset: narrow(data_bytes), len: narrow(len), checksum: BLANK };
        self.writes.new_extents.push(NewExtent { extent, source: source.clone(), start });
        extent
    }

    pub fn add_record(&mut self, mut record: Record<'_>) -> Result<RecordAt, Full> {
        self.make_room(0, record.bytes())?;
        let Open { segment, head, .. } = *self.open();
        let pending = self.pending.entry(self.current).or_default();
        if record.namespace == pending.namespace.as_deref() {
            record.namespace = None;
        } else {
            pending.namespace = record.namespace.map(String::from);
        }
        pending.records.add(&record, &self.writes.new_extents);
        let index = (head.records + pending.record_count).try_into().expect("records are bounded");
        pending.record_count += 1;
        Ok(RecordAt { segment, index })
    }

    pub fn finish(mut self) -> Writes {
        while let Some(&device) = self.pending.keys().next() {
            self.current = device;
            self.end_frame();
        }
        self.writes
    }

    fn volume(&mut self) -> &mut Volume {
        self.log.volumes.get_mut(&self.current).expect("the log has the group's devices")
    }

    fn open(&mut self) -> &mut Open {
        let stream = self.stream;
        self.volume().open_mut(stream).as_mut().expect("room has been made")
    }

    fn pending(&mut self) -> &mut OpenWrite {
        self.pending.entry(self.current).or_default()
    }

    /// Where the open segment's data must end if its frame gains `record_bytes`.
    fn frames_start(&self, device: DeviceId, record_bytes: usize) -> usize {
        let pending_bytes = self.pending.get(&device).map_or(0, |one| one.records.bytes.len());
        let open = self.log.volumes[&device].open(self.stream);
        let summary_bytes = open.map_or(0, |open| open.head.summary_bytes);
        SEGMENT_BYTES
            .saturating_sub(summary_bytes + format::frame_bytes(pending_bytes + record_bytes))
    }

    /// Frames start on a page, so room for a page is still that after padding.
    fn fits_open(&self, device: DeviceId, data_bytes: usize, record_bytes: usize) -> bool {
        let pending_records = self.pending.get(&device).map_or(0, |one| one.record_count);
        self.log.volumes[&device].open(self.stream).is_some_and(|open| {
            open.data_bytes + data_bytes <= self.frames_start(device, record_bytes)
                && open.head.records + pending_records < MAX_RECORDS
        })
    }

    /// Turns to the best device that has this much room, if there is one.
    fn choose(&mut self, data_bytes: usize, record_bytes: usize) {
        let volumes = &self.log.volumes;
        let with_room = self.group.iter().copied().filter(|device| {
            volumes[device].free_segments() > 0 || self.fits_open(*device, data_bytes, record_bytes)
        });
        let rank = |device: &DeviceId| volumes[device].rank(self.writes.data_bytes_on(*device));
        self.current = with_room.min_by_key(rank).unwrap_or(self.current);
    }

    fn make_room(&mut self, data_bytes: usize, record_bytes: usize) -> Result<(), Full> {
        let fits = |this: &Self| this.fits_open(this.current, data_bytes, record_bytes);
        if !fits(self) && self.volume().free_segments() == 0 {
            self.choose(data_bytes, record_bytes);
        }
        if !fits(self) {
            let segment = self.volume().take_free().ok_or(Full)?;
            self.end_frame();
            let (generation, opened, stream) = (fastrand::u64(..), self.sequence, self.stream);
            let head =
                SegmentHead { generation, opened, written: opened, summary_bytes: 0, records: 0 };
            *self.volume().open_mut(stream) = Some(Open { segment, head, data_bytes: 0 });
        }
        // Gives the device a pending write, so that `finish` records the segment's new head.
        self.pending();
        Ok(())
    }

    fn stage(&mut self, bytes: usize) {
        self.pending().staged_bytes += bytes;
        self.open().data_bytes += bytes;
    }

    fn pad_staged(&mut self) {
        let len = self.pending().staged_bytes;
        self.stage(len.next_multiple_of(PAGE_BYTES) - len);
    }

    fn end_staging(&mut self) {
        self.pad_staged();
        let OpenWrite { staged, staged_bytes, .. } = self.pending();
        let (extents, len) = (std::mem::take(staged), std::mem::take(staged_bytes));
        let offset = self.open().data_bytes - len;
        self.write_content(offset, WriteContent::Copies { extents, len });
    }

    fn end_frame(&mut self) {
        if !self.pending.contains_key(&self.current) {
            return;
        }
        self.end_staging();
        let OpenWrite { records, record_count, .. } =
            self.pending.remove(&self.current).unwrap_or_default();
        let Open { segment, mut head, .. } = *self.open();
        head.written = self.sequence;
        if record_count > 0 {
            let (first_index, sequence, generation) =
                (head.records, self.sequence, head.generation);
            let frame = WriteContent::Frame { records, first_index, sequence, generation };
            head.summary_bytes += frame.bytes();
            head.records += record_count;
            self.write_content(SEGMENT_BYTES - head.summary_bytes, frame);
        }
        self.open().head = head;
        self.writes.heads.push((segment, head));
    }

    fn write_content(&mut self, offset: usize, content: WriteContent) {
        let position = format::position(self.open().segment, offset);
        let volume = &self.log.volumes[&self.current];
        self.writes.add_content(&volume.device, volume.stream_for(self.stream), position, content);
    }

    /// The write that the next `len` bytes of the open segment belong to.
    fn next_pages(&mut self, len: usize) -> &mut Pages {
        self.end_staging();
        let open = self.open();
        let position = format::position(open.segment, open.data_bytes);
        open.data_bytes += len.next_multiple_of(PAGE_BYTES);
        let volume = &self.log.volumes[&self.current];
        self.writes.pages_at(&volume.device, volume.stream_for(self.stream), position, len)
    }
}
