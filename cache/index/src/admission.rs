//! Letting a key into the index, whoever brings it: a put, a file or another node. It has to fit
//! its namespace's quota, its tenant's budget and the index's own limit, and other keys are evicted
//! for that.

use tierio_policy::{Groups, Slot};
use tierio_types::fingerprint::fingerprint_in;

use crate::accounts::{Account, AccountId, charge, groups_of, index_charge};
use crate::{Flag, KeyIndex, Need, Now};

/// The index is outside the arena. It may take half the arena's size, within these bounds.
const INDEX_BYTES: (usize, usize) = (512 << 20, 256 << 30);

/// What a new key follows in its chain.
#[derive(Clone, Copy, PartialEq)]
pub enum Parent {
    /// The key has no parent, or one that the node has never seen and that another put may bring.
    None,
    Key(Slot),
    /// There was no room for the parent, so the key will be an [orphan](crate::orphans).
    Lost,
}

impl Parent {
    pub fn slot(self) -> Option<Slot> {
        if let Self::Key(slot) = self { Some(slot) } else { None }
    }
}

impl KeyIndex {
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

    /// Gives the slot for a value of `len`, which the caller sets at once.
    pub fn admit(
        &mut self,
        name: &str,
        key: &[u8],
        len: usize,
        parent: Parent,
        need: Need,
    ) -> Option<Slot> {
        let [existing, _] = need.spared;
        let home = self.table.namespaces.home_named(name);
        self.fit_quota(name, existing, len, need).then_some(())?;
        self.fit_budget(home, existing, [key.len(), len], need).then_some(())?;
        if let Some(slot) = existing {
            self.note_put(slot);
            return existing;
        }
        self.fit_index(need).then_some(())?;
        let namespace = self.table.namespaces.find_or_add(name)?;
        let (slot, fingerprint) = self.table.insert(namespace, key);
        let live_parent = parent.slot().filter(|&one| self.readmit(one) || self.policy.has(one));
        self.policy.insert(slot, namespace, fingerprint, live_parent);
        self.orphans.set(&mut self.table[slot], slot, parent == Parent::Lost);
        Some(slot)
    }

    /// Evicts until the index is within its limit, and returns whether it is.
    pub fn fit_index(&mut self, need: Need) -> bool {
        let limit_bytes =
            (self.heap.arena().capacity_bytes() / 2).clamp(INDEX_BYTES.0, INDEX_BYTES.1);
        // Tenants have limits of their own.
        let of_tenants = self.table.namespaces.accounts.total_of_served(|one| one.index_bytes);
        while self.charged_bytes() > limit_bytes + of_tenants {
            let bytes_of = |_, one: &Account| one.budget.is_none().then_some(one.index_bytes);
            let mut givers = self.table.namespaces.accounts.fullest_first(bytes_of).into_iter();
            if !givers.any(|(_, account)| self.evict_one(groups_of(account), need)) {
                return false;
            }
        }
        true
    }

    /// Evicts a tenant's keys until it has room for a key and a value of these lengths, in place of
    /// `replaced`.
    pub(crate) fn fit_budget(
        &mut self,
        home: AccountId,
        replaced: Option<Slot>,
        [key_len, len]: [usize; 2],
        need: Need,
    ) -> bool {
        let account = &self.table.namespaces.accounts[home];
        let Some(budget) = &account.budget else { return true };
        let (limit_bytes, index_limit_bytes) = (self.capacity_of(budget), budget.index_bytes());
        let freed_bytes = replaced.map_or(0, |slot| charge(self.table[slot].len()));
        let new_index_bytes = if replaced.is_some() { 0 } else { index_charge(key_len) };
        // A pinned key's next value is pinned too, and so has to fit what may be pinned.
        let pinned = replaced.map(|slot| &self.table[slot]).filter(|entry| entry.is(Flag::Pinned));
        let fits = match pinned {
            Some(entry) => len <= entry.len() || self.may_pin(entry, [entry.len(), len]),
            None => len == 0 || account.pinned_charge + charge(len) <= limit_bytes,
        };
        let is_over = |index: &Self| {
            let account = &index.table.namespaces.accounts[home];
            account.charged_bytes - freed_bytes + charge(len) > limit_bytes
                || account.index_bytes + new_index_bytes > index_limit_bytes
        };
        while fits && is_over(self) {
            if !self.evict_one(groups_of(home), need) {
                return false;
            }
        }
        fits
    }

    /// Evicts what a tenant's new values that are charged `bytes` will displace, up to a small part
    /// of its budget. For more, the policy might have given up some of those values themselves.
    pub fn evict_ahead(&mut self, name: &str, bytes: usize, need: Need) {
        let (namespaces, home) = (&self.table.namespaces, self.home_of(name));
        let account = &namespaces.accounts[home];
        let Some(limit_bytes) = account.budget.as_ref().map(|it| self.capacity_of(it)) else {
            return;
        };
        // A quota may free the room from its own namespace, and pins may have the put refused.
        let has_quota =
            namespaces.find(name).is_some_and(|id| namespaces[id].quota_bytes.is_some());
        if !has_quota && account.pinned_charge + bytes <= limit_bytes {
            self.fit_budget(home, None, [0, bytes.min(limit_bytes / 32)], need);
        }
    }

    /// Evicts until the namespace has room for `len` bytes in place of the value of `replaced`.
    pub(crate) fn fit_quota(
        &mut self,
        name: &str,
        replaced: Option<Slot>,
        len: usize,
        need: Need,
    ) -> bool {
        let Some(id) = self.namespace(name) else { return true };
        let Some(quota_bytes) = self.table.namespaces[id].quota_bytes else { return true };
        let replaced = replaced.map(|slot| &self.table[slot]);
        let freed_bytes = replaced.map_or(0, |entry| entry.len());
        let unpinned_bytes =
            replaced.filter(|entry| entry.is(Flag::Pinned)).map_or(0, |_| freed_bytes);
        if len > 0 && self.table.namespaces[id].pinned_bytes - unpinned_bytes + len > quota_bytes {
            tracing::debug!(namespace = ?name, "pinned keys take all of the quota");
            return false;
        }
        while self.table.namespaces[id].value_bytes - freed_bytes + len > quota_bytes {
            tracing::debug!(namespace = ?name, "the quota is full, so a key has to go");
            if !self.evict_one(Groups::only(id), need) {
                return false;
            }
        }
        true
    }

    /// Returns whether the node has room for the namespace.
    pub fn apply_quota(&mut self, name: &str, quota_bytes: Option<usize>) -> bool {
        let Some(id) = self.table.namespaces.find_or_add(name) else { return false };
        self.table.namespaces[id].quota_bytes = quota_bytes;
        self.table.namespaces.drop_if_unused(id);
        self.fit_quota(name, None, 0, Need::plain(Now::read()));
        true
    }
}
