//! A map for the few slots that are busy at a time.

use slab::Slab;
use tierio_policy::Slot;

const NONE: u32 = u32::MAX;

/// A batch's keys have neighbouring slots, so this stays in the processor's cache where a hash table
/// would miss it for each key.
#[derive(Default)]
pub struct SlotMap<T> {
    positions: Vec<u32>,
    values: Slab<T>,
}

impl<T: Default> SlotMap<T> {
    pub const BYTES_PER_SLOT: usize = size_of::<u32>();

    fn position(&self, slot: Slot) -> Option<usize> {
        self.positions.get(slot as usize).filter(|&&at| at != NONE).map(|&at| at as usize)
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        (0..).zip(&self.positions).filter(|&(_, &at)| at != NONE).map(|(slot, _)| slot)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.values.iter_mut().map(|(_, value)| value)
    }

    pub fn get(&self, slot: Slot) -> Option<&T> {
        self.position(slot).map(|at| &self.values[at])
    }

    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.position(slot).map(|at| &mut self.values[at])
    }

    pub fn get_or_add(&mut self, slot: Slot) -> &mut T {
        let at = self.position(slot).unwrap_or_else(|| {
            let at = self.values.insert(T::default());
            self.positions.resize(self.positions.len().max(slot as usize + 1), NONE);
            self.positions[slot as usize] = at.try_into().expect("there are no more than slots");
            at
        });
        &mut self.values[at]
    }

    pub fn remove(&mut self, slot: Slot) -> Option<T> {
        let value = self.values.remove(self.position(slot)?);
        self.positions[slot as usize] = NONE;
        // Otherwise the next keys would get positions in the order in which these have left.
        if self.values.is_empty() {
            self.values.clear();
        }
        Some(value)
    }
}
