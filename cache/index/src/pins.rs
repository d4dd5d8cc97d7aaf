//! Keys that clients keep from eviction.

use std::collections::HashMap;
use std::sync::Arc;

use tierio_policy::Slot;

use crate::accounts::{AccountId, OWNER, account_of, charge};
use crate::{Flag, KeyEntry, KeyIndex, Need, Now};

/// Tells the pinning of one key from that of a later key in the same slot.
type PinId = u64;

#[derive(Default)]
pub struct Pins {
    /// Each pinned key has the number of clients that pin it.
    by_slot: HashMap<Slot, (PinId, usize)>,
    last_id: PinId,
    pub bytes: usize,
    /// The sum of [`charge`] over the pinned values.
    pub charge: usize,
}

/// One client's pins, with how often it has made each.
#[derive(Default)]
pub struct OwnPins {
    by_slot: HashMap<Slot, OwnPin>,
    /// The pins of keys that have gone are dropped when the list has grown to this length.
    prune_at: usize,
}

struct OwnPin {
    id: PinId,
    count: usize,
    _token: Arc<()>,
}

impl Pins {
    /// The pins of a key end with it.
    pub fn forget(&mut self, slot: Slot) {
        if !self.by_slot.is_empty() {
            self.by_slot.remove(&slot);
        }
    }

    fn is_current(&self, slot: Slot, id: PinId) -> bool {
        self.by_slot.get(&slot).is_some_and(|pin| pin.0 == id)
    }
}

impl KeyIndex {
    pub fn pinned_keys(&self) -> usize {
        self.pins.by_slot.len()
    }

    /// What is pinned of the node's larger tier.
    pub fn pinned_bytes(&self) -> usize {
        if self.disk_is_larger() { self.pins.bytes } else { self.pinned_bytes_at(OWNER) }
    }

    pub(crate) fn pinned_bytes_at(&self, home: AccountId) -> usize {
        self.part_at(home, self.pins.bytes, |account| account.pinned_bytes)
    }

    /// Whether the entry's account may pin a value of `len` in place of `old_len`. With more than the
    /// capacity, values that only memory has could leave no room to load the others. A tenant gets
    /// half of its own, and all tenants together half of the disk, so that pins stop nobody's puts.
    pub(crate) fn may_pin(&self, entry: &KeyEntry, [old_len, len]: [usize; 2]) -> bool {
        let (accounts, id) = (&self.table.namespaces.accounts, account_of(entry.namespace));
        let more_bytes = charge(len) - charge(old_len);
        let of_tenants = self.pins.charge - accounts[OWNER].pinned_charge + more_bytes;
        match &accounts[id].budget {
            None if id == OWNER => self.pinned_bytes() + len - old_len <= self.capacity_bytes(),
            None => of_tenants <= self.capacity_bytes() / 2,
            Some(budget) => {
                let own_bytes = accounts[id].pinned_charge + more_bytes;
                own_bytes <= self.capacity_of(budget) / 2
                    && (own_bytes <= budget.heap.limit_bytes() / 2
                        || of_tenants <= self.disk_holds_bytes / 2)
            }
        }
    }

    /// Returns whether there was room for the pin.
    pub fn pin(&mut self, slot: Slot, own: &mut OwnPins) -> bool {
        if own.by_slot.len() >= own.prune_at {
            own.by_slot.retain(|&slot, own| self.pins.is_current(slot, own.id));
            own.prune_at = 2 * own.by_slot.len() + 1;
        }
        let entry = &self.table[slot];
        let may_list = account_of(entry.namespace) == OWNER
            || own.by_slot.contains_key(&slot)
            || self.table.account(slot).has_room_to_list_pin(self.table.key(slot).len());
        let fits = may_list && (entry.is(Flag::Pinned) || self.may_pin(entry, [0, entry.len()]));
        if fits {
            self.pin_regardless(slot, own);
        }
        fits
    }

    pub(crate) fn pin_regardless(&mut self, slot: Slot, own: &mut OwnPins) {
        if let Some(own) =
            own.by_slot.get_mut(&slot).filter(|own| self.pins.is_current(slot, own.id))
        {
            own.count += 1;
            return;
        }
        self.readmit(slot);
        self.pins.last_id += 1;
        let (id, clients) = self.pins.by_slot.entry(slot).or_insert((self.pins.last_id, 0));
        *clients += 1;
        let _token = self.table.account(slot).pin_token.clone();
        own.by_slot.insert(slot, OwnPin { id: *id, count: 1, _token });
        if *clients == 1 {
            self.orphans.set(&mut self.table[slot], slot, false);
            self.set_pinned(slot, true);
        }
    }

    /// Returns whether the client had a pin there.
    pub fn unpin(&mut self, slot: Slot, own: &mut OwnPins) -> bool {
        let Some(pin) = own.by_slot.remove(&slot).filter(|own| self.pins.is_current(slot, own.id))
        else {
            return false;
        };
        match pin.count {
            1 => self.end_pin(slot),
            count => drop(own.by_slot.insert(slot, OwnPin { count: count - 1, ..pin })),
        }
        true
    }

    pub fn unpin_all(&mut self, own: OwnPins) {
        for (slot, OwnPin { id, .. }) in own.by_slot {
            if self.pins.is_current(slot, id) {
                self.end_pin(slot);
            }
        }
    }

    fn end_pin(&mut self, slot: Slot) {
        let (_, clients) = self.pins.by_slot.get_mut(&slot).expect("the pin is current");
        *clients -= 1;
        if *clients == 0 {
            self.pins.forget(slot);
            self.set_pinned(slot, false);
            // The namespace's quota may have been lowered while the key was pinned.
            let name = self.table.namespace_name(slot).clone();
            self.fit_quota(&name, None, 0, Need::plain(Now::read()));
        }
    }

    fn set_pinned(&mut self, slot: Slot, is_pinned: bool) {
        let entry = &mut self.table[slot];
        entry.set(Flag::Pinned, is_pinned);
        entry.set(Flag::SetAside, false);
        let len = entry.len();
        self.resize_pinned(slot, if is_pinned { [0, len] } else { [len, 0] });
        if is_pinned { self.policy.set_aside(slot) } else { self.policy.restore(slot) }
    }

    /// Counts `len` as pinned in place of `old_len`.
    pub(crate) fn resize_pinned(&mut self, slot: Slot, [old_len, len]: [usize; 2]) {
        let resize = |total: &mut usize| *total = *total - old_len + len;
        let recharge = |total: &mut usize| *total = *total - charge(old_len) + charge(len);
        let namespace = self.table[slot].namespace;
        resize(&mut self.table.namespaces[namespace].pinned_bytes);
        resize(&mut self.pins.bytes);
        recharge(&mut self.pins.charge);
        let account = self.table.account_mut(slot);
        resize(&mut account.pinned_bytes);
        recharge(&mut account.pinned_charge);
    }
}
