//! The members at one moment, and which of them a block goes to.

use std::sync::Arc;

use smallvec::SmallVec;
use tierio_net::ConnectionPool;
use tierio_replication::placement::{MemberWeight, ranked};

pub struct Member {
    pub member_weight: MemberWeight,
    pub instance: u64,
    /// `None` for this node.
    pub route: Option<Arc<ConnectionPool>>,
}

impl Member {
    pub fn connection_pool(&self) -> Option<&Arc<ConnectionPool>> {
        self.route.as_ref()
    }

    pub fn is_up(&self) -> bool {
        self.route.as_ref().is_none_or(|route| route.is_up())
    }
}

#[derive(Default)]
pub struct Membership {
    /// The members, sorted by id.
    pub members: Vec<Arc<Member>>,
    /// Some addresses have never answered, so it is not known which items those members keep.
    pub has_strangers: bool,
    /// How many members there are, with those that have never answered.
    pub count: usize,
}

pub struct Ring {
    /// The members that are up.
    pub members: Vec<Arc<Member>>,
    pub replicas: usize,
    weights: Vec<MemberWeight>,
}

impl Ring {
    pub(super) fn new(membership: &Membership, replicas: usize) -> Self {
        let members = Vec::from_iter(membership.members.iter().filter(|one| one.is_up()).cloned());
        let weights = members.iter().map(|member| member.member_weight).collect();
        Self { members, replicas, weights }
    }

    /// Places in `members` of the item's first `count`, best first.
    pub fn first(&self, item: u64, count: usize) -> SmallVec<[usize; 4]> {
        ranked(&self.weights, item, count)
    }
}
