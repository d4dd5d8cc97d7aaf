//! The members that are up at one moment, and which of them a key goes to.

use smallvec::SmallVec;

use crate::placement::{MemberWeight, mix, ranked};

pub struct RingMember<R> {
    pub weight: MemberWeight,
    pub instance: u64,
    /// `None` for this node.
    pub route: Option<R>,
    /// It is handing its values over, so it is still asked for them but is no key's replica.
    pub is_leaving: bool,
}

/// Places in [`ReplicaRing::members`], best first.
pub type Places = SmallVec<[usize; 4]>;

pub struct ReplicaRing<R> {
    /// Those that are leaving come last.
    pub members: Vec<RingMember<R>>,
    pub replicas: usize,
    /// Nodes with the same view ask the same members about every key.
    pub view: u64,
    weights: Vec<MemberWeight>,
    staying_count: usize,
}

impl<R> ReplicaRing<R> {
    pub fn new(mut members: Vec<RingMember<R>>, replicas: usize) -> Self {
        members.sort_by_key(|member| (member.is_leaving, member.weight.id));
        let hash_of = |member: &RingMember<R>| mix(member.instance ^ u64::from(member.is_leaving));
        Self {
            view: members.iter().map(hash_of).fold(mix(replicas as u64), u64::wrapping_add),
            weights: members.iter().map(|member| member.weight).collect(),
            staying_count: members.partition_point(|member| !member.is_leaving),
            members,
            replicas,
        }
    }

    pub fn staying(&self) -> &[RingMember<R>] {
        &self.members[..self.staying_count]
    }

    pub fn includes_this_node(&self) -> bool {
        self.members.iter().any(|member| member.route.is_none())
    }

    pub fn replicas_of(&self, fingerprint: u64) -> Places {
        ranked(&self.weights[..self.staying_count], fingerprint, self.replicas)
    }

    /// The members that readers ask about the key, and that writers tell: its replicas, its
    /// witness, and any that would be one of these if it were not leaving.
    pub fn quorum_of(&self, fingerprint: u64) -> Places {
        let count = self.replicas + 1;
        let mut places = ranked(&self.weights[..self.staying_count], fingerprint, count);
        if self.staying_count < self.members.len() {
            let with_leaving = ranked(&self.weights, fingerprint, count).into_iter();
            places.extend(with_leaving.filter(|&place| place >= self.staying_count));
        }
        places
    }
}
