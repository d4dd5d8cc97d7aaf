//! The bytes of a commit that has been laid out: its checksums, its copied data and its frames.
//!
//! Laying out takes the log, which all devices share, so it touches no value's bytes. It leaves a
//! blank for each checksum and a list of what to copy, and those are done here, by the commit's own
//! task, while the pages that need no copy are on their way to the disk already.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tierio_io::arena::{Buffer, Lease, PAGE_BYTES};
use tierio_io::checksum::Running;

use super::format::{self, Extent, Extents, Record};

/// No real checksum is zero.
pub const BLANK: u64 = 0;

/// Where a commit finds the bytes of a value.
#[derive(Clone)]
pub enum CommitSource {
    Value(Arc<Lease>),
    Block(Arc<Buffer>),
    Copy(Bytes),
}

impl CommitSource {
    pub(super) fn bytes(&self) -> usize {
        match self {
            Self::Value(value) => value.bytes(),
            Self::Block(block) => block.len(),
            Self::Copy(bytes) => bytes.len(),
        }
    }

    fn visit(&self, range: Range<usize>, mut visit: impl FnMut(&[u8])) {
        match self {
            Self::Value(value) => value.chunks(range).for_each(visit),
            Self::Block(block) => visit(&block[range]),
            Self::Copy(bytes) => visit(&bytes[range]),
        }
    }
}

/// An extent whose checksum is still blank, and where its bytes start in its source.
pub(super) struct NewExtent {
    pub extent: Extent,
    pub source: CommitSource,
    pub start: usize,
}

impl NewExtent {
    fn visit(&self, visit: impl FnMut(&[u8])) {
        self.source.visit(self.start..self.start + self.extent.len as usize, visit);
    }
}

/// The records of a frame so far.
#[derive(Default)]
pub(super) struct FrameRecords {
    pub bytes: Vec<u8>,
    /// Where each blank is in `bytes`, with the number of its new extent.
    blanks: Vec<(usize, usize)>,
}

impl FrameRecords {
    pub fn add(&mut self, record: &Record<'_>, new: &[NewExtent]) {
        postcard::to_io(record, &mut self.bytes).expect("a vector takes any record");
        let mut numbers = (0..new.len()).rev();
        for (extent, from_end) in record.checksums_from_end() {
            if extent.checksum == BLANK {
                let number = numbers.find(|&number| new[number].extent == *extent);
                self.blanks.push((self.bytes.len() - from_end, number.expect("it has been added")));
            }
        }
    }
}

/// What one write is to hold, where that is not pages of the arena.
pub(super) enum WriteContent {
    /// New extents by their numbers, each at its offset in so many bytes.
    Copies {
        extents: Vec<(usize, usize)>,
        len: usize,
    },
    Frame {
        records: FrameRecords,
        first_index: usize,
        sequence: u64,
        generation: u64,
    },
    Ready(Vec<u8>),
}

impl WriteContent {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Copies { len, .. } => len.next_multiple_of(PAGE_BYTES),
            Self::Frame { records, .. } => format::frame_bytes(records.bytes.len()),
            Self::Ready(bytes) => bytes.len(),
        }
    }

    pub fn make(self, new: &[NewExtent], summed: &Checksums) -> Vec<u8> {
        let len = self.bytes();
        match self {
            Self::Copies { extents, .. } => {
                let mut bytes = Vec::with_capacity(len);
                for (number, offset) in extents {
                    bytes.resize(offset, 0);
                    new[number].visit(|part| bytes.extend_from_slice(part));
                }
                bytes.resize(len, 0);
                bytes
            }
            Self::Frame { mut records, first_index, sequence, generation } => {
                for (at, number) in records.blanks {
                    let sum = summed.0[number].checksum.to_le_bytes();
                    records.bytes[at..at + sum.len()].copy_from_slice(&sum);
                }
                format::frame(records.bytes, first_index, sequence, generation)
            }
            Self::Ready(bytes) => bytes,
        }
    }
}

/// A commit's new extents with their checksums, in the order in which they were added.
pub struct Checksums(Vec<Extent>);

impl Checksums {
    pub(super) fn of(new: &[NewExtent]) -> Self {
        let summed = |one: &NewExtent| {
            let mut running = Running::default();
            one.visit(|part| running.add(part));
            Extent { checksum: running.sum(), ..one.extent }
        };
        Self(new.iter().map(summed).collect())
    }

    /// Fills the blanks in what the commit gave out, which must come in the same order.
    pub fn fill<'a>(self, given: impl Iterator<Item = &'a mut Extents>) {
        let mut summed = self.0.into_iter();
        for blank in given.flatten().filter(|extent| extent.checksum == BLANK) {
            let is_it = |one: &Extent| Extent { checksum: BLANK, ..*one } == *blank;
            *blank = summed.find(is_it).expect("the commit has given it out");
        }
    }
}
