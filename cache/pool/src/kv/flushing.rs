//! Flushing, and telling everyone whom a loss may have hit.
//!
//! The disk and the pool report a loss only once, as `fsync` does. A node has several parties, its
//! owner and each tenant, and the flush of one must not use up the report of another.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_io::stash::Stashed;
use tierio_local::wire::kv::Refusal;

use super::sharing::to_its_end;
use super::{PRIVATE_FOR, ReplicatedKv};

/// The failure that each party has yet to hear of. The owner has no name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UntoldFailures(BTreeMap<Option<String>, Refusal>);

impl Stashed for UntoldFailures {
    const KIND: [u8; 8] = *b"kv-flush";
}

#[derive(Default)]
pub struct Flushes {
    pub untold: Mutex<UntoldFailures>,
    /// A flush shares this until it has passed its failure on.
    underway: tokio::sync::RwLock<()>,
}

impl ReplicatedKv {
    /// Flushes this node and the members that it has written to, for a tenant or for the owner.
    pub async fn flush_for(self: &Arc<Self>, party: Option<String>) -> Result<(), Refusal> {
        let this = self.clone();
        to_its_end(async move {
            let underway = this.flushes.underway.read().await;
            let outcome = this.flush_everywhere().await;
            let parties = this.local.tenants().into_iter().map(Some).chain([None]);
            let others = Vec::from_iter(parties.filter(|other| *other != party));
            if let Err(failure) = &outcome {
                let failures = others.iter().map(|other| (other.clone(), failure.clone()));
                this.flushes.untold.lock().0.extend(failures);
            }
            drop(underway);
            // Another's flush may have been given the report for this one's values.
            if !others.is_empty() {
                drop(this.flushes.underway.write().await);
            }
            let untold = this.flushes.untold.lock().0.remove(&party);
            outcome.and(untold.map_or(Ok(()), Err))
        })
        .await
    }

    async fn flush_everywhere(&self) -> Result<(), Refusal> {
        let Some(replicator) = self.replicator.get() else { return self.local.flush().await };
        replicator.offer_due(Some(PRIVATE_FOR)).await;
        let (own, journal, members) = tokio::join!(
            replicator.host().device_losses.flush(&self.local),
            replicator.sync_journal(),
            replicator.flush_members()
        );
        let cause = "some values may be lost, since a member of the pool did not flush them";
        members.map_err(|error| Refusal::Disk(format!("{cause}: {error}")))?;
        own?;
        journal.map_err(|error| Refusal::Disk(format!("cannot save the pool's journal: {error}")))
    }
}
