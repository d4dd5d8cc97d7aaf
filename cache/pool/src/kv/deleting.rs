//! Deleting keys and whole namespaces, wherever they are.

use std::collections::HashSet;
use std::sync::Arc;

use tierio_index::{KEYS_PER_STEP, Now};
use tierio_local::wire::kv::{Batch, Refusal, check_stored_name};

use super::sharing::to_its_end;
use super::{QueryPurpose, ReplicatedKv};

impl ReplicatedKv {
    /// Gives whether each key had a value. The node must be replicated.
    pub async fn delete_in_pool(
        self: &Arc<Self>,
        namespace: &str,
        keys: &[&[u8]],
    ) -> Result<Vec<bool>, Refusal> {
        let (mut flags, mut outcome) = (Vec::with_capacity(keys.len()), Ok(()));
        for keys in keys.chunks(KEYS_PER_STEP) {
            let resolutions = self.query_versions(namespace, keys, QueryPurpose::Look).await;
            self.check_writable(&resolutions).await?;
            // The batch may name a key twice.
            let (mut deletions, mut seen) = (Vec::with_capacity(keys.len()), HashSet::new());
            {
                let (mut index, now) = (self.local.index(), Now::read());
                for (key, resolution) in keys.iter().zip(resolutions) {
                    let is_here = index.find_named(namespace, key, now).is_some();
                    flags.push(seen.insert(key) && (is_here || resolution.remote.is_some()));
                    deletions.push(Self::deletion(&mut index, key));
                }
            }
            outcome = outcome.and(self.share(namespace, deletions).await);
        }
        outcome.map(|()| flags)
    }

    /// Unlike a lookup, this counts as no use of the keys.
    pub(super) async fn would_delete(&self, batch: &Batch) -> Result<Vec<bool>, Refusal> {
        batch.check()?;
        let resolutions =
            self.query_versions(&batch.namespace, &batch.keys(), QueryPurpose::Look).await;
        let (are_here, mut seen) = (self.local.flag_each(batch, |_, _| true), HashSet::new());
        let flags = are_here.into_iter().enumerate().map(|(position, is_here)| {
            let is_elsewhere = resolutions.get(position).is_some_and(|one| one.remote.is_some());
            seen.insert(batch.key(position)) && (is_here || is_elsewhere)
        });
        Ok(flags.collect())
    }

    pub(super) async fn clear(&self, namespace: String) -> Result<(), Refusal> {
        check_stored_name(&namespace)?;
        let (local, replicator) = (self.local.clone(), self.replicator.get().cloned());
        let clearing = async move {
            match replicator {
                Some(replicator) => replicator.clear(&namespace).await.map(drop).map_err(|cause| {
                    Refusal::Disk(format!("the namespace may still have its keys: {cause}"))
                }),
                None => local.clear(&namespace).await,
            }
        };
        to_its_end(clearing).await
    }
}
