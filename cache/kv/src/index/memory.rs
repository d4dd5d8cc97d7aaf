//! Values in memory: finding room for one, lending it, and taking one in from the disk.

use tierio_io::arena::{Draft, Heap, Lease, Shortage};
use tierio_policy::Slot;

use super::residents::List;
use super::{Flag, KeyIndex, Need};
use crate::KEYS_PER_STEP;
use crate::load::Loading;

/// Why there is no memory for a value.
#[derive(Clone, Copy, PartialEq)]
pub enum Lack {
    /// Files have to give way.
    Arena,
    /// The disk has to catch up.
    Disk,
    /// Clients have to finish copying.
    Loans,
    /// Nothing may be evicted, and waiting will not change that.
    Victims,
}

impl Lack {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Arena => "blocks of files do not give up their memory",
            Self::Disk => "the disk has yet to take the values in memory",
            Self::Loans => "clients have borrowed the memory",
            Self::Victims => "memory is full of keys that are pinned, held or in its own chain",
        }
    }
}

/// A read from the disk, which all who want the value meanwhile share.
pub struct PendingLoad {
    serial: u64,
    outcome: Loading,
}

impl KeyIndex {
    /// Whether the disk is the larger tier, which holds every key. The other holds only some.
    pub(crate) fn disk_is_larger(&self) -> bool {
        self.disk_holds_bytes > self.heap.limit_bytes()
    }

    /// Sets what the disk can hold. Blocks of files may take up to half, and values the rest.
    pub(crate) fn set_disk_capacity(&mut self, bytes: usize) {
        self.disk_holds_bytes = bytes - self.blocks.bytes().min(bytes / 2);
    }

    /// What the larger tier holds.
    pub fn capacity_bytes(&self) -> usize {
        self.disk_holds_bytes.max(self.heap.limit_bytes())
    }

    pub fn lend(&self, slot: Slot) -> Option<Lease> {
        let entry = &self.table[slot];
        Some(self.heap.lend(entry.memory.as_ref()?, entry.len()))
    }

    pub(crate) fn pending_load(&self, slot: Slot) -> Option<Loading> {
        self.loads.get(&slot).map(|load| load.outcome.clone())
    }

    /// Returns the serial for [`Self::end_load`].
    pub(crate) fn begin_load(&mut self, slot: Slot, outcome: Loading) -> u64 {
        self.last_load += 1;
        self.loads.insert(slot, PendingLoad { serial: self.last_load, outcome });
        self.last_load
    }

    /// Returns whether the key still has the value that was read.
    pub(crate) fn end_load(&mut self, slot: Slot, serial: u64) -> bool {
        let is_current = self.loads.get(&slot).is_some_and(|load| load.serial == serial);
        is_current && self.loads.remove(&slot).is_some()
    }

    /// Keeps a value that has been read from the disk in memory, and lends it.
    pub(crate) fn keep_in_memory(&mut self, slot: Slot, value: Draft) -> Lease {
        let (stored, lease) = value.keep();
        self.table[slot].memory = Some(stored);
        self.residents.add(&mut self.table, slot, &self.placements[slot]);
        lease
    }

    pub(super) fn drop_from_memory(&mut self, slot: Slot) {
        self.residents.remove(&mut self.table, slot);
        if let Some(stored) = self.table[slot].memory.take() {
            self.heap.free(stored);
        }
    }

    pub(crate) fn try_allocate(&mut self, len: usize, need: Need) -> Result<Draft, Lack> {
        loop {
            match self.heap.try_allocate(len) {
                Ok(draft) => return Ok(draft),
                Err(Shortage::ArenaFull) => return Err(Lack::Arena),
                Err(Shortage::AtLimit) => {}
            }
            // Nothing is evicted for a value that could not fit anyway.
            let spare_bytes = self.heap.limit_bytes().saturating_sub(Heap::room_for(len));
            let lent_bytes = self.heap.lent_bytes();
            if !self.placements.has_disk() && self.pins.bytes > spare_bytes {
                return Err(Lack::Victims);
            }
            if lent_bytes > spare_bytes || !self.free_some_memory(need) {
                return Err(match (self.backlog.bytes(), lent_bytes) {
                    (0, 0) => Lack::Victims,
                    (0, _) => Lack::Loans,
                    _ => Lack::Disk,
                });
            }
        }
    }

    fn free_some_memory(&mut self, need: Need) -> bool {
        if !self.disk_is_larger() && self.evict_one(None, need) {
            return true;
        }
        if !self.placements.has_disk() {
            return false;
        }
        let mut held = None;
        for _ in 0..self.residents.settled.len() {
            let Some(slot) = self.residents.settled.oldest() else { break };
            let entry = &self.table[slot];
            // A smaller disk would soon lose the value, though it may head the chain being put.
            let is_safe = self.disk_is_larger() || entry.is(Flag::Pinned);
            if self.placements[slot].record().is_some() && is_safe {
                self.drop_from_memory(slot);
                return true;
            }
            // Memory has the only copy.
            if self.disk_is_larger() && !entry.is(Flag::Pinned) && !need.spares(slot) {
                if !entry.is_held(need.now) {
                    self.evict(self.end_of_chain(slot, need));
                    return true;
                }
                held.get_or_insert(slot);
            }
            self.residents.note_use(&mut self.table, slot);
        }
        held.filter(|_| self.backlog.bytes() == 0).map(|slot| self.evict(slot)).is_some()
    }

    /// The last of the keys that follow this one both in its chain and in the order of memory.
    fn end_of_chain(&self, slot: Slot, need: Need) -> Slot {
        let next = |&parent: &Slot| {
            List::newer(&self.table, parent).filter(|&slot| {
                let entry = &self.table[slot];
                self.policy.parent(slot) == Some(parent)
                    && self.placements[slot].record().is_none()
                    && !(entry.is(Flag::Pinned) || entry.is_held(need.now))
                    && !need.spares(slot)
            })
        };
        std::iter::successors(Some(slot), next).take(KEYS_PER_STEP).last().unwrap_or(slot)
    }
}
