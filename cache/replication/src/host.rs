//! What the protocol needs from the node that it runs in.

use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use tierio_types::version::{KvVersion, Versioned};

use crate::Handover;
use crate::journal::Saving;
use crate::messages::{
    CallingNode, Intact, Offer, Pull, Pulled, Push, Pushed, Reports, Taken, Write,
};
use crate::placement::MemberWeight;
use crate::voids::Voids;

/// A key's number on this node. Another key may get it once that one has gone.
pub type Slot = u32;

/// What becomes of this node's copy, after it has been offered to the key's replicas.
#[derive(Clone, Copy, PartialEq)]
pub enum Settlement {
    /// This node is one of them.
    Keep,
    /// They have it, and a member's room belongs to the pool, so it goes unless it is in use.
    Release,
    /// They have it, and this node is no member, so it may stay for this node's own reads.
    Spare,
    /// It is due to be offered again after this time.
    OfferAgainAfter(Duration),
}

/// This node's values, and its disk.
#[async_trait]
pub trait ReplicaStore: Send + Sync + 'static {
    /// What is known of a value besides its version and its bytes.
    type Details: Clone + Send + Sync;
    type Bytes: Send;
    /// These two mean nothing to the protocol, which only hands them to the other node's store.
    type Purpose: Copy + Send + Sync;
    type Chain: Clone + Send + Sync;

    fn len_of(details: &Self::Details) -> usize;

    /// Makes all later versions of this node newer than `version`. Gives the newest so far.
    fn observe(&self, version: KvVersion) -> KvVersion;

    fn next_version(&self) -> KvVersion;

    /// The copies that other nodes may read.
    fn report(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: Self::Purpose,
    ) -> Vec<Option<Versioned<Self::Details>>>;

    /// Drops each key's copy if it is older than its version in `newest`. Gives the versions that
    /// the copies had.
    fn drop_older(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        newest: &[KvVersion],
    ) -> Vec<Option<KvVersion>>;

    async fn drop_voided(&self, voids: &Voids);

    /// Gives whether this node has each value or a newer one. It becomes a replica of those it has.
    fn keep_present(&self, namespace: &str, writes: &[Write<Self::Details>]) -> Vec<bool>;

    /// Stores the offer's values at these places. Gives whether there was room for each.
    fn adopt(
        &self,
        offer: &Offer<Self::Details, Self::Chain>,
        values: Vec<(usize, Self::Bytes)>,
    ) -> Vec<bool>;

    /// A copy whose version has changed is left alone, and one that is due is not given up.
    fn settle(&self, namespace: &str, settlements: &[(&Write<Self::Details>, Settlement)]);

    /// Some of the slots from `from` on that this node keeps as a replica, each with its key's
    /// fingerprint, and the slot to go on from.
    async fn kept(&self, from: Slot) -> (Vec<(Slot, u64)>, Option<Slot>);

    /// Takes the slots that are due to be offered within this time, or else all that will be.
    fn take_due(&self, within: Option<Duration>) -> Vec<Slot>;

    fn due_count(&self) -> usize;

    /// The values to offer, each with its namespace. Spare copies and due ones are left out.
    async fn describe(&self, slots: &[Slot]) -> Vec<(String, Write<Self::Details>)>;

    /// Returns once no copy that has been dropped can come back in a restart.
    async fn make_drops_last(&self) -> Result<(), String>;

    async fn save_journal(&self, saving: Saving, must_sync: bool) -> Result<(), String>;
}

/// Some of an offer's values, each with its place there.
pub type Fetched<B> = Vec<(usize, Result<B, Taken>)>;

/// A member that has answered at some time.
pub struct Listed<R> {
    pub weight: MemberWeight,
    /// A number that is new with each start of the member.
    pub instance: u64,
    /// Changes whenever a connection to the member has broken and is made again.
    pub session: u64,
    /// `None` for this node.
    pub route: Option<R>,
    pub is_up: bool,
}

pub struct MemberListing<R> {
    /// No two have the same id.
    pub members: Vec<Listed<R>>,
    /// Some addresses have never answered.
    pub has_strangers: bool,
    /// How many members there are, with those that have never answered.
    pub count: usize,
}

/// The other nodes. A call that gives `None` has failed, and may or may not have had its effect.
#[async_trait]
pub trait Network: ReplicaStore {
    /// A way to call another node, whichever of the two has dialed.
    type Route: Clone + Send + Sync;

    /// Returns once each member has answered or failed to, after the start.
    async fn until_listed(&self);

    /// `None` if this node uses no members.
    fn listing(&self) -> Option<MemberListing<Self::Route>>;

    fn is_up(&self, route: &Self::Route) -> bool;

    /// Whether it is the other node that has dialed.
    fn is_inbound(route: &Self::Route) -> bool;

    async fn pull(&self, route: &Self::Route, pull: Pull) -> Option<Pulled>;

    async fn push(&self, route: &Self::Route, push: Push) -> Option<Pushed>;

    async fn query(
        &self,
        route: &Self::Route,
        caller: CallingNode,
        namespace: &str,
        keys: &[&[u8]],
        purpose: Self::Purpose,
    ) -> Option<Reports<Self::Details>>;

    /// Gives an answer for each value, as far as the member answered.
    async fn offer(
        &self,
        route: &Self::Route,
        offer: Offer<Self::Details, Self::Chain>,
    ) -> Vec<Taken>;

    /// Reads the offer's values at `places`, a few at a time, or says why not. The other node must
    /// first pass [`crate::Replicator::catch_up_with`].
    fn fetch<'a>(
        &'a self,
        route: &'a Self::Route,
        caller: CallingNode,
        offer: &'a Offer<Self::Details, Self::Chain>,
        places: Vec<usize>,
    ) -> BoxStream<'a, Fetched<Self::Bytes>>;

    /// Returns once the member's disk has all that it took. The member must then pass
    /// [`crate::Replicator::check_nothing_lost`].
    async fn flush(&self, route: &Self::Route, since: Intact) -> Result<(), String>;
}

#[async_trait]
pub trait Host: Network {
    /// The time since some moment. It never goes back.
    fn now(&self) -> Duration;

    async fn sleep(&self, time: Duration);

    /// Whether this node has served a read since this was last asked.
    fn has_been_read(&self) -> bool;

    /// Changes what the node's next process will be given, however this one ends.
    fn leave_to_successor(&self, change: impl FnOnce(&mut Handover));
}
