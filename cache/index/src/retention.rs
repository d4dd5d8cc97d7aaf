//! Which key goes next: the policy's choice, but for holds and for the put that needs the room.
//!
//! A lookup *holds* its keys for a few seconds, since the engine that was told of a hit is about to
//! get them.

use std::ops::RangeInclusive;

use tierio_policy::{Group, Groups, Slot};
use tierio_types::load::LoadId;
use tierio_types::object::ObjectId;

use crate::KeyIndex;
use crate::accounts::{Account, AccountId, OWNER, account_of, groups_of};
use crate::entry::{Flag, HOLD_SECONDS, Now};

/// What is known of whoever needs room, since that decides which keys may go for it.
#[derive(Clone, Copy)]
pub struct Need {
    pub now: Now,
    /// The key that a put replaces, and the one that it follows in its chain.
    pub spared: [Option<Slot>; 2],
    /// How many keys of its chain the put has placed.
    pub chained_keys: usize,
}

impl Need {
    pub fn plain(now: Now) -> Self {
        Self { now, spared: [None; 2], chained_keys: 0 }
    }

    pub fn spares(&self, slot: Slot) -> bool {
        self.spared.contains(&Some(slot))
    }
}

/// The bounds of some namespaces' keys, in a set that is ordered by namespace.
pub fn slots_of(Groups { first, last }: Groups) -> RangeInclusive<(Group, Slot)> {
    (first, 0)..=(last, Slot::MAX)
}

impl KeyIndex {
    pub fn note_lookup(&mut self, slot: Slot, now: Now) {
        self.note_read(slot, now);
        self.table[slot].set(Flag::Held, true);
    }

    pub fn note_get(&mut self, slot: Slot, now: Now) {
        self.note_read(slot, now);
        self.end_hold(slot);
        self.residents.note_use(&mut self.table, slot);
    }

    /// A put of a key that is there shows that it is wanted, but not that it is read.
    pub fn note_put(&mut self, slot: Slot) {
        self.readmit(slot);
        self.policy.refresh(slot);
        self.end_hold(slot);
    }

    /// Ends the holds on a key and its ancestors. A client that stores what follows a key has
    /// already loaded the chain up to it.
    pub fn end_holds_up_to(&mut self, mut next: Option<Slot>) {
        while let Some(slot) = next.filter(|&slot| self.table[slot].is(Flag::Held)) {
            self.end_hold(slot);
            next = self.policy.parent(slot);
        }
    }

    /// Lookups and the get that follows them are one use.
    fn note_read(&mut self, slot: Slot, now: Now) {
        match self.table[slot].is_held(now) {
            _ if self.readmit(slot) => {}
            true => self.policy.refresh(slot),
            false => self.policy.reuse(slot),
        }
        self.table[slot].note_read(now);
        self.orphans.set(&mut self.table[slot], slot, false);
    }

    fn end_hold(&mut self, slot: Slot) {
        self.table[slot].set(Flag::Held, false);
        self.put_back(slot);
    }

    fn put_back(&mut self, slot: Slot) {
        if self.table[slot].is(Flag::SetAside) {
            self.table[slot].set(Flag::SetAside, false);
            self.policy.restore(slot);
        }
    }

    /// The accounts that pass the test, in the order in which they give way.
    fn givers(
        &self,
        is_candidate: fn(&Account) -> bool,
    ) -> impl Iterator<Item = AccountId> + use<> {
        let bytes_of = |id, account: &Account| {
            let of_files = if id == OWNER { self.blocks.bytes() } else { 0 };
            is_candidate(account).then(|| account.charged_bytes.saturating_sub(of_files))
        };
        self.table.namespaces.accounts.fullest_first(bytes_of).into_iter().map(|(_, id)| id)
    }

    /// Evicts one of the keys whose values belong in this account's heap, if there is one.
    pub fn evict_at_home(&mut self, home: AccountId, need: Need) -> bool {
        match home {
            OWNER => (self.givers(|account| account.budget.is_none()))
                .any(|account| self.evict_one(groups_of(account), need)),
            tenant => self.evict_one(groups_of(tenant), need),
        }
    }

    /// The key that goes next for lack of room on the disk.
    pub fn next_disk_victim(&mut self, need: Need) -> Option<Slot> {
        self.givers(Account::uses_disk).find_map(|id| self.next_victim(groups_of(id), need))
    }

    /// Returns whether there was a key to evict. The groups are one namespace, or an account's.
    pub(crate) fn evict_one(&mut self, groups: Groups, need: Need) -> bool {
        let mut evictable = self.evictable.range(slots_of(groups)).map(|(key, _)| key.1);
        evictable
            .find(|&slot| !need.spares(slot))
            .or_else(|| self.next_victim(groups, need))
            .map(|slot| self.evict(slot))
            .is_some()
    }

    fn next_victim(&mut self, groups: Groups, need: Need) -> Option<Slot> {
        if let Some(orphan) = self.orphans.within(groups).find(|&slot| !need.spares(slot)) {
            return Some(orphan);
        }
        while let Some(&(slot, until)) = self.set_aside.front()
            && (until < need.now.seconds || !self.table[slot].is(Flag::SetAside))
        {
            self.set_aside.pop_front();
            self.put_back(slot);
        }
        let mut has_spared = false;
        let victim = loop {
            let Some(slot) = self.policy.victim(groups) else {
                break self.give_up_hold(groups, need);
            };
            if need.spares(slot) {
                has_spared = true;
            } else if self.table[slot].is_held(need.now) {
                self.table[slot].set(Flag::SetAside, true);
                self.set_aside.push_back((slot, need.now.seconds + HOLD_SECONDS));
            } else {
                break Some(slot);
            }
            self.policy.set_aside(slot);
        };
        for slot in need.spared.into_iter().flatten().filter(|_| has_spared) {
            let entry = &self.table[slot];
            if self.policy.has(slot) && !entry.is(Flag::Pinned) && !entry.is(Flag::SetAside) {
                self.policy.restore(slot);
            }
        }
        victim
    }

    /// Marks the policy's victim as evictable. Evicting a value on a device frees nothing until its
    /// segment is reclaimed, so it is served until then, and any use readmits it. That keeps the
    /// devices full of values while reclaiming moves few. Any other victim is evicted at once.
    pub fn make_evictable(&mut self, slot: Slot) {
        let entry = &self.table[slot];
        if !self.placements.is_on_raw_device(slot) || entry.is(Flag::Orphan) {
            return self.evict(slot);
        }
        self.evictable.insert((entry.namespace, slot), self.parent_fingerprint(slot));
        self.placements.set_evictable(slot, true);
        self.policy.evict(slot, self.table.fingerprint_of(slot));
        [Flag::Held, Flag::SetAside].into_iter().for_each(|flag| self.table[slot].set(flag, false));
    }

    pub fn has_evictable_keys(&self) -> bool {
        !self.evictable.is_empty()
    }

    pub fn is_evictable(&self, slot: Slot) -> bool {
        self.evictable.contains_key(&(self.table[slot].namespace, slot))
    }

    /// Clears the key's evictable mark. If it had one, returns its parent's fingerprint, and the
    /// caller updates the policy.
    pub(crate) fn end_evictable(&mut self, slot: Slot) -> Option<Option<u64>> {
        let parent = self.evictable.remove(&(self.table[slot].namespace, slot))?;
        self.placements.set_evictable(slot, false);
        Some(parent)
    }

    /// Returns whether the key was evictable. To the policy it is a key that returns.
    pub(crate) fn readmit(&mut self, slot: Slot) -> bool {
        if self.evictable.is_empty() || self.policy.has(slot) {
            return false;
        }
        self.end_evictable(slot).map(|parent| self.enter_policy(slot, parent)).is_some()
    }

    pub(crate) fn parent_fingerprint(&self, slot: Slot) -> Option<u64> {
        let parent = self.policy.has(slot).then(|| self.policy.parent(slot)).flatten();
        parent.map(|parent| self.table.fingerprint_of(parent))
    }

    /// Enters the key in the policy, under the key whose fingerprint is `parent` if that is there.
    pub(crate) fn enter_policy(&mut self, slot: Slot, parent: Option<u64>) {
        let namespace = self.table[slot].namespace;
        let parent = parent.and_then(|parent| self.table.find_by_fingerprint(parent, |_| true));
        let parent =
            parent.filter(|&one| self.policy.has(one) && self.table[one].namespace == namespace);
        self.policy.insert(slot, namespace, self.table.fingerprint_of(slot), parent);
    }

    /// Removes all of a file's blocks, and returns their bytes.
    pub fn remove_file(&mut self, id: ObjectId) -> u64 {
        let (slots, cached_bytes) = (self.blocks.slots_of(id), self.blocks.cached_bytes(id));
        slots.into_iter().for_each(|slot| self.remove(slot));
        cached_bytes
    }

    /// Returns whether there was a file that `load` may evict.
    pub fn evict_file(&mut self, load: Option<LoadId>) -> bool {
        self.blocks.victim(load).map(|id| self.remove_file(id)).is_some()
    }

    /// Picks a victim when every candidate is held. Holds must not stop puts, so the oldest gives
    /// way, unless the put itself has filled half the cache: the end of so long a chain is worth
    /// less.
    fn give_up_hold(&mut self, groups: Groups, need: Need) -> Option<Slot> {
        let namespaces = &self.table.namespaces;
        let keys = match groups.first == groups.last {
            true => namespaces[groups.first].keys,
            false => namespaces.accounts[account_of(groups.first)].keys,
        };
        if need.chained_keys * 2 >= keys {
            return None;
        }
        self.set_aside.iter().map(|&(slot, _)| slot).find(|&slot| {
            let entry = &self.table[slot];
            entry.is(Flag::SetAside)
                && groups.contains(entry.namespace)
                && !need.spares(slot)
                && !self.policy.has_children(slot)
        })
    }
}
