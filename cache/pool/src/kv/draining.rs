//! Handing a member's values over to the others, before it is stopped for good.

use std::io;
use std::sync::Arc;

use tierio_replication::Replicator;

use super::ReplicatedKv;
use super::host::NodeHost;
use super::sharing::to_its_end;

/// A drain that has begun. Repair carries it out, and this only follows it.
pub struct MemberDrain {
    kv: Arc<ReplicatedKv>,
    replicator: Arc<Replicator<NodeHost>>,
    pub total_bytes: u64,
}

fn no_other_member() -> io::Error {
    io::Error::other("no other member is up to take its values; see `tierio stats`")
}

impl MemberDrain {
    pub async fn begin(kv: &Arc<ReplicatedKv>) -> io::Result<Self> {
        let no_pool = || io::Error::other("the node has no --pool, so it knows of no other member");
        let replicator = kv.replicator.get().filter(|_| kv.pool().is_some()).ok_or_else(no_pool)?;
        replicator.follow_members().await;
        let progress = replicator.progress();
        if !progress.is_staying_member && !progress.is_leaving {
            return Err(io::Error::other(
                "the node is not a member of its pool, so it keeps nothing for it",
            ));
        }
        if progress.staying_members == usize::from(progress.is_staying_member) {
            return Err(no_other_member());
        }
        let total_bytes = kv.local.stats().value_bytes;
        replicator.begin_leaving().await;
        tracing::info!("draining: the other members take over this node's values");
        Ok(Self { kv: kv.clone(), replicator: replicator.clone(), total_bytes })
    }

    pub fn moved_bytes(&self) -> u64 {
        self.total_bytes.saturating_sub(self.kv.local.stats().value_bytes)
    }

    /// Whether the other members' disks have all that this node kept for the pool.
    pub async fn is_done(&self) -> io::Result<bool> {
        let progress = self.replicator.progress();
        if progress.staying_members == 0 {
            return Err(no_other_member());
        }
        if !progress.has_handed_over {
            return Ok(false);
        }
        let replicator = self.replicator.clone();
        let left = to_its_end(async move { replicator.offer_due(None).await }).await;
        self.replicator.tell_backlog().await;
        self.replicator.flush_members().await.map_err(io::Error::other)?;
        match left {
            0 => Ok(true),
            left => Err(io::Error::other(format!(
                "the other members have not taken {left} of its values; see whether they have room and sound disks, and drain it again"
            ))),
        }
    }
}
