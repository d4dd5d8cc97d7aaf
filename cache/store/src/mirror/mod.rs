//! The disk tier for files. A *mirror* is a sparse file with one object's bytes at their own
//! offsets.
//!
//! Beside each mirror is its *map*, a small file with the object's name and the checksum of each
//! block present. Blocks arrive in any order, and each is checked when it is read. A mirror that is
//! whole and synced is *sealed*, and is never written again. Once all its pages are also
//! checked and locked in the page cache it is *resident*, and the kernel can serve it without the
//! node (FUSE passthrough). That is why mirrors are plain files and not part of the extent log.
//!
//! Small files share a mirror's two files, as a *pack* (see `packs.rs`).
//!
//! Mirrors are evicted whole, least recently used first, unless they are pinned or open. They share
//! the disk budget with KV, to which room is *lent*, and with files being written, which are
//! *staged*. Whatever goes wrong here is a miss, never an error for a reader.
//!
//! Start with [`Mirrors::read`] and [`Mirrors::write`] in `blocks.rs`.

mod adoption;
mod blocks;
mod files;
mod format;
mod index;
mod kept_pages;
mod lending;
mod pack_format;
mod pack_index;
mod packs;
mod recovery;
mod resident;
mod verify;

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use tierio_io::anchor::Anchor;
use tierio_io::cores;
use tierio_io::disk::DiskIo;
use tierio_io::shared_lock::{LockName, SharedLock};
use tierio_local::report::{CachedFile, DiskStats};
use tierio_types::clock::now_ms;
use tierio_types::counter::Counter;
use tierio_types::load::LoadId;
use tierio_types::object::{Object, ObjectId};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::health::{self, Health};
use crate::memory::Memory;
use files::{Mirror, MirrorFiles};
pub use format::Stamp;
use index::{MirrorIndex, MirrorState};
pub use index::{cost, unpinned_cost};
pub use kept_pages::{PageKeeper, PageKeeping};
pub use lending::{Borrower, BudgetClaim};
pub use pack_index::is_small;
use recovery::Recovery;
pub use resident::Hold;

const VERIFICATIONS_AT_ONCE: usize = 4;
/// Uses closer together than this are not worth a write each.
const USE_RESOLUTION_MS: u64 = 1000;

/// How many blocks one kind of work has under way. A larger machine has more disks to keep busy.
pub fn blocks_at_once() -> usize {
    (4 * cores()).clamp(32, 256)
}

pub struct Mirrors {
    pub capacity_bytes: u64,
    /// Writes and verifications that a clean stop waits for.
    pub background: TaskTracker,
    index: SharedLock<MirrorIndex>,
    files: MirrorFiles,
    io: DiskIo,
    memory: Arc<Memory>,
    health: Arc<Health>,
    borrower: OnceLock<Weak<dyn Borrower>>,
    writes: Semaphore,
    verifications: Semaphore,
    page_checks: Semaphore,
    /// Bounds the page cache that is locked, which the kernel cannot reclaim.
    lockable_blocks: Arc<Semaphore>,
    page_keeping: OnceLock<PageKeeping>,
    unsealed: Mutex<verify::Unsealed>,
    has_unchecked_readers: AtomicBool,
    read_bytes: Counter,
    written_bytes: Counter,
    verified_bytes: Counter,
}

impl Mirrors {
    /// Blocks while it reads the maps. `budget` is told how much the disk holds, and gives the
    /// limit. KV holds `kv_bytes` of that.
    pub fn recover(
        root: Anchor,
        budget: impl FnOnce(u64) -> u64,
        kv_bytes: u64,
        io: DiskIo,
        memory: Arc<Memory>,
        health: Arc<Health>,
    ) -> io::Result<Arc<Self>> {
        let files = MirrorFiles::new(root);
        let Recovery { mut index, lost_pins, doubles } = Recovery::scan(&files, &health)?;
        let capacity_bytes = budget(index.used_bytes + kv_bytes);
        index.lent_bytes = kv_bytes.min(lending::lendable_bytes(capacity_bytes, &index));
        let mut evicted = Vec::new();
        if !index.shrink_to(capacity_bytes - index.lent_bytes, None, &mut evicted) {
            tracing::warn!("pinned files alone exceed --disk, so nothing else will be cached");
        }
        if !evicted.is_empty() {
            let count = index.evicted_files;
            tracing::warn!("dropped {count} cached files, since the disk's budget is now smaller");
        }
        let mirrors = Arc::new(Self {
            capacity_bytes,
            background: TaskTracker::new(),
            index: SharedLock::new(LockName::Mirrors, index),
            files,
            io,
            lockable_blocks: Semaphore::new(memory.capacity_blocks()).into(),
            memory,
            health,
            borrower: OnceLock::new(),
            writes: Semaphore::new(blocks_at_once() / 4),
            page_checks: Semaphore::new(blocks_at_once()),
            verifications: Semaphore::new(VERIFICATIONS_AT_ONCE),
            page_keeping: OnceLock::new(),
            unsealed: Mutex::default(),
            has_unchecked_readers: AtomicBool::new(false),
            read_bytes: Counter::default(),
            written_bytes: Counter::default(),
            verified_bytes: Counter::default(),
        });
        mirrors.remove_evicted(&evicted);
        doubles.iter().for_each(|(pack, entry)| mirrors.erase_packed(pack, Some(entry), false));
        lost_pins.iter().for_each(|object| mirrors.pin_again(object));
        Ok(mirrors)
    }

    /// Keeps the object's mirror from eviction until [`Self::remove_reader`].
    pub fn add_reader(self: &Arc<Self>, id: ObjectId, load: LoadId) {
        self.index.lock().open.add_reader(id);
        self.touch(id, load);
    }

    pub fn remove_reader(&self, id: ObjectId) {
        self.index.lock().open.remove_reader(id);
    }

    pub fn touch(self: &Arc<Self>, id: ObjectId, load: LoadId) {
        let mut index = self.index.lock();
        let unused_ms = index.touch(id, load);
        if let Some(record) = index.holder(id)
            && unused_ms >= Some(USE_RESOLUTION_MS)
            && self.health.takes_writes()
        {
            let (this, mirror) = (self.clone(), record.mirror.clone());
            self.background.spawn(async move {
                let _turn = this.writes.acquire().await;
                let noting =
                    this.blocking(move |this| this.set(&mirror, format::USED_AT, now_ms()));
                let _ = noting.await;
            });
        }
    }

    /// Records a read by another node, without changing which load the mirror belongs to.
    pub fn note_use(self: &Arc<Self>, id: ObjectId) {
        let load = self.index.lock().holder(id).and_then(|record| record.load);
        self.touch(id, load.unwrap_or(LoadId(0)));
    }

    pub fn size_of(&self, id: ObjectId) -> Option<u64> {
        self.index.lock().cached(id).map(|(object, _)| object.size)
    }

    pub fn cached_bytes(&self, id: ObjectId) -> u64 {
        self.index.lock().cached(id).map_or(0, |(_, bytes)| bytes)
    }

    /// What pins take of the budget, leaving aside those of `objects`.
    pub fn pinned_bytes_besides<'a>(&self, objects: impl Iterator<Item = &'a Object>) -> u64 {
        let index = self.index.lock();
        let pinned = objects.filter(|object| index.get(object.id).is_some_and(|r| r.pinned));
        index.pinned_bytes.saturating_sub(pinned.map(cost).sum())
    }

    pub fn is_pinned(&self, id: ObjectId) -> bool {
        self.index.lock().get(id).is_some_and(|record| record.pinned)
    }

    /// Pins or unpins the object. Returns whether that changed anything.
    pub async fn set_pinned(self: &Arc<Self>, object: &Object, pinned: bool) -> io::Result<bool> {
        let (this, object) = (self.clone(), object.clone());
        // A task of its own, so that a command which is stopped leaves no file in two places.
        let pinning = self.background.spawn(async move {
            if pinned {
                this.unpack(&object).await;
            }
            this.blocking(move |this| this.store_pin(&object, pinned)).await
        });
        pinning.await?
    }

    fn store_pin(&self, object: &Object, pinned: bool) -> io::Result<bool> {
        if self.is_pinned(object.id) == pinned {
            return Ok(false);
        }
        let mirror = {
            let mut index = self.index.lock();
            let mirror = index.get_or_add(object);
            index.set_pinned(object.id, pinned);
            mirror
        };
        self.set(&mirror, format::PINNED_AT, pinned.into()).map(|()| true)
    }

    /// A pin outlives the damaged mirror that it was written in.
    fn pin_again(&self, object: &Object) {
        if let Err(error) = self.store_pin(object, true) {
            self.write_failed(&error);
        }
    }

    /// Evicts the object's mirror, and returns the bytes that it held.
    pub async fn evict(self: &Arc<Self>, id: ObjectId) -> u64 {
        let record = self.index.lock().remove(id);
        let (object, bytes) = match record {
            Some(MirrorState { mirror, cached_bytes, .. }) => {
                let object = mirror.object.clone();
                self.blocking(move |this| this.files.remove(&mirror)).await;
                (object, cached_bytes)
            }
            None => match self.forget_packed(id).await {
                Some(object @ Object { size, .. }) => (object, size),
                None => return 0,
            },
        };
        self.index.lock().evicted_files += 1;
        tracing::debug!(file = ?object.name, "evicting a file by command, or as outdated");
        bytes
    }

    pub async fn evict_if_unused(self: &Arc<Self>, id: ObjectId) {
        if !self.is_pinned(id) && !self.index.lock().open.contains(id) {
            self.evict(id).await;
        }
    }

    pub fn objects(&self, wanted: impl Fn(&Object) -> bool) -> Vec<Object> {
        let index = self.index.lock();
        let packed = index.packs().entries().map(|entry| &entry.object);
        let all = index.records().map(|record| &record.mirror.object).chain(packed);
        all.filter(|object| wanted(object)).cloned().collect()
    }

    pub fn list(&self) -> HashMap<ObjectId, CachedFile> {
        let describe = |record: &MirrorState| CachedFile {
            name: record.mirror.object.name.clone(),
            size_bytes: record.mirror.object.size,
            cached_bytes: record.cached_bytes,
            complete: record.seal.is_some(),
            pinned: record.pinned,
        };
        let describe_packed = |Object { id, size, name }| {
            let (size_bytes, cached_bytes) = (size, size);
            (id, CachedFile { name, size_bytes, cached_bytes, complete: true, pinned: false })
        };
        let index = self.index.lock();
        let packed = index.packs().entries().map(|entry| describe_packed(entry.object.clone()));
        packed.chain(index.records().map(|one| (one.mirror.object.id, describe(one)))).collect()
    }

    pub fn stats(&self) -> DiskStats {
        let index = self.index.lock();
        DiskStats {
            capacity_bytes: self.capacity_bytes,
            used_bytes: index.used_bytes + index.lent_bytes + index.staged_bytes,
            pinned_bytes: index.pinned_bytes,
            files: index.file_count() as u64,
            read_bytes: self.read_bytes.get(),
            written_bytes: self.written_bytes.get(),
            verified_bytes: self.verified_bytes.get(),
            evicted_files: index.evicted_files,
            damage_found: self.health.damage_found.get(),
            errors: self.health.errors.get(),
            failing: self.health.is_failing(),
            engine: self.io.engine().into(),
        }
    }

    fn remove_evicted(&self, evicted: &[Arc<Mirror>]) {
        evicted.iter().for_each(|mirror| self.files.remove(mirror));
    }

    fn set(&self, mirror: &Mirror, field_at: u64, value: u64) -> io::Result<()> {
        self.files.open_map(mirror)?.write_all_at(&value.to_le_bytes(), field_at)
    }

    fn write_failed(&self, error: &io::Error) {
        if health::is_full(error) {
            let mut index = self.index.lock();
            index.limit_while_full = Some(index.used_bytes - index.used_bytes / 16);
        }
        self.health.write_failed(error);
    }

    fn blocking<T, F>(self: &Arc<Self>, call: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Self) -> T + Send + 'static,
    {
        let this = self.clone();
        let thread = self.background.spawn_blocking(move || call(&this));
        async {
            match thread.await {
                Ok(result) => result,
                // Only a runtime that is shutting down cancels the call.
                Err(_) => std::future::pending().await,
            }
        }
    }
}
