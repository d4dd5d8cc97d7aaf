//! Entries and attributes as the [stash](tierio_io::stash) has them.
//!
//! Their own encodings are for the disk. Those leave fields out, and spell times as text, which is
//! too slow for something that is written at each lookup.

use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::attributes::Attributes;
use crate::entry::{Access, Details, Entry, Kind};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StashedTime(i64, u32);

impl From<DateTime<Utc>> for StashedTime {
    fn from(time: DateTime<Utc>) -> Self {
        Self(time.timestamp(), time.timestamp_subsec_nanos())
    }
}

impl From<StashedTime> for DateTime<Utc> {
    fn from(StashedTime(seconds, nanoseconds): StashedTime) -> Self {
        Self::from_timestamp(seconds, nanoseconds).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StashedAttributes(Access, [StashedTime; 3]);

impl From<Attributes> for StashedAttributes {
    fn from(Attributes { access, accessed, modified, changed }: Attributes) -> Self {
        Self(access, [accessed, modified, changed].map(Into::into))
    }
}

impl From<StashedAttributes> for Attributes {
    fn from(StashedAttributes(access, times): StashedAttributes) -> Self {
        let [accessed, modified, changed] = times.map(Into::into);
        Self { access, accessed, modified, changed }
    }
}

impl StashedAttributes {
    /// The time of a write as one word, for a write that changes nothing else.
    pub fn word_of_write(attributes: &Attributes) -> u64 {
        attributes.modified.timestamp_nanos_opt().unwrap_or(0).cast_unsigned()
    }

    /// The attributes after that write. Zero stands for none.
    pub fn after_write(self, word: u64) -> Attributes {
        let (own, time) =
            (Attributes::from(self), DateTime::from_timestamp_nanos(word.cast_signed()));
        if word == 0 { own } else { Attributes { modified: time, changed: time, ..own } }
    }
}

#[derive(Serialize, Deserialize)]
pub struct StashedEntry {
    kind: Kind,
    pub size: u64,
    modified: Option<StashedTime>,
    access: Option<Access>,
    details: Option<(u64, u64, u32, [StashedTime; 2])>,
    acl: Option<Arc<[u8]>>,
    is_partial: bool,
}

impl From<&Entry> for StashedEntry {
    fn from(entry: &Entry) -> Self {
        let details = |Details { device, inode, links, accessed, changed }| {
            (device, inode, links, [accessed, changed].map(Into::into))
        };
        Self {
            kind: entry.kind.clone(),
            size: entry.size,
            modified: entry.modified.map(Into::into),
            access: entry.access,
            details: entry.details.map(details),
            acl: entry.acl.clone(),
            is_partial: entry.is_partial,
        }
    }
}

impl From<StashedEntry> for Entry {
    fn from(stashed: StashedEntry) -> Self {
        let StashedEntry { kind, size, modified, access, details, acl, is_partial } = stashed;
        let details = details.map(|(device, inode, links, times)| {
            let [accessed, changed] = times.map(Into::into);
            Details { device, inode, links, accessed, changed }
        });
        let modified = modified.map(Into::into);
        Self { kind, size, modified, access, details, acl, is_partial, is_readable: false }
    }
}
