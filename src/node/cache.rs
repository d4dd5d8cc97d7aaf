//! Wires the crates into one node's cache: its memory and disk, and the files, KV and pool on them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tierio_files::{FileCache, Verify};
use tierio_index::{Need, Now};
use tierio_io::anchor::Anchor;
use tierio_io::arena::Arena;
use tierio_io::disk::DiskIo;
use tierio_io::stash::Stash;
use tierio_io::to_usize;
use tierio_kv::handover::{self, KvInheritance};
use tierio_kv::{DeviceSettings, RecoveredKv};
use tierio_pool::{Pool, PoolService, PoolSettings, ReplicatedKv};
use tierio_store::health::Health;
use tierio_store::memory::Memory;
use tierio_store::mirror::Mirrors;
use tierio_writes::WriteArea;

use super::loans::Loans;

pub struct CacheSettings {
    /// The cache directory, with the folders `mirrors`, `names`, `orders`, `kv` and `writes`.
    pub directory: PathBuf,
    pub memory_bytes: u64,
    /// `None` stands for half of the space that the cache has or could have.
    pub disk_bytes: Option<u64>,
    pub devices: DeviceSettings,
    pub verify: Verify,
    pub scrub_interval: Duration,
    /// Without this, what KV has on the disk and all that is on devices is neither read nor changed.
    pub serves_kv: bool,
    pub pool: Option<PoolSettings>,
}

pub struct Cache {
    pub files: Arc<FileCache>,
    pub kv: Arc<ReplicatedKv>,
    pub writes: Arc<WriteArea>,
    pub loans: Loans,
    inheritance: KvInheritance,
    pool_service: Option<Arc<PoolService>>,
    settings: CacheSettings,
}

impl Cache {
    /// Blocks while it recovers what is on the disk. Needs a tokio runtime.
    ///
    /// `handed_over` is empty, or what [`Self::hand_over`] gave a process that has since exited.
    /// `old_heaps` are that process's arenas by their ids, for when it has crashed. Copies of both
    /// serve for another try until [`Self::join_pool`] is called.
    pub fn open(
        settings: CacheSettings,
        handed_over: Vec<OwnedFd>,
        old_heaps: HashMap<u64, File>,
        stash: Stash,
    ) -> io::Result<Self> {
        let set_up = |arena: Arc<Arena>| {
            arena.interleave();
            let nics = settings.pool.as_ref().and_then(|pool| pool.nics(&arena));
            (Arc::new(Memory::new(arena)), nics)
        };
        let memory_bytes = to_usize(settings.memory_bytes);
        let mut inheritance = KvInheritance::new(stash.clone());
        let (memory, nics) =
            inheritance.open_memory(handed_over, old_heaps, memory_bytes, set_up)?;
        let health = Arc::new(Health::default());
        let wants_disk = settings.disk_bytes != Some(0);
        let devices = settings.serves_kv.then_some(&settings.devices);
        let found = RecoveredKv::read(
            settings.directory.join("kv"),
            &memory,
            wants_disk,
            devices,
            &health,
        )?;
        let disk = wants_disk.then(|| open_disk(&settings, found.disk_bytes(), &memory, health));
        let disk = disk.and_then(|opened| {
            opened.inspect_err(|error| tracing::warn!("going on without a disk tier: {error}")).ok()
        });
        let local = found.start(memory.clone(), disk.clone(), &mut inheritance);
        let directory = &settings.directory;
        let files = FileCache::new(directory, memory, disk.clone(), &local, settings.verify);
        let writes = WriteArea::recover(directory, local.clone(), disk, stash.clone())?;
        let kv = ReplicatedKv::new(local, &stash);
        let pool_service = settings.pool.clone().map(|pool| {
            let capacity_bytes = (settings.memory_bytes)
                .saturating_add(files.disk_stats().capacity_bytes)
                .saturating_add(kv.local.disk_tier.device_bytes());
            PoolService::new(pool, directory, capacity_bytes, nics, &files, &kv)
        });
        let loans = Loans::default();
        Ok(Self { files, kv, writes, loans, inheritance, pool_service, settings })
    }

    /// A node that has a pool may still have no members to use, and only serve others.
    pub fn pool(&self) -> Option<&Arc<Pool>> {
        self.pool_service.as_ref().map(|service| &service.pool)
    }

    /// This is called once, before the cache is used and after tenants have their budgets and the
    /// supervisor has the heaps. Blocks while it begins to listen.
    pub fn join_pool(&self) -> io::Result<()> {
        if !self.inheritance.is_whole(&self.kv.local) {
            self.kv.flushes.disown_predecessors();
        }
        self.inheritance.take_over(&self.kv.local)?;
        self.kv.local.index().fit_index(Need::plain(Now::read()));
        let directory = &self.settings.directory;
        if let Some(pool) = self.pool() {
            self.kv.start_replicating(directory, Some(pool))?;
            return pool.start(directory);
        }
        if self.settings.serves_kv && tierio_pool::has_been_joined(directory) {
            self.kv.start_replicating(directory, None)?;
            tracing::warn!(
                "this node has been in a pool and now has none; it may have values that the pool \
                 has replaced since, and the pool gets its changes once it is back"
            );
        }
        Ok(())
    }

    /// Stops the cache for good, and gives what the next process needs to carry on with its memory.
    /// It takes the place of [`Self::settle`], and the process must exit next, even after an error.
    pub async fn hand_over(&self) -> io::Result<Vec<OwnedFd>> {
        handover::hand_over(&self.kv.local, self.loans.end_sessions().await).await
    }

    /// Lets the disk finish writing and sealing, so that the next start finds it all.
    pub async fn settle(&self) {
        self.kv.share_before_stopping().await;
        if let Some(pool) = self.pool() {
            pool.leave().await;
        }
        self.files.settle(&self.kv.local).await;
    }
}

fn open_disk(
    settings: &CacheSettings,
    kv_bytes: u64,
    memory: &Arc<Memory>,
    health: Arc<Health>,
) -> io::Result<Arc<Mirrors>> {
    let space = rustix::fs::statvfs(&settings.directory)?;
    let free_bytes = space.f_bavail.saturating_mul(space.f_frsize);
    let budget = |held_bytes: u64| settings.disk_bytes.unwrap_or(free_bytes.midpoint(held_bytes));
    let disk = Mirrors::recover(
        Anchor::open(&settings.directory.join("mirrors"))?,
        budget,
        kv_bytes,
        DiskIo::for_many_disks(),
        memory.clone(),
        health,
    )?;
    if settings.verify == Verify::Scrub {
        disk.expect_unchecked_readers();
    }
    tokio::spawn(disk.clone().keep_scrubbing(settings.scrub_interval));
    Ok(disk)
}

#[cfg(test)]
mod tests {
    use tierio_index::Parent;
    use tierio_kv::Getting;

    use super::*;

    fn on_node<T>(
        root: &std::path::Path,
        given: Vec<OwnedFd>,
        work: impl AsyncFnOnce(&Cache) -> T,
    ) -> T {
        let settings = CacheSettings {
            directory: root.into(),
            memory_bytes: 32 << 20,
            disk_bytes: Some(128 << 20),
            devices: DeviceSettings::default(),
            verify: Verify::Auto,
            scrub_interval: Duration::from_secs(3600),
            serves_kv: true,
            pool: None,
        };
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let _entered = runtime.enter();
        let cache = Cache::open(settings, given, HashMap::new(), Stash::new().unwrap()).unwrap();
        cache.join_pool().unwrap();
        runtime.block_on(work(&cache))
    }

    #[test]
    fn a_value_that_was_handed_over_unwritten_reaches_the_cache_directory() {
        let (folder, value) = (tempfile::tempdir().unwrap(), [7; 3000]);
        for name in ["mirrors", "names", "orders", "kv", "writes"] {
            std::fs::create_dir(folder.path().join(name)).unwrap();
        }
        let given = on_node(folder.path(), Vec::new(), async |cache| {
            let mut draft = cache.kv.local.allocate(value.len()).await.unwrap();
            draft.write_at(0, &value);
            {
                let (mut index, need) = (cache.kv.local.index(), Need::plain(Now::read()));
                let slot = index.admit("model", b"key", value.len(), Parent::None, need).unwrap();
                index.set_value(slot, draft, None);
            }
            cache.hand_over().await.unwrap()
        });
        on_node(folder.path(), given, async |cache| cache.settle().await);
        on_node(folder.path(), Vec::new(), async |cache| {
            let found = Getting::own_value(&cache.kv.local, "model", b"key").await.unwrap();
            assert_eq!(Vec::from_iter(found.chunks(0..found.bytes())).concat(), value);
        });
    }
}
