//! Which copies have to go, after a node has learnt of changes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tierio_types::fingerprint::fingerprint_of_namespace;
use tierio_types::version::KvVersion;

/// One byte of a namespace's hash. Where two namespaces share one, a node at worst drops more than
/// it must, or is told sooner than it need be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group(u8);

impl Group {
    pub fn of(namespace: &str) -> Self {
        Self(fingerprint_of_namespace(namespace).to_le_bytes()[0])
    }
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct VoidedNamespaces([u64; 4]);

impl VoidedNamespaces {
    pub fn only(Group(number): Group) -> Self {
        let mut words = [0; 4];
        words[usize::from(number / 64)] = 1 << (number % 64);
        Self(words)
    }

    pub fn with(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] | other.0[at]))
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.0.iter().zip(other.0).any(|(own, other)| own & other != 0)
    }
}

pub fn raise<K: Ord>(versions: &mut BTreeMap<K, KvVersion>, key: K, version: KvVersion) {
    let known = versions.entry(key).or_default();
    *known = version.max(*known);
}

/// A copy is void if it is older than any version that applies to it.
#[derive(Default)]
pub struct Voids {
    /// By the key's fingerprint.
    pub keys: Vec<(u64, KvVersion)>,
    pub namespaces: NamespaceVoids,
}

#[derive(Default)]
pub struct NamespaceVoids {
    /// By the namespace's fingerprint.
    pub(crate) cleared: BTreeMap<u64, KvVersion>,
    /// This node has missed changes up to these versions, and cannot learn their keys any more.
    pub(crate) in_doubt: BTreeMap<Group, KvVersion>,
    pub(crate) floor: KvVersion,
}

impl NamespaceVoids {
    pub fn version_for(&self, namespace: &str) -> KvVersion {
        let cleared = self.cleared.get(&fingerprint_of_namespace(namespace));
        let in_doubt = self.in_doubt.get(&Group::of(namespace));
        cleared.into_iter().chain(in_doubt).copied().fold(self.floor, KvVersion::max)
    }

    pub fn has_doubts(&self) -> bool {
        !self.in_doubt.is_empty()
    }

    /// Fingerprints that between them stand for every key concerned.
    pub fn fingerprints(&self) -> Vec<u64> {
        match self.has_doubts() || self.floor != KvVersion::default() {
            true => vec![fingerprint_of_namespace("")],
            false => self.cleared.keys().copied().collect(),
        }
    }
}
