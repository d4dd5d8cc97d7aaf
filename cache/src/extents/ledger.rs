//! Which records of the store count, kept in a small file beside it.
//!
//! A replace or a delete clears one bit there before it returns. The write goes to the page cache,
//! which outlives the node, so it waits for no disk, and there are no tombstones to carry along.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{Notify, watch};

use super::book::{Book, SectorId};
use super::format::SegmentId;
use super::sectors;
use super::stale::StaleNote;
use crate::health::{Health, OVERDUE_AFTER};

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Epochs of the book.
#[derive(Clone, Copy, Default)]
struct Progress {
    written: u64,
    attempted: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Note {
    #[default]
    Down,
    /// Clears count on it, and wait for nothing.
    Up,
    /// Clears wait for the file again, so that the next sync covers all that the note did.
    Retiring,
}

pub struct Ledger {
    file: File,
    book: Mutex<Book>,
    /// Written since the last sync. If that fails, the page cache forgets that it owes them.
    unsynced: Mutex<BTreeSet<SectorId>>,
    wanted: Notify,
    progress: watch::Sender<Progress>,
    note: StaleNote,
    note_is: Mutex<Note>,
    health: Arc<Health>,
}

impl Ledger {
    pub fn start(file: File, book: Book, note: StaleNote, health: Arc<Health>) -> Arc<Self> {
        let (unsynced, wanted, progress, note_is) = Default::default();
        let book = Mutex::new(book);
        let ledger =
            Arc::new(Self { file, book, unsynced, wanted, progress, note, note_is, health });
        tokio::spawn(ledger.clone().keep_writing());
        ledger
    }

    pub fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock()
    }

    /// Takes the room for the segment's first sector now, while a full disk can still say no.
    pub fn reserve(&self, segment: SegmentId) -> io::Result<()> {
        super::allocate(&self.file, sectors::position(segment, 0), sectors::SECTOR_BYTES)
    }

    /// Returns once no record that has been cleared can count again after `kill -9`.
    pub async fn make_clears_last(&self) -> io::Result<()> {
        let epoch = self.book().last_clear_epoch;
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

    pub fn write_soon(&self) {
        self.wanted.notify_one();
    }

    /// Returns once the file has every change so far.
    pub async fn write(&self) -> io::Result<()> {
        let epoch = self.book().epoch;
        self.wanted.notify_one();
        self.reach(epoch).await
    }

    /// Comes before each [`Self::sync`].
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
        match tokio::time::timeout(OVERDUE_AFTER, attempt).await {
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
        let sectors = std::mem::take(&mut *self.unsynced.lock());
        if let Err(error) = self.file.sync_data() {
            self.book().write_again(sectors);
            self.wanted.notify_one();
            if self.book().last_clear_epoch > 0 {
                let _ = self.put_up_note();
                self.note.copy_to_disk();
            }
            return Err(error);
        }
        let mut note_is = self.note_is.lock();
        if *note_is == Note::Retiring {
            self.note.take_down();
            *note_is = Note::Down;
            drop(note_is);
            self.note.remove_copy();
        }
        Ok(())
    }

    fn put_up_note(&self) -> io::Result<()> {
        let mut note_is = self.note_is.lock();
        self.note.put_up()?;
        *note_is = Note::Up;
        Ok(())
    }

    fn write_dirty(&self) -> io::Result<()> {
        let (dirty, epoch) = {
            let mut book = self.book();
            (book.take_dirty(), book.epoch)
        };
        let outcome = dirty.iter().try_for_each(|&((segment, number), ref sector)| {
            self.file.write_all_at(sector, sectors::position(segment, number))
        });
        let ids = dirty.iter().map(|(id, _)| *id);
        match outcome {
            Ok(()) => self.unsynced.lock().extend(ids),
            Err(_) => {
                self.book().write_again(ids);
                let written = self.progress.borrow().written;
                if self.book().last_clear_epoch > written {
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
