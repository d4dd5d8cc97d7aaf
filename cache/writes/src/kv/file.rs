//! One `open` of a KV file.
//!
//! A draft is published at a sync, and when the kernel has let go of the last handle that changed
//! it. A `close` cannot be known to be the last. It reports what would keep the draft from being
//! published, and makes readers of the key [wait](tierio_kv::ClosedKeys).

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_files::{Lendable, Piece};
use tierio_io::stash::StashEntry;
use tierio_staging::{Allocation, Content, Stage};
use tierio_types::error::{Error, Result};

use super::body::{Data, FileBody};
use super::inodes::KvInode;
use super::stashed::{StashedKvFile, WAS_CLOSED};
use super::store::KvFiles;
use super::text_of;
use super::value::OpenValue;
use crate::path_locks::Reach;
use crate::store::{Caching, Close, Intent, OpenFile, Position, RELEASED_WITHIN};

/// Bounds the wait of other members' readers for a node that dies while it publishes.
const PUBLISHED_WITHIN: Duration = Duration::from_secs(30);

pub struct KvFile {
    id: u64,
    files: Arc<KvFiles>,
    inode: Arc<KvInode>,
    body: Arc<FileBody>,
    is_writer: bool,
    caching: Caching,
    /// The path whose readers wait for it.
    awaited_at: Mutex<Option<String>>,
    entry: StashEntry,
}

impl KvFile {
    /// The caller holds the table's lock.
    pub fn new(
        files: Arc<KvFiles>,
        inode: &Arc<KvInode>,
        body: Arc<FileBody>,
        intent: Intent,
    ) -> Arc<Self> {
        let (id, is_writer) = (fastrand::u64(..), intent.writes || intent.truncates);
        let mut status = body.status.lock();
        if is_writer && intent.thread != 0 && !status.threads.contains(&intent.thread) {
            status.threads.push(intent.thread);
            status.stash();
        }
        drop(status);
        let stashed = StashedKvFile { id, inode: inode.id(), body: body.id, is_writer };
        let entry = files.stash.add(&stashed);
        Self::attach(files, inode, body, entry, &stashed)
    }

    /// Takes over a file that an earlier process had open.
    pub async fn resume(
        files: Arc<KvFiles>,
        inode: &Arc<KvInode>,
        body: Arc<FileBody>,
        entry: StashEntry,
        stashed: &StashedKvFile,
    ) -> Arc<Self> {
        if stashed.is_writer && body.status.lock().writers == 0 {
            files.table.lock().add_draft(&body, inode);
        }
        let file = Self::attach(files, inode, body, entry, stashed);
        if file.was_closed() && file.has_changes() {
            file.hold_readers(RELEASED_WITHIN).await;
        }
        file
    }

    fn attach(
        files: Arc<KvFiles>,
        inode: &Arc<KvInode>,
        body: Arc<FileBody>,
        entry: StashEntry,
        &StashedKvFile { id, is_writer, .. }: &StashedKvFile,
    ) -> Arc<Self> {
        // The page cache is bypassed, since it would only be one more copy of a value or draft.
        let caching = Caching { bypasses: true, refills: inode.bind(&body, &files.stash) };
        let mut status = body.status.lock();
        status.handles += 1;
        status.writers += usize::from(is_writer);
        drop(status);
        let (inode, awaited_at) = (inode.clone(), Mutex::default());
        Arc::new(Self { id, files, inode, body, is_writer, caching, awaited_at, entry })
    }

    fn was_closed(&self) -> bool {
        self.entry.word(WAS_CLOSED) != 0
    }

    /// Marks a new, empty file as changed, so that it is published even if nothing is written.
    pub fn note_emptied(&self) {
        self.body.status.lock().note_change(self.id, 0);
    }

    fn path(&self) -> Option<String> {
        self.body.dentry.paths.first()?.into_os_string().into_string().ok()
    }

    fn abandon(&self, failure: Error) {
        self.body.dentry.retire_inode();
        let mut status = self.body.status.lock();
        if let Some(path) = self.path().filter(|_| status.failure.is_none()) {
            self.files.discarded_files.add(1);
            tracing::warn!(file = ?self.files.values.name_of(path.as_ref()), "what was not synced is discarded: {failure}");
            status.failure = Some(failure);
            status.stash();
        }
    }

    /// A file that has no name is scratch space, and needs no room in the namespace.
    fn check_change(&self, size: u64) -> Result<()> {
        let (failure, grows) = {
            let status = self.body.status.lock();
            (status.failure.clone(), size > status.stat.size)
        };
        match failure {
            None if !grows => Ok(()),
            _ if self.body.dentry.paths.first().is_none() => Ok(()),
            None => self.files.values.check_room(self.id, size),
            Some(failure) => Err(failure),
        }
    }

    /// `change` returns whether it has changed anything.
    async fn change(
        &self,
        kept_bytes: u64,
        new_size: impl FnOnce(u64) -> u64 + Copy,
        change: impl AsyncFnOnce(&mut Stage) -> Result<bool> + Copy,
    ) -> Result<()> {
        let outcome = self.try_change(kept_bytes, new_size, change).await;
        let Err(Error::Refused { errno: Errno::NOSPC, .. }) = outcome else { return outcome };
        // Files that have been closed keep their memory until they are published.
        let published = self.files.values.kv.closed_keys.wait_for(|_, _| true);
        let _ = tokio::time::timeout(RELEASED_WITHIN, published).await;
        self.try_change(kept_bytes, new_size, change).await
    }

    async fn try_change(
        &self,
        kept_bytes: u64,
        new_size: impl FnOnce(u64) -> u64,
        change: impl AsyncFnOnce(&mut Stage) -> Result<bool>,
    ) -> Result<()> {
        let mut data = self.body.data.write().await;
        let size = self.body.status.lock().stat.size;
        self.check_change(new_size(size))?;
        let stage = self.body.staged(&mut data, &self.files.values.staging, kept_bytes).await?;
        if change(stage).await? {
            self.body.status.lock().note_change(self.id, stage.size());
        }
        Ok(())
    }

    /// Makes readers of its key wait for so long, here and on the other members.
    async fn hold_readers(&self, timeout: Duration) {
        // The file may have lost its name since the last call, or have another.
        let path = self.path().filter(|_| !timeout.is_zero());
        let before = std::mem::replace(&mut *self.awaited_at.lock(), path.clone());
        if let Some(before) = before.filter(|before| path.as_ref() != Some(before)) {
            self.files.values.announce_closing(self.id, &before, Duration::ZERO).await;
        }
        if let Some(path) = path {
            self.files.values.announce_closing(self.id, &path, timeout).await;
        }
    }

    /// The caller holds the lock of `path`.
    async fn publish(&self, path: &str, must_last: bool) -> Result<()> {
        let (values, mut data) = (&self.files.values, self.body.data.write().await);
        let (failure, is_dirty, attributes) = {
            let status = self.body.status.lock();
            (status.failure.clone(), status.is_dirty, status.stat.attributes)
        };
        if failure.is_some() || !is_dirty {
            return failure.map_or(Ok(()), Err);
        }
        let stage = self.body.staged(&mut data, &values.staging, u64::MAX).await?;
        values.check_value_size(stage.size())?;
        let draft = stage.take_value().await?;
        let (lease, pin, outcome) =
            values.publish(self.id, path, draft, attributes, must_last).await;
        // The stage's entry still names the value's room, so the lease is kept until it has gone.
        let value = OpenValue::hold(&values.staging, lease.clone(), pin).await;
        self.body.replace_data(&mut data, Data::Value(value), |status| {
            if let Ok(stat) = &outcome {
                (status.stat, status.is_dirty) = (stat.clone(), false);
                status.changers.clear();
            }
        });
        outcome.map(drop)
    }

    async fn lock_path(&self) -> Option<(crate::path_locks::PathGuard<'_>, String)> {
        let path = || Ok([self.body.dentry.paths.first().ok_or(Errno::NOENT)?]);
        let (turn, [path]) = self.files.paths.lock_current(Reach::Itself, path).await.ok()?;
        Some((turn, text_of(&path).ok()?.into()))
    }

    fn has_changes(&self) -> bool {
        let status = self.body.status.lock();
        status.failure.is_none() && status.changers.contains(&self.id)
    }

    async fn release_writer(&self) {
        if self.has_changes() {
            self.hold_readers(PUBLISHED_WITHIN).await;
        }
        if self.files.is_stopping.load(Ordering::Relaxed) && self.has_changes() {
            self.abandon(Error::Invalid("the mount ended under its writer".into()));
        }
        let locked = self.lock_path().await;
        let is_last_changer = {
            let changers = &mut self.body.status.lock().changers;
            changers.extract_if(.., |other| *other == self.id).count() > 0 && changers.is_empty()
        };
        if let Some((_, path)) = locked.as_ref().filter(|_| is_last_changer)
            && let Err(error) = self.publish(path, false).await
        {
            self.abandon(error);
        }
        {
            let (mut table, stat) = (self.files.table.lock(), self.body.stat());
            self.inode.change_stat(&self.files.stash, |own| *own = stat);
            let mut status = self.body.status.lock();
            (status.handles, status.writers) = (status.handles - 1, status.writers - 1);
            if status.writers == 0 {
                table.drafts.remove(&self.body.id);
            }
        }
        drop(locked);
        self.files.values.end_reservation(self.id);
        self.hold_readers(Duration::ZERO).await;
    }
}

#[async_trait]
impl OpenFile for KvFile {
    fn id(&self) -> u64 {
        self.id
    }

    fn caching(&self) -> Caching {
        self.caching
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        self.body.read(offset, len).await
    }

    fn try_write(&self, position: Position<'_>, bytes: &[u8], may_use_disk: bool) -> bool {
        let Ok(mut data) = self.body.data.try_write() else { return false };
        let Data::Staged(stage) = &mut *data else { return false };
        let range = position.range(bytes.len(), stage.size());
        let is_done = !self.was_closed()
            && self.check_change(range.end).is_ok()
            && stage.try_write(range.start, bytes, may_use_disk);
        if is_done {
            self.body.status.lock().note_change(self.id, stage.size());
        }
        is_done
    }

    async fn write(&self, position: Position<'_>, bytes: &[u8]) -> Result<()> {
        let end = |size| position.range(bytes.len(), size).end;
        let write = async |stage: &mut Stage| {
            stage.write(position.range(bytes.len(), stage.size()).start, bytes).await.map(|()| true)
        };
        let written = self.change(u64::MAX, end, write).await;
        written.inspect_err(|error| self.abandon(error.clone()))?;
        match position {
            _ if !self.was_closed() => {}
            // A mapping's pages are written as it ends, and the file's release may follow at once.
            Position::Mapped(_) => self.hold_readers(RELEASED_WITHIN).await,
            Position::At(_) | Position::End(_) => {
                self.entry.set_word(WAS_CLOSED, 0);
                self.hold_readers(Duration::ZERO).await;
            }
        }
        Ok(())
    }

    async fn set_size(&self, size: u64) -> Result<()> {
        self.change(size, |_| size, async |stage| stage.set_size(size).await.map(|()| true)).await
    }

    async fn allocate(&self, asked: Allocation) -> Result<()> {
        let allocate = async |stage: &mut Stage| {
            let size = stage.size();
            stage.allocate(&asked).await.map(|()| asked.clears || stage.size() > size)
        };
        self.change(
            u64::MAX,
            |size| if asked.keeps_size { size } else { asked.range.end },
            allocate,
        )
        .await
    }

    fn check_mapping(&self, _len: usize) -> Result<()> {
        let (inodes, size) = {
            let status = self.body.status.lock();
            (status.inodes, status.stat.size)
        };
        if inodes > 1 {
            let cause = "its writers' mappings would not see one another, since the node cannot see their PID namespace";
            return Err(Error::refused(Errno::BUSY, cause));
        }
        self.path().map_or(Ok(()), |_| self.files.values.check_value_size(size))
    }

    fn clear_set_id(&self) {
        let mut status = self.body.status.lock();
        let access = &mut status.stat.attributes.access;
        let mode = access.mode_without_set_id();
        if std::mem::replace(&mut access.mode, mode) != mode {
            status.stash();
        }
    }

    async fn sync(&self) -> Result<()> {
        let Some((_turn, path)) = self.lock_path().await else { return Ok(()) };
        let was_dirty = self.is_writer && self.body.status.lock().is_dirty;
        if self.is_writer {
            self.publish(&path, true).await?;
        }
        if was_dirty { Ok(()) } else { self.files.values.flush().await }
    }

    fn minds_a_kill(&self) -> bool {
        self.has_changes()
    }

    async fn close(&self, close: Close) -> Result<()> {
        if close.is_killed && self.has_changes() {
            self.abandon(Error::Invalid("a writer of the file was killed".into()));
            return Ok(());
        }
        self.entry.set_word(WAS_CLOSED, 1);
        let (failure, size) = {
            let status = self.body.status.lock();
            (status.failure.clone().filter(|_| self.is_writer), status.stat.size)
        };
        let Some(path) = self.path() else { return Ok(()) };
        if self.has_changes() {
            self.files.values.reserve_for(self.id, &path, size)?;
            self.hold_readers(RELEASED_WITHIN).await;
            let reach = self.files.values.check_majority().await;
            reach.inspect_err(|error| self.abandon(error.clone()))?;
        }
        failure.map_or(Ok(()), Err)
    }

    /// Does nothing, since a draft is always published whole.
    fn keep_whole(&self) {}

    async fn discard(&self) -> Result<()> {
        self.abandon(Error::Invalid("its writer gave up".into()));
        Ok(())
    }

    async fn release(&self) {
        match self.is_writer {
            true => self.release_writer().await,
            false => {
                let _table = self.files.table.lock();
                self.body.status.lock().handles -= 1;
            }
        }
    }

    fn lendable(&self) -> Option<Lendable> {
        let Data::Value(value) = &*self.body.data.try_read().ok()? else { return None };
        value.lendable()
    }
}
