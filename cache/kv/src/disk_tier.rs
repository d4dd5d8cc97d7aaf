//! KV's folder in the cache directory, and its disk if it has one.
//!
//! A node without a disk budget has no disk until it gets its first device, and one whose store
//! cannot be opened has none at all. [`DiskTier`] answers for all three cases. The operator's
//! commands for devices are in `devices`.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use tierio_index::{LossRecord, SharedIndex};
use tierio_io::on_thread;
use tierio_io::stash::StashCell;
use tierio_io::timeout::timeout_ignoring_pauses;
use tierio_local::wire::kv::Refusal;
use tierio_policy::RESERVED_SLOTS;
use tierio_store::extents::{self, DeviceList, ExtentStore};
use tierio_store::health::{Health, OVERDUE_AFTER};
use tierio_store::mirror::Mirrors;
use tokio::sync::{Mutex, MutexGuard, OnceCell};

use crate::devices::{DeviceWatcher, Upkeep};
use crate::disk::{Disk, LogSpace, Writer, only_in_memory};

/// All that is needed to start the disk, now or later.
pub struct DiskSetup {
    pub folder: PathBuf,
    pub health: Arc<Health>,
    pub index: Arc<SharedIndex>,
    pub window_bytes: usize,
    pub daily_write_bytes: Option<u64>,
    /// Why there is no disk, if there should have been one.
    pub why_no_disk: Option<String>,
    pub losses: Arc<StashCell<LossRecord>>,
}

pub struct DiskTier {
    setup: DiskSetup,
    started: OnceLock<(Arc<Disk>, Arc<Writer>)>,
    /// Without a disk, an earlier node's store is dropped at the first change.
    store_discarded: OnceCell<()>,
    additions: Mutex<()>,
}

impl DiskTier {
    pub(crate) fn new(setup: DiskSetup) -> Arc<Self> {
        let (started, store_discarded, additions) = Default::default();
        Arc::new(Self { setup, started, store_discarded, additions })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.setup.folder
    }

    pub(crate) fn disk(&self) -> Option<&Arc<Disk>> {
        self.started.get().map(|(disk, _)| disk)
    }

    pub(crate) fn writer(&self) -> Option<&Arc<Writer>> {
        self.started.get().map(|(_, writer)| writer)
    }

    pub(crate) fn start(
        &self,
        store: Arc<ExtentStore>,
        mirrors: Option<Arc<Mirrors>>,
        space: LogSpace,
    ) -> &Arc<Disk> {
        let (disk, _) = self.started.get_or_init(|| {
            let disk = Disk::new(store, mirrors, space, &self.setup);
            disk.measure();
            disk.mirrors.iter().for_each(|one| one.set_borrower(Arc::downgrade(&disk) as Weak<_>));
            for device in disk.store.raw_devices() {
                tokio::spawn(DeviceWatcher { disk: disk.clone(), device }.run());
            }
            tokio::spawn(Upkeep(disk.clone()).run());
            (disk.clone(), Writer::start(disk, self.setup.window_bytes))
        });
        disk
    }

    /// Gives the disk, which a node with `--disk 0` has not had until now, and the turn to add a
    /// device to it.
    pub(crate) async fn open_for_device(&self) -> io::Result<(&Arc<Disk>, MutexGuard<'_, ()>)> {
        let turn = self.additions.lock().await;
        if let Some(disk) = self.disk() {
            return Ok((disk, turn));
        }
        if let Some(cause) = &self.setup.why_no_disk {
            return Err(io::Error::other(format!(
                "{cause}; mend the cache directory, and restart"
            )));
        }
        self.make_changes_last().await?;
        let (folder, health) = (self.setup.folder.clone(), self.setup.health.clone());
        let open = move || ExtentStore::open(&folder, DeviceList::read(&folder)?, false, health);
        let store = on_thread(open).await?;
        self.setup.index.lock().placements_mut().attach(store.ledger.clone(), RESERVED_SLOTS);
        Ok((self.start(store, None, LogSpace::default()), turn))
    }

    pub(crate) async fn flush(&self) -> Result<(), Refusal> {
        match (self.disk(), &self.setup.why_no_disk) {
            (Some(disk), _) => disk.flush().await,
            (None, Some(cause)) => Err(only_in_memory(cause)),
            (None, None) => Ok(()),
        }
    }

    /// How often the node has lost values that were nowhere else on it.
    pub fn losses(&self) -> u64 {
        self.setup.losses.read(|losses| losses.count)
    }

    /// A loss is told once.
    pub(crate) fn take_loss(&self) -> Option<Refusal> {
        self.setup.losses.change(|losses| losses.untold.take()).map(Refusal::Disk)
    }

    pub(crate) async fn make_changes_last(&self) -> io::Result<()> {
        match self.disk() {
            Some(disk) => disk.store.make_changes_last().await,
            None => {
                let discard = || self.in_folder(extents::discard);
                self.store_discarded.get_or_try_init(discard).await.copied()
            }
        }
    }

    pub(crate) async fn in_folder(
        &self,
        call: impl FnOnce(&Path) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let folder = self.setup.folder.clone();
        let calling = on_thread(move || call(&folder));
        timeout_ignoring_pauses(OVERDUE_AFTER, calling).await.map_err(|_| Health::hung_error())?
    }
}
