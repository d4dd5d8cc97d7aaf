//! Flushing, and telling everyone whom a loss may have hit.
//!
//! The disk and the pool report a loss only once, as `fsync` does. A node has several parties, its
//! owner and each tenant, and the flush of one must not use up the report of another.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashCell, Stashed};
use tierio_local::wire::kv::Refusal;

use super::host::PoolHandover;
use super::sharing::to_its_end;
use super::{PRIVATE_FOR, ReplicatedKv};

/// The failure that each party has yet to hear of. The owner has no name.
#[derive(Default, Serialize, Deserialize)]
struct UntoldFailures {
    waiting: BTreeMap<Option<String>, Refusal>,
    /// These are in answers that have yet to be sent. A flush that a crash cuts short comes again.
    being_told: BTreeMap<Option<String>, Refusal>,
}

impl Stashed for UntoldFailures {
    const KIND: [u8; 8] = *b"kv-flush";
}

pub struct Flushes {
    untold: StashCell<UntoldFailures>,
    pub(super) handover: Arc<StashCell<PoolHandover>>,
    /// A flush shares this until it has passed its failure on.
    underway: tokio::sync::RwLock<()>,
}

impl Flushes {
    pub(super) fn inherit(stash: &Stash) -> Self {
        let (untold, handover) = (StashCell::open(stash), StashCell::open(stash).into());
        untold.change(|it: &mut UntoldFailures| it.waiting.append(&mut it.being_told));
        Self { untold, handover, underway: Default::default() }
    }

    /// Call this before the node joins its pool, if it lacks values that its last process had.
    pub fn disown_predecessors(&self) {
        self.handover.change(|handover| handover.protocol.disown_predecessors());
    }

    fn begin_telling(&self, party: Option<String>) -> Option<Refusal> {
        self.untold.change(|untold| {
            let failure = untold.waiting.remove(&party)?;
            untold.being_told.insert(party, failure.clone());
            Some(failure)
        })
    }

    /// Call this once the party has been given the failure of its flush.
    pub fn note_told(&self, party: &Option<String>) {
        self.untold.change(|untold| untold.being_told.remove(party));
    }

    /// A later tenant of the same name has lost nothing.
    pub fn forget_tenant(&self, name: &str) {
        let party = Some(name.into());
        self.untold.change(|it| [it.waiting.remove(&party), it.being_told.remove(&party)]);
    }
}

impl ReplicatedKv {
    /// Flushes this node and the members that it has written to, for a tenant or for the owner.
    pub async fn flush_for(self: &Arc<Self>, party: Option<String>) -> Result<(), Refusal> {
        let outcome = self.flush_to_its_end().await;
        // This is done only for a caller who is still there to be told.
        outcome.and(self.flushes.begin_telling(party).map_or(Ok(()), Err))
    }

    /// As [`Self::flush_for`], but leaves it to the next flush to report what has gone wrong.
    pub async fn flush_without_telling(self: &Arc<Self>) {
        let _kept_for_all_parties = self.flush_to_its_end().await;
    }

    async fn flush_to_its_end(self: &Arc<Self>) -> Result<(), Refusal> {
        let this = self.clone();
        let flushing = to_its_end(async move {
            let underway = this.flushes.underway.read().await;
            let outcome = this.flush_everywhere().await;
            drop(underway);
            // Another's flush may have been given the report for this one's values.
            if !this.local.tenants().is_empty() {
                drop(this.flushes.underway.write().await);
            }
            outcome
        });
        flushing.await
    }

    /// Keeps a failure for all parties as soon as it is known, since the process may end before the
    /// rest of the flush is done.
    async fn noting_failure(
        &self,
        work: impl Future<Output = Result<(), Refusal>>,
    ) -> Result<(), Refusal> {
        work.await.inspect_err(|failure| {
            let parties = self.local.tenants().into_iter().map(Some).chain([None]);
            let failures = parties.map(|party| (party, failure.clone()));
            self.flushes.untold.change(|untold| untold.waiting.extend(failures));
        })
    }

    async fn flush_everywhere(&self) -> Result<(), Refusal> {
        let Some(replicator) = self.replicator.get() else {
            return self.noting_failure(self.local.flush()).await;
        };
        replicator.offer_due(Some(PRIVATE_FOR)).await;
        let members = async {
            let cause = "some values may be lost, since a member of the pool did not flush them";
            let outcome = replicator.flush_members().await;
            outcome.map_err(|error| Refusal::Disk(format!("{cause}: {error}")))
        };
        let (own, journal, members) = tokio::join!(
            self.noting_failure(self.local.flush()),
            replicator.sync_journal(),
            self.noting_failure(members)
        );
        members.and(own)?;
        journal.map_err(|error| Refusal::Disk(format!("cannot save the pool's journal: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_told_again_after_a_crash_until_its_answer_has_been_sent() {
        let stash = Stash::new().unwrap();
        let next_process =
            || Flushes::inherit(&Stash::open(stash.memfd().try_clone_to_owned().unwrap()).unwrap());
        let first = next_process();
        first.untold.change(|untold| untold.waiting.insert(None, Refusal::Disk("lost".into())));
        assert!(first.begin_telling(None).is_some() && first.begin_telling(None).is_none());
        let second = next_process();
        assert!(second.begin_telling(None).is_some());
        second.note_told(&None);
        assert!(next_process().begin_telling(None).is_none());

        let (last, party) = (next_process(), Some("team".to_owned()));
        last.untold.change(|it| it.being_told.insert(party.clone(), Refusal::Disk("lost".into())));
        last.forget_tenant("team");
        assert!(next_process().begin_telling(party).is_none());
    }
}
