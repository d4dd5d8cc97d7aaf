//! One node's KV: values under keys, in memory and on the disk, within the node's budgets.
//!
//! A put copies a value into the arena and enters its key in the [`KeyIndex`]. From there a writer
//! takes it to the log on the disk, and after that memory may drop it. A get lends the client the
//! value in the arena, once it has been read back if need be. The larger of the two tiers holds
//! every key, and a [`policy`] that learns from reuse says which key goes when that is full.
//!
//! A value is whole or absent, and one that was replaced or deleted never comes back. The first
//! holds because every read from the disk is checked. The second holds because a change is answered
//! only once the old record has stopped counting there (see [`Kv::make_changes_last`]).
//!
//! Nothing here talks to another node. The crate `tierio-pool` wraps a [`Kv`] for that, and keeps
//! its versions in the index. Start with [`Putting`] and [`Getting`], then the modules `index` and
//! `disk`.

mod batches;
mod blocks;
mod changes;
mod devices;
mod disk;
mod get;
pub mod handover;
mod index;
mod lending;
mod listing;
mod load;
mod memory;
pub mod mounts;
mod pending_closes;
pub mod policy;
mod put;
mod quotas;
mod recovery;
mod stats;
#[cfg(test)]
mod tests;
mod watches;

use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use tierio_io::on_thread;
use tierio_io::shared_lock::{SharedGuard, SharedLock};
use tierio_io::timeout::timeout_ignoring_pauses;
use tierio_local::wire::kv::Refusal;
use tierio_store::extents::ExtentStore;
use tierio_store::health::{Health, OVERDUE_AFTER};
use tierio_store::memory::Memory;
use tierio_store::mirror::Mirrors;
use tierio_types::usage::Usage;
use tokio::sync::OnceCell;

pub use blocks::DeviceBlocks;
pub use changes::{ChangeMark, may_be_undone};
pub use devices::{DeviceSettings, Drain};
use devices::{DeviceWatcher, Upkeep, save_devices};
use disk::{Disk, LogSpace, Writer, only_in_memory};
pub use get::{Elsewhere, Getting};
pub use index::{
    Flag, KeyIndex, Need, Now, OwnPins, Parent, ValueInfo, VersionedValue, too_many_namespaces,
};
pub use lending::{Located, wanted_range};
pub use listing::SLOTS_PER_LISTING;
pub use load::{Loaded, Loading};
pub use pending_closes::PendingCloses;
pub use put::{Putting, StoredKey};
pub use recovery::RecoveredKv;
pub use watches::LossWatch;

/// Bounds the time under the index's lock, whatever the size of a batch.
pub const KEYS_PER_STEP: usize = 1024;
const MAX_WINDOW_BYTES: usize = 64 << 20;
/// Sweeps can be this far apart since they only free room: an expired key is a miss at once.
const SWEEPS_APART: Duration = Duration::from_millis(200);
/// The sweeper wakes at least this often, since the calendar may jump.
const SWEEPS_AT_MOST_APART: Duration = Duration::from_secs(600);

pub struct Kv {
    pub pending_closes: PendingCloses,
    pub usage: Arc<Usage>,
    index: Arc<SharedLock<KeyIndex>>,
    memory: Arc<Memory>,
    folder: PathBuf,
    health: Arc<Health>,
    /// A node without a disk budget gets a disk with its first device.
    disk: OnceLock<(Arc<Disk>, Arc<Writer>)>,
    daily_write_bytes: Option<u64>,
    /// Why there is no disk, if there should have been one.
    why_no_disk: Option<String>,
    /// Without a disk, an earlier node's store is dropped at the first change.
    store_discarded: OnceCell<()>,
    /// Devices are added one at a time.
    additions: tokio::sync::Mutex<()>,
    /// Puts that wait for the disk take their turns here.
    puts_in_line: tokio::sync::Mutex<()>,
    quota_changes: tokio::sync::Mutex<()>,
    is_backing: AtomicBool,
    is_handed_over: AtomicBool,
}

impl Kv {
    /// No I/O may happen while the guard is held.
    pub fn index(&self) -> SharedGuard<'_, KeyIndex> {
        self.index.lock()
    }

    /// The folder in the cache directory that has KV's files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn has_disk(&self) -> bool {
        self.disk().is_some()
    }

    fn disk(&self) -> Option<&Arc<Disk>> {
        self.disk.get().map(|(disk, _)| disk)
    }

    fn start_disk(
        &self,
        store: Arc<ExtentStore>,
        mirrors: Option<Arc<Mirrors>>,
        space: LogSpace,
    ) -> &Arc<Disk> {
        let (disk, _) = self.disk.get_or_init(|| {
            let disk = Disk::new(store, mirrors, self.index.clone(), space, self.daily_write_bytes);
            disk.measure();
            disk.mirrors.iter().for_each(|one| one.set_borrower(Arc::downgrade(&disk) as Weak<_>));
            for device in disk.store.raw_devices() {
                tokio::spawn(DeviceWatcher { disk: disk.clone(), device }.run());
            }
            tokio::spawn(Upkeep(disk.clone()).run());
            (disk.clone(), Writer::start(disk, self.window_bytes()))
        });
        disk
    }

    /// Brings [`KeyIndex::capacity_bytes`] up to date, since files share the disk's budget.
    pub fn measure_disk(&self) {
        self.disk().iter().for_each(|disk| _ = disk.measure());
    }

    /// Wakes the writer after values have been put.
    pub fn wake_writer(&self) {
        self.disk.get().iter().for_each(|(_, writer)| writer.wake());
    }

    /// Wakes the writer after a file is published. It may linger longer, since a rename is likely.
    pub fn wake_writer_for_file(&self) {
        self.disk.get().iter().for_each(|(_, writer)| writer.wake_for_file());
    }

    /// Wakes the writer after [`KeyIndex::relabel`] or [`KeyIndex::rename`]. The index may be
    /// locked.
    pub fn wake_writer_for_labels(&self) {
        self.disk().iter().for_each(|disk| disk.queued.notify_one());
    }

    /// The arena, for a client to map.
    pub fn memfd(&self) -> BorrowedFd<'_> {
        self.memory.values.arena().memfd()
    }

    /// How much one step of a batch borrows, so that a client which stalls holds little.
    fn window_bytes(&self) -> usize {
        MAX_WINDOW_BYTES.min(self.memory.values.limit_bytes() / 8)
    }

    /// Returns once the disk has all that was put, or says what it lacks.
    pub async fn flush(&self) -> Result<(), Refusal> {
        let outcome = match self.disk() {
            Some(disk) => disk.flush().await,
            None => self.why_no_disk.as_ref().map_or(Ok(()), |cause| Err(only_in_memory(cause))),
        };
        self.stall_if_handed_over().await;
        outcome
    }

    /// As [`Self::flush`], but leaves it to the next flush to report what has gone wrong.
    pub async fn write_and_sync(&self) {
        if let Some(disk) = self.disk() {
            let _ = disk.write_and_sync().await;
        }
        self.stall_if_handed_over().await;
    }

    /// The next process knows of no change after the handover, so none may be confirmed. Whoever
    /// waits sees the node go, as in a crash.
    async fn stall_if_handed_over(&self) {
        if self.is_handed_over.load(Ordering::SeqCst) {
            std::future::pending().await
        }
    }

    async fn in_folder(
        &self,
        call: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let folder = self.folder.clone();
        let calling = on_thread(move || call(&folder));
        timeout_ignoring_pauses(OVERDUE_AFTER, calling).await.map_err(|_| Health::hung_error())?
    }

    async fn keep_expiring(self: Arc<Self>) {
        let changed = self.index().expiry_mut().changed.clone();
        loop {
            let now = Now::read();
            let due = self.index().expiry_mut().take_due(now.epoch_ms);
            for slots in due {
                self.index().expire_among(slots, now);
                tokio::task::yield_now().await;
            }
            tokio::time::sleep(SWEEPS_APART).await;
            let Some(next_ms) = self.index().expiry_mut().next_ms() else {
                changed.notified().await;
                continue;
            };
            let wait = Duration::from_millis(next_ms.saturating_sub(Now::read().epoch_ms));
            let _ = tokio::time::timeout(wait.min(SWEEPS_AT_MOST_APART), changed.notified()).await;
        }
    }

    /// Lets the disk take what it can before the node ends.
    pub async fn settle(&self) {
        let Some(disk) = self.disk() else { return };
        let has_changed =
            self.index().backlog().last_serial() > 0 || disk.store.ledger.bitmap().epoch > 1;
        if has_changed && let Err(Refusal::Disk(problem)) = disk.flush().await {
            tracing::warn!("{problem}");
        }
        save_devices(disk).await;
    }
}
