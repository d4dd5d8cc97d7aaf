//! How many members a node needs, so that two sides of a partition cannot both go on.
//!
//! A change returns once more than half of the listed members have it, and a read first hears from
//! at least half. So some member is among both, whichever nodes are cut off or have restarted.

use std::time::Duration;

use crate::safeguards::Safeguard;

/// Where a key's quorum is less than half of the members, reads share one round of pulls for this
/// long. It is shorter than a writer takes to give up a silent member.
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
        match self.listed.filter(|_| Safeguard::WriteToMajority.applies()) {
            None => 0,
            // Neither of two members can tell whether the other has died, and one must outlive that.
            Some(2) => 1,
            Some(listed) => listed / 2 + 1,
        }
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
