//! How many members a node needs, so that two sides of a partition cannot both go on.
//!
//! A change returns once more than half of the listed members have it, and a read first hears from
//! at least half. So some member is among both, whichever nodes are cut off or have restarted.

use std::time::Duration;

use crate::gossip::Gossip;
use crate::host::Host;
use crate::safeguards::Safeguard;

/// A member that has crashed or is being upgraded is back within this time. A call that cannot do
/// without it waits so long, and so sees a pause instead of an error.
pub const RETURNS_WITHIN: Duration = Duration::from_secs(3);
const RETRY_EVERY: Duration = Duration::from_millis(50);

/// Where a key's quorum is less than half of the members, reads share one round of pulls for this
/// long. So a writer tells all members there, and waits as long if a whole quorum may not know.
pub fn lease_for(timeout: Duration) -> Duration {
    timeout.min(Duration::from_secs(1)) / 2
}

#[derive(Clone, Copy, Default)]
pub struct Majority {
    /// How many members are listed, whether or not they are up. `None` if the node uses none.
    pub listed: Option<usize>,
}

impl Majority {
    pub fn to_read(self) -> usize {
        let listed = self.listed.filter(|_| Safeguard::ReadFromHalf.applies());
        listed.map_or(0, |listed| listed.div_ceil(2).max(1))
    }

    pub fn to_write(self) -> usize {
        let listed = self.listed.filter(|_| Safeguard::WriteToMajority.applies());
        listed.map_or(0, |listed| listed / 2 + 1)
    }

    /// Whether a key's quorum is too small for a read, which then rests on a [lease](lease_for).
    pub fn needs_lease(self, replicas: usize) -> bool {
        replicas + 1 < self.to_read()
    }

    /// Says why so many members are too few for a change, if they are.
    pub fn check(self, reached: usize) -> Result<(), String> {
        if reached >= self.to_write() { Ok(()) } else { Err(self.shortfall()) }
    }

    pub fn shortfall(self) -> String {
        let (needed, listed) = (self.to_write(), self.listed.unwrap_or(0));
        format!(
            "this node must reach {needed} of the pool's {listed} members and cannot; bring them \
             back, or take those that are gone for good out of --pool"
        )
    }
}

/// One call's wait for members that have only just gone. See [`RETURNS_WITHIN`].
pub struct MajorityWait<'a, H: Host> {
    gossip: &'a Gossip<H>,
    /// This is fixed at the first failure, so that a member which keeps going cannot prolong it.
    until: Option<Duration>,
}

impl<'a, H: Host> MajorityWait<'a, H> {
    pub fn for_members(gossip: &'a Gossip<H>) -> Self {
        Self { gossip, until: None }
    }

    /// Call this after a failure. It pauses if the members may yet come back.
    pub async fn is_worth_a_retry(&mut self) -> bool {
        let (gossip, host) = (self.gossip, &self.gossip.host);
        gossip.relist().await;
        let from_loss = || gossip.peers().lost_member_at.map(|at| at + RETURNS_WITHIN);
        let is_early =
            host.now() < *self.until.get_or_insert_with(|| from_loss().unwrap_or_default());
        if is_early {
            host.sleep(RETRY_EVERY).await;
            gossip.relist().await;
        }
        is_early
    }
}

/// For a caller to whom a miss means that a value does not exist, as it does to a file system. It
/// repeats its reads while [`Self::may_have_hidden_values`].
pub struct PauseWatch<'a, H: Host> {
    wait: MajorityWait<'a, H>,
    /// When a member was last lost, if enough are up for every value to have a replica among them.
    before: Option<Option<Duration>>,
}

fn steady_since<H: Host>(gossip: &Gossip<H>) -> Option<Option<Duration>> {
    let peers = gossip.peers();
    let away = peers.majority.listed.unwrap_or(0).saturating_sub(peers.ring.members.len());
    (away < peers.ring.replicas).then_some(peers.lost_member_at)
}

impl<'a, H: Host> PauseWatch<'a, H> {
    pub(crate) fn begin(gossip: &'a Gossip<H>) -> Self {
        Self { wait: MajorityWait::for_members(gossip), before: steady_since(gossip) }
    }

    /// Whether the last reads may have missed a member that will be back at once. If so, it pauses.
    pub async fn may_have_hidden_values(&mut self) -> bool {
        let was_steady = self.before.is_some() && self.before == steady_since(self.wait.gossip);
        let is_worth_a_retry = !was_steady && self.wait.is_worth_a_retry().await;
        self.before = steady_since(self.wait.gossip);
        is_worth_a_retry
    }
}
