//! The bytes of the store, format 1. Numbers are little-endian.
//!
//! A device is a label, and from `FIRST_SEGMENT_AT` on a row of segments. Data fills a segment from
//! its start, and summary *frames* from its end. Nothing in a segment is written twice.
//!
//! A frame is whole pages: records encoded with postcard, padding, and a trailer of
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | the length of the records |
//! | 4 | the index of the first record in the segment |
//! | 8 | the *sequence* of its commit |
//! | 8 | checksum of the segment's generation and all of the above |
//!
//! A record's extent has been overwritten if its segment was opened by a later commit.

use std::io;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tierio_io::arena::PAGE_BYTES;
use tierio_io::checksum::checksum;
use tierio_types::version::Tag;

pub const SEGMENT_BYTES: usize = 8 << 20;
const FIRST_SEGMENT_AT: u64 = 1 << 20;
const MAGIC: &[u8; 12] = b"tierio store";
pub const VERSION: u32 = 1;
const TRAILER_BYTES: usize = 24;

const INDEX_BITS: u32 = 24;
pub const MAX_SEGMENTS: u32 = 1 << INDEX_BITS;
/// The number of the store's own file in the cache directory.
pub const DIRECTORY: DeviceId = 0;

pub type DeviceId = u8;
/// A segment's device in the high byte, and its index on that device in the rest.
pub type SegmentId = u32;

pub fn device_of(segment: SegmentId) -> DeviceId {
    segment.to_be_bytes()[0]
}

pub fn first_segment(device: DeviceId) -> SegmentId {
    SegmentId::from(device) << INDEX_BITS
}

pub fn position(segment: SegmentId, offset: usize) -> u64 {
    FIRST_SEGMENT_AT + u64::from(segment % MAX_SEGMENTS) * SEGMENT_BYTES as u64 + offset as u64
}

pub fn segments_in(file_bytes: u64) -> SegmentId {
    let count = file_bytes.saturating_sub(FIRST_SEGMENT_AT).div_ceil(SEGMENT_BYTES as u64);
    count.try_into().unwrap_or(SegmentId::MAX).min(MAX_SEGMENTS - 1)
}

/// Narrows an offset, length or count within a segment to the 32 bits of the format.
pub fn narrow(number: usize) -> u32 {
    number.try_into().expect("it is bounded by the size of a segment")
}

fn label_of(version: u32) -> Vec<u8> {
    let fields = [MAGIC, &version.to_le_bytes()[..]].concat();
    [&fields, &checksum(&[&fields]).to_le_bytes()[..]].concat()
}

pub fn label() -> Vec<u8> {
    label_of(VERSION)
}

/// Returns whether the label is whole. All else has checksums of its own, so a lost label loses
/// nothing.
pub fn check_label(page: &[u8]) -> io::Result<bool> {
    let version = u32::from_le_bytes(field(page, MAGIC.len()));
    match page.starts_with(&label_of(version)) {
        true if version > VERSION => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!(
                "its KV store has format {version} and this tierio knows {VERSION}; upgrade, or choose another --cache-dir"
            ),
        )),
        is_whole => Ok(is_whole),
    }
}

pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the slice has N bytes")
}

/// Up to 1 MiB of a value, with its own checksum. It starts on a page, unless the whole value is
/// small enough to share one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub segment: SegmentId,
    pub offset: u32,
    pub len: u32,
    #[serde(with = "postcard::fixint::le")]
    pub checksum: u64,
}

impl Extent {
    pub fn position(&self) -> u64 {
        position(self.segment, self.offset as usize)
    }
}

pub type Extents = SmallVec<[Extent; 1]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RecordAt {
    pub segment: SegmentId,
    pub index: u16,
}

/// Binds a key to extents, which may be in any segments. It counts while the ledger says so.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record<'a> {
    /// `None` if the namespace is the same as that of the previous record in the frame.
    pub namespace: Option<&'a str>,
    #[serde(with = "serde_bytes")]
    pub key: &'a [u8],
    /// When the value expires, in milliseconds since 1970.
    pub expires_at_ms: Option<u64>,
    /// The fingerprint of the key before it in its chain.
    pub parent: Option<[u8; 8]>,
    pub extents: Extents,
    /// The owner, mode and time of a value written or changed while its namespace was mounted.
    pub file: Option<FileFields>,
    /// The version and role of a value that was written in a pool.
    pub tag: Option<Tag>,
}

fn encoded_bytes(value: &impl Serialize) -> usize {
    postcard::experimental::serialized_size(value).expect("a record has a size")
}

impl Record<'_> {
    pub(super) fn bytes(&self) -> usize {
        encoded_bytes(self)
    }

    /// The extents, last first, each with how far its checksum starts from the record's end.
    pub(super) fn checksums_from_end(&self) -> impl Iterator<Item = (&Extent, usize)> {
        let mut after_bytes = encoded_bytes(&(self.file, self.tag));
        self.extents.iter().rev().map(move |extent| {
            let from_end = after_bytes + size_of_val(&extent.checksum);
            after_bytes += encoded_bytes(extent);
            (extent, from_end)
        })
    }

    pub fn value_bytes(&self) -> usize {
        self.extents.iter().map(|extent| extent.len as usize).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FileFields {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds since 1970, and nanoseconds.
    pub modified: (i64, u32),
}

pub fn frame_bytes(record_bytes: usize) -> usize {
    (record_bytes + TRAILER_BYTES).next_multiple_of(PAGE_BYTES)
}

pub fn frame(mut records: Vec<u8>, first_index: usize, sequence: u64, generation: u64) -> Vec<u8> {
    let len = records.len();
    records.resize(frame_bytes(len) - TRAILER_BYTES, 0);
    records.extend(narrow(len).to_le_bytes());
    records.extend(narrow(first_index).to_le_bytes());
    records.extend(sequence.to_le_bytes());
    records.extend(checksum(&[&generation.to_le_bytes(), &records]).to_le_bytes());
    records
}

pub struct Frame<'a> {
    records: &'a [u8],
    pub first_index: usize,
    pub sequence: u64,
}

impl<'a> Frame<'a> {
    /// The whole frames of a segment's summary, oldest first. A damaged one is skipped.
    pub fn all_in(mut summary: &'a [u8], generation: u64) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            while summary.len() >= PAGE_BYTES {
                let found = Self::at_end_of(summary, generation);
                let used = found.as_ref().map_or(PAGE_BYTES, |f| frame_bytes(f.records.len()));
                summary = &summary[..summary.len() - used];
                if found.is_some() {
                    return found;
                }
            }
            None
        })
    }

    fn at_end_of(summary: &'a [u8], generation: u64) -> Option<Self> {
        let trailer = &summary[summary.len() - TRAILER_BYTES..];
        let len = u32::from_le_bytes(field(trailer, 0)) as usize;
        let covered = &summary[summary.len().checked_sub(frame_bytes(len))?..summary.len() - 8];
        let sum = checksum(&[&generation.to_le_bytes(), covered]);
        (sum == u64::from_le_bytes(field(trailer, 16))).then(|| Self {
            records: &covered[..len],
            first_index: u32::from_le_bytes(field(trailer, 4)) as usize,
            sequence: u64::from_le_bytes(field(trailer, 8)),
        })
    }

    /// Decodes the frame's records, each with its namespace filled in.
    pub fn records(&self) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let (mut rest, mut namespace) = (self.records, None);
        std::iter::from_fn(move || {
            let record: Record;
            (record, rest) = postcard::take_from_bytes(rest).ok()?;
            namespace = record.namespace.or(namespace);
            Some(Record { namespace, ..record })
        })
    }
}

#[cfg(test)]
mod tests {
    use tierio_types::version::{KvVersion, Role};

    use super::*;

    fn record(key: &[u8]) -> Record<'_> {
        let extents = [Extent { segment: 3, offset: 4096, len: 5, checksum: 9 }].into();
        let file = Some(FileFields { mode: 0o44, uid: 1, gid: 2, modified: (3, 4) });
        let tag = Some(Tag { version: KvVersion { time_us: 8, writer: 9 }, role: Role::Owed });
        Record {
            namespace: Some("n"),
            key,
            expires_at_ms: Some(7),
            parent: None,
            extents,
            file,
            tag,
        }
    }

    #[test]
    fn a_record_keeps_its_bytes() {
        let expected = b"\x01\x01n\x01k\x01\x07\x00\x01\x03\x80\x20\x05\x09\0\0\0\0\0\0\0\x01\x24\x01\x02\x06\x04\x01\x08\x09\x02";
        assert_eq!(postcard::to_stdvec(&record(b"k")).unwrap(), expected);
    }

    #[test]
    fn a_damaged_frame_costs_only_its_own_records() {
        let frames = [2, 1, 0].map(|index| {
            frame(postcard::to_stdvec(&record(&[index; 5000])).unwrap(), index.into(), 1, 77)
        });
        let mut summary = frames.concat();
        let keys = |summary: &[u8], generation| -> Vec<u8> {
            let records = Frame::all_in(summary, generation).flat_map(|frame| frame.records());
            records.map(|record| record.key[0]).collect()
        };
        assert_eq!(keys(&summary, 77), [0, 1, 2]);
        assert_eq!(keys(&summary, 78), [0; 0]);
        summary[frames[0].len() + 100] ^= 1;
        assert_eq!(keys(&summary, 77), [0, 2]);
    }

    #[test]
    fn a_newer_store_is_refused_by_name() {
        assert!(check_label(&label()).unwrap() && !check_label(&[0xff; 64]).unwrap());
        let error = check_label(&label_of(2)).unwrap_err().to_string();
        assert!(error.contains("format 2 and this tierio knows 1"), "{error}");
    }
}
