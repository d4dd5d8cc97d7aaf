//! The disk tier for KV: a log of segments in one large file, and the ledger of what counts in it.
//!
//! This is the storage alone. Which values are written, moved or dropped is decided in `kv`.

mod book;
mod commit;
mod format;
mod ledger;
mod lending;
mod reads;
mod scan;
mod sectors;
mod stale;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{StreamExt, stream};
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use tierio_transports::anchor::Anchor;
use tierio_transports::arena::{Arena, Buffer, PAGE_BYTES};
use tierio_transports::disk::{DiskIo, open_direct};
use tokio::sync::Semaphore;

use crate::counter::Counter;
use crate::health::{Health, OVERDUE_AFTER};
use book::Book;
pub use commit::{Commit, Full, Log, MIN_RECORD_BYTES, Payload};
pub use format::{Extent, Extents, FileFields, Record, RecordAt, SEGMENT_BYTES, SegmentId};
pub use ledger::Ledger;
pub use reads::{Neighbours, ReadError};
use stale::StaleNote;

/// What a segment takes of the budget, with its part of the ledger and of the label.
pub const SEGMENT_COST: u64 =
    (SEGMENT_BYTES + sectors::SECTORS_PER_SEGMENT * sectors::SECTOR_BYTES + PAGE_BYTES) as u64;
const STORE_FILE: &str = "store";
const LEDGER_FILE: &str = "ledger";
const WRITES_AT_ONCE: usize = 8;
/// For summaries and small values. It is apart from the node's arena so that a full memory can
/// always be written out.
const SCRATCH_BYTES: usize = 10 << 20;
/// Bounds what a power cut loses where nobody flushes.
const SYNC_WITHIN: Duration = Duration::from_secs(5);
/// A sync also waits for whatever else the file system owes.
const SYNC_OVERDUE_AFTER: Duration = Duration::from_secs(30);

pub struct Store {
    pub ledger: Arc<Ledger>,
    pub health: Arc<Health>,
    pub read_bytes: Counter,
    pub written_bytes: Counter,
    folder: Anchor,
    file: Arc<File>,
    /// For clients.
    read_only: OnceLock<Option<Arc<File>>>,
    io: DiskIo,
    scratch: Arc<Arena>,
    reads: Semaphore,
    has_label: AtomicBool,
    has_synced_names: AtomicBool,
    syncs: tokio::sync::Mutex<()>,
}

/// Where the file system cannot reserve room, a full disk shows when the room is written.
fn allocate(file: &File, position: u64, len: usize) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::empty(), position, len as u64) {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn remove_files(folder: &Path) -> io::Result<()> {
    [LEDGER_FILE, STORE_FILE].iter().try_for_each(|name| {
        match std::fs::remove_file(folder.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    })
}

/// For a node that changes values without having the store open: none that is in it may come back.
pub fn discard(folder: &Path) -> io::Result<()> {
    if folder.join(LEDGER_FILE).try_exists().is_ok_and(|exists| !exists) {
        return Ok(());
    }
    tracing::warn!("dropping the KV values on the disk, since this node cannot keep them current");
    let removed = remove_files(folder).and_then(|()| File::open(folder)?.sync_all());
    removed.or_else(|_| StaleNote::for_folder(folder).put_up())
}

impl Store {
    /// Blocks. A store of a newer format gives `Unsupported`.
    pub fn open(path: &Path, io: DiskIo, health: Arc<Health>) -> io::Result<Arc<Self>> {
        let (folder, note) = (Anchor::open(path)?, StaleNote::for_folder(path));
        if note.is_anywhere() {
            tracing::warn!(
                "dropping the KV values on the disk, which missed changes while it failed"
            );
            remove_files(&folder.path())?;
            File::open(path)?.sync_all()?;
            note.take_down();
            note.remove_copy();
        }
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true);
        let file = open_direct(&options, &folder.path().join(STORE_FILE))?;
        let ledger_file = options.open(folder.path().join(LEDGER_FILE))?;
        let book = Book::read(&ledger_file, || health.found_damage("the KV ledger"))?;
        let store = Arc::new(Self {
            ledger: Ledger::start(ledger_file, book, note, health.clone()),
            health,
            read_bytes: Counter::default(),
            written_bytes: Counter::default(),
            folder,
            file: Arc::new(file),
            read_only: OnceLock::new(),
            io,
            scratch: Arena::new(SCRATCH_BYTES)?,
            reads: Semaphore::new(reads::BYTES_AT_ONCE),
            has_label: AtomicBool::new(false),
            has_synced_names: AtomicBool::new(false),
            syncs: tokio::sync::Mutex::default(),
        });
        let label = tokio::runtime::Handle::current().block_on(store.read_bytes_at(0, PAGE_BYTES));
        let has_label = label.map_or(Ok(false), |page| format::check_label(&page))?;
        store.has_label.store(has_label, Ordering::Relaxed);
        tokio::spawn(store.clone().keep_syncing());
        Ok(store)
    }

    pub async fn write(self: &Arc<Self>, mut payloads: Vec<(u64, Payload)>) -> io::Result<()> {
        if !self.has_label.load(Ordering::Relaxed) {
            payloads.push((0, Payload::Bytes(format::label())));
        }
        let writes = payloads.into_iter().map(|(position, payload)| {
            let this = self.clone();
            async move {
                this.health.require_writes()?;
                let writing = this.clone().write_one(position, payload);
                let written = this.health.unless_hung(&this.health.overdue_writes, writing).await;
                let written = written.ok_or_else(Health::hung_error)?;
                written.inspect_err(|error| this.health.write_failed(error))
            }
        });
        // A late write must not land in a segment's next use. So one that fails stops no other
        // half way, and while one hangs none is begun.
        let writes: Vec<_> = writes.collect();
        let outcomes: Vec<_> =
            stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).collect().await;
        outcomes.into_iter().collect::<io::Result<()>>()?;
        self.has_label.store(true, Ordering::Relaxed);
        self.health.write_succeeded();
        Ok(())
    }

    async fn write_one(self: Arc<Self>, position: u64, payload: Payload) -> io::Result<()> {
        let pages = match payload {
            Payload::Pages(pages) => pages,
            Payload::Bytes(bytes) => {
                let mut buffer = self.scratch_buffer(bytes.len()).await;
                buffer.copy_from_slice(&bytes);
                buffer.clear_padding();
                Arc::new(buffer).into()
            }
        };
        let bytes = pages.bytes();
        self.io.write(self.file.clone(), position, pages).await?;
        self.written_bytes.add(bytes);
        Ok(())
    }

    async fn scratch_buffer(&self, len: usize) -> Buffer {
        loop {
            let released = self.scratch.released().notified();
            match self.scratch.try_allocate(len) {
                Some(buffer) => return buffer,
                None => released.await,
            }
        }
    }

    /// Takes the segment's room from the file system.
    pub async fn add_segment(self: &Arc<Self>, segment: SegmentId) -> io::Result<()> {
        self.blocking(OVERDUE_AFTER, move |this| {
            this.ledger.reserve(segment)?;
            allocate(&this.file, format::position(segment, 0), SEGMENT_BYTES)
                .inspect_err(|_| drop(this.punch(segment..segment + 1)))
        })
        .await
    }

    /// Gives the segment's room back to the file system. Returns whether that can take it.
    pub async fn remove_segment(self: &Arc<Self>, segment: SegmentId) -> io::Result<bool> {
        self.blocking(OVERDUE_AFTER, move |this| Ok(this.punch(segment..segment + 1).is_ok())).await
    }

    fn punch(&self, segments: std::ops::Range<SegmentId>) -> io::Result<()> {
        let [start, end] = [segments.start, segments.end].map(|at| format::position(at, 0));
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(rustix::fs::fallocate(&self.file, hole, start, end - start)?)
    }

    /// Makes all that has been written and all changes to the ledger survive a power cut.
    pub async fn sync(self: &Arc<Self>) -> io::Result<()> {
        let _turn = self.syncs.lock().await;
        if self.health.is_hung() {
            return Err(Health::hung_error());
        }
        self.ledger.prepare_sync().await?;
        self.blocking(SYNC_OVERDUE_AFTER, |this| {
            // The ledger's turn must come even if the data's fails, since it may hold a delete.
            this.file.sync_data().and(this.ledger.sync())?;
            if !this.has_synced_names.load(Ordering::Relaxed) {
                File::open(this.folder.path())?.sync_all()?;
                File::open(this.folder.path().join(".."))?.sync_all()?;
                this.has_synced_names.store(true, Ordering::Relaxed);
            }
            Ok(())
        })
        .await
    }

    /// It still works, but no later node will find it.
    pub fn is_deleted(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    pub async fn sync_data(self: &Arc<Self>) -> io::Result<()> {
        self.blocking(SYNC_OVERDUE_AFTER, |this| this.file.sync_data()).await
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

    async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        patience: Duration,
        call: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let this = self.clone();
        let calling = async { tokio::task::spawn_blocking(move || call(&this)).await? };
        let outcome = self.health.within(patience, &self.health.overdue_writes, calling).await;
        outcome.ok_or_else(Health::hung_error)?.inspect_err(|error| self.health.write_failed(error))
    }
}
