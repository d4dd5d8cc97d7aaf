//! The namespaces that have keys, a quota or a mount.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use tierio_local::wire::kv::Refusal;
use tierio_policy::Group;
use tierio_types::fingerprint::seed_of;

const MAX_NAMESPACES: usize = 4096;

pub fn too_many_namespaces() -> Refusal {
    Refusal::TooLarge(format!(
        "the node has {MAX_NAMESPACES} namespaces in use, which is the limit"
    ))
}

#[derive(Default)]
pub struct Namespace {
    pub name: Arc<str>,
    pub seed: u64,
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
    free: Vec<Group>,
}

impl Namespaces {
    pub fn find(&self, name: &str) -> Option<Group> {
        self.ids.get(name).copied()
    }

    pub fn has_room_for(&self, name: &str) -> bool {
        self.ids.len() < MAX_NAMESPACES || self.ids.contains_key(name)
    }

    /// The caller gives a new namespace a key, a quota or a mount at once.
    pub fn find_or_add(&mut self, name: &str) -> Option<Group> {
        if let Some(id) = self.find(name) {
            return Some(id);
        }
        let id = match self.free.pop() {
            Some(id) => id,
            None if self.by_id.len() == MAX_NAMESPACES => return None,
            None => {
                self.by_id.push(Namespace::default());
                Group::try_from(self.by_id.len() - 1).ok()?
            }
        };
        self[id] = Namespace { name: name.into(), seed: seed_of(name), ..Namespace::default() };
        self.ids.insert(name.into(), id);
        Some(id)
    }

    pub fn drop_if_unused(&mut self, id: Group) {
        if self[id].keys + self[id].mounts == 0 && self[id].quota_bytes.is_none() {
            let name = std::mem::take(&mut self[id].name);
            self.ids.remove(&name);
            self.free.push(id);
        }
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
