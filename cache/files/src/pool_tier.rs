//! What the file cache needs of a pool.

use std::collections::VecDeque;
use std::sync::Arc;

use async_trait::async_trait;
use tierio_io::arena::Buffer;
use tierio_link::RequestSlot;
use tierio_types::error::Result;
use tierio_types::object::{Block, Object};

use crate::{BlockSource, Claim, FileCache};

/// Consecutive blocks of one file. A block without a buffer gets it when its bytes come.
pub type ClaimedBlocks = VecDeque<(Claim, Option<Buffer>)>;

#[async_trait]
pub trait PoolTier: Send + Sync {
    /// The pool places blocks in aligned runs of this many, so no fetch may cross the end of one.
    fn span_blocks(&self) -> usize;

    /// Brings the blocks from other members where it can, and from the origin otherwise.
    async fn gather(
        self: Arc<Self>,
        cache: &Arc<FileCache>,
        source: Arc<BlockSource>,
        blocks: ClaimedBlocks,
        slot: RequestSlot,
    ) -> Result<()>;

    /// Has every member that can be reached evict the files.
    async fn evict_from_members(&self, objects: Vec<Arc<Object>>);
}

/// Follows a read of the origin that other members are waiting for.
pub trait BlockSharing: Send + Sync {
    fn note_progress(&self);

    /// The block is in the cache by now.
    fn share(self: Arc<Self>, source: &BlockSource, index: usize, block: &Block);
}
