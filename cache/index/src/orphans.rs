//! Keys that were put after a key which there was no room for.
//!
//! They are stored, but go before all others unless someone reads them. Otherwise the rest of a
//! chain that is too long would push out its own head.

use std::collections::BTreeSet;

use tierio_policy::{Group, Groups, Slot};

use crate::entry::{Flag, KeyEntry};
use crate::retention::slots_of;

#[derive(Default)]
pub struct Orphans(BTreeSet<(Group, Slot)>);

impl Orphans {
    pub fn set(&mut self, entry: &mut KeyEntry, slot: Slot, is_orphan: bool) {
        if entry.is(Flag::Orphan) != is_orphan {
            entry.set(Flag::Orphan, is_orphan);
            match is_orphan {
                true => self.0.insert((entry.namespace, slot)),
                false => self.0.remove(&(entry.namespace, slot)),
            };
        }
    }

    pub fn within(&self, groups: Groups) -> impl Iterator<Item = Slot> {
        self.0.range(slots_of(groups)).map(|&(_, slot)| slot)
    }
}
