//! Rebuilding the index at start, from the store's summaries.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use tierio_index::{KeyIndex, Restoration, SharedIndex, fingerprints_of_record};
use tierio_policy::RESERVED_SLOTS;
use tierio_store::extents::{
    DIRECTORY, DeviceId, DeviceList, ExtentStore, Log, SEGMENT_COST, device_of,
};
use tierio_store::health::Health;
use tierio_store::memory::Memory;
use tierio_store::mirror::Mirrors;
use tierio_store::placements::Standing;

use crate::devices::{DeviceSettings, take_segment_offline};
use crate::disk::LogSpace;
use crate::disk_tier::{DiskSetup, DiskTier};
use crate::handover::{InheritedKeys, KvInheritance};
use crate::{Kv, Quotas, quotas, window_bytes};

/// What the disk and the devices hold, before the budget is known.
pub struct RecoveredKv {
    folder: PathBuf,
    index: KeyIndex,
    health: Arc<Health>,
    /// There is no store if the node has neither a disk budget nor a device.
    store: Option<io::Result<Arc<ExtentStore>>>,
    new_devices: Vec<DeviceId>,
    daily_write_bytes: Option<u64>,
}

impl RecoveredKv {
    /// Blocks. It fails only for a newer format or a device that is refused, since a broken disk is
    /// no reason not to serve. Without `devices` nothing is opened.
    pub fn read(
        folder: PathBuf,
        memory: &Memory,
        has_budget: bool,
        devices: Option<&DeviceSettings>,
        health: &Arc<Health>,
    ) -> io::Result<Self> {
        use io::ErrorKind::{InvalidData, Unsupported};
        let (quotas, mut pinned_files) = (quotas::read(&folder)?, Vec::new());
        let open = |settings: &DeviceSettings| {
            let device_list = DeviceList::read(&folder)?;
            pinned_files.clone_from(&device_list.pinned_files);
            let is_needed = has_budget || device_list.devices.len() + settings.wanted.len() > 0;
            is_needed
                .then(|| ExtentStore::open(&folder, device_list, has_budget, health.clone()))
                .transpose()
        };
        let store = match devices.map(open).and_then(Result::transpose) {
            Some(Err(error)) if matches!(error.kind(), Unsupported | InvalidData) => {
                return Err(error);
            }
            other => other,
        };
        let (mut index, new_devices) = match (&store, devices) {
            (Some(Ok(store)), Some(settings)) => {
                let new_devices = store.gather(&settings.wanted, settings.wipe)?;
                (rebuild(store, memory), new_devices)
            }
            _ => (KeyIndex::new(memory.values.clone()), Vec::new()),
        };
        if let Some(Err(error)) = &store {
            health.write_failed(error);
        }
        pinned_files.into_iter().for_each(|id| _ = index.blocks_mut().set_pinned(id, true));
        quotas.iter().for_each(|(name, &bytes)| _ = index.apply_quota(name, Some(bytes)));
        let daily_write_bytes = devices.and_then(|settings| settings.daily_write_bytes);
        Ok(Self { folder, index, health: health.clone(), store, new_devices, daily_write_bytes })
    }

    pub fn disk_bytes(&self) -> u64 {
        self.index.placements().segments().len(&[DIRECTORY]) as u64 * SEGMENT_COST
    }

    pub fn start(
        mut self,
        memory: Arc<Memory>,
        mirrors: Option<Arc<Mirrors>>,
        inheritance: &mut KvInheritance,
    ) -> Arc<Kv> {
        let (disk, why_no_disk) = match self.store.take() {
            Some(Ok(store)) if mirrors.is_some() || store.has_raw_devices() => {
                (Some((self.fit_budget(&store, mirrors.as_ref()), store)), None)
            }
            Some(Ok(_)) => {
                self.forget_disk(&memory);
                (None, Some("the disk tier could not be opened".into()))
            }
            Some(Err(error)) => (None, Some(format!("the store could not be opened: {error}"))),
            None => (None, None),
        };
        let Self { folder, mut index, health, daily_write_bytes, .. } = self;
        let losses = inheritance.losses.clone();
        if let Some(InheritedKeys { keys, values, budgets }) = inheritance.keys.take() {
            for (tenant, budget) in budgets {
                assert!(index.set_budget(&tenant, Some(budget)), "accounts are kept for tenants");
            }
            let store = disk.as_ref().map(|(_, store)| store);
            let is_up = |device| store.is_some_and(|it| it.is_up(device));
            if keys.restore(values, &mut index, is_up) > 0 {
                losses.change(|it| it.note("they could not be taken over from the last process"));
            }
            store.inspect(|store| store.ledger.write_soon());
        }
        let (index, window_bytes) = (SharedIndex::new(index), window_bytes(&memory.values));
        let disk_tier = DiskTier::new(DiskSetup {
            folder,
            health,
            index: index.clone(),
            window_bytes,
            daily_write_bytes,
            why_no_disk,
            losses,
        });
        if let Some((space, store)) = disk {
            for device in store.raw_devices().into_iter().filter(|device| !device.is_up()) {
                inheritance.losses.change(|losses| {
                    if losses.written_devices.remove(&device.number) {
                        losses.note(&format!(
                            "{} left with the last process",
                            device.path().display()
                        ));
                    }
                });
            }
            let disk = disk_tier.start(store, mirrors, space).clone();
            tokio::spawn(async move { disk.allocator().await.restore_reserve().await });
        }
        let kv = Arc::new(Kv {
            closed_keys: Default::default(),
            usage: Arc::default(),
            events: Default::default(),
            quotas: Quotas::new(index.clone(), disk_tier.clone()),
            disk_tier,
            index,
            memory,
            is_backing: Default::default(),
            is_handed_over: Default::default(),
        });
        tokio::spawn(kv.clone().keep_expiring());
        kv
    }

    /// A budget that has been lowered costs the oldest segments of the directory's file.
    fn fit_budget(&mut self, store: &ExtentStore, mirrors: Option<&Arc<Mirrors>>) -> LogSpace {
        let mut segments = store.segments();
        segments.retain(|&(segment, _)| device_of(segment) == DIRECTORY);
        let lent_bytes = mirrors.map_or(0, |mirrors| mirrors.lent_bytes());
        let allowed = tierio_io::to_usize(lent_bytes / SEGMENT_COST);
        let mut dropped = 0;
        for (segment, _) in segments.drain(..segments.len().saturating_sub(allowed)) {
            for (slot, _) in self.index.placements().members(segment) {
                self.index.remove(slot);
                dropped += 1;
            }
            self.index.placements_mut().erase(segment);
        }
        if dropped > 0 {
            tracing::warn!("dropped {dropped} KV values, since the disk's budget is now smaller");
        }
        mirrors.iter().for_each(|mirrors| mirrors.repay(lent_bytes - self.disk_bytes()));
        store.ledger.write_soon();
        store.trim();
        let mut log = Log::default();
        for device in store.device(DIRECTORY).into_iter().chain(store.raw_devices()) {
            let is_new = self.new_devices.contains(&device.number);
            log.add(device, is_new, |segment| self.index.placements().segments().has(segment));
        }
        let in_use: BTreeSet<_> = segments.iter().map(|&(segment, _)| segment).collect();
        LogSpace::new(log, &in_use)
    }

    fn forget_disk(&mut self, memory: &Memory) {
        let empty = KeyIndex::new(memory.values.clone());
        for namespace in std::mem::replace(&mut self.index, empty).table().namespaces.all() {
            self.index.apply_quota(&namespace.name, namespace.quota_bytes);
        }
    }
}

fn rebuild(store: &Arc<ExtentStore>, memory: &Memory) -> KeyIndex {
    let mut restoration = Restoration::new(memory.values.clone());
    let placements = restoration.placements_mut();
    placements.attach(store.ledger.clone(), RESERVED_SLOTS);
    store.segments().into_iter().for_each(|(segment, _)| placements.segments_mut().add(segment));
    store.scan(
        |_| true,
        |found| {
            let fingerprints = || fingerprints_of_record(&found.record);
            match restoration.placements_mut().standing_of(store, &found, fingerprints) {
                Standing::Void => false,
                Standing::Offline => true,
                Standing::Counts => restoration.add(&found),
            }
        },
    );
    let mut index = restoration.finish();
    index.placements_mut().resume_absences();
    for device in store.raw_devices() {
        device.note_indexed();
        // The device may have left half way through the scan.
        if !device.is_up() && index.placements_mut().note_departure(device.number) {
            for segment in index.placements().segments().newest_first(device.number) {
                take_segment_offline(&mut index, segment);
            }
        }
    }
    tierio_io::allocator::release_freed_memory();
    index
}
