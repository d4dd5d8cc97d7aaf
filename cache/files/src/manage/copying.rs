//! Warms files that another node has selected, from the pool alone. So the origin is read once, and
//! no credentials leave that node.

use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use tierio_io::arena::Buffer;
use tierio_store::mirror;
use tierio_types::error::{Error, Result};
use tierio_types::object::{Block, BlockKey, Object};

use super::{NOT_KEPT, Selection, Tally};

const FILES_AT_ONCE: usize = 4;
const BLOCKS_AT_ONCE: usize = 8;

#[async_trait]
pub trait BlockSupply: Send + Sync {
    /// Asks the node that has made the selection, or else the block's owner.
    async fn block(&self, key: BlockKey, from_selector: bool, buffer: Buffer) -> Option<Block>;
}

pub struct Copying<'a> {
    pub selection: &'a Selection,
    pub supply: &'a dyn BlockSupply,
}

impl Copying<'_> {
    /// As [`Selection::warm`].
    pub async fn warm(&self) -> Result<Tally> {
        self.selection.make_room(mirror::unpinned_cost)?;
        self.copy_all().await
    }

    /// As [`Selection::pin`].
    pub async fn pin(&self) -> Result<Tally> {
        self.selection.require_room_to_pin()?;
        self.warm().await?;
        self.selection.pin_objects().await?;
        self.copy_all().await
    }

    async fn copy_all(&self) -> Result<Tally> {
        let copy = |object: Arc<Object>| async move {
            self.copy(&object)
                .await
                .map_err(|cause| Error::Invalid(format!("{:?}: {cause}", object.name)))
        };
        let objects =
            futures::stream::iter(Vec::from_iter(self.selection.objects.values().cloned()));
        objects.map(Ok).try_for_each_concurrent(FILES_AT_ONCE, copy).await?;
        self.selection.sync_devices().await?;
        Ok(self.selection.total())
    }

    async fn copy(&self, object: &Arc<Object>) -> std::result::Result<(), &'static str> {
        let is_on_disk = self.selection.cache.local.exists() && object.size > 0;
        // A second round makes good the blocks in which sealing has found damage.
        for _ in 0..2 {
            let blocks = futures::stream::iter(0..object.block_count()).map(Ok);
            blocks
                .try_for_each_concurrent(BLOCKS_AT_ONCE, |index| self.copy_block(object, index))
                .await?;
            if !is_on_disk || self.selection.seal(object.id).await {
                return Ok(());
            }
        }
        Err(NOT_KEPT)
    }

    async fn copy_block(
        &self,
        object: &Arc<Object>,
        index: usize,
    ) -> std::result::Result<(), &'static str> {
        let (Selection { cache, load, .. }, key) = (self.selection, (object.id, index));
        if !cache.local.has(key) {
            let mut block = cache.memory.get(key);
            for from_selector in [false, true] {
                if block.is_none() {
                    let buffer = cache.memory.allocate(object.block_len(index)).await;
                    cache.memory.back(&buffer).await;
                    block = self.supply.block(key, from_selector, buffer).await;
                }
            }
            let block = block.ok_or("the pool no longer has all of it; run the command again")?;
            cache.verified.note_new_block(object.id);
            if !cache.local.exists() {
                cache.keep(object, index, load, block, false);
            } else if !cache.local.write(object, index, block, load).await {
                return Err(NOT_KEPT);
            }
        }
        self.selection.finished_bytes.add(object.block_len(index));
        Ok(())
    }
}
