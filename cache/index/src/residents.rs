//! The order of the values in memory: by arrival while they wait for the disk, then by last use
//! within their heap.

use tierio_policy::Slot;
use tierio_store::placements::Placement;

use crate::accounts::AccountId;
use crate::table::KeyTable;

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

    pub fn iter(&self, table: &KeyTable) -> impl Iterator<Item = Slot> {
        std::iter::successors(self.oldest(), |&slot| Self::newer(table, slot))
    }

    pub fn newer(table: &KeyTable, slot: Slot) -> Option<Slot> {
        Some(table[slot].newer).filter(|&newer| newer != END)
    }

    fn push(&mut self, table: &mut KeyTable, slot: Slot) {
        (table[slot].older, table[slot].newer) = (self.newest, END);
        match self.newest {
            END => self.oldest = slot,
            newest => table[newest].newer = slot,
        }
        self.newest = slot;
        self.len += 1;
    }

    fn remove(&mut self, table: &mut KeyTable, slot: Slot) {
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
    /// There is a list for each account that has had values in a heap of its own.
    settled: Vec<List>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Residence {
    Queued,
    Settled,
}

impl Residents {
    pub fn settled(&mut self, home: AccountId) -> &mut List {
        if self.settled.len() <= home.into() {
            self.settled.resize_with(usize::from(home) + 1, List::default);
        }
        &mut self.settled[usize::from(home)]
    }

    pub fn all_settled(&self, table: &KeyTable) -> impl Iterator<Item = Slot> {
        self.settled.iter().flat_map(|list| list.iter(table))
    }

    fn list(&mut self, table: &KeyTable, slot: Slot, residence: Residence) -> &mut List {
        match residence {
            Residence::Queued => &mut self.queued,
            Residence::Settled => self.settled(table.namespaces.home_of(table[slot].namespace)),
        }
    }

    /// Links the entry into its list. Call it after any change to the entry's memory or placement.
    pub fn add(&mut self, table: &mut KeyTable, slot: Slot, placement: &Placement) {
        let residence = match placement {
            _ if table[slot].memory.is_none() => return,
            Placement::Writing => return,
            Placement::Queued { .. } => Residence::Queued,
            _ => Residence::Settled,
        };
        table[slot].residence = Some(residence);
        self.list(table, slot, residence).push(table, slot);
    }

    /// Unlinks the entry. Call it before any change to the entry's memory or placement.
    pub fn remove(&mut self, table: &mut KeyTable, slot: Slot) {
        if let Some(residence) = table[slot].residence.take() {
            self.list(table, slot, residence).remove(table, slot);
        }
    }

    pub fn note_use(&mut self, table: &mut KeyTable, slot: Slot) {
        if table[slot].residence == Some(Residence::Settled) {
            let list = self.list(table, slot, Residence::Settled);
            list.remove(table, slot);
            list.push(table, slot);
        }
    }
}
