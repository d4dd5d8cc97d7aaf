//! The map of a pack, which lists the small files in its data file. Numbers are little-endian.
//!
//! | Offset | Holds |
//! |---|---|
//! | 0 | `TIOPACK` and the format's version |
//! | 16 | when last used, as in a mirror's map |
//! | 24 | the pack's id (16 bytes) |
//! | 40 | the entries, in the order in which they were written |
//!
//! | Bytes | An entry's field |
//! |---|---|
//! | 1 | 1, or 0 once the file has been evicted |
//! | 8 | checksum of the rest of the entry |
//! | 16 | the object's id |
//! | 8 | the checksum of its bytes, as in a mirror's map |
//! | 4, 4 | its offset in the data file, and its size |
//! | 4 and more | the length of its name, and the name |

use tierio_io::checksum::checksum;
use tierio_types::object::{Object, ObjectId};

const MAGIC: &[u8; 8] = b"TIOPACK\x01";
pub const HEADER_BYTES: u32 = 40;
pub const EVICTED: [u8; 1] = [0];
const CHECKED_FROM: usize = 9;
const NAME_AT: usize = 45;

/// A small file's place in its pack.
#[derive(Clone, Debug, PartialEq)]
pub struct PackEntry {
    pub object: Object,
    pub sum: u64,
    pub offset: u32,
    /// Where this entry is in the map.
    pub listed_at: u32,
}

#[derive(Debug, PartialEq)]
pub struct PackMap {
    pub id: ObjectId,
    pub used_at_ms: u64,
    /// Each entry, with whether its file is still cached.
    pub entries: Vec<(PackEntry, bool)>,
    /// Where the entries that can be read end.
    pub end: u32,
}

pub fn narrow(number: impl TryInto<u32>) -> u32 {
    number.try_into().ok().expect("it is bounded by the size of a pack")
}

pub fn entry_bytes(object: &Object) -> u64 {
    (NAME_AT + object.name.len()) as u64
}

pub fn header(id: ObjectId, used_at_ms: u64) -> Vec<u8> {
    [&MAGIC[..], &[0; 8], &used_at_ms.to_le_bytes(), &id.0].concat()
}

pub fn entry(object: &Object, sum: u64, offset: u32) -> Vec<u8> {
    let numbers = [offset, narrow(object.size), narrow(object.name.len())].map(u32::to_le_bytes);
    let rest =
        [&object.id.0[..], &sum.to_le_bytes(), numbers.as_flattened(), object.name.as_bytes()];
    [&[1], &checksum(&rest).to_le_bytes()[..], &rest.concat()].concat()
}

/// Reads entries up to the first that is damaged.
pub fn parse(bytes: &[u8]) -> Option<PackMap> {
    let used_at_ms = u64::from_le_bytes(*bytes.strip_prefix(MAGIC)?.get(8..)?.first_chunk()?);
    let id = ObjectId(*bytes.get(24..)?.first_chunk()?);
    let mut map = PackMap { id, used_at_ms, entries: Vec::new(), end: HEADER_BYTES };
    while let Some(entry) = entry_at(bytes, map.end) {
        let is_cached = bytes[map.end as usize] == 1;
        map.end = map.end.checked_add(entry_bytes(&entry.object).try_into().ok()?)?;
        map.entries.push((entry, is_cached));
    }
    Some(map)
}

fn entry_at(map: &[u8], listed_at: u32) -> Option<PackEntry> {
    let bytes = map.get(listed_at as usize..)?;
    let (own_sum, rest) = bytes.get(1..)?.split_first_chunk()?;
    let (id, rest) = rest.split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let &[offset, size, name_len] = rest.as_chunks().0.first_chunk()?;
    let [offset, size, name_len] = [offset, size, name_len].map(u32::from_le_bytes);
    let whole = bytes.get(..NAME_AT + name_len as usize)?;
    if checksum(&[&whole[CHECKED_FROM..]]).to_le_bytes() != *own_sum {
        return None;
    }
    let name = String::from_utf8(whole[NAME_AT..].into()).ok()?;
    let object = Object { id: ObjectId(*id), size: size.into(), name };
    Some(PackEntry { object, sum: u64::from_le_bytes(*sum), offset, listed_at })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_flip_or_cut_yields_an_entry_that_was_not_written() {
        let (mut bytes, mut written) = (header(ObjectId([9; 16]), 5), Vec::new());
        for (number, name) in [(1, "s3://b/模型"), (2, ""), (3, "c")] {
            let object = Object { id: ObjectId([number; 16]), size: 7, name: name.into() };
            let (sum, offset, listed_at) = (11, 7 * u32::from(number), narrow(bytes.len()));
            bytes.extend(entry(&object, sum, offset));
            written.push((PackEntry { object, sum, offset, listed_at }, true));
        }
        let (id, end) = (ObjectId([9; 16]), narrow(bytes.len()));
        assert_eq!(
            parse(&bytes),
            Some(PackMap { id, used_at_ms: 5, entries: written.clone(), end })
        );

        let flips = (0..bytes.len() * 8).map(|bit| {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            flipped
        });
        let cuts = (0..bytes.len()).map(|len| bytes[..len].to_vec());
        for map in flips.chain(cuts).filter_map(|damaged| parse(&damaged)) {
            assert!(map.entries.iter().zip(&written).all(|(found, truth)| found.0 == truth.0));
        }
    }
}
