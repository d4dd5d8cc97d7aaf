//! Moving values, or those of their extents that are in the wrong place. They are served meanwhile,
//! and one that changes under its move stays as it has become.

use std::io;

use bytes::Bytes;
use tierio_index::{KeyIndex, KeyLabel};
use tierio_io::arena::MAX_SMALL_BYTES;
use tierio_policy::Slot;
use tierio_store::extents::{
    Commit, CommitSource, DIRECTORY, DeviceId, Extent, Extents, ReadError, RecordAt, SEGMENT_BYTES,
    SegmentId,
};
use tierio_store::health::Health;
use tierio_store::placements::{Placement, disk_bytes};

use super::cleaner::CleanerWatch;
use super::commit::{PendingCommit, Placed};
use super::records::EXTENT_BYTES;
use super::{Allocator, Disk, ReclaimFor, WriteClass, devices_are_full};

struct Survivor {
    slot: Slot,
    label: KeyLabel,
    is_small: bool,
    record: RecordAt,
    extents: Extents,
    /// Each extent that moves, by its position among `extents`, with its bytes once they are read.
    moving: Vec<(usize, Bytes)>,
}

impl Survivor {
    fn add_to(&self, commit: &mut Commit<'_>) -> Placed {
        let mut extents = Extents::new();
        for (nth, &extent) in self.extents.iter().enumerate() {
            match self.moving.iter().find(|(moving, _)| *moving == nth) {
                Some((_, bytes)) => extents
                    .extend(commit.add_bytes(&CommitSource::Copy(bytes.clone()), self.is_small)?),
                None => extents.push(extent),
            }
        }
        Ok((commit.add_record(self.label.record(&extents))?, extents))
    }

    fn is_unchanged(&self, index: &KeyIndex) -> bool {
        let placements = index.placements();
        placements[self.slot].record() == Some(self.record)
            && placements[self.slot].extents() == self.extents
            && !placements.is_moving(self.slot)
    }

    fn moving_bytes(&self) -> usize {
        self.moving.iter().map(|&(nth, _)| self.extents[nth].len as usize).sum()
    }
}

/// The values that move in one commit, which is about a segment's worth at most.
pub struct Move {
    survivors: Vec<Survivor>,
    /// What the move needs of the log.
    pub bytes: usize,
}

impl Move {
    pub fn is_empty(&self) -> bool {
        self.survivors.is_empty()
    }

    /// Plans to take the keys that pass the test out of the segment.
    pub fn out_of(index: &KeyIndex, segment: SegmentId, is_wanted: impl Fn(Slot) -> bool) -> Self {
        let slots = index.placements().members(segment).into_iter().map(|(slot, _)| slot);
        Self::plan(index, slots.filter(|&slot| is_wanted(slot)), |one| one.segment == segment)
    }

    /// The records of `slots` move, with the extents that `is_moved` picks.
    pub fn plan(
        index: &KeyIndex,
        slots: impl IntoIterator<Item = Slot>,
        is_moved: impl Fn(&Extent) -> bool,
    ) -> Self {
        let (mut survivors, mut data_bytes, mut bytes) = (Vec::new(), 0, 0);
        for slot in slots {
            let placement = &index.placements()[slot];
            let Some(record) = placement.record() else { continue };
            if data_bytes >= SEGMENT_BYTES {
                break;
            }
            let (extents, mut moving) = (placement.extents(), Vec::new());
            for (nth, extent) in extents.iter().enumerate() {
                if is_moved(extent) && data_bytes < SEGMENT_BYTES {
                    data_bytes += extent.len as usize;
                    moving.push((nth, Bytes::new()));
                }
            }
            let (label, is_small) = (index.label(slot), index[slot].len() <= MAX_SMALL_BYTES);
            let survivor = Survivor { slot, label, is_small, record, extents, moving };
            bytes += disk_bytes(survivor.label.key.len(), survivor.moving_bytes())
                + survivor.extents.len() * EXTENT_BYTES;
            survivors.push(survivor);
        }
        // Small values first, so that they share pages.
        survivors.sort_by_key(|one| (!one.is_small, one.label.namespace.clone(), one.record.index));
        Self { survivors, bytes }
    }

    /// Moves the values to other devices, and returns how many bytes have moved. `purpose` says
    /// what may give way to them.
    pub async fn relocate(
        mut self,
        disk: &Disk,
        group: &[DeviceId],
        class: WriteClass,
        purpose: ReclaimFor,
    ) -> io::Result<usize> {
        if self.is_empty() {
            return Ok(0);
        }
        let bytes = self.bytes;
        let with_room = || async move {
            let mut allocator = disk.allocator().await;
            loop {
                let takes_writes = |&number: &DeviceId| {
                    let device = disk.store.device(number);
                    device.is_some_and(|one| one.is_in_service())
                };
                let group: Vec<_> = group.iter().copied().filter(takes_writes).collect();
                if group.is_empty() {
                    return Err(devices_are_full());
                }
                let cleaners = CleanerWatch::new(&allocator);
                let made = allocator.make_room_in(&group, bytes, class, purpose).await;
                if !cleaners.may_mend(&made) || purpose != ReclaimFor::Values {
                    return made.map(|()| (allocator, group));
                }
                allocator = cleaners.wait(allocator).await;
            }
        };
        // Room is checked first, so nothing is read in vain. Puts go on during the read.
        drop(with_room().await?);
        self.read(disk).await?;
        let (mut allocator, group) = with_room().await?;
        let underway = self.lay_out(&mut allocator, &group, class);
        drop(allocator);
        self.finish(disk, class, underway).await
    }

    /// Values that turn out damaged leave the move, and the disk.
    pub(super) async fn read(&mut self, disk: &Disk) -> io::Result<()> {
        let mut wanted = Vec::new();
        for (owner, survivor) in self.survivors.iter().enumerate() {
            let moving = survivor.moving.iter().enumerate();
            wanted.extend(moving.map(|(place, (nth, _))| (owner, place, survivor.extents[*nth])));
        }
        wanted.sort_by_key(|(.., extent)| (extent.segment, extent.offset));
        let extents: Vec<_> = wanted.iter().map(|&(.., extent)| extent).collect();
        let (reads, mut damaged) = (disk.store.read_extents(&extents).await, Vec::new());
        for ((owner, place, extent), read) in wanted.into_iter().zip(reads) {
            match read {
                Ok(bytes) => self.survivors[owner].moving[place].1 = bytes,
                Err(ReadError::Hung) => return Err(Health::hung_error()),
                Err(error) => damaged.push((owner, extent.segment, error)),
            }
        }
        damaged.sort_by_key(|&(owner, ..)| std::cmp::Reverse(owner));
        damaged.dedup_by_key(|(owner, ..)| *owner);
        let mut index = disk.index();
        for (owner, segment, error) in damaged {
            let survivor = self.survivors.remove(owner);
            if survivor.is_unchanged(&index) {
                if error == ReadError::Mismatch {
                    disk.store.found_damage(segment, "a KV value");
                }
                rewrite_or_evict(&mut index, survivor.slot);
                disk.queued.notify_one();
            }
        }
        Ok(())
    }

    pub(super) fn lay_out(
        &self,
        allocator: &mut Allocator<'_>,
        group: &[DeviceId],
        class: WriteClass,
    ) -> PendingCommit {
        let add_all =
            |commit: &mut Commit<'_>| self.survivors.iter().map(|s| s.add_to(commit)).collect();
        allocator.lay_out(group, class, add_all)
    }

    /// Returns how many bytes have moved.
    pub(super) async fn finish(
        self,
        disk: &Disk,
        class: WriteClass,
        underway: PendingCommit,
    ) -> io::Result<usize> {
        let mut written = underway.write(disk).await;
        // A value that was flushed must be safe in its new place before that counts, and that must
        // count for good before its old place is given up.
        let devices = written.devices();
        if written.placed.is_ok()
            && let Err(error) = disk.store.sync_data(&devices).await
        {
            written.placed = Err(error);
        }
        let (mut moved, mut left, mut moved_bytes) = (Vec::new(), Vec::new(), 0);
        {
            let mut index = disk.index();
            for (survivor, placed) in self.survivors.iter().zip(written.settle(&mut index, disk)?) {
                let &Survivor { slot, record: old, .. } = survivor;
                match placed {
                    _ if !survivor.is_unchanged(&index) => {}
                    Ok((record, extents)) => {
                        for segment in index.placements().segments_of(slot) {
                            index.placements_mut().segments_mut().hold(segment);
                            left.push(segment);
                        }
                        index.replace_placement(slot, Placement::on_disk(record, &extents));
                        index.placements_mut().begin_move(slot, old);
                        moved.push((slot, old));
                        moved_bytes += survivor.moving_bytes();
                    }
                    // The smallest disks have no other way to gain room.
                    Err(_)
                        if class == WriteClass::Survivors
                            && devices.iter().all(|&one| one == DIRECTORY) =>
                    {
                        rewrite_or_evict(&mut index, slot);
                    }
                    Err(_) => {}
                }
            }
        }
        disk.rewritten_bytes.add(if class == WriteClass::Survivors { moved_bytes } else { 0 });
        disk.queued.notify_one();
        let synced = disk.store.sync_ledger().await;
        let mut index = disk.index();
        for (slot, old) in moved {
            index.placements_mut().end_move(slot, old);
            // The key's entry in the stash must not name a place that is about to be reused.
            if index.backlog().has_old_label(slot) {
                index.relabel(slot);
                disk.queued.notify_one();
            }
        }
        left.into_iter().for_each(|segment| index.placements_mut().segments_mut().release(segment));
        disk.store.ledger.write_soon();
        synced.map(|()| moved_bytes)
    }
}

/// For a value whose disk copy is lost: writes it again if memory has it, and evicts it if not.
fn rewrite_or_evict(index: &mut KeyIndex, slot: Slot) {
    if index[slot].is_in_memory() { index.queue(slot) } else { index.evict(slot) }
}
