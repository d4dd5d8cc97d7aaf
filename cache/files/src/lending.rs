//! Telling a client where the blocks of an open file are, so that it can fetch them itself.
//!
//! What is on the disk is lent as a descriptor with positions and checksums. That holds nothing
//! back, since a client whose check fails asks again through memory.
//!
//! A tenant cannot see the node's memory, so blocks are copied to its own. Of the disk it is lent
//! only mirrors, since a pack or a device has others' bytes too.

use std::sync::Arc;

use futures::FutureExt;
use tierio_io::arena::{Draft, Lease, slice_runs};
use tierio_io::disk::reopen_read_only;
use tierio_kv::Kv;
use tierio_local::wire::direct::{DirectResponse, MAX_BLOCKS_PER_REQUEST, Place};
use tierio_store::lending::Descriptors;
use tierio_types::error::{Error, Result};
use tierio_types::object::{BLOCK_BYTES, Block, block_count};
use tierio_types::usage::Tier;

use crate::cache::FileCache;
use crate::reader::Reader;

/// How many blocks of memory a client may have, and so how many are asked of the origin at once
/// before prefetch has taken over.
const MAX_LENT_BLOCKS: usize = 8;
/// One call reads one file, and may see it evicted and cached again.
const MAX_TENANT_DESCRIPTORS: usize = 4;

/// What a file that is open has its bytes in.
#[derive(Clone)]
pub enum Lendable {
    Object(Arc<Reader>),
    Value(Arc<Lease>),
}

impl Lendable {
    pub fn size(&self) -> u64 {
        match self {
            Self::Object(reader) => reader.object().size,
            Self::Value(value) => value.bytes() as u64,
        }
    }

    pub fn check(&self, mut blocks: impl ExactSizeIterator<Item = usize>) -> Result<()> {
        let count = block_count(self.size());
        match blocks.len() <= MAX_BLOCKS_PER_REQUEST && blocks.all(|index| index < count) {
            true => Ok(()),
            false => Err(Error::Invalid("a client asked for blocks that do not fit".into())),
        }
    }
}

pub struct TenantBorrower {
    pub kv: Arc<Kv>,
    /// The stored name that stands for the tenant.
    pub prefix: String,
    /// The node's own user, or root, could open a descriptor's file again to write it.
    pub gets_descriptors: bool,
}

/// What one client has borrowed. It goes back when this is dropped.
pub struct BlockLender {
    pub descriptors: Descriptors,
    cache: Arc<FileCache>,
    tenant: Option<TenantBorrower>,
    lent_blocks: Vec<Block>,
    copies: Vec<Draft>,
    lent_value: Option<Arc<Lease>>,
}

impl BlockLender {
    pub fn new(cache: Arc<FileCache>, tenant: Option<TenantBorrower>) -> Self {
        let (descriptors, lent_blocks, copies, lent_value) = Default::default();
        Self { descriptors, cache, tenant, lent_blocks, copies, lent_value }
    }

    fn may_lend_descriptor(&self) -> bool {
        let has_room = self.descriptors.count() < MAX_TENANT_DESCRIPTORS;
        self.tenant.as_ref().is_none_or(|tenant| tenant.gets_descriptors && has_room)
    }

    pub fn take_back_memory(&mut self) {
        (self.lent_blocks, self.copies, self.lent_value) = Default::default();
    }

    /// Gives the places of as many blocks, from the first on, as can be had with one wait.
    pub async fn locate(
        &mut self,
        file: Lendable,
        blocks: &[usize],
        may_lend_disk: bool,
    ) -> Result<DirectResponse> {
        file.check(blocks.iter().copied())?;
        let places = match file {
            Lendable::Object(reader) => self.locate_blocks(&reader, blocks, may_lend_disk).await?,
            Lendable::Value(value) => self.locate_in_value(value, blocks).await,
        };
        Ok(if places.is_empty() {
            DirectResponse::UseKernel
        } else {
            DirectResponse::Blocks(places)
        })
    }

    async fn locate_in_value(&mut self, value: Arc<Lease>, blocks: &[usize]) -> Vec<Place> {
        let (runs, mut places) = (value.runs(), Vec::new());
        for start in blocks.iter().take(MAX_LENT_BLOCKS).map(|index| index * BLOCK_BYTES) {
            let len = BLOCK_BYTES.min(value.bytes() - start);
            let place = match self.tenant {
                Some(_) => self.lend_copy(&value, start, len).await,
                None => Some(Place::Memory(slice_runs(&runs, start..start + len).collect())),
            };
            let Some(place) = place else { break };
            places.push(place);
        }
        self.lent_value = self.tenant.is_none().then_some(value);
        places
    }

    async fn locate_blocks(
        &mut self,
        reader: &Reader,
        blocks: &[usize],
        may_lend_disk: bool,
    ) -> Result<Vec<Place>> {
        let (cache, id) = (self.cache.clone(), reader.object().id);
        let disk = Some(&cache.local).filter(|_| may_lend_disk && self.may_lend_descriptor());
        let with_devices = self.tenant.is_none();
        let most_lent = MAX_LENT_BLOCKS.min(cache.memory.capacity_blocks() / 16).max(1);
        for &index in blocks.iter().take(most_lent) {
            if !disk.is_some_and(|disk| disk.has((id, index))) {
                reader.touch(index);
                let _its_fetch_goes_on = reader.block(index).now_or_never();
            }
        }
        reader.check_access().await?;
        let mut places = Vec::new();
        for &index in blocks {
            let in_memory = cache.memory.get((id, index));
            let has_room = self.lent_blocks.len() + self.copies.len() < most_lent;
            if let Some(disk) = disk.filter(|_| in_memory.is_none() || !has_room)
                && let Some(on_disk) = disk.lend((id, index), with_devices).await
            {
                let stretches = on_disk.into_iter().map(|one| self.descriptors.lend(one)).collect();
                places.push(Place::Disk { start: 0, stretches });
                reader.note_served_at(Tier::Disk, index, reader.object().block_len(index));
                continue;
            }
            // Clients that each held one block while waiting for another could hold all of memory.
            if !(if in_memory.is_some() { has_room } else { places.is_empty() }) {
                break;
            }
            let Some(place) = self.lend_block(reader, index, in_memory).await? else { break };
            reader.note_served(index, reader.object().block_len(index));
            places.push(place);
        }
        Ok(places)
    }

    async fn lend_block(
        &mut self,
        reader: &Reader,
        index: usize,
        mut in_memory: Option<Block>,
    ) -> Result<Option<Place>> {
        let mut room = None;
        if let Some(TenantBorrower { kv, prefix, .. }) = &self.tenant {
            // Nothing of the node's is held during the wait for a tenant's memory.
            drop(in_memory);
            room = kv.allocate_for(prefix, reader.object().block_len(index)).await;
            if room.is_none() {
                return Ok(None);
            }
            in_memory = self.cache.memory.get((reader.object().id, index));
        }
        let block = match in_memory {
            Some(block) => block,
            None => reader.block(index).await?,
        };
        if let Some(mut room) = room {
            room.write_at(0, &block);
            return Ok(Some(Place::Memory(self.copies.push_mut(room).runs())));
        }
        let run = self.cache.memory.values.arena().run_of(&block);
        self.lent_blocks.push(block);
        Ok(Some(Place::Memory([run].into())))
    }

    async fn lend_copy(&mut self, value: &Lease, start: usize, len: usize) -> Option<Place> {
        let TenantBorrower { kv, prefix, .. } = self.tenant.as_ref()?;
        let mut room = kv.allocate_for(prefix, len).await?;
        room.copy_from(value, start);
        Some(Place::Memory(self.copies.push_mut(room).runs()))
    }

    pub async fn unchecked(&mut self, file: Lendable) -> DirectResponse {
        let (Lendable::Object(reader), true) = (file, self.may_lend_descriptor()) else {
            return DirectResponse::UseKernel;
        };
        let Some((file, _)) = reader.unchecked().await else { return DirectResponse::UseKernel };
        match tokio::task::spawn_blocking(move || reopen_read_only(&file)).await {
            Ok(Ok(file)) => DirectResponse::Lent(self.descriptors.number_of(file.into())),
            _ => DirectResponse::UseKernel,
        }
    }
}
