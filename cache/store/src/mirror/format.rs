//! The map beside each mirror. Numbers are little-endian and 64 bits wide.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | `TIOMAP\0` and the format's version |
//! | 8 | 1 if pinned |
//! | 16 | when last used, in milliseconds since 1970 |
//! | 24 | the seal, or zeros: inode, ctime, its nanoseconds, when read back or 0, checksum |
//! | 64 | the object: id (16 bytes), size, length of the name, checksum, name |
//! | next multiple of 8 | each block's checksum, or zero for a block that is not there |
//!
//! Fields are rewritten in place and in no order. A torn one fails a checksum and is a miss.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

use tierio_io::checksum::checksum;
use tierio_io::to_usize;
use tierio_types::object::{MAX_OBJECT_BYTES, Object, ObjectId};

const MAGIC: &[u8; 8] = b"TIOMAP\0\x01";
pub const PINNED_AT: u64 = 8;
pub const USED_AT: u64 = 16;
pub const SEAL_AT: u64 = 24;
pub const NEVER_VERIFIED: u64 = 0;
const OBJECT_AT: usize = 64;
const NAME_AT: usize = 104;

/// Says that the data file was whole and synced when it had this inode and ctime.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Seal {
    pub stamp: Stamp,
    pub verified_at_ms: u64,
}

impl Seal {
    /// When the mirror was last read back, or else when it was written.
    pub fn known_good_at_ms(self) -> u64 {
        let Stamp([_, changed_at_seconds, _]) = self.stamp;
        match self.verified_at_ms {
            NEVER_VERIFIED => changed_at_seconds.saturating_mul(1000),
            at_ms => at_ms,
        }
    }
}

/// A file's inode and ctime, which stay equal for as long as the file is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Stamp([u64; 3]);

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self([file.ino(), file.ctime().cast_unsigned(), file.ctime_nsec().cast_unsigned()])
    }
}

#[derive(Debug, PartialEq)]
pub struct Map {
    pub object: Object,
    pub pinned: bool,
    pub used_at_ms: u64,
    /// True even of a seal that is damaged: the kernel may have been handed the file.
    pub was_sealed: bool,
    pub seal: Option<Seal>,
    pub sums: Vec<u64>,
}

fn bytes_of(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn numbers_in(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|chunk| u64::from_le_bytes(*chunk))
}

/// Covers the block's place too, so that right bytes in a wrong place are found.
pub fn block_sum(id: ObjectId, index: usize, data: &[u8]) -> u64 {
    placed_sum(id, index, checksum(&[data]))
}

/// As [`block_sum`], from the checksum of the bytes alone.
pub fn placed_sum(id: ObjectId, index: usize, sum: u64) -> u64 {
    with_place(id, index, sum).max(1)
}

/// Puts a place into the checksum of a block's bytes, or takes it out again. So a file can change
/// its id without being read.
pub fn with_place(id: ObjectId, index: usize, sum: u64) -> u64 {
    sum ^ checksum(&[&id.0, &(index as u64).to_le_bytes()])
}

pub fn whole_map(object: &Object, used_at_ms: u64, sums: &[u64]) -> Vec<u8> {
    let mut bytes = header(object, used_at_ms);
    bytes.resize(to_usize(sum_at(object, 0)), 0);
    [bytes, bytes_of(sums)].concat()
}

pub fn sum_at(object: &Object, index: usize) -> u64 {
    ((NAME_AT + object.name.len()).next_multiple_of(8) + 8 * index) as u64
}

pub fn header(object: &Object, used_at_ms: u64) -> Vec<u8> {
    let name = object.name.as_bytes();
    let identity = [&object.id.0[..], &bytes_of(&[object.size, name.len() as u64])].concat();
    let sum = checksum(&[&identity, name]).to_le_bytes();
    [&MAGIC[..], &bytes_of(&[0, used_at_ms, 0, 0, 0, 0, 0]), &identity, &sum, name].concat()
}

pub fn seal(seal: Seal, sums: &[u64]) -> Vec<u8> {
    let fields = [bytes_of(&seal.stamp.0), bytes_of(&[seal.verified_at_ms])].concat();
    let sum = checksum(&[&fields, &bytes_of(sums)]);
    [fields, bytes_of(&[sum])].concat()
}

pub fn parse(bytes: &[u8]) -> Option<Map> {
    let fixed: Vec<u64> = numbers_in(bytes.get(..NAME_AT)?.strip_prefix(MAGIC)?).collect();
    let [
        pinned,
        used_at_ms,
        inode,
        ctime,
        nanos,
        verified_at_ms,
        seal_sum,
        _,
        _,
        size,
        name_len,
        sum,
    ] = fixed[..]
    else {
        return None;
    };
    let name = bytes[NAME_AT..].get(..to_usize(name_len))?;
    let identity = &bytes[OBJECT_AT..NAME_AT - 8];
    if checksum(&[identity, name]) != sum || size > MAX_OBJECT_BYTES {
        return None;
    }
    let id = ObjectId(*identity.first_chunk()?);
    let object = Object { id, size, name: String::from_utf8(name.into()).ok()? };

    let stored = numbers_in(bytes.get(to_usize(sum_at(&object, 0))..).unwrap_or_default());
    let sums: Vec<u64> = stored.chain(std::iter::repeat(0)).take(object.block_count()).collect();
    let claimed = Seal { stamp: Stamp([inode, ctime, nanos]), verified_at_ms };
    let is_intact = seal(claimed, &sums) == bytes[to_usize(SEAL_AT)..OBJECT_AT];
    Some(Map {
        object,
        pinned: pinned == 1,
        used_at_ms,
        was_sealed: inode != 0 || seal_sum != 0,
        seal: is_intact.then_some(claimed),
        sums,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed_map() -> (Vec<u8>, Map) {
        let object =
            Object { id: ObjectId([7; 16]), size: (2 << 20) + 1, name: "s3://b/模型".into() };
        let (sums, stamp) = (vec![11, 12, 13], Stamp([1, 2, 3]));
        let sealed = Seal { stamp, verified_at_ms: 4 };
        let mut bytes = whole_map(&object, 5, &sums);
        bytes.splice(to_usize(SEAL_AT)..OBJECT_AT, seal(sealed, &sums));
        let map = Map {
            object,
            pinned: false,
            used_at_ms: 5,
            was_sealed: true,
            seal: Some(sealed),
            sums,
        };
        (bytes, map)
    }

    #[test]
    fn a_map_reads_back() {
        let (bytes, map) = sealed_map();
        assert_eq!(parse(&bytes), Some(map));
    }

    #[test]
    fn no_flip_or_cut_yields_another_object_or_a_false_seal() {
        let (bytes, truth) = sealed_map();
        let flips = (0..bytes.len() * 8).map(|bit| {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            flipped
        });
        let cuts = (0..bytes.len()).map(|len| bytes[..len].to_vec());
        for map in flips.chain(cuts).filter_map(|damaged| parse(&damaged)) {
            assert!(map.object == truth.object && map.was_sealed);
            assert!(map.seal.is_none() || (map.seal == truth.seal && map.sums == truth.sums));
        }
    }
}
