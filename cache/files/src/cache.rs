//! The node's cache of blocks: memory, then disk, then the pool, then whichever origin a reader
//! brings.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierio_io::anchor::Anchor;
use tierio_kv::{DeviceBlocks, Kv};
use tierio_local::report::{DiskStats, FileStats};
use tierio_origin::LayerNote;
use tierio_store::memory::{Memory, OnDisk};
use tierio_store::mirror::Mirrors;
use tierio_types::error::Result;
use tierio_types::load::Load;
use tierio_types::object::{Block, BlockKey, Object, ObjectId};
use tierio_types::usage::{Tier, Usage};
use tokio_util::task::TaskTracker;

use crate::PoolTier;
use crate::fetch::{BlockSource, Span};
use crate::file_tier::FileTier;
use crate::in_flight_fetches::{BlockStatus, Claim, InFlightFetches};
use crate::load_log::LoadLog;
use crate::manage::PinnedRevisions;
use crate::prefetch::Loads;
use crate::verified::VerifiedFiles;

const MAX_SKIPPED_BLOCKS: usize = 1024;
/// A clean stop waits for the disk for as long as it gets something done in this time.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Who besides the node may read a cached file from the disk.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Verify {
    /// Only readers that verify checksums themselves.
    Always,
    /// The kernel too, from pages that the node has checked.
    Auto,
    /// The kernel and cuFile, unchecked. Only the scrubber finds damage.
    Scrub,
}

pub struct FileCache {
    pub memory: Arc<Memory>,
    /// The mirrors in the cache directory, unless the node has `--disk 0`.
    pub disk: Option<Arc<Mirrors>>,
    /// The mirrors and the raw devices, as one tier.
    pub local: Arc<FileTier>,
    pub usage: Arc<Usage>,
    pub(crate) verify: Verify,
    pub(crate) loads: Loads,
    pub load_log: Arc<LoadLog>,
    pub(crate) verified: VerifiedFiles,
    pub revisions: PinnedRevisions,
    directory: PathBuf,
    pool: OnceLock<Arc<dyn PoolTier>>,
    in_flight_fetches: InFlightFetches,
    /// The folder of remembered names, and a handle that finds it even if it is moved.
    names: (PathBuf, Option<Anchor>),
}

/// What became of an attempt to fetch ahead.
pub(crate) enum Ahead {
    Claimed(Span),
    /// This many blocks, from the first on, are already cached or on their way.
    NotNeeded(usize),
    NoMemory,
}

impl FileCache {
    /// `directory` is the cache directory. Blocks go to the raw devices of `kv`, if it has any.
    pub fn new(
        directory: &Path,
        memory: Arc<Memory>,
        disk: Option<Arc<Mirrors>>,
        kv: &Arc<Kv>,
        verify: Verify,
    ) -> Arc<Self> {
        let (usage, names) = (kv.usage.clone(), directory.join("names"));
        let devices = DeviceBlocks::new(kv.clone());
        let local = FileTier::new(disk.clone(), devices, memory.clone(), usage.clone());
        Arc::new(Self {
            revisions: PinnedRevisions::new(directory.join("pins/revisions"), local.clone()),
            local,
            memory,
            disk,
            usage,
            verify,
            loads: Loads::new(&directory.join("orders")),
            load_log: Arc::default(),
            verified: VerifiedFiles::open(directory.join("verified")),
            directory: directory.into(),
            pool: OnceLock::new(),
            in_flight_fetches: InFlightFetches::default(),
            names: (names.clone(), Anchor::open(&names).ok()),
        })
    }

    /// From now on a block that this node lacks is sought in the pool first.
    pub fn use_pool(&self, pool: Arc<dyn PoolTier>) {
        let _ = self.pool.set(pool);
    }

    /// Lets the disk finish writing and sealing, so that the next start finds it all. KV has its
    /// turn in between, since its flush covers the blocks on devices too.
    pub async fn settle(&self, kv: &Kv) {
        let on_devices =
            || kv.disk_tier.device_stats().iter().map(|one| one.written_bytes).sum::<u64>();
        let in_mirrors = || {
            let stats = self.disk_stats();
            stats.written_bytes + stats.verified_bytes
        };
        while_progressing(&self.local.background, || on_devices() + in_mirrors()).await;
        kv.settle().await;
        if let Some(disk) = &self.disk {
            while_progressing(&disk.background, in_mirrors).await;
        }
    }

    pub fn file_stats(&self) -> FileStats {
        let is_on_disk = |id| self.local.cached_bytes(id) > 0;
        let is_near = |key| self.in_flight_fetches.has(key) || self.memory.get(key).is_some();
        self.usage.write_off(is_on_disk, is_near);
        self.usage.file_stats()
    }

    pub fn disk_stats(&self) -> DiskStats {
        let none = || DiskStats { engine: "none".into(), ..DiskStats::default() };
        self.disk.as_ref().map_or_else(none, |disk| disk.stats())
    }

    pub(crate) fn names_dir(&self) -> PathBuf {
        self.names.1.as_ref().map_or_else(|| self.names.0.clone(), Anchor::path)
    }

    /// A folder of the cache directory.
    pub(crate) fn folder(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    /// Keeps what another node has learnt of its layers.
    pub async fn keep_layer_notes(&self, notes: Vec<LayerNote>) {
        let folder = self.folder("layers");
        let _ =
            tokio::task::spawn_blocking(move || notes.iter().for_each(|it| it.keep(&folder))).await;
    }

    /// Drops the file from memory and the disk, and returns how many of its bytes were cached.
    pub(crate) async fn evict(&self, id: ObjectId) -> u64 {
        let in_memory = self.memory.remove_object(id) as u64;
        in_memory.max(self.local.evict(id).await)
    }

    pub fn is_on_disk(&self, key: BlockKey) -> bool {
        self.local.has(key)
    }

    pub fn has(&self, key: BlockKey) -> bool {
        self.memory.get(key).is_some() || self.is_on_disk(key)
    }

    pub(crate) fn pool(&self) -> Option<&Arc<dyn PoolTier>> {
        self.pool.get()
    }

    fn status(&self, key: BlockKey) -> BlockStatus {
        self.in_flight_fetches.join_or_claim(key, || self.memory.get(key))
    }

    /// Gets a block that someone is waiting on. If no fetch is in flight it starts one, and tells
    /// `on_miss` whether the disk has the block.
    pub(crate) async fn block(
        self: &Arc<Self>,
        source: &Arc<BlockSource>,
        index: usize,
        on_miss: impl Fn(bool),
    ) -> Result<Block> {
        let key = (source.object.id, index);
        loop {
            let waiter = match self.status(key) {
                BlockStatus::InMemory(block) => return Ok(block),
                BlockStatus::InFlight(waiter) => waiter,
                BlockStatus::Claimed(claim) => {
                    // Handing a small file to another thread would cost more than reading it.
                    if let Some(block) = self.local.read_at_once(&source.object).map(Arc::new) {
                        self.deliver_from_disk(&source.object, claim, block.clone());
                        return Ok(block);
                    }
                    let is_on_disk = self.is_on_disk(key);
                    let waiter = claim.waiter();
                    // A task of its own, since other readers may outlast this one.
                    tokio::spawn(self.clone().bring(source.clone(), claim));
                    on_miss(is_on_disk);
                    waiter
                }
            };
            if let Some(outcome) = waiter.wait(source.link.id).await {
                return outcome;
            }
        }
    }

    async fn bring(self: Arc<Self>, source: Arc<BlockSource>, claim: Claim) {
        let Err(claim) = self.bring_from_disk(&source, claim).await else { return };
        let slot = source.link.slots.for_demand(source.load.id).await;
        let _waiters_get_it = Span::of(source, claim).fetch(&self, slot).await;
    }

    pub async fn bring_from_disk(
        &self,
        source: &BlockSource,
        claim: Claim,
    ) -> std::result::Result<(), Claim> {
        if self.local.has(claim.key) {
            let buffer = self.memory.allocate(source.object.block_len(claim.key.1)).await;
            if let Some(buffer) = self.local.read(claim.key, buffer).await {
                self.deliver_from_disk(&source.object, claim, Arc::new(buffer));
                return Ok(());
            }
        }
        Err(claim)
    }

    fn deliver_from_disk(&self, object: &Arc<Object>, claim: Claim, block: Block) {
        self.usage.note_arrival(object, claim.key.1, Tier::Disk, false);
        self.memory.insert(claim.key, block.clone(), OnDisk::Yes, false);
        claim.deliver(block);
    }

    /// Caches a block that has come from the origin or the pool, and hands it to its waiters.
    pub fn deliver(
        &self,
        source: &BlockSource,
        claim: Claim,
        block: Block,
        from: Tier,
        ahead: bool,
    ) {
        self.usage.note_fetched(&source.object, block.len());
        // What `warm` and `pin` fetch is no guess, and is a hit for whoever reads it.
        if source.load.has_readers {
            self.usage.note_arrival(&source.object, claim.key.1, from, ahead);
        }
        self.keep(&source.object, claim.key.1, &source.load, block.clone(), ahead);
        claim.deliver(block);
    }

    pub fn keep(
        &self,
        object: &Arc<Object>,
        index: usize,
        load: &Arc<Load>,
        block: Block,
        ahead: bool,
    ) {
        let (key, len) = ((object.id, index), block.len());
        self.verified.note_new_block(object.id);
        if self.local.takes_writes() {
            self.memory.insert(key, block, OnDisk::Soon, ahead);
            self.local.write_behind(object.clone(), index, load.clone());
            if !load.has_readers {
                self.memory.note_served(key, len);
            }
        } else {
            self.memory.insert(key, block, OnDisk::No, ahead);
            load.note_disk_refused();
        }
    }

    /// Brings a block from the disk, if it is there. Returns `false` if memory is not to be had.
    pub(crate) fn read_ahead_from_disk(
        self: &Arc<Self>,
        source: &BlockSource,
        index: usize,
    ) -> bool {
        let key = (source.object.id, index);
        if self.local.has(key)
            && let BlockStatus::Claimed(claim) = self.status(key)
        {
            let len = source.object.block_len(index);
            let Some(buffer) = self.memory.try_allocate_ahead(len) else { return false };
            let (this, object) = (self.clone(), source.object.clone());
            tokio::spawn(async move {
                if let Some(buffer) = this.local.read(key, buffer).await {
                    this.deliver_from_disk(&object, claim, Arc::new(buffer));
                }
            });
        }
        true
    }

    /// Claims the run of blocks at the start of `blocks` that this node lacks.
    pub(crate) fn claim_ahead(
        &self,
        source: &Arc<BlockSource>,
        mut blocks: std::ops::Range<usize>,
    ) -> Ahead {
        // This looks past `blocks`, or a cached model would be planned a block at a time.
        let end = source.object.block_count().min(blocks.start + MAX_SKIPPED_BLOCKS);
        let is_on_disk = |&index: &usize| self.is_on_disk((source.object.id, index));
        let on_disk = (blocks.start..end).take_while(is_on_disk).count();
        if on_disk > 0 {
            return Ahead::NotNeeded(on_disk);
        }
        let mut span = Span::new(source.clone());
        let mut otherwise = Ahead::NotNeeded(1);
        if let Some(pool) = self.pool() {
            blocks.end = blocks.end.min((blocks.start + 1).next_multiple_of(pool.span_blocks()));
        }
        for index in blocks {
            let key = (source.object.id, index);
            let BlockStatus::Claimed(claim) = self.status(key) else { break };
            if self.is_on_disk(key) {
                break;
            }
            let Some(buffer) = self.memory.try_allocate_ahead(source.object.block_len(index))
            else {
                otherwise = Ahead::NoMemory;
                break;
            };
            span.push(claim, buffer);
        }
        if span.block_count() > 0 { Ahead::Claimed(span) } else { otherwise }
    }
}

async fn while_progressing(work: &TaskTracker, progress: impl Fn() -> u64) {
    work.close();
    loop {
        let before = progress();
        if tokio::time::timeout(STOP_TIMEOUT, work.wait()).await.is_ok() || progress() == before {
            return;
        }
    }
}
