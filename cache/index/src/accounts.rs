//! Who keys are charged to: the node's owner, or a tenant.
//!
//! Each account has a range of namespace ids, so that a victim can be picked among its keys. A tenant
//! that this node serves has a *budget*, with a heap of its own. One that only other members of the
//! pool serve has none, and its values lie in the node's heap like the owner's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use smallvec::SmallVec;
use tierio_io::arena::{Heap, MAX_SMALL_BYTES, PAGE_BYTES};
use tierio_policy::{Group, Groups};

pub type AccountId = u16;
pub const OWNER: AccountId = 0;
pub const MAX_OWN_NAMESPACES: Group = 4096;
pub const MAX_TENANT_NAMESPACES: Group = 256;
pub const MAX_TENANTS: usize = 64;
/// The ids that the owner and the node's own tenants leave are for those of other members.
const MAX_OTHER_TENANTS: usize = 240 - MAX_TENANTS;
/// What a key takes of the index, besides its own bytes.
const INDEX_BYTES_PER_KEY: usize = 160;
const MIN_TENANT_INDEX_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub struct Budget {
    pub heap: Arc<Heap>,
    /// With zero, the tenant's values stay in memory.
    pub disk_bytes: usize,
}

impl Budget {
    pub fn index_bytes(&self) -> usize {
        MIN_TENANT_INDEX_BYTES.max(self.heap.limit_bytes() / 2)
    }
}

#[derive(Default)]
pub struct Account {
    pub budget: Option<Budget>,
    pub keys: usize,
    pub index_bytes: usize,
    /// The sum of [`charge`] over the values.
    pub charged_bytes: usize,
    pub pinned_bytes: usize,
    /// The sum of [`charge`] over the pinned values.
    pub pinned_charge: usize,
    /// Each key in each client's list of pins holds a clone, so this counts them.
    pub pin_token: Arc<()>,
    /// The account's part of the backlog.
    pub unwritten_bytes: usize,
    pub evictions: u64,
    namespaces: Group,
    freed_ids: Vec<Group>,
}

impl Account {
    /// A tenant's clients may list as many pins as its index could hold such keys.
    pub fn has_room_to_list_pin(&self, key_len: usize) -> bool {
        let limit_bytes = self.budget.as_ref().map_or(MIN_TENANT_INDEX_BYTES, Budget::index_bytes);
        Arc::strong_count(&self.pin_token) * index_charge(key_len) <= limit_bytes
    }

    pub fn uses_disk(&self) -> bool {
        self.budget.as_ref().is_none_or(|budget| budget.disk_bytes > 0)
    }
}

/// What a value takes of a disk.
pub fn charge(len: usize) -> usize {
    if len <= MAX_SMALL_BYTES { len } else { len.next_multiple_of(PAGE_BYTES) }
}

pub fn index_charge(key_len: usize) -> usize {
    INDEX_BYTES_PER_KEY + key_len
}

pub fn account_of(namespace: Group) -> AccountId {
    namespace.checked_sub(MAX_OWN_NAMESPACES).map_or(OWNER, |id| 1 + id / MAX_TENANT_NAMESPACES)
}

pub fn groups_of(account: AccountId) -> Groups {
    match account.checked_sub(1).map(|tenant| MAX_OWN_NAMESPACES + tenant * MAX_TENANT_NAMESPACES) {
        Some(first) => Groups { first, last: first + (MAX_TENANT_NAMESPACES - 1) },
        None => Groups { first: 0, last: MAX_OWN_NAMESPACES - 1 },
    }
}

pub struct Accounts {
    by_id: Vec<Account>,
    tenants: BTreeMap<String, AccountId>,
}

impl Default for Accounts {
    fn default() -> Self {
        Self { by_id: vec![Account::default()], tenants: BTreeMap::new() }
    }
}

impl Accounts {
    pub fn find(&self, tenant: Option<&str>) -> Option<AccountId> {
        tenant.map_or(Some(OWNER), |name| self.tenants.get(name).copied())
    }

    /// The tenants that this node serves, sorted by name.
    pub fn served(&self) -> impl Iterator<Item = (&str, AccountId, &Budget)> {
        self.tenants.iter().filter_map(|(name, &id)| Some((&**name, id, self[id].budget.as_ref()?)))
    }

    /// The sum of a figure over the tenants that this node serves.
    pub fn total_of_served(&self, figure: impl Fn(&Account) -> usize) -> usize {
        self.by_id.iter().filter(|one| one.budget.is_some()).map(figure).sum()
    }

    /// The account whose heap has this one's values.
    pub fn home_of(&self, account: AccountId) -> AccountId {
        if self[account].budget.is_some() { account } else { OWNER }
    }

    /// Whoever has the most gives way first, so nobody can push another below their own share.
    pub fn fullest_first(
        &self,
        bytes_of: impl Fn(AccountId, &Account) -> Option<usize>,
    ) -> SmallVec<[(Reverse<usize>, AccountId); 4]> {
        let all = (0..).zip(&self.by_id).filter(|(_, one)| one.keys > 0);
        let mut all: SmallVec<_> =
            all.filter_map(|(id, one)| Some((Reverse(bytes_of(id, one)?), id))).collect();
        all.sort_unstable();
        all
    }

    pub fn has_room_for_namespace(&self, tenant: Option<&str>) -> bool {
        match self.find(tenant) {
            Some(id) => self[id].namespaces <= groups_of(id).last - groups_of(id).first,
            None => self.tenants.len() - self.served().count() < MAX_OTHER_TENANTS,
        }
    }

    pub fn add_namespace(&mut self, tenant: Option<&str>) -> Option<Group> {
        self.has_room_for_namespace(tenant).then_some(())?;
        let id = tenant.map_or(Some(OWNER), |name| self.find_or_add(name))?;
        let account = &mut self[id];
        let unused = groups_of(id).first + account.namespaces;
        account.namespaces += 1;
        Some(account.freed_ids.pop().unwrap_or(unused))
    }

    pub fn remove_namespace(&mut self, namespace: Group) {
        let id = account_of(namespace);
        self[id].namespaces -= 1;
        self[id].freed_ids.push(namespace);
        self.drop_if_unused(id);
    }

    pub fn find_or_add(&mut self, tenant: &str) -> Option<AccountId> {
        if let Some(id) = self.find(Some(tenant)) {
            return Some(id);
        }
        let mut ids = 1..=account_of(Group::MAX);
        let id = ids.find(|id| !self.tenants.values().any(|taken| taken == id))?;
        self.by_id.resize_with(self.by_id.len().max(usize::from(id) + 1), Account::default);
        self[id] = Account::default();
        self.tenants.insert(tenant.into(), id);
        Some(id)
    }

    pub fn drop_if_unused(&mut self, id: AccountId) {
        if self[id].namespaces == 0 && self[id].budget.is_none() {
            self.tenants.retain(|_, other| *other != id);
        }
    }
}

impl Index<AccountId> for Accounts {
    type Output = Account;

    fn index(&self, id: AccountId) -> &Account {
        &self.by_id[usize::from(id)]
    }
}

impl IndexMut<AccountId> for Accounts {
    fn index_mut(&mut self, id: AccountId) -> &mut Account {
        &mut self.by_id[usize::from(id)]
    }
}
