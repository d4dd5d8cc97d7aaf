//! The order of the values in memory.
//!
//! Those that wait for the disk queue in order of arrival. The others are in two lists by last use,
//! so that one pass over many values does not push out those that are read again and again.

use super::entry::{Flag, Placement};
use super::policy::Slot;
use super::table::Table;

const END: Slot = Slot::MAX;
/// The favoured list holds at most this many values for each of the other's.
const FAVOURED_PER_PLAIN: usize = 3;

pub struct List {
    oldest: Slot,
    newest: Slot,
    len: usize,
}

impl Default for List {
    fn default() -> Self {
        Self { oldest: END, newest: END, len: 0 }
    }
}

impl List {
    pub fn oldest(&self) -> Option<Slot> {
        Some(self.oldest).filter(|&slot| slot != END)
    }

    fn iter(&self, table: &Table) -> impl Iterator<Item = Slot> {
        std::iter::successors(self.oldest(), |&slot| Some(table[slot].newer).filter(|&n| n != END))
    }

    fn push(&mut self, table: &mut Table, slot: Slot) {
        (table[slot].older, table[slot].newer) = (self.newest, END);
        match self.newest {
            END => self.oldest = slot,
            newest => table[newest].newer = slot,
        }
        self.newest = slot;
        self.len += 1;
    }

    fn remove(&mut self, table: &mut Table, slot: Slot) {
        let (older, newer) = (table[slot].older, table[slot].newer);
        match older {
            END => self.oldest = newer,
            older => table[older].newer = newer,
        }
        match newer {
            END => self.newest = older,
            newer => table[newer].older = older,
        }
        self.len -= 1;
    }
}

#[derive(Default)]
pub struct Residents {
    pub queued: List,
    plain: List,
    favoured: List,
}

impl Residents {
    fn list_of(&mut self, table: &Table, slot: Slot) -> Option<&mut List> {
        let entry = &table[slot];
        match entry.placement {
            _ if entry.memory.is_none() => None,
            Placement::Writing => None,
            Placement::Queued { .. } => Some(&mut self.queued),
            _ if entry.is(Flag::Favoured) => Some(&mut self.favoured),
            _ => Some(&mut self.plain),
        }
    }

    /// Comes after any change to the entry's memory or placement.
    pub fn add(&mut self, table: &mut Table, slot: Slot) {
        if let Some(list) = self.list_of(table, slot) {
            list.push(table, slot);
        }
    }

    /// Comes before any such change.
    pub fn remove(&mut self, table: &mut Table, slot: Slot) {
        if let Some(list) = self.list_of(table, slot) {
            list.remove(table, slot);
        }
    }

    pub fn note_use(&mut self, table: &mut Table, slot: Slot, is_favoured: bool) {
        if table[slot].placement.is_unwritten() {
            return table[slot].set(Flag::Favoured, is_favoured);
        }
        self.remove(table, slot);
        table[slot].set(Flag::Favoured, is_favoured);
        self.add(table, slot);
    }

    /// How many values wait for nothing.
    pub fn settled_len(&self) -> usize {
        self.plain.len + self.favoured.len
    }

    pub fn settled(&self, table: &Table) -> impl Iterator<Item = Slot> {
        self.plain.iter(table).chain(self.favoured.iter(table))
    }

    /// Of the settled values, the next to leave memory.
    pub fn least_used(&mut self, table: &mut Table) -> Option<Slot> {
        if self.favoured.len > self.plain.len * FAVOURED_PER_PLAIN {
            self.note_use(table, self.favoured.oldest, false);
        }
        self.plain.oldest()
    }
}
