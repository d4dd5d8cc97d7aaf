//! How the members have changed since repair last finished, and so which keys it must look at.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::placement::{MemberWeight, ranked};
use crate::ring::ReplicaRing;

#[derive(Clone, Default)]
pub struct Shifts {
    /// Rises with each change.
    pub serial: u64,
    /// Every member that has taken values at any time since then.
    everyone: BTreeSet<MemberWeight>,
    /// The ids of those that have come, gone, restarted or lost copies since then, each with the
    /// last time that it did.
    unsteady: BTreeMap<u64, Duration>,
}

impl Shifts {
    pub fn follow<R>(&mut self, old: &ReplicaRing<R>, new: &ReplicaRing<R>, now: Duration) {
        let staying = |ring: &ReplicaRing<R>| -> BTreeSet<_> {
            ring.staying().iter().map(|member| (member.weight, member.instance)).collect()
        };
        let (old, new) = (staying(old), staying(new));
        for &(weight, _) in old.symmetric_difference(&new) {
            self.everyone.insert(weight);
            self.note_unsteady(weight.id, now);
        }
    }

    pub fn note_unsteady(&mut self, id: u64, now: Duration) {
        self.unsteady.insert(id, now);
        self.serial += 1;
    }

    pub fn are_repaired(&self) -> bool {
        self.unsteady.is_empty()
    }

    pub fn note_repaired<R>(&mut self, ring: &ReplicaRing<R>) {
        self.everyone = ring.staying().iter().map(|member| member.weight).collect();
        self.unsteady.clear();
    }

    /// When the first went, of the members that have gone without handing over and are not back.
    pub fn missing_since<R>(&self, ring: &ReplicaRing<R>) -> Option<Duration> {
        let present: BTreeSet<_> = ring.members.iter().map(|member| member.weight.id).collect();
        self.unsteady.iter().filter(|(id, _)| !present.contains(id)).map(|(_, &at)| at).min()
    }

    /// Gives a test of whether a key's replicas may lack it. If its best members of all have been
    /// steady, they have been its replicas throughout.
    pub fn affected(self, replicas: usize) -> impl Fn(u64) -> bool {
        let everyone = Vec::from_iter(self.everyone);
        move |fingerprint| {
            let best = ranked(&everyone, fingerprint, replicas);
            best.iter().any(|&place| self.unsteady.contains_key(&everyone[place].id))
        }
    }
}
