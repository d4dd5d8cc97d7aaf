//! The memory tier for files: which blocks are in the arena, and which of them is evicted next.
//!
//! The *arena* is the node's one fixed region of memory. KV takes what it needs of it, except for a
//! reserve, and file blocks use the rest and never evict KV.
//!
//! Blocks are evicted by what losing them costs. A block is *spare* if the disk has it or no reader
//! is waiting for it, and these go first, oldest first. It is *ahead* if it was prefetched, is
//! unread and is nowhere else. Only a read that someone waits on may evict those, so prefetch never
//! undoes its own work. A block queued for the disk is kept until a reader has waited a second for
//! room. One that is on the disk and fully read is dropped at once, since the page cache then has
//! it.
//!
//! Start with [`Memory::allocate`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tierio_io::arena::{Arena, Buffer, Heap, footprint};
use tierio_io::shared_lock::{LockName, SharedLock};
use tierio_local::report::MemoryStats;
use tierio_types::object::{BLOCK_BYTES, Block, BlockKey, ObjectId};

/// An eighth of the arena, within these bounds, is kept from KV.
pub const MIN_MEMORY_BYTES: u64 = 32 << 20;
const RESERVE_BYTES: (usize, usize) = (8 << 20, 1 << 30);
/// How long a reader waits for the disk to free memory before unwritten blocks are given up.
const WAIT_FOR_DISK: Duration = Duration::from_secs(1);
/// A block that is unread for this long has probably lost its reader.
const AHEAD_EXPIRES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum OnDisk {
    Yes,
    Soon,
    No,
}

struct CachedBlock {
    data: Block,
    on_disk: OnDisk,
    awaited: bool,
    served_bytes: usize,
    stamp: u64,
    arrived: Instant,
}

#[derive(Default)]
struct BlockTable {
    resident: BTreeMap<BlockKey, CachedBlock>,
    /// The spare blocks and those ahead, each ordered by stamp, oldest first.
    spare: BTreeMap<u64, BlockKey>,
    ahead: BTreeMap<u64, BlockKey>,
    spare_bytes: usize,
    unwritten_bytes: usize,
    clock: u64,
}

impl BlockTable {
    fn put(&mut self, key: BlockKey, mut block: CachedBlock) {
        self.take(key);
        // The page cache is the hot tier for files. Giving the buffer back at once also keeps a
        // load within the same few pages of the arena.
        if block.on_disk == OnDisk::Yes && block.served_bytes >= block.data.len() {
            return;
        }
        self.clock += 1;
        block.stamp = self.clock;
        match block.on_disk {
            OnDisk::Soon => self.unwritten_bytes += block.data.len(),
            OnDisk::No if block.awaited => drop(self.ahead.insert(block.stamp, key)),
            OnDisk::No | OnDisk::Yes => {
                self.spare.insert(block.stamp, key);
                self.spare_bytes += footprint(block.data.len());
            }
        }
        self.resident.insert(key, block);
    }

    fn take(&mut self, key: BlockKey) -> Option<CachedBlock> {
        let block = self.resident.remove(&key)?;
        if block.on_disk == OnDisk::Soon {
            self.unwritten_bytes -= block.data.len();
        } else if self.spare.remove(&block.stamp).is_some() {
            self.spare_bytes -= footprint(block.data.len());
        }
        self.ahead.remove(&block.stamp);
        Some(block)
    }

    fn take_object(&mut self, id: ObjectId) -> Vec<(usize, CachedBlock)> {
        let keys: Vec<_> =
            self.resident.range((id, 0)..=(id, usize::MAX)).map(|(k, _)| *k).collect();
        keys.into_iter().filter_map(|key| Some((key.1, self.take(key)?))).collect()
    }

    fn change(&mut self, key: BlockKey, change: impl FnOnce(&mut CachedBlock)) {
        if let Some(mut block) = self.take(key) {
            change(&mut block);
            self.put(key, block);
        }
    }

    fn expire_ahead(&mut self) {
        while let Some(&key) = self.ahead.values().next()
            && self.resident[&key].arrived.elapsed() > AHEAD_EXPIRES
        {
            self.change(key, |block| block.awaited = false);
        }
    }
}

pub struct Memory {
    pub values: Arc<Heap>,
    arena: Arc<Arena>,
    blocks: SharedLock<BlockTable>,
}

impl Memory {
    pub fn new(arena: Arc<Arena>) -> Self {
        let reserve_bytes = (arena.capacity_bytes() / 8).clamp(RESERVE_BYTES.0, RESERVE_BYTES.1);
        let values = Heap::new(arena.clone(), arena.capacity_bytes().saturating_sub(reserve_bytes));
        Self { values, arena, blocks: SharedLock::new(LockName::Blocks, BlockTable::default()) }
    }

    pub fn capacity_blocks(&self) -> usize {
        self.arena.capacity_bytes() / BLOCK_BYTES
    }

    /// What prefetch may fill. The rest is kept for demand.
    pub fn ahead_capacity_bytes(&self) -> usize {
        (self.arena.capacity_bytes() - self.values.slab_bytes()) / 4 * 3
    }

    pub fn get(&self, key: BlockKey) -> Option<Block> {
        self.blocks.lock().resident.get(&key).map(|block| block.data.clone())
    }

    /// `awaited` says that no reader has had the block yet, and one is expected.
    pub fn insert(&self, key: BlockKey, data: Block, on_disk: OnDisk, awaited: bool) {
        let arrived = Instant::now();
        let block = CachedBlock { data, on_disk, awaited, served_bytes: 0, stamp: 0, arrived };
        self.blocks.lock().put(key, block);
        self.wake_waiters();
    }

    pub fn note_served(&self, key: BlockKey, bytes: usize) {
        self.blocks.lock().change(key, |block| {
            block.served_bytes += bytes;
            block.awaited = false;
        });
        self.wake_waiters();
    }

    pub fn note_awaited(&self, key: BlockKey) {
        self.blocks
            .lock()
            .change(key, |block| (block.awaited, block.arrived) = (true, Instant::now()));
    }

    pub fn note_written(&self, key: BlockKey, on_disk: OnDisk) {
        self.blocks.lock().change(key, |block| block.on_disk = on_disk);
        self.wake_waiters();
    }

    /// Returns the bytes dropped.
    pub fn remove_object(&self, id: ObjectId) -> usize {
        self.blocks.lock().take_object(id).iter().map(|(_, block)| block.data.len()).sum()
    }

    /// Moves the blocks to a new id, for a file that was renamed and so has the same bytes.
    pub fn rename_object(&self, old: ObjectId, new: ObjectId) {
        let mut blocks = self.blocks.lock();
        for (index, block) in blocks.take_object(old) {
            blocks.put((new, index), CachedBlock { on_disk: OnDisk::No, awaited: false, ..block });
        }
    }

    /// All blocks in the arena, in the order of their last use.
    pub fn blocks(&self) -> Vec<(BlockKey, Block, OnDisk)> {
        let table = self.blocks.lock();
        let mut all = Vec::from_iter(&table.resident);
        all.retain(|(_, block)| block.data.is_in(&self.arena));
        all.sort_by_key(|(_, block)| block.stamp);
        all.into_iter().map(|(&key, block)| (key, block.data.clone(), block.on_disk)).collect()
    }

    /// Allocates a block that someone is waiting on, evicting any cached block if it must.
    pub async fn allocate(&self, len: usize) -> Buffer {
        let mut waiting_since = Instant::now();
        loop {
            let changed = self.arena.released().notified();
            if let Some(buffer) = self.evict_for(&mut self.blocks.lock(), len, true) {
                return buffer;
            }
            let _ = tokio::time::timeout(WAIT_FOR_DISK, changed).await;
            if waiting_since.elapsed() >= WAIT_FOR_DISK {
                waiting_since = Instant::now();
                self.give_up_unwritten();
            }
        }
    }

    /// Backs a buffer with a huge page before it is filled. It then costs no faults, and the disk
    /// and FUSE each pin it in one step instead of 256.
    pub async fn back(&self, buffer: &Buffer) {
        if let Some(range) = buffer.unbacked().filter(|_| buffer.len() == BLOCK_BYTES) {
            let arena = self.arena.clone();
            let _ = tokio::task::spawn_blocking(move || arena.back(range)).await;
        }
    }

    /// Allocates a block for prefetch, which may evict only spare blocks.
    pub fn try_allocate_ahead(&self, len: usize) -> Option<Buffer> {
        let mut blocks = self.blocks.lock();
        let has_room = |blocks: &BlockTable| {
            let others_bytes = blocks.spare_bytes + self.values.slab_bytes();
            self.arena.used_bytes().saturating_sub(others_bytes) + len
                <= self.ahead_capacity_bytes()
        };
        if !has_room(&blocks) {
            blocks.expire_ahead();
        }
        has_room(&blocks).then(|| self.evict_for(&mut blocks, len, false))?
    }

    /// Returns when [`Self::try_allocate_ahead`] is worth another try.
    pub async fn changed(&self) {
        let _ = tokio::time::timeout(AHEAD_EXPIRES / 100, self.arena.released().notified()).await;
    }

    pub fn stats(&self) -> MemoryStats {
        MemoryStats {
            capacity_bytes: self.arena.capacity_bytes() as u64,
            used_bytes: self.arena.used_bytes() as u64,
            unwritten_bytes: self.blocks.lock().unwritten_bytes as u64,
        }
    }

    fn evict_for(&self, blocks: &mut BlockTable, len: usize, even_ahead: bool) -> Option<Buffer> {
        loop {
            if let Some(buffer) = self.arena.try_allocate(len) {
                return Some(buffer);
            }
            // Of the blocks ahead, the newest is needed last.
            let ahead = blocks.ahead.values().next_back().filter(|_| even_ahead);
            let victim = *blocks.spare.values().next().or(ahead)?;
            blocks.take(victim);
        }
    }

    /// Makes the blocks that wait for the disk evictable. They stay queued, and are still written
    /// if the disk gets to them first.
    fn give_up_unwritten(&self) {
        let mut blocks = self.blocks.lock();
        let unwritten = blocks.resident.iter().filter(|(_, block)| block.on_disk == OnDisk::Soon);
        for key in unwritten.map(|(key, _)| *key).collect::<Vec<_>>() {
            blocks.change(key, |block| block.on_disk = OnDisk::No);
        }
        self.wake_waiters();
    }

    fn wake_waiters(&self) {
        self.arena.released().notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(index: usize) -> BlockKey {
        (ObjectId([0; 16]), index)
    }

    fn filled(states: [(OnDisk, bool); 4]) -> Memory {
        let memory = Memory::new(Arena::new(4 * BLOCK_BYTES).unwrap());
        for (index, (on_disk, awaited)) in states.into_iter().enumerate() {
            let buffer = memory.arena.try_allocate(BLOCK_BYTES).unwrap();
            memory.insert(key(index), Arc::new(buffer), on_disk, awaited);
        }
        memory
    }

    #[tokio::test]
    async fn demand_takes_spare_then_ahead_then_unwritten_blocks() {
        use OnDisk::{No, Soon, Yes};
        let memory = filled([(Soon, false), (No, true), (No, true), (Yes, true)]);
        let mut held = Vec::new();
        for victim in [3, 2, 1, 0] {
            assert!(memory.get(key(victim)).is_some());
            held.push(memory.allocate(BLOCK_BYTES).await);
            assert!(memory.get(key(victim)).is_none());
        }
    }

    #[test]
    fn prefetch_never_evicts_prefetch() {
        let memory = filled([(OnDisk::No, true); 4]);
        assert!(memory.try_allocate_ahead(BLOCK_BYTES).is_none());
        memory.note_served(key(0), 1);
        memory.note_served(key(1), 1);
        assert!(memory.try_allocate_ahead(BLOCK_BYTES).is_some());
        assert!(memory.get(key(2)).is_some() && memory.get(key(3)).is_some());
    }
}
