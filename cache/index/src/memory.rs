//! Values in memory: finding room for one, lending it, and taking one in from the disk.
//!
//! A value lies only in its *home*: its tenant's heap, or else the node's.

use std::sync::Arc;

use futures::future::Shared;
use tierio_io::arena::{Draft, Heap, Lease, Shortage};
use tierio_policy::Slot;
use tokio::sync::oneshot;

use crate::KEYS_PER_STEP;
use crate::accounts::{Account, AccountId, Budget, OWNER, account_of};
use crate::residents::List;
use crate::{Flag, KeyIndex, Need, Now};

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

#[derive(Clone)]
pub enum Loaded {
    Value(Arc<Lease>),
    Miss,
    /// The value was moved or replaced under the read.
    LookAgain,
}

pub type Loading = Shared<oneshot::Receiver<Loaded>>;

/// A read from the disk, which all who want the value meanwhile share.
pub struct PendingLoad {
    serial: u64,
    outcome: Loading,
}

impl KeyIndex {
    /// Whether the disk is the larger tier, which holds every key. The other holds only some.
    pub fn disk_is_larger(&self) -> bool {
        self.disk_holds_bytes > self.heap.limit_bytes()
    }

    /// Sets what the disk can hold. Blocks of files may take up to half, and values the rest.
    pub fn set_disk_capacity(&mut self, bytes: usize) {
        self.disk_holds_bytes = bytes - self.blocks.bytes().min(bytes / 2);
    }

    /// What the larger tier holds.
    pub fn capacity_bytes(&self) -> usize {
        self.disk_holds_bytes.max(self.heap.limit_bytes())
    }

    /// What a tenant's values may take in all. With a disk, each is written there.
    pub(crate) fn capacity_of(&self, budget: &Budget) -> usize {
        match budget.disk_bytes > 0 && self.placements.has_disk() {
            true => budget.disk_bytes,
            false => budget.heap.limit_bytes(),
        }
    }

    /// As [`Self::disk_is_larger`], for the values of one heap.
    fn disk_is_larger_than(&self, home: AccountId) -> bool {
        let budget = self.table.namespaces.accounts[home].budget.as_ref();
        let disk_bytes = budget.map_or(usize::MAX, |budget| budget.disk_bytes);
        self.disk_holds_bytes.min(disk_bytes) > self.heap_at(home).limit_bytes()
    }

    /// The part of a total that belongs to the values of one heap.
    pub(crate) fn part_at(
        &self,
        home: AccountId,
        total: usize,
        of: fn(&Account) -> usize,
    ) -> usize {
        let accounts = &self.table.namespaces.accounts;
        if home == OWNER { total - accounts.total_of_served(of) } else { of(&accounts[home]) }
    }

    fn unwritten_bytes_at(&self, home: AccountId) -> usize {
        self.part_at(home, self.backlog.bytes(), |account| account.unwritten_bytes)
    }

    /// Whether `more_bytes` must wait for the disk. A quarter of memory is left to values that are
    /// being read, however slow the disk.
    pub fn is_behind(&self, home: AccountId, more_bytes: usize) -> bool {
        let (bytes, heap) = (self.unwritten_bytes_at(home), self.heap_at(home));
        self.disk_is_larger_than(home)
            && bytes > 0
            && (bytes + more_bytes > heap.limit_bytes() / 4 * 3 || self.ahead.is_full())
    }

    pub fn home_of(&self, namespace: &str) -> AccountId {
        self.table.namespaces.home_named(namespace)
    }

    pub fn heap_at(&self, home: AccountId) -> &Arc<Heap> {
        self.table.namespaces.accounts[home].budget.as_ref().map_or(&self.heap, |one| &one.heap)
    }

    /// The heap in which the namespace's values belong.
    pub fn heap_for(&self, namespace: &str) -> &Arc<Heap> {
        self.heap_at(self.home_of(namespace))
    }

    /// About how much the values take that belong in this heap, whether or not they are in it.
    pub fn value_bytes_in(&self, heap: &Arc<Heap>) -> usize {
        let accounts = &self.table.namespaces.accounts;
        match accounts.served().find(|(.., budget)| Arc::ptr_eq(&budget.heap, heap)) {
            Some((_, id, _)) => accounts[id].charged_bytes,
            None => {
                self.value_bytes().saturating_sub(accounts.total_of_served(|it| it.charged_bytes))
            }
        }
    }

    pub(crate) fn heap_of(&self, slot: Slot) -> &Arc<Heap> {
        self.heap_at(account_of(self.table[slot].namespace))
    }

    /// Gives a tenant another budget, or none. If its heap changes, its values leave memory, and
    /// those that are nowhere else are evicted. Returns whether there was room for its account.
    pub fn set_budget(&mut self, tenant: &str, budget: Option<Budget>) -> bool {
        let Some(id) = self.table.namespaces.accounts.find_or_add(tenant) else { return false };
        let old_heap = self.heap_at(id).clone();
        let is_moving = !Arc::ptr_eq(&old_heap, budget.as_ref().map_or(&self.heap, |it| &it.heap));
        for slot in (0..self.table.end()).take_while(|_| is_moving && old_heap.used_bytes() > 0) {
            let entry = &self.table[slot];
            if entry.is_in_memory() && account_of(entry.namespace) == id {
                match self.placements[slot].record() {
                    Some(_) => self.drop_from_memory(slot),
                    None => self.evict(slot),
                }
            }
        }
        // The account goes with its last key if it has no budget.
        let Some(id) = self.table.namespaces.accounts.find_or_add(tenant) else { return false };
        let account = &mut self.table.namespaces.accounts[id];
        let used_disk = account.uses_disk();
        account.budget = budget;
        if !used_disk && account.budget.is_some() {
            let unwritten = Vec::from_iter(self.residents.settled(id).iter(&self.table));
            unwritten.into_iter().for_each(|slot| self.queue(slot));
        }
        self.fit_budget(id, None, [0; 2], Need::plain(Now::read()));
        self.table.namespaces.accounts.drop_if_unused(id);
        true
    }

    pub fn lend(&self, slot: Slot) -> Option<Lease> {
        let entry = &self.table[slot];
        Some(self.heap_of(slot).lend(entry.memory.as_ref()?, entry.len()))
    }

    /// Whether the lease is of the key's present value.
    pub fn has(&self, slot: Slot, lease: &Lease) -> bool {
        let stored = self.table[slot].memory.as_ref();
        Arc::ptr_eq(lease.heap(), self.heap_of(slot)) && stored.is_some_and(|it| lease.is_of(it))
    }

    pub fn pending_load(&self, slot: Slot) -> Option<Loading> {
        self.loads.get(&slot).map(|load| load.outcome.clone())
    }

    /// Returns the serial for [`Self::end_load`].
    pub fn begin_load(&mut self, slot: Slot, outcome: Loading) -> u64 {
        self.last_load += 1;
        self.loads.insert(slot, PendingLoad { serial: self.last_load, outcome });
        self.last_load
    }

    /// Returns whether the key still has the value that was read.
    pub fn end_load(&mut self, slot: Slot, serial: u64) -> bool {
        let is_current = self.loads.get(&slot).is_some_and(|load| load.serial == serial);
        is_current && self.loads.remove(&slot).is_some()
    }

    /// Keeps a value that has been read from the disk in memory, and lends it.
    pub fn keep_in_memory(&mut self, slot: Slot, value: Draft) -> Lease {
        // The tenant may have got another heap during the read.
        if !Arc::ptr_eq(value.heap(), self.heap_of(slot)) {
            return value.into_lease();
        }
        let (stored, lease) = value.keep();
        self.table[slot].memory = Some(stored);
        self.residents.add(&mut self.table, slot, &self.placements[slot]);
        lease
    }

    pub(crate) fn drop_from_memory(&mut self, slot: Slot) {
        self.residents.remove(&mut self.table, slot);
        if let Some(stored) = self.table[slot].memory.take() {
            self.heap_of(slot).free(stored);
        }
    }

    pub fn try_allocate(&mut self, home: AccountId, len: usize, need: Need) -> Result<Draft, Lack> {
        loop {
            let heap = self.heap_at(home);
            match heap.try_allocate(len) {
                Ok(draft) => return Ok(draft),
                Err(Shortage::ArenaFull) if home == OWNER => return Err(Lack::Arena),
                Err(_) if heap.arena().is_frozen() => return Err(Lack::Loans),
                Err(_) => {}
            }
            // Nothing is evicted for a value that could not fit anyway.
            let spare_bytes = heap.limit_bytes().saturating_sub(Heap::room_for(len));
            let lent_bytes = heap.lent_bytes();
            if !self.has_disk_for(home) && self.pinned_bytes_at(home) > spare_bytes {
                return Err(Lack::Victims);
            }
            if lent_bytes > spare_bytes || !self.free_some_memory(home, need) {
                return Err(match (self.unwritten_bytes_at(home), lent_bytes) {
                    (0, 0) => Lack::Victims,
                    (0, _) => Lack::Loans,
                    _ => Lack::Disk,
                });
            }
        }
    }

    fn has_disk_for(&self, home: AccountId) -> bool {
        self.placements.has_disk() && self.table.namespaces.accounts[home].uses_disk()
    }

    fn free_some_memory(&mut self, home: AccountId, need: Need) -> bool {
        let disk_is_larger = self.disk_is_larger_than(home);
        if !disk_is_larger && self.evict_at_home(home, need) {
            return true;
        }
        if !self.has_disk_for(home) {
            return false;
        }
        let mut held = None;
        for _ in 0..self.residents.settled(home).len() {
            let Some(slot) = self.residents.settled(home).oldest() else { break };
            let entry = &self.table[slot];
            // A smaller disk would soon lose the value, though it may head the chain being put.
            let is_safe = disk_is_larger || entry.is(Flag::Pinned);
            if self.placements[slot].record().is_some() && is_safe {
                self.drop_from_memory(slot);
                return true;
            }
            // Memory has the only copy.
            if disk_is_larger && !entry.is(Flag::Pinned) && !need.spares(slot) {
                if !entry.is_held(need.now) {
                    self.evict(self.end_of_chain(slot, need));
                    return true;
                }
                held.get_or_insert(slot);
            }
            self.residents.note_use(&mut self.table, slot);
        }
        held.filter(|_| self.unwritten_bytes_at(home) == 0).map(|slot| self.evict(slot)).is_some()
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
