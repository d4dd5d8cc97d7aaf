//! Reading and checking a load's next shards from the disk, before they are opened.
//!
//! The kernel serves a file several times faster by passthrough than through the node. But that is
//! decided when the file is opened, and only a file whose pages have all been checked can have it.
//! So once a load has earned it, its next shards are checked as fast as the disk gives them, and
//! the open of one waits for that. The load's first shard is still served by the node, since at its
//! open nothing tells a loader from a reader of headers.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tierio_store::mirror::Mirrors;

use crate::cache::FileCache;
use crate::fetch::BlockSource;

/// With one shard being checked and one waiting, the disk is never idle.
const SHARDS_AHEAD: usize = 2;

pub type ShardCheck = Shared<BoxFuture<'static, ()>>;

#[derive(Default)]
pub struct ShardChecks {
    /// The last place that has been opened with a use for passthrough.
    last_opened: Option<usize>,
    /// The checks that have begun, by place. Each follows the one before it.
    begun: BTreeMap<usize, ShardCheck>,
}

impl ShardChecks {
    /// Gives the check that the open should wait for, if there is one.
    pub fn note_open(&mut self, place: usize) -> Option<ShardCheck> {
        self.last_opened = self.last_opened.max(Some(place));
        self.begun.get(&place).cloned()
    }

    /// Whether the shard is likely to be served by passthrough, and so has no use for memory.
    pub fn covers(&self, place: usize) -> bool {
        self.begun.contains_key(&place) && Some(place) > self.last_opened
    }

    pub fn begin_due(
        &mut self,
        cache: &Arc<FileCache>,
        sources: &[Option<Arc<BlockSource>>],
        allowance_blocks: usize,
    ) {
        let (Some(last), Some(disk)) = (self.last_opened, &cache.disk) else { return };
        let mut blocks = 0;
        for (place, source) in sources.iter().enumerate().skip(last + 1).take(SHARDS_AHEAD) {
            let Some(source) = source else { return };
            blocks += source.object.block_count();
            if blocks > allowance_blocks {
                return;
            }
            // A shard that a cold load has just fetched is cheaper to serve from memory.
            let (id, middle) = (source.object.id, source.object.block_count() / 2);
            if !self.begun.contains_key(&place)
                && disk.is_sealed(id)
                && cache.memory.get((id, middle)).is_none()
            {
                self.begin(disk.clone(), place, source.clone());
            }
        }
    }

    fn begin(&mut self, disk: Arc<Mirrors>, place: usize, source: Arc<BlockSource>) {
        let before = self.begun.values().next_back().cloned();
        let stop = source.link.stop.clone();
        let checking = tokio::spawn(stop.run_until_cancelled_owned(async move {
            if let Some(before) = before {
                before.await;
            }
            tracing::debug!(file = ?source.object.name, "checking a shard before it is opened");
            if let Some(hold) = disk.hold(source.object.id).await {
                disk.check_rest(&hold).await;
            }
        }));
        self.begun.insert(place, checking.map(drop).boxed().shared());
    }
}
