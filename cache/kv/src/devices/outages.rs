//! Noticing that a device has gone, and taking it back when it returns.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tierio_index::{KeyIndex, Now, fingerprints_of_record};
use tierio_io::on_thread;
use tierio_policy::Slot;
use tierio_store::extents::{Device, Scanned, device_of};
use tierio_store::placements::{Placement, Standing};
use tierio_types::clock::Instant;

use crate::disk::Disk;

/// Idle devices are probed this often, so that lookups stop promising what a dead one held.
const PROBES_APART: Duration = Duration::from_secs(3);
const LOOKS_APART: Duration = Duration::from_secs(1);
/// A device that fails again within this time of its return stays out twice as long, up to this
/// time.
const PROBATION: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct DeviceWatcher {
    pub disk: Arc<Disk>,
    pub device: Arc<Device>,
}

impl DeviceWatcher {
    /// Runs until the device has been drained.
    pub async fn run(self) {
        let Self { disk, device } = &self;
        let (mut rest, mut returned_at) = (LOOKS_APART, None::<Instant>);
        loop {
            if let Ok(gone) = device.attachment().map(|attachment| attachment.gone.clone()) {
                while tokio::time::timeout(PROBES_APART, gone.cancelled()).await.is_err() {
                    device.answers().await;
                }
            }
            {
                let _turn = device.turn.lock().await;
                if !disk.store.has(device) {
                    return;
                }
                disk.take_offline_unless_up(device).await;
            }
            let is_flapping = returned_at.is_some_and(|at| at.elapsed() < PROBATION);
            rest = if is_flapping { PROBATION.min(2 * rest) } else { LOOKS_APART };
            tokio::time::sleep(rest).await;
            while self.bring_back().await.is_err() && disk.store.has(device) {
                tokio::time::sleep(LOOKS_APART).await;
            }
            returned_at = Some(Instant::now());
        }
    }

    pub async fn bring_back(&self) -> io::Result<()> {
        let Self { disk, device } = self;
        let (_turn, number) = (device.turn.lock().await, device.number);
        if device.is_up() || !disk.store.has(device) {
            return Ok(());
        }
        disk.take_offline_unless_up(device).await;
        if disk.index().placements().segments().is_any_held(number) {
            return Err(io::Error::other("writes to it are still being given up; try again"));
        }
        if disk.store.ledger.bitmap().missed.is_full() {
            self.give_up_content();
        }
        disk.store.look_for(device).await?;

        let stripes = disk.index().placements_mut().end_absence(number);
        let this = self.clone();
        let indexing = on_thread(move || {
            let is_wanted = |segment| device_of(segment) == number || stripes.contains(&segment);
            this.disk.store.scan(is_wanted, |found| this.take_back(&found));
            Ok(())
        });
        indexing.await?;
        {
            let (mut allocator, index) = (disk.allocator().await, disk.index());
            allocator
                .log()
                .add(device.clone(), false, |segment| index.placements().segments().has(segment));
        }
        device.note_indexed();
        device.attachment()?;
        tracing::info!("{} is back", device.path().display());
        disk.measure();
        disk.retry_refused();
        disk.store.ledger.write_soon();
        disk.upkeep.notify_one();
        Ok(())
    }

    /// Erases all the device's segments. Its keys must already be offline.
    fn give_up_content(&self) {
        let Self { disk, device } = self;
        let mut index = disk.index();
        let segments = index.placements().segments().newest_first(device.number);
        if !segments.is_empty() {
            let path = device.path();
            tracing::warn!(
                "giving up what is on {}, which has missed too many changes",
                path.display()
            );
        }
        segments.into_iter().for_each(|segment| index.placements_mut().erase(segment));
        disk.upkeep.notify_one();
    }

    /// Handles a record found when the device returns. Returns whether it goes on counting.
    fn take_back(&self, found: &Scanned<'_>) -> bool {
        let (Scanned { at, record, .. }, index) = (found, &mut *self.disk.index());
        if !found.devices().any(|one| one == self.device.number) {
            return true;
        }
        let namespace = index.namespace(record.namespace.unwrap_or_default());
        let existing = namespace.and_then(|id| index.table().find(id, record.key));
        if existing.is_some_and(|slot| index.placements()[slot].record() == Some(*at)) {
            return true;
        }
        let fingerprints = || fingerprints_of_record(record);
        match (index.placements_mut().standing_of(&self.disk.store, found, fingerprints), existing)
        {
            (Standing::Void, _) => false,
            (Standing::Offline, _) => true,
            (Standing::Counts, Some(slot)) => keep_until_rewritten(index, slot, found),
            (Standing::Counts, None) => index.restore(*at, record, Now::read()),
        }
    }
}

/// For a value whose only other copy has been in memory. It is written again, since a device that
/// has been away may have lost what was not synced. Returns whether the record counts until then.
fn keep_until_rewritten(index: &mut KeyIndex, slot: Slot, found: &Scanned<'_>) -> bool {
    let is_refused = matches!(index.placements()[slot], Placement::Refused);
    if !is_refused || index[slot].len() != found.record.value_bytes() {
        return false;
    }
    index.replace_placement(slot, Placement::on_disk(found.at, &found.record.extents));
    let formers = index.take_formers(slot);
    index.queue_again(slot);
    index.keep_formers(slot, formers);
    true
}
