//! The versions of a pooled node's values, and which of them are due to be offered to others.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tierio_policy::Slot;
use tierio_store::extents::FileFields;
use tierio_types::clock::{self, Instant};
use tierio_types::version::{KvVersion, Role, Tag, Versioned};

/// All that is known of a value besides its bytes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct ValueInfo {
    pub len: usize,
    pub expires_at_ms: Option<u64>,
    pub file: Option<FileFields>,
}

pub type VersionedValue = Versioned<ValueInfo>;

#[derive(Default)]
pub struct Versions {
    /// This node's part of a version. Outside a pool there is none, and values get no version.
    writer: Option<u32>,
    /// The values that have yet to be offered, each with the time from which it is due.
    due: BTreeMap<Slot, Instant>,
    due_in_order: BTreeSet<(Instant, Slot)>,
    by_slot: Vec<Tag>,
    latest_us: u64,
}

impl Versions {
    pub fn bytes_per_key(&self) -> usize {
        if self.by_slot.is_empty() { 0 } else { size_of::<Tag>() }
    }

    pub fn tag(&self, slot: Slot) -> Tag {
        self.by_slot.get(slot as usize).copied().unwrap_or_default()
    }

    pub fn set(&mut self, slot: Slot, tag: Tag) {
        self.observe(tag.version);
        if self.by_slot.len() <= slot as usize {
            self.by_slot.resize(slot as usize + 1, Tag::default());
        }
        self.by_slot[slot as usize] = tag;
    }

    pub fn clear(&mut self, slot: Slot) {
        if let Some(tag) = self.by_slot.get_mut(slot as usize) {
            *tag = Tag::default();
            self.due.remove(&slot).map(|at| self.due_in_order.remove(&(at, slot)));
        }
    }

    pub fn restore(&mut self, slot: Slot, tag: Tag) {
        self.set(slot, tag);
        if matches!(tag.role, Role::Owed | Role::Private) {
            self.offer_at(slot, Instant::now());
        }
    }

    /// Gives the latest time that the node has now seen.
    pub fn observe(&mut self, version: KvVersion) -> KvVersion {
        self.latest_us = self.latest_us.max(version.time_us);
        KvVersion { time_us: self.latest_us, writer: 0 }
    }

    /// Gives a version that is newer than all that the node has seen.
    pub fn next_version(&mut self) -> KvVersion {
        let now_us = clock::since_1970().as_micros().try_into().unwrap_or(u64::MAX);
        self.latest_us = self.latest_us.saturating_add(1).max(now_us);
        KvVersion { time_us: self.latest_us, writer: self.writer.unwrap_or(0) }
    }

    /// Gives a value written on this node a new version, if the node is in a pool.
    pub fn renew(&mut self, slot: Slot, role: Role) {
        if self.writer.is_some() {
            let version = self.next_version();
            self.set(slot, Tag { version, role });
        }
    }

    pub fn is_own(&self, version: KvVersion) -> bool {
        self.writer == Some(version.writer)
    }

    /// From now on this node's writes get versions.
    pub fn start_writing(&mut self) {
        self.writer = Some(fastrand::u32(..));
    }

    pub fn offer_at(&mut self, slot: Slot, at: Instant) {
        self.due.insert(slot, at).map(|before| self.due_in_order.remove(&(before, slot)));
        self.due_in_order.insert((at, slot));
    }

    pub fn is_due(&self, slot: Slot) -> bool {
        self.due.contains_key(&slot)
    }

    pub fn due_count(&self) -> usize {
        self.due.len()
    }

    /// Takes what is due by `now`, or else all.
    pub fn take_due(&mut self, now: Option<Instant>) -> Vec<Slot> {
        let mut slots = Vec::new();
        while let Some(&(at, slot)) = self.due_in_order.first()
            && now.is_none_or(|now| at <= now)
        {
            self.due_in_order.pop_first();
            self.due.remove(&slot);
            slots.push(slot);
        }
        slots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_is_newer_than_one_from_a_clock_that_is_ahead() {
        let mut versions = Versions::default();
        let ahead = KvVersion {
            time_us: versions.next_version().time_us + 3_600_000_000,
            writer: u32::MAX,
        };
        versions.observe(ahead);
        let next = versions.next_version();
        assert!(ahead < next && next < versions.next_version());
    }
}
