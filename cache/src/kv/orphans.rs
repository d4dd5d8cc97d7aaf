//! Keys that were put after a key which there was no room for.
//!
//! They are stored, but go before all others unless someone reads them. Otherwise the rest of a
//! chain that is too long would push out its own head.

use super::entry::{Flag, Now};
use super::policy::{Group, Slot};
use super::retention::Need;
use super::state::State;
use super::table::fingerprint_in;

/// What a new key follows.
#[derive(Clone, Copy, PartialEq)]
pub enum Parent {
    /// Also for a key that the node has never seen, which may be on its way in another put.
    None,
    Key(Slot),
    Lost,
}

impl Parent {
    pub fn slot(self) -> Option<Slot> {
        if let Self::Key(slot) = self { Some(slot) } else { None }
    }
}

impl State {
    pub fn parent_named(&self, namespace: &str, key: &[u8], now: Now) -> Parent {
        match self.find_named(namespace, key, now) {
            Some(slot) if self.table[slot].is(Flag::Orphan) => Parent::Lost,
            Some(slot) => Parent::Key(slot),
            None if self.policy.remembers(fingerprint_in(namespace, key)) => Parent::Lost,
            None => Parent::None,
        }
    }

    pub fn note_refused(&mut self, namespace: &str, key: &[u8]) {
        self.policy.turn_away(fingerprint_in(namespace, key));
    }

    pub fn set_orphan(&mut self, slot: Slot, is_orphan: bool) {
        let entry = &mut self.table[slot];
        if entry.is(Flag::Orphan) != is_orphan {
            entry.set(Flag::Orphan, is_orphan);
            let member = (entry.namespace, slot);
            match is_orphan {
                true => self.orphans.insert(member),
                false => self.orphans.remove(&member),
            };
        }
    }

    pub fn any_orphan(&self, namespace: Option<Group>, need: Need) -> Option<Slot> {
        let (first, last) = namespace.map_or((0, Group::MAX), |id| (id, id));
        let mut slots = self.orphans.range((first, 0)..=(last, Slot::MAX)).map(|&(_, slot)| slot);
        slots.find(|&slot| !need.spares(slot))
    }
}
