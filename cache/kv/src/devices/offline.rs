//! Taking the keys of a device that has left out of the index. Their records go on counting, so the
//! keys come back with the device unless they have changed meanwhile.

use std::sync::atomic::Ordering;

use tierio_index::KeyIndex;
use tierio_store::extents::{Device, SegmentId, device_of};
use tierio_store::placements::Placement;

use crate::disk::Disk;

impl Disk {
    /// Takes the device's keys offline if it is not up. The caller must hold [`Device::turn`].
    pub async fn take_offline_unless_up(&self, device: &Device) {
        if device.is_up() {
            return;
        }
        if self.index().placements_mut().note_departure(device.number) {
            self.take_offline(device).await;
        }
        device.has_keys_in_index.store(false, Ordering::SeqCst);
    }

    /// Takes offline the keys of the devices that have just gone. Returns whether there were any.
    pub async fn take_leaving_offline(&self) -> bool {
        let mut devices = self.store.raw_devices();
        devices.retain(|device| device.is_leaving());
        for device in &devices {
            let _turn = device.turn.lock().await;
            if self.store.has(device) {
                self.take_offline_unless_up(device).await;
            }
        }
        !devices.is_empty()
    }

    async fn take_offline(&self, device: &Device) {
        let (segments, mut has_lost) =
            (self.index().placements().segments().newest_first(device.number), false);
        for segment in segments {
            has_lost |= take_segment_offline(&mut self.index(), segment);
            tokio::task::coop::consume_budget().await;
        }
        self.losses.change(|losses| {
            losses.written_devices.remove(&device.number);
            match has_lost && device.has_unsynced_writes() {
                true => {
                    losses.note(&format!("{} left before it was synced", device.path().display()))
                }
                false => losses.count += u64::from(has_lost),
            }
        });
        self.measure();
        self.queued.notify_one();
        self.store.ledger.write_soon();
    }
}

/// Takes the segment's keys offline, except those in memory, which are written again elsewhere.
/// Returns whether any value has left the index.
pub fn take_segment_offline(index: &mut KeyIndex, segment: SegmentId) -> bool {
    let mut has_lost = false;
    index.placements_mut().release_formers_in(segment);
    for (slot, _) in index.placements().members(segment) {
        let record = index.placements()[slot].record().expect("a member is on disk");
        // An outdated record would bring the value back under a name that it has given up.
        if index.backlog().has_old_label(slot) {
            index.placements().set_live(record, false);
        }
        if device_of(record.segment) != device_of(segment) {
            index.placements_mut().note_offline_stripe(record.segment);
        }
        index.replace_placement(slot, Placement::Nowhere);
        if index[slot].is_in_memory() {
            index.queue_again(slot);
        } else {
            has_lost |= !index[slot].is_block();
            index.remove_until_return(slot);
        }
    }
    has_lost
}
