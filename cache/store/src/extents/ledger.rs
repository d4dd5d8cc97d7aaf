//! Which records of the store count, kept in the cache directory in a small file for each device.
//!
//! A replace or a delete clears one bit there and syncs it before it returns, so there are no
//! tombstones to carry along. An eviction's bit only goes to the page cache, since a value that
//! comes back after a power cut is still right until its key changes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tierio_io::anchor::Anchor;
use tierio_io::timeout::timeout_ignoring_pauses;
use tokio::sync::{Notify, watch};

use super::bitmap::{SectorId, ValidityBitmap};
use super::directory::{self, MISSED_FILE, ledger_name};
use super::format::{DIRECTORY, DeviceId, SegmentId, device_of};
use super::missed::{Appendix, Missed};
use super::stale::StaleNote;
use super::{durability, sectors};
use crate::health::{Health, OVERDUE_AFTER};

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The last epochs of the bitmap that were written to the files, and that were tried.
#[derive(Clone, Copy, Default)]
struct LedgerProgress {
    written: u64,
    attempted: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Note {
    #[default]
    Down,
    /// The stale note is in place, so clearing a bit need not wait for the file.
    Up,
    /// Clears wait for the file again, so that the note can be removed after the next sync.
    Retiring,
}

pub struct Ledger {
    folder: Anchor,
    files: Mutex<BTreeMap<DeviceId, Arc<File>>>,
    /// The file of changes that absent devices missed. It exists once the node has had a device.
    missed_file: OnceLock<File>,
    /// An earlier node may have left any of the files unsynced.
    has_synced: AtomicBool,
    bitmap: Mutex<ValidityBitmap>,
    /// The sectors written since the last sync. If a sync fails the kernel marks their pages clean,
    /// so they have to be written again.
    unsynced: Mutex<BTreeSet<SectorId>>,
    wanted: Notify,
    progress: watch::Sender<LedgerProgress>,
    note: StaleNote,
    note_is: Mutex<Note>,
    health: Arc<Health>,
}

/// Opens the list of changes that devices have missed. If it is lost or damaged, any record may be
/// one that it had voided, and so none is kept.
fn open_missed(
    folder: &Path,
    is_expected: bool,
    health: &Health,
) -> io::Result<(Missed, OnceLock<File>)> {
    let path = folder.join(MISSED_FILE);
    let missed = match std::fs::read(&path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        Err(_) if !is_expected => return Ok(Default::default()),
        read => read.ok().and_then(|bytes| Missed::read(&bytes)),
    };
    if missed.is_none() {
        health.found_damage("the list of changes that devices have missed");
        directory::remove_all(folder)?;
    }
    let file = directory::options().truncate(missed.is_none()).open(path)?;
    Ok((missed.unwrap_or_default(), file.into()))
}

impl Ledger {
    /// Blocks while it reads each device's file, and starts the task that writes them.
    pub fn open(
        folder: Anchor,
        devices: &[DeviceId],
        note: StaleNote,
        health: Arc<Health>,
    ) -> io::Result<Arc<Self>> {
        let has_raw_devices = devices.iter().any(|&device| device != DIRECTORY);
        let (missed, missed_file) = open_missed(&folder.path(), has_raw_devices, &health)?;
        let (mut bitmap, mut files) = (ValidityBitmap::new(missed), BTreeMap::new());
        for &device in devices {
            let file = directory::options().open(folder.path().join(ledger_name(device)))?;
            bitmap.read(device, &file, || health.found_damage("the KV ledger"))?;
            files.insert(device, Arc::new(file));
        }
        // A node that was killed may have left evictions unsynced, and nobody knows which.
        bitmap.require_sync();
        let (has_synced, unsynced, wanted, progress, note_is) = Default::default();
        let (files, bitmap) = (files.into(), bitmap.into());
        let ledger = Arc::new(Self {
            folder,
            files,
            missed_file,
            has_synced,
            bitmap,
            unsynced,
            wanted,
            progress,
            note,
            note_is,
            health,
        });
        tokio::spawn(ledger.clone().keep_writing());
        Ok(ledger)
    }

    /// Blocks while it gives the device an empty ledger file, so that no record on it counts.
    pub fn add_device(&self, device: DeviceId) -> io::Result<()> {
        let open = |name: &str| directory::options().open(self.folder.path().join(name));
        let _ = self.missed_file.set(open(MISSED_FILE)?);
        let file = open(&ledger_name(device))?;
        file.set_len(0)?;
        file.sync_all()?;
        self.files.lock().insert(device, file.into());
        Ok(())
    }

    /// Blocks. A file that stays behind is emptied before its number is used again.
    pub fn remove_device(&self, device: DeviceId) {
        self.bitmap().forget(device);
        self.files.lock().remove(&device);
        let _ = std::fs::remove_file(self.folder.path().join(ledger_name(device)));
    }

    pub fn files(&self) -> Vec<Arc<File>> {
        self.files.lock().values().cloned().collect()
    }

    fn file_of(&self, segment: SegmentId) -> Option<Arc<File>> {
        self.files.lock().get(&device_of(segment)).cloned()
    }

    pub fn bitmap(&self) -> MutexGuard<'_, ValidityBitmap> {
        self.bitmap.lock()
    }

    /// Takes the room for the segment's first sector now, while a full disk can still say no.
    pub fn reserve(&self, segment: SegmentId) -> io::Result<()> {
        let file = self.file_of(segment).ok_or(io::ErrorKind::NotFound)?;
        directory::allocate(&file, sectors::position(segment, 0), sectors::SECTOR_BYTES)
    }

    /// Returns once no record that has been cleared can count again after `kill -9`.
    pub(super) async fn make_clears_last(&self) -> io::Result<()> {
        let epoch = self.bitmap().last_clear_epoch;
        if self.progress.borrow().written >= epoch {
            return Ok(());
        }
        self.wanted.notify_one();
        let is_covered = *self.note_is.lock() == Note::Up;
        if is_covered || self.reach(epoch).await.is_ok() {
            return Ok(());
        }
        self.put_up_note()
    }

    pub(super) fn is_synced_up_to(&self, epoch: u64) -> bool {
        self.bitmap().synced_epoch >= epoch
    }

    pub fn write_soon(&self) {
        self.wanted.notify_one();
    }

    /// Returns once the file has every change so far.
    pub async fn write(&self) -> io::Result<()> {
        let epoch = self.bitmap().epoch;
        self.wanted.notify_one();
        self.reach(epoch).await
    }

    /// Writes every change so far. Call it before each [`Self::sync`].
    pub async fn prepare_sync(&self) -> io::Result<()> {
        self.write().await?;
        {
            let mut note_is = self.note_is.lock();
            if *note_is == Note::Down {
                return Ok(());
            }
            *note_is = Note::Retiring;
        }
        self.write().await
    }

    async fn reach(&self, epoch: u64) -> io::Result<()> {
        let mut progress = self.progress.subscribe();
        let attempt = progress.wait_for(|progress| progress.attempted >= epoch);
        match timeout_ignoring_pauses(OVERDUE_AFTER, attempt).await {
            Ok(Ok(progress)) if progress.written >= epoch => Ok(()),
            Ok(_) => Err(io::Error::other("the ledger cannot be written")),
            Err(_) => Err(Health::hung_error()),
        }
    }

    /// Returns when the file has changes after `epoch`, with the epoch that it has reached.
    pub async fn written_after(&self, epoch: u64) -> u64 {
        let mut progress = self.progress.subscribe();
        let reached = progress.wait_for(|progress| progress.written > epoch).await;
        reached.map_or(epoch, |progress| progress.written)
    }

    /// Blocks.
    pub fn sync(&self) -> io::Result<()> {
        let written = self.progress.borrow().written;
        let sectors = std::mem::take(&mut *self.unsynced.lock());
        if let Err(error) = self.sync_files(&sectors) {
            let mut bitmap = self.bitmap();
            bitmap.write_again(sectors);
            bitmap.missed.write_again();
            drop(bitmap);
            self.wanted.notify_one();
            if self.bitmap().last_clear_epoch > 0 {
                let _ = self.put_up_note();
                self.note.copy_to_disk();
            }
            return Err(error);
        }
        self.bitmap().synced_epoch = written;
        let mut note_is = self.note_is.lock();
        if *note_is == Note::Retiring {
            self.note.take_down();
            *note_is = Note::Down;
            drop(note_is);
            self.note.remove_copy();
        }
        Ok(())
    }

    fn sync_files(&self, sectors: &BTreeSet<SectorId>) -> io::Result<()> {
        let is_first = !self.has_synced.load(Ordering::Relaxed);
        let changed: BTreeSet<_> = sectors.iter().map(|&(segment, _)| device_of(segment)).collect();
        let mut files = self.files.lock().clone();
        files.retain(|device, _| is_first || changed.contains(device));
        files.values().try_for_each(|file| durability::sync(file))?;
        let (reach, is_kept) = {
            let missed = &self.bitmap().missed;
            (missed.written(), missed.is_kept())
        };
        if let Some(file) = self.missed_file.get().filter(|_| is_kept) {
            durability::sync(file)?;
            self.bitmap().missed.note_synced(reach);
        }
        self.has_synced.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn append_missed(&self, appendix: &Appendix) -> io::Result<()> {
        let Some(file) = self.missed_file.get() else { return Ok(()) };
        if appendix.empties_file {
            // Without this sync, a power cut could leave old entries among the new.
            file.set_len(0)?;
            durability::sync(file)?;
        }
        if !appendix.bytes.is_empty() {
            durability::write_at(file, &appendix.bytes, appendix.position as u64)?;
        }
        self.bitmap().missed.note_written(appendix);
        Ok(())
    }

    fn put_up_note(&self) -> io::Result<()> {
        let mut note_is = self.note_is.lock();
        self.note.put_up()?;
        *note_is = Note::Up;
        Ok(())
    }

    fn write_dirty(&self) -> io::Result<()> {
        let (dirty, appendix, epoch) = {
            let mut bitmap = self.bitmap();
            (bitmap.take_dirty(), bitmap.missed.unwritten(), bitmap.epoch)
        };
        let outcome = dirty.iter().try_for_each(|&((segment, number), ref sector)| {
            let write = |file: Arc<File>| {
                durability::write_at(&file, sector, sectors::position(segment, number))
            };
            self.file_of(segment).map_or(Ok(()), write)
        });
        let outcome = outcome.and_then(|()| self.append_missed(&appendix));
        let ids = dirty.iter().map(|(id, _)| *id);
        match outcome {
            Ok(()) => self.unsynced.lock().extend(ids),
            Err(_) => {
                self.bitmap().write_again(ids);
                let written = self.progress.borrow().written;
                if self.bitmap().last_clear_epoch > written {
                    let _ = self.put_up_note();
                    self.note.copy_to_disk();
                }
            }
        }
        self.progress.send_modify(|progress| {
            progress.attempted = epoch;
            progress.written = if outcome.is_ok() { epoch } else { progress.written };
        });
        outcome
    }

    async fn keep_writing(self: Arc<Self>) {
        loop {
            self.wanted.notified().await;
            let this = self.clone();
            let writing = tokio::task::spawn_blocking(move || this.write_dirty());
            if let Ok(Err(error)) = self.health.outwait(writing).await {
                self.health.write_failed(&error);
                tokio::time::sleep(RETRY_AFTER).await;
                self.write_soon();
            }
        }
    }
}
