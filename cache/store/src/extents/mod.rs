//! The extent store: a log of segments, on raw devices or in one large file in the cache directory.
//!
//! Each device is a row of 8 MiB *segments*. A value is stored as *extents* of up to 1 MiB, each
//! with a checksum, and a *record* binds a key to them. A [`Commit`] appends a batch: the data at
//! the front of a segment, and the records in the *summary* at its back. Nothing is overwritten
//! until the whole segment is reclaimed, which suits flash, and a start reads only the summaries.
//!
//! A record *counts*, or is live, while its bit is set in the validity bitmap. The [`Ledger`] keeps
//! that bitmap in the cache directory, so a delete clears one bit and writes nothing to the log. A
//! device that fails or hangs is *set aside*. It is then *away*, and its values are misses until it
//! is found again by its label.
//!
//! Which values are written, moved or dropped is decided in `tierio-kv`. Start with `format.rs` for
//! the bytes, and then `commit.rs`.

mod bitmap;
mod commit;
mod contents;
mod device;
mod device_list;
mod directory;
pub mod durability;
mod enrolment;
mod format;
mod label;
mod ledger;
mod lending;
mod log;
mod meter;
mod missed;
mod queue;
mod reads;
mod scan;
mod search;
mod sectors;
mod stale;
mod writes;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::{Mutex, RwLock};
use tierio_io::anchor::Anchor;
use tierio_io::arena::PAGE_BYTES;
use tierio_io::on_thread;
use tierio_io::timeout::timeout_ignoring_pauses;
use tierio_types::counter::Counter;

use crate::health::{Health, OVERDUE_AFTER};
pub use commit::{Commit, Full, MIN_RECORD_BYTES, MIN_STRIPED_BYTES};
pub use contents::{Checksums, CommitSource};
pub use device::Device;
pub use device_list::DeviceList;
pub use directory::discard;
pub use enrolment::about;
pub use format::{
    DIRECTORY, DeviceId, Extent, Extents, FileFields, Record, RecordAt, SEGMENT_BYTES, SegmentId,
    device_of,
};
pub use ledger::Ledger;
pub use log::{Log, Stream};
pub use reads::{Neighbours, ReadError};
pub use scan::Scanned;
pub use sectors::SECTOR_BYTES;
use stale::StaleNote;

/// What a segment takes of the budget, with its part of the ledger and of the label.
pub const SEGMENT_COST: u64 =
    (SEGMENT_BYTES + sectors::SECTORS_PER_SEGMENT * sectors::SECTOR_BYTES + PAGE_BYTES) as u64;
/// Bounds what a power cut loses where nobody flushes.
const SYNC_WITHIN: Duration = Duration::from_secs(5);
/// A sync gets longer, since it also waits for all other dirty data of the file system or device.
const SYNC_OVERDUE_AFTER: Duration = Duration::from_secs(30);

pub struct ExtentStore {
    pub ledger: Arc<Ledger>,
    /// The health of the cache directory's disk.
    pub health: Arc<Health>,
    /// The bytes of values that have been read.
    pub read_bytes: Counter,
    folder: Anchor,
    node: u64,
    /// The device list as it was last saved.
    device_list: Mutex<DeviceList>,
    devices: RwLock<BTreeMap<DeviceId, Arc<Device>>>,
    looks: search::Looks,
    has_label: AtomicBool,
    has_synced_names: AtomicBool,
    syncs: tokio::sync::Mutex<()>,
}

impl ExtentStore {
    /// Blocks. The device list's devices are away until they are gathered. A store of a newer
    /// format gives `Unsupported`.
    pub fn open(
        path: &Path,
        device_list: DeviceList,
        has_own_file: bool,
        health: Arc<Health>,
    ) -> io::Result<Arc<Self>> {
        let (folder, note) = (Anchor::open(path)?, StaleNote::for_folder(path));
        if note.is_anywhere() {
            tracing::warn!(
                "dropping the KV values on the disk, which missed changes while it failed"
            );
            directory::remove_all(&folder.path())?;
            note.take_down();
            note.remove_copy();
        }
        if !has_own_file {
            directory::discard_own_file(&folder.path())?;
        }
        let mut devices = BTreeMap::new();
        for enrolled in &device_list.devices {
            devices
                .insert(enrolled.number, Device::new(device_list.node, enrolled, health.clone())?);
        }
        let numbers: Vec<_> =
            devices.keys().copied().chain(has_own_file.then_some(DIRECTORY)).collect();
        let store = Arc::new(Self {
            ledger: Ledger::open(Anchor::open(&folder.path())?, &numbers, note, health.clone())?,
            health,
            read_bytes: Counter::default(),
            folder,
            node: device_list.node,
            device_list: device_list.into(),
            devices: devices.into(),
            looks: search::Looks::default(),
            has_label: AtomicBool::new(false),
            has_synced_names: AtomicBool::new(false),
            syncs: tokio::sync::Mutex::default(),
        });
        if has_own_file {
            store.open_own_file()?;
        }
        tokio::spawn(store.clone().keep_syncing());
        Ok(store)
    }

    pub fn device(&self, number: DeviceId) -> Option<Arc<Device>> {
        self.devices.read().get(&number).cloned()
    }

    pub fn is_attached(&self, number: DeviceId) -> bool {
        self.devices.read().get(&number).is_some_and(|device| device.is_attached())
    }

    /// Whether the device is still part of the store, which it is until it has been drained.
    pub fn has(&self, device: &Device) -> bool {
        self.device(device.number).is_some_and(|now| now.label == device.label)
    }

    pub fn is_up(&self, number: DeviceId) -> bool {
        self.devices.read().get(&number).is_some_and(|device| device.is_up())
    }

    /// All devices except the store's own file in the cache directory.
    pub fn raw_devices(&self) -> Vec<Arc<Device>> {
        self.devices.read().range(DIRECTORY + 1..).map(|(_, device)| device.clone()).collect()
    }

    pub fn has_raw_devices(&self) -> bool {
        self.devices.read().range(DIRECTORY + 1..).next().is_some()
    }

    /// Blocks while it saves the devices as they are now, with whatever `change` does.
    fn save_device_list(&self, change: impl FnOnce(&mut DeviceList)) -> io::Result<()> {
        let mut saved = self.device_list.lock();
        let mut device_list = saved.clone();
        device_list.devices = self.raw_devices().iter().map(|device| device.enrolled()).collect();
        change(&mut device_list);
        if device_list != *saved || device_list.devices.is_empty() {
            device_list.write(&self.folder.path())?;
            *saved = device_list;
        }
        Ok(())
    }

    pub async fn change_device_list(
        self: &Arc<Self>,
        change: impl FnOnce(&mut DeviceList) + Send + 'static,
    ) -> io::Result<()> {
        self.health.require_not_hung()?;
        self.blocking(SYNC_OVERDUE_AFTER, |this| this.save_device_list(change)).await
    }

    pub fn found_damage(&self, segment: SegmentId, what: &str) {
        self.device(device_of(segment)).map(|device| device.meter.damage_found.add(1));
        self.health.found_damage(what);
    }

    /// Makes all that has been written and all changes to the ledger survive a power cut.
    pub async fn sync(self: &Arc<Self>) -> io::Result<()> {
        self.health.require_not_hung()?;
        let mut attached = Vec::from_iter(self.devices.read().keys().copied());
        attached.retain(|&one| self.is_attached(one));
        let data = self.sync_data(&attached).await;
        // The ledger is synced even if the data's sync failed, since it may hold a delete.
        data.and(self.sync_ledger().await)
    }

    pub async fn sync_data(&self, devices: &[DeviceId]) -> io::Result<()> {
        let devices: Vec<_> = devices.iter().filter_map(|&number| self.device(number)).collect();
        join_all(devices.iter().map(|device| device.sync())).await.into_iter().collect()
    }

    /// Returns once no record that a replace or a delete has cleared can count again, whether the
    /// node is killed or the power is cut.
    pub async fn make_changes_last(self: &Arc<Self>) -> io::Result<()> {
        self.ledger.make_clears_last().await?;
        let (this, epoch) = (self.clone(), self.ledger.bitmap().last_change_epoch);
        if self.ledger.is_synced_up_to(epoch) {
            return Ok(());
        }
        // A task of its own, so that a disk which hangs holds nobody up for long.
        let mut syncing = tokio::spawn(async move {
            let _turn = this.syncs.lock().await;
            // One sync serves all who have waited for their turn meanwhile.
            match this.ledger.is_synced_up_to(epoch) {
                true => Ok(()),
                false => this.sync_ledger_in_turn().await,
            }
        });
        loop {
            self.health.require_not_hung()?;
            if let Ok(outcome) = timeout_ignoring_pauses(OVERDUE_AFTER, &mut syncing).await {
                return outcome?;
            }
        }
    }

    pub async fn sync_ledger(self: &Arc<Self>) -> io::Result<()> {
        let _turn = self.syncs.lock().await;
        self.sync_ledger_in_turn().await
    }

    async fn sync_ledger_in_turn(self: &Arc<Self>) -> io::Result<()> {
        self.health.require_not_hung()?;
        self.ledger.prepare_sync().await?;
        self.blocking(SYNC_OVERDUE_AFTER, |this| {
            this.ledger.sync()?;
            if !this.has_synced_names.load(Ordering::Relaxed) {
                File::open(this.folder.path())?.sync_all()?;
                File::open(this.folder.path().join(".."))?.sync_all()?;
                this.has_synced_names.store(true, Ordering::Relaxed);
            }
            Ok(())
        })
        .await
    }

    async fn keep_syncing(self: Arc<Self>) {
        let mut synced_epoch = 0;
        loop {
            self.ledger.written_after(synced_epoch).await;
            tokio::time::sleep(SYNC_WITHIN).await;
            let epoch = self.ledger.written_after(synced_epoch).await;
            if self.sync().await.is_ok() {
                synced_epoch = epoch;
            }
        }
    }

    /// Runs a blocking call on the cache directory's disk, which counts as hung after `timeout`.
    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        timeout: Duration,
        call: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        self.health.write_within(timeout, on_thread(move || call(&this))).await
    }
}
