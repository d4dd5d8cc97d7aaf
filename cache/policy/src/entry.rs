//! What the policy keeps for each slot, packed into 32 bytes.

use super::{Group, Slot, Tick};

pub const NO_SLOT: Slot = Slot::MAX;

/// How often a key has been reused, counting across evictions and saturating at the last class.
pub type ReuseClass = u8;
pub const CLASSES: usize = 5;

pub fn promoted(class: ReuseClass) -> ReuseClass {
    class + ReuseClass::from(usize::from(class) + 1 < CLASSES)
}

/// Leaves 48 bits for a tick: nine years of one process at a million inserts a second.
const GROUP_BITS: u32 = Group::BITS;
const STATE_BITS: u32 = 8;
const CLASS_MASK: u64 = 0x0f;
const QUEUED: u64 = 0x10;
const SET_ASIDE: u64 = 0x20;

#[derive(Clone, Copy)]
pub struct PolicyEntry {
    pub older: Slot,
    pub newer: Slot,
    /// May name a slot that has since been vacated or reused: see [`PolicyEntry::predates`].
    pub parent: Slot,
    pub children: u32,
    born_and_group: u64,
    used_and_state: u64,
}

const _: () = assert!(size_of::<PolicyEntry>() == 32);

impl PolicyEntry {
    /// Born after everything, so that it is nobody's parent.
    pub const VACANT: Self = Self {
        older: NO_SLOT,
        newer: NO_SLOT,
        parent: NO_SLOT,
        children: 0,
        born_and_group: u64::MAX,
        used_and_state: 0,
    };

    pub fn new(now: Tick, group: Group, class: ReuseClass, parent: Option<Slot>) -> Self {
        Self {
            parent: parent.unwrap_or(NO_SLOT),
            born_and_group: now << GROUP_BITS | u64::from(group),
            used_and_state: now << STATE_BITS | u64::from(class),
            ..Self::VACANT
        }
    }

    pub fn is_live(&self) -> bool {
        self.born_and_group != Self::VACANT.born_and_group
    }

    /// A parent is born before its child, and whatever takes the parent's slot is born after.
    pub fn predates(&self, other: &Self) -> bool {
        self.born_and_group < other.born_and_group
    }

    pub fn born(&self) -> Tick {
        self.born_and_group >> GROUP_BITS
    }

    pub fn group(&self) -> Group {
        (self.born_and_group & 0xffff) as Group
    }

    pub fn class(&self) -> ReuseClass {
        (self.used_and_state & CLASS_MASK) as ReuseClass
    }

    pub fn last_used(&self) -> Tick {
        self.used_and_state >> STATE_BITS
    }

    pub fn mark_used(&mut self, now: Tick, class: ReuseClass) {
        let flags = self.used_and_state & (QUEUED | SET_ASIDE);
        self.used_and_state = now << STATE_BITS | flags | u64::from(class);
    }

    pub fn is_evictable(&self) -> bool {
        self.children == 0 && self.used_and_state & SET_ASIDE == 0
    }

    pub fn mark_set_aside(&mut self, set_aside: bool) {
        self.mark(SET_ASIDE, set_aside);
    }

    pub fn is_queued(&self) -> bool {
        self.used_and_state & QUEUED != 0
    }

    pub fn mark_queued(&mut self, queued: bool) {
        self.mark(QUEUED, queued);
    }

    fn mark(&mut self, flag: u64, on: bool) {
        self.used_and_state = self.used_and_state & !flag | if on { flag } else { 0 };
    }
}
