//! Blocks of files on raw devices. Whatever goes wrong here is a miss.

use std::io;
use std::sync::Arc;

use tierio_index::{BLOCKS, BlockIndex, Flag, KeyIndex, Need, Now, key_of_block};
use tierio_io::arena::{Buffer, MAX_SMALL_BYTES};
use tierio_policy::Slot;
use tierio_store::extents::{Commit, CommitSource, Extents, ReadError, Record, SEGMENT_BYTES};
use tierio_store::lending::LentStretch;
use tierio_store::placements::disk_bytes;
use tierio_types::load::LoadId;
use tierio_types::object::{Block, BlockKey, Object, ObjectId};

use crate::Kv;
use crate::disk::{Cleaner, Disk, ReclaimFor, WriteClass};

fn record<'a>(key: &'a [u8], extents: &Extents) -> Record<'a> {
    let (expires_at_ms, parent, file, tag) = Default::default();
    Record {
        namespace: Some(BLOCKS),
        key,
        expires_at_ms,
        parent,
        extents: extents.clone(),
        file,
        tag,
    }
}

/// The devices as the file cache sees them. Blocks share the log with values, and so its index.
pub struct DeviceBlocks {
    kv: Arc<Kv>,
    pin_changes: tokio::sync::Mutex<()>,
}

impl DeviceBlocks {
    pub fn new(kv: Arc<Kv>) -> Self {
        Self { kv, pin_changes: tokio::sync::Mutex::default() }
    }

    pub fn has_devices(&self) -> bool {
        self.kv.disk_tier.has_devices()
    }

    /// Calls `call` on the block index. Without devices it returns the default and takes no lock.
    pub fn with_blocks<T: Default>(&self, call: impl FnOnce(&mut BlockIndex) -> T) -> T {
        if self.has_devices() { call(self.kv.index().blocks_mut()) } else { T::default() }
    }

    /// Counts a reader out even without devices, or the file would seem open on the next one.
    pub fn remove_file_reader(&self, id: ObjectId) {
        if self.kv.disk().is_some() {
            self.kv.index().blocks_mut().remove_reader(id);
        }
    }

    pub fn takes_blocks(&self) -> bool {
        self.kv.disk().is_some_and(|disk| !disk.classes().all().is_empty())
    }

    /// What files can have of the devices that are up, beside the room that reclaiming needs.
    pub fn room_for_files(&self) -> u64 {
        let Some(disk) = self.kv.disk() else { return 0 };
        let devices = disk.store.raw_devices().into_iter().filter(|device| device.is_up());
        let segments: usize = devices.map(|one| one.segments().len().saturating_sub(3)).sum();
        (segments * SEGMENT_BYTES / 8 * 7) as u64
    }

    fn find_to_read(&self, key: BlockKey, len: usize) -> Option<(Slot, Extents)> {
        let mut index = self.kv.index();
        let slot = index.blocks().slot(key).filter(|&slot| index[slot].len() == len)?;
        index.set_flag(slot, Flag::ReadSinceWritten, true);
        self.kv.disk()?.note_read(&mut index, slot);
        Some((slot, index.placements()[slot].extents()))
    }

    /// Says where a client can read the block. Small blocks share pages, so the node reads them.
    pub fn lend_block(&self, key: BlockKey, len: usize) -> Option<Vec<LentStretch>> {
        let store = &self.kv.disk().filter(|_| len > MAX_SMALL_BYTES)?.store;
        self.find_to_read(key, len)?.1.iter().map(|extent| store.lend(extent)).collect()
    }

    /// Gives only bytes that match their checksums.
    pub async fn read_block(&self, key: BlockKey, buffer: Buffer) -> Option<Buffer> {
        let disk = self.kv.disk()?;
        let (slot, extents) = self.find_to_read(key, buffer.len())?;
        let error = match disk.store.read_block(&extents, buffer).await {
            Ok(block) => return Some(block),
            Err(error) => error,
        };
        let mut index = self.kv.index();
        let is_current =
            index.blocks().slot(key) == Some(slot) && index.placements()[slot].extents() == extents;
        if is_current && error != ReadError::Hung {
            if error == ReadError::Mismatch {
                disk.store.found_damage(extents[0].segment, &index.blocks().object(key.0)?.name);
            }
            index.remove(slot);
        }
        None
    }

    /// Returns whether the devices have the block.
    pub async fn write_block(
        &self,
        object: &Object,
        nth: usize,
        data: Block,
        load: LoadId,
    ) -> bool {
        let Some(disk) = self.kv.disk().cloned() else { return false };
        let (key, place) = (key_of_block(object, nth), (object.id, nth));
        // This is a task of its own, since it must not be dropped half way with the command that
        // asked.
        let writing =
            tokio::spawn(async move { commit_block(&disk, place, &key, data, load).await });
        matches!(writing.await, Ok(Ok(true)))
    }

    pub async fn sync_devices(&self) -> io::Result<()> {
        self.kv.disk().ok_or(io::ErrorKind::NotFound)?.store.sync().await
    }

    /// Evicts the file's blocks, and returns their bytes.
    pub fn evict_file(&self, id: ObjectId) -> u64 {
        let Some(disk) = self.kv.disk() else { return 0 };
        let bytes = self.kv.index().remove_file(id);
        disk.store.ledger.write_soon();
        bytes
    }

    /// Pins or unpins the files, and returns those whose state has changed.
    pub async fn set_files_pinned(
        &self,
        mut ids: Vec<ObjectId>,
        pinned: bool,
    ) -> io::Result<Vec<ObjectId>> {
        let _turn = self.pin_changes.lock().await;
        let all = {
            let mut index = self.kv.index();
            ids.retain(|&id| index.blocks_mut().set_pinned(id, pinned));
            Vec::from_iter(index.blocks().pinned().iter().copied())
        };
        if let Some(disk) = self.kv.disk().filter(|_| !ids.is_empty()) {
            disk.store.change_device_list(|device_list| device_list.pinned_files = all).await?;
        }
        Ok(ids)
    }
}

async fn commit_block(
    disk: &Arc<Disk>,
    place: BlockKey,
    key: &[u8],
    data: Block,
    load: LoadId,
) -> io::Result<bool> {
    let is_there = |index: &mut KeyIndex| {
        index.blocks_mut().touch(place.0, Some(load));
        index.blocks().slot(place).is_some()
    };
    let (bytes, purpose) = (disk_bytes(key.len(), data.len()), ReclaimFor::Blocks(load));
    let mut allocator = Cleaner::allocator_with_room(disk, purpose).await;
    if is_there(&mut disk.index()) {
        return Ok(true);
    }
    let group = allocator.allot(bytes, WriteClass::Blocks, purpose).await?;
    let add = |commit: &mut Commit<'_>| {
        let extents = commit.add_whole(&CommitSource::Block(data.clone()))?;
        Ok((commit.add_record(record(key, &extents))?, extents))
    };
    let underway = allocator.lay_out(&group, WriteClass::Blocks, |to| vec![add(to)]);
    drop((allocator, data));
    let written = underway.write(disk).await;

    let mut index = disk.index();
    let Some(Ok((at, extents))) = written.settle(&mut index, disk)?.pop() else {
        return Ok(false);
    };
    let has_room = index.fit_index(Need::plain(Now::read())) || index.evict_file(Some(load));
    if has_room && !is_there(&mut index) {
        // The record counts first, since the index clears that of a block which it turns away.
        index.placements().set_live(at, true);
        if !index.insert_record(at, &record(key, &extents)) {
            index.placements().set_live(at, false);
        }
        disk.store.ledger.write_soon();
    }
    Ok(is_there(&mut index))
}
