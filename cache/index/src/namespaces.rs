//! The namespaces that have keys, a quota or a mount.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use tierio_local::wire::kv::Refusal;
use tierio_local::wire::tenant::split_stored_name;
use tierio_policy::Group;
use tierio_types::fingerprint::{Seed, seed_of};

use crate::accounts::{
    AccountId, Accounts, MAX_OWN_NAMESPACES, MAX_TENANT_NAMESPACES, OWNER, account_of,
};

/// The refusal of a new namespace with this name.
pub fn too_many_namespaces(name: &str) -> Refusal {
    let (who, limit) = match split_stored_name(name).0 {
        Some(_) => ("tenant", MAX_TENANT_NAMESPACES),
        None => ("node", MAX_OWN_NAMESPACES),
    };
    Refusal::TooLarge(format!("the {who} has {limit} namespaces in use, which is the limit"))
}

#[derive(Default)]
pub struct Namespace {
    pub name: Arc<str>,
    pub seed: Seed,
    pub keys: usize,
    pub value_bytes: usize,
    pub pinned_bytes: usize,
    pub quota_bytes: Option<usize>,
    pub mounts: usize,
}

#[derive(Default)]
pub struct Namespaces {
    by_id: Vec<Namespace>,
    ids: BTreeMap<Arc<str>, Group>,
    pub accounts: Accounts,
}

impl Namespaces {
    pub fn find(&self, name: &str) -> Option<Group> {
        self.ids.get(name).copied()
    }

    pub fn has_room_for(&self, name: &str) -> bool {
        self.ids.contains_key(name)
            || self.accounts.has_room_for_namespace(split_stored_name(name).0)
    }

    /// The caller gives a new namespace a key, a quota or a mount at once.
    pub fn find_or_add(&mut self, name: &str) -> Option<Group> {
        if let Some(id) = self.find(name) {
            return Some(id);
        }
        let id = self.accounts.add_namespace(split_stored_name(name).0)?;
        self.by_id.resize_with(self.by_id.len().max(usize::from(id) + 1), Namespace::default);
        self[id] = Namespace { name: name.into(), seed: seed_of(name), ..Namespace::default() };
        self.ids.insert(name.into(), id);
        Some(id)
    }

    pub fn drop_if_unused(&mut self, id: Group) {
        if self[id].keys + self[id].mounts == 0 && self[id].quota_bytes.is_none() {
            let name = std::mem::take(&mut self[id].name);
            self.ids.remove(&name);
            self.accounts.remove_namespace(id);
        }
    }

    /// The account whose heap has the namespace's values.
    pub fn home_of(&self, id: Group) -> AccountId {
        self.accounts.home_of(account_of(id))
    }

    /// As [`Self::home_of`], for a namespace that may have no keys yet.
    pub fn home_named(&self, name: &str) -> AccountId {
        self.accounts.find(split_stored_name(name).0).map_or(OWNER, |id| self.accounts.home_of(id))
    }

    /// All namespaces, sorted by name.
    pub fn all(&self) -> impl Iterator<Item = &Namespace> {
        self.ids.values().map(|&id| &self[id])
    }
}

impl Index<Group> for Namespaces {
    type Output = Namespace;

    fn index(&self, id: Group) -> &Namespace {
        &self.by_id[usize::from(id)]
    }
}

impl IndexMut<Group> for Namespaces {
    fn index_mut(&mut self, id: Group) -> &mut Namespace {
        &mut self.by_id[usize::from(id)]
    }
}
