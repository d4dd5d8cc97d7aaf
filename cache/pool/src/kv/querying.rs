//! Asking the pool what it has of a client's keys.

use tierio_index::{KEYS_PER_STEP, Now};
use tierio_kv::Kv;
use tierio_local::wire::kv::Batch;

use super::{QueryPurpose, ReplicatedKv, Resolution};

/// The length of the value that other nodes have.
pub fn remote_len(resolution: &Resolution) -> Option<usize> {
    resolution.remote.as_ref().map(|remote| remote.found.value.len)
}

/// Whether the keys must be misses, though this node may have copies.
pub fn is_cut_off(resolutions: &[Resolution]) -> bool {
    resolutions.iter().any(|resolution| resolution.is_cut_off)
}

impl ReplicatedKv {
    /// Gives a resolution for each key, or none at all on a node that has never had a pool. It
    /// waits for a member that has only just gone, or a program could take its file for a new one.
    pub async fn query_versions(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: QueryPurpose,
    ) -> Vec<Resolution> {
        let Some(replicator) = self.replicator.get() else { return Vec::new() };
        let mut pauses = replicator.watch_for_pauses();
        loop {
            let resolutions = self.query(namespace, keys, purpose, false).await;
            if !pauses.may_have_hidden_values().await {
                return resolutions;
            }
        }
    }

    pub(super) async fn query(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: QueryPurpose,
        is_immutable: bool,
    ) -> Vec<Resolution> {
        let Some(replicator) = self.replicator.get() else { return Vec::new() };
        await_closes_for(&self.local, purpose, namespace, keys).await;
        let mut resolutions = Vec::with_capacity(keys.len());
        for keys in keys.chunks(KEYS_PER_STEP) {
            resolutions.extend(replicator.query(namespace, keys, purpose, is_immutable).await);
        }
        resolutions
    }

    /// The batch must have been checked. A read may get no resolutions, if it needs none.
    pub(super) async fn query_batch_versions(
        &self,
        batch: &Batch,
        purpose: QueryPurpose,
    ) -> Vec<Resolution> {
        let is_put = purpose == QueryPurpose::Put;
        let replicator = self.replicator.get().filter(|_| is_put || self.pool().is_some());
        let Some(replicator) = replicator else { return Vec::new() };
        if !is_put {
            replicator.host().note_read();
        }
        if is_put || !batch.is_immutable {
            return self.query(&batch.namespace, &batch.keys(), purpose, batch.is_immutable).await;
        }
        replicator.until_own_copies_are_current(&batch.namespace).await;
        let are_here = self.local.flag_each(batch, |_, _| true);
        let missing = (0..batch.count()).filter(|&position| !are_here[position]);
        let missing = Vec::from_iter(missing.map(|position| batch.key(position)));
        if missing.is_empty() {
            return Vec::new();
        }
        let mut found = self.query(&batch.namespace, &missing, purpose, true).await.into_iter();
        let resolution = |is_here: bool| (!is_here).then(|| found.next()).flatten();
        are_here.into_iter().map(resolution).map(Option::unwrap_or_default).collect()
    }

    pub async fn lengths_in_pool(&self, namespace: &str, keys: &[&[u8]]) -> Vec<Option<usize>> {
        let resolutions = self.query_versions(namespace, keys, QueryPurpose::Look).await;
        let length = |(key, resolution): (&&[u8], Resolution)| {
            let index = self.local.index();
            let own = index.find_named(namespace, key, Now::read());
            own.filter(|_| !resolution.is_cut_off)
                .map(|slot| index[slot].len())
                .or(remote_len(&resolution))
        };
        keys.iter().zip(resolutions).map(length).collect()
    }

    pub async fn query_key_versions(
        &self,
        namespace: &str,
        key: &[u8],
        purpose: QueryPurpose,
    ) -> Resolution {
        self.query_versions(namespace, &[key], purpose).await.pop().unwrap_or_default()
    }
}

pub(super) async fn await_closes_for(
    kv: &Kv,
    purpose: QueryPurpose,
    name: &str,
    keys: &[impl AsRef<[u8]>],
) {
    if let QueryPurpose::Look | QueryPurpose::Lookup | QueryPurpose::Put = purpose {
        kv.closed_keys
            .wait_for(|namespace, key| {
                namespace == name && keys.iter().any(|own| own.as_ref() == key)
            })
            .await;
    }
}
