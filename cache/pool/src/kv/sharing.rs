//! Making this node's writes those of the pool.
//!
//! Each call of the protocol runs as a task of its own, since a change is made whether or not its
//! client stays.

use std::sync::Arc;
use std::time::Duration;

use tierio_index::KeyIndex;
use tierio_kv::may_be_undone;
use tierio_local::wire::kv::Refusal;
use tierio_policy::Slot;
use tierio_replication::Effect;
use tierio_types::version::{KvVersion, Tag};

use super::ReplicatedKv;
use super::messages::{Chain, KeyWrite, Resolution};

/// How long a new file with a temporary name has to get its final one before it is shared.
pub const PRIVATE_FOR: Duration = Duration::from_secs(1);
const LEAVE_WITHIN: Duration = Duration::from_secs(5);

pub fn write_of(index: &KeyIndex, slot: Slot, effect: Effect) -> KeyWrite {
    let (key, found) = (index.table().key(slot).to_vec().into(), index.versioned(slot));
    KeyWrite { key, version: found.version, value: Some(found.value), effect }
}

pub(super) async fn to_its_end<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    tokio::spawn(work).await.expect("only the end of the node cancels a task")
}

impl ReplicatedKv {
    /// Marks a value that has been written or changed here as owed, and gives what to share of it.
    pub fn owe(&self, index: &mut KeyIndex, slot: Slot, effect: Effect) -> KeyWrite {
        let version = index.versions().tag(slot).version;
        index.versions_mut().set(slot, Tag { version, role: self.first_role() });
        let write = write_of(index, slot, effect);
        if let Some(replicator) = self.replicator.get() {
            replicator.note_written(index.table().namespace_name(slot), &write);
        }
        write
    }

    /// As [`Self::owe`], for a value whose attributes have changed. Its new version outdates the
    /// copies that have the old ones, but no replace or delete that another node makes meanwhile.
    pub fn owe_attributes(&self, index: &mut KeyIndex, slot: Slot) -> KeyWrite {
        let Tag { version: KvVersion { time_us, writer }, role } = index.versions().tag(slot);
        // The step is random, so that of two such changes at once, one is the newer everywhere.
        let (writer, has_wrapped) = writer.overflowing_add(fastrand::u32(1..1 << 16));
        let version = KvVersion { time_us: time_us.saturating_add(has_wrapped.into()), writer };
        index.versions_mut().set(slot, Tag { version, role });
        self.owe(index, slot, Effect::Replaces)
    }

    /// Refuses to begin a change while too few members are up to take it.
    pub async fn check_majority(&self) -> Result<(), Refusal> {
        self.check_writable(&[]).await
    }

    /// Refuses a change that the resolutions are for, if too few members are there to take it.
    pub async fn check_writable(&self, resolutions: &[Resolution]) -> Result<(), Refusal> {
        let Some(replicator) = self.replicator.get() else { return Ok(()) };
        replicator.check_writable(resolutions).await.map_err(Refusal::Disk)
    }

    pub fn deletion(index: &mut KeyIndex, key: &[u8]) -> KeyWrite {
        let version = index.versions_mut().next_version();
        KeyWrite { key: key.to_vec().into(), version, value: None, effect: Effect::Replaces }
    }

    /// Returns once the replicas that are up have the values, and no node that can be reached will
    /// read an older one.
    pub async fn share(
        self: &Arc<Self>,
        namespace: &str,
        writes: Vec<KeyWrite>,
    ) -> Result<(), Refusal> {
        self.share_chain(namespace, writes, None).await
    }

    pub(super) async fn share_chain(
        self: &Arc<Self>,
        namespace: &str,
        writes: Vec<KeyWrite>,
        chain: Option<Chain>,
    ) -> Result<(), Refusal> {
        let Some(replicator) = self.replicator.get().filter(|_| !writes.is_empty()).cloned() else {
            return Ok(());
        };
        let (this, namespace) = (self.clone(), namespace.to_owned());
        let sharing = async move {
            let keys = writes.iter().filter(|write| write.value.is_some()).map(|one| &one.key[..]);
            let announcing = this.announce_directories_of(&namespace, keys.collect());
            tokio::join!(replicator.share(&namespace, &writes, chain.as_ref()), announcing).0
        };
        to_its_end(sharing).await.map_err(may_be_undone)
    }

    /// Hands over what it owes if that takes a few seconds, for a node that is about to stop.
    pub async fn share_before_stopping(&self) {
        let Some(replicator) = self.replicator.get() else { return };
        let offerer = replicator.clone();
        let sharing = async {
            to_its_end(async move { offerer.offer_due(None).await }).await;
            replicator.tell_backlog().await;
        };
        let _ = tokio::time::timeout(LEAVE_WITHIN, sharing).await;
        if let Err(error) = replicator.sync_journal().await {
            tracing::warn!("cannot save the pool's journal: {error}");
        }
    }
}
