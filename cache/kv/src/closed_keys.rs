//! Keys whose files have been closed, and may be about to get a new value.
//!
//! Each close makes readers of its key wait, so whoever learns that the writer is done finds the new
//! value.

use std::time::Duration;

use tierio_local::wire::kv::Batch;
use tierio_types::pending_closes::PendingCloses;

/// The closes are known by the writers' handles, which may be on other members.
#[derive(Default)]
pub struct ClosedKeys(PendingCloses<(Box<str>, Box<[u8]>)>);

impl ClosedKeys {
    /// Readers wait for at most `timeout` from now, so zero ends their wait.
    pub fn set(&self, handle: u64, namespace: &str, key: &[u8], timeout: Duration) {
        self.0.set(handle, (namespace.into(), key.into()), timeout);
    }

    pub async fn wait_for_batch(&self, batch: &Batch) {
        let has = |key: &[u8]| {
            batch.check().is_ok() && (0..batch.count()).any(|position| batch.key(position) == key)
        };
        self.wait_for(|namespace, key| namespace == batch.namespace && has(key)).await;
    }

    /// Waits for the closes that there are now, of the namespaces and keys that pass the test.
    pub async fn wait_for(&self, is_awaited: impl Fn(&str, &[u8]) -> bool) {
        self.0.wait_for(|_, (namespace, key)| is_awaited(namespace, key)).await;
    }
}
