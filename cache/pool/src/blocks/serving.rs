//! Answering other nodes' calls about blocks.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tierio_files::FileCache;
use tierio_io::arena::Buffer;
use tierio_io::timeout::timeout_ignoring_pauses;
use tierio_net::{Call, ConnectionPool, Filling, Lane, Payload, Reply, Room};
use tierio_store::memory::OnDisk;
use tierio_types::load::{Load, LoadId};
use tierio_types::object::{Block, BlockKey, MAX_OBJECT_BYTES, Object, ObjectId};

use super::leases::Filler;
use super::{BlockCall, SPAN_BLOCKS, Whereabouts};
use crate::Pool;
use crate::messages::{ask_into, malformed, reply};

/// A lease's term, in network timeouts. A filler's connections are watched for longer than this
/// after its last call.
const LEASE_TIMEOUTS: u32 = 4;

impl Pool {
    pub(crate) async fn answer_for_blocks(
        &self,
        cache: &FileCache,
        request: BlockCall,
        call: &Call,
    ) -> io::Result<Reply> {
        match request {
            BlockCall::Find { blocks, .. } | BlockCall::Renew { blocks, .. }
                if blocks.len() > SPAN_BLOCKS =>
            {
                Err(malformed())
            }
            BlockCall::Find { object, blocks, filler } => {
                let filler = filler.map(|instance| Filler::over(instance, &call.from));
                Ok(reply(&self.find_here(cache, object, &blocks, filler.as_ref())))
            }
            BlockCall::Renew { object, blocks, filler, is_over } => {
                self.renew_here(object, &blocks, &Filler::over(filler, &call.from), is_over);
                Ok(reply(&()))
            }
            BlockCall::Read(key) => {
                let block = self.block_here(cache, key).await;
                let block = block.filter(|block| block.len() == call.room_bytes);
                Ok(Reply {
                    payload: block.map(Payload::of_buffer).unwrap_or_default(),
                    ..reply(&())
                })
            }
            BlockCall::Share { object, index, load } => {
                let known_size = cache.local.size_of(object.id);
                if object.size > MAX_OBJECT_BYTES
                    || index >= object.block_count()
                    || known_size.is_some_and(|size| size != object.size)
                {
                    return Err(malformed());
                }
                self.take_share(cache, call, object, index, LoadId(load)).await;
                Ok(reply(&()))
            }
        }
    }

    pub(super) fn find_here(
        &self,
        cache: &FileCache,
        object: ObjectId,
        blocks: &[usize],
        filler: Option<&Filler>,
    ) -> Vec<Whereabouts> {
        let find = |&index: &usize| {
            let key = (object, index);
            if cache.has(key) {
                Whereabouts::Here
            } else if filler.is_none_or(|one| self.lease(key, one, false)) {
                Whereabouts::Missing
            } else {
                Whereabouts::BeingFilled
            }
        };
        blocks.iter().map(find).collect()
    }

    pub(super) fn renew_here(
        &self,
        object: ObjectId,
        blocks: &[usize],
        filler: &Filler,
        is_over: bool,
    ) {
        for &index in blocks {
            self.lease((object, index), filler, is_over);
        }
    }

    fn lease(&self, key: BlockKey, filler: &Filler, is_over: bool) -> bool {
        let term = if is_over { Duration::ZERO } else { LEASE_TIMEOUTS * self.timeout() };
        self.blocks.leases.take(key, filler, Instant::now(), term)
    }

    async fn block_here(&self, cache: &FileCache, key: BlockKey) -> Option<Block> {
        let in_memory = || {
            let offered = self.blocks.offered.lock().get(&key).and_then(|block| block.upgrade());
            offered.or_else(|| cache.memory.get(key))
        };
        if let Some(block) = in_memory() {
            return Some(block);
        }
        let _turn = self.blocks.reading.acquire().await;
        if let Some(block) = in_memory() {
            return Some(block);
        }
        let disk = &cache.local;
        let buffer = self.allocate_soon(cache, disk.block_len(key)?).await?;
        // The caller is better served by its origin than by a disk that hangs.
        let reading = tokio::spawn({
            let disk = disk.clone();
            async move { disk.read(key, buffer).await }
        });
        let block = Arc::new(timeout_ignoring_pauses(self.timeout(), reading).await.ok()?.ok()??);
        disk.note_use(key.0);
        cache.memory.insert(key, block.clone(), OnDisk::Yes, false);
        Some(block)
    }

    async fn take_share(
        &self,
        cache: &FileCache,
        call: &Call,
        object: Arc<Object>,
        index: usize,
        load: LoadId,
    ) -> Option<()> {
        let (_turn, key) = (self.blocks.taking.acquire().await, (object.id, index));
        if !cache.has(key) {
            let buffer = self.allocate_soon(cache, object.block_len(index)).await?;
            let block = read_block(&call.from, call.lane, key, buffer).await?;
            cache.keep(&object, index, &Load::elsewhere(load), block, false);
        }
        Some(())
    }

    /// Allocates with a timeout, or two nodes whose memory is full of offers to each other would
    /// wait for ever.
    async fn allocate_soon(&self, cache: &FileCache, len: usize) -> Option<Buffer> {
        timeout_ignoring_pauses(2 * self.timeout(), cache.memory.allocate(len)).await.ok()
    }
}

pub async fn read_block(
    from: &ConnectionPool,
    lane: Lane,
    key: BlockKey,
    buffer: Buffer,
) -> Option<Block> {
    let (len, mut filling, mut room) = (buffer.len(), Filling::of_buffer(buffer), Room::default());
    filling.lend(len, &mut room);
    let ((), is_filled) = ask_into(from, lane, BlockCall::Read(key), room).await.ok()?;
    let mut buffer = filling.finish().filter(|_| is_filled)?;
    buffer.clear_padding();
    Some(Arc::new(buffer))
}
