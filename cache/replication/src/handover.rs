//! What a node leaves to the process that takes over its values after a crash or in an upgrade.
//!
//! That process is a new instance, and catches up as after any start. But nothing has been lost, so
//! a flush must cover what was written before, whichever of its two ends has a new process.

use serde::{Deserialize, Serialize};

use crate::flush::Written;
use crate::messages::Intact;
use crate::safeguards::Safeguard;

/// Writers flush their members every few seconds, so none asks about an instance this far back.
const MAX_PREDECESSORS: usize = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Handover {
    pub(crate) predecessors: Predecessors,
    pub(crate) unflushed: Vec<Written>,
}

impl Handover {
    /// Has the writers told that the node has restarted, since it lacks values that it had taken.
    pub fn disown_predecessors(&mut self) {
        self.predecessors.0.clear();
    }

    /// Counts a loss of the instance that is running.
    pub(crate) fn note_loss(&mut self) {
        self.predecessors.0.iter_mut().take(1).for_each(|own| own.losses += 1);
    }
}

/// The instances whose values this one began with, newest first, each as it was at its end.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Predecessors(Vec<Intact>);

impl Predecessors {
    /// Gives the predecessors of the instance that follows `own`.
    pub fn and(&self, own: Intact) -> Self {
        Self([own].iter().chain(&self.0).copied().take(MAX_PREDECESSORS).collect())
    }

    /// Fails unless the node, which is now as `own` says, has all that it took after `since`.
    pub fn check_nothing_lost(&self, own: Intact, since: Intact) -> Result<(), String> {
        let mut losses = 0;
        for one in [own].iter().chain(&self.0) {
            losses += one.losses;
            if one.instance == since.instance {
                return match losses > since.losses && Safeguard::ReportLossToEachWriter.applies() {
                    true => Err("it has lost values, as when a device leaves".into()),
                    false => Ok(()),
                };
            }
        }
        Err("it has restarted".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_under_any_later_instance_is_reported() {
        let intact = |instance, losses| Intact { instance, losses };
        let chain = Predecessors::default().and(intact(1, 2)).and(intact(2, 0));
        let is_whole = |own, since| chain.check_nothing_lost(own, since).is_ok();
        assert!(is_whole(intact(3, 0), intact(1, 2)) && is_whole(intact(3, 1), intact(3, 1)));
        assert!(!is_whole(intact(3, 0), intact(1, 1)) && !is_whole(intact(3, 1), intact(1, 2)));
        assert!(!is_whole(intact(3, 0), intact(9, 0)));
    }
}
