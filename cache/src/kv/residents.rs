//! The order of the values in memory: by arrival while they wait for the disk, then by last use.

use super::entry::Placement;
use super::policy::Slot;
use super::table::Table;

const END: Slot = Slot::MAX;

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
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn oldest(&self) -> Option<Slot> {
        Some(self.oldest).filter(|&slot| slot != END)
    }

    pub fn iter(&self, table: &Table) -> impl Iterator<Item = Slot> {
        std::iter::successors(self.oldest(), |&slot| Self::newer(table, slot))
    }

    pub fn newer(table: &Table, slot: Slot) -> Option<Slot> {
        Some(table[slot].newer).filter(|&newer| newer != END)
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
    pub settled: List,
}

impl Residents {
    fn list_of(&mut self, table: &Table, slot: Slot) -> Option<&mut List> {
        match table[slot].placement {
            _ if table[slot].memory.is_none() => None,
            Placement::Writing => None,
            Placement::Queued { .. } => Some(&mut self.queued),
            _ => Some(&mut self.settled),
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

    pub fn note_use(&mut self, table: &mut Table, slot: Slot) {
        if !table[slot].placement.is_unwritten() {
            self.remove(table, slot);
            self.add(table, slot);
        }
    }
}
