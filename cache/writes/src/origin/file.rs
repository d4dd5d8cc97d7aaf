//! One `open` of an origin's file. All of them read and write the same bytes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_files::{Lendable, Piece};
use tierio_io::stash::{StashEntry, Stashed};
use tierio_io::to_usize;
use tierio_staging::{Allocation, Content, Phase, Stage, WorkingCopy};
use tierio_types::clock::now_ms;
use tierio_types::counter::Counter;
use tierio_types::error::{Error, Result};

use super::OriginFiles;
use super::copies::Current;
use super::inode::{Inode, InodeState};
use super::recorder::Sealing;
use super::saving::Reason;
use crate::store::{Caching, Close, Intent, OpenFile, Position, RELEASED_WITHIN, Shape};

/// The largest file that is copied to keep uploads in order. A larger database could not be copied
/// for each transaction.
const MAX_RECOPIED_BYTES: u64 = 1 << 20;

/// The entry's word with the two flags below.
const FLAGS: usize = 0;
const IS_KEPT_WHOLE: u64 = 1;
const HAS_FAILED: u64 = 2;
/// The entry's word with the time of the last close. A wait for its release must not begin anew
/// with each process.
const CLOSED_AT_MS: usize = 1;

#[derive(Serialize, Deserialize)]
pub struct StashedFile {
    /// The key of its inode.
    pub key: u64,
    pub is_writer: bool,
    caching: Caching,
}

impl Stashed for StashedFile {
    const KIND: [u8; 8] = *b"or-file ";
}

pub struct OriginFile {
    entry: StashEntry,
    files: Arc<OriginFiles>,
    inode: Arc<Inode>,
    is_writer: bool,
    caching: Caching,
    is_kept_whole: AtomicBool,
    has_read: AtomicBool,
    /// The error of the last write, if that failed.
    failure: Mutex<Option<Error>>,
    mapped_bytes: Counter,
}

impl OriginFile {
    pub async fn open(
        files: Arc<OriginFiles>,
        inode: Arc<Inode>,
        intent: Intent,
    ) -> Result<Arc<Self>> {
        let mut reader = None;
        let (has_bytes, was_opened) = {
            let state = inode.state.lock();
            (state.bytes.copy.is_some(), state.kernel.was_opened)
        };
        let remote = |inode: &Inode| {
            let place = files.tree.lock().path_at_origin(inode);
            place.zip(inode.state.lock().remote.entry.clone())
        };
        if let Some((place, entry)) =
            remote(&inode).filter(|_| !has_bytes && intent.reads && !intent.truncates)
        {
            reader
                .insert(files.view.open_file(&place, &entry)?)
                .check_access_at_open(was_opened)
                .await?;
        }
        let turn = if intent.truncates { Some(inode.writing.lock().await) } else { None };
        if intent.writes && files.is_stopping.load(Ordering::Relaxed) {
            return Err(tierio_link::ended());
        }
        // Nothing is awaited from here on, so an open that is given up leaves no trace.
        let tree = files.tree.lock();
        let (place, mut state) = (tree.path_at_origin(&inode), inode.state.lock());
        if !state.bytes.are_at_hand() && !intent.truncates {
            let (place, entry) = place.zip(state.remote.entry.clone()).ok_or(Error::Changed)?;
            let checked =
                reader.filter(|it| entry.version().is_some_and(|own| own.object == it.object().id));
            state.bytes.reader =
                Some(checked.map_or_else(|| files.view.open_file(&place, &entry), Ok)?.into());
        }
        let is_writer = intent.writes || intent.truncates;
        let caching = state.choose_caching(intent);
        state.add_handle(is_writer, caching);
        drop(state);
        let stashed = StashedFile { key: inode.begin_stashing(&tree.stash), is_writer, caching };
        let entry = tree.stash.add(&stashed);
        drop(tree);
        let file = Self::new(files.clone(), inode.clone(), entry, &stashed);
        if turn.is_some() {
            file.start_afresh();
        }
        Ok(file)
    }

    /// Takes over a file that an earlier process had open.
    pub fn resume(
        files: Arc<OriginFiles>,
        inode: Arc<Inode>,
        entry: StashEntry,
        stashed: &StashedFile,
    ) -> Arc<Self> {
        inode.state.lock().add_handle(stashed.is_writer, stashed.caching);
        // Its release may be among the requests that are about to come again.
        if stashed.is_writer {
            let age = Duration::from_millis(now_ms().saturating_sub(entry.word(CLOSED_AT_MS)));
            inode.closes.set(entry.id(), (), RELEASED_WITHIN.saturating_sub(age));
        }
        Self::new(files, inode, entry, stashed)
    }

    fn new(
        files: Arc<OriginFiles>,
        inode: Arc<Inode>,
        entry: StashEntry,
        stashed: &StashedFile,
    ) -> Arc<Self> {
        let has_flag = |flag| entry.word(FLAGS) & flag != 0;
        let failure = || Error::Invalid("its last write has failed".into());
        Arc::new(Self {
            files,
            inode,
            is_writer: stashed.is_writer,
            caching: stashed.caching,
            is_kept_whole: has_flag(IS_KEPT_WHOLE).into(),
            failure: has_flag(HAS_FAILED).then(failure).into(),
            has_read: false.into(),
            mapped_bytes: Counter::default(),
            entry,
        })
    }

    /// Notes how the last write has ended, and returns what was noted before.
    fn replace_failure(&self, new: Option<Error>) -> Option<Error> {
        let mut failure = self.failure.lock();
        let is_kept_whole = self.is_kept_whole.load(Ordering::Relaxed);
        let flags =
            u64::from(is_kept_whole) * IS_KEPT_WHOLE + u64::from(new.is_some()) * HAS_FAILED;
        self.entry.set_word(FLAGS, flags);
        std::mem::replace(&mut failure, new)
    }

    /// Truncates the file by giving it a new working copy. The old bytes stay with the uploads that
    /// have them. The caller keeps writers out.
    fn start_afresh(&self) {
        let mut tree = self.files.tree.lock();
        let mut state = self.inode.state.lock();
        if state.bytes.unsaved.is_none() {
            state.note_replaced(self.id(), self.is_kept_whole.load(Ordering::Relaxed));
        }
        let copy = WorkingCopy::new(self.files.applier().copies.new_stage());
        let _freed_once_stashed = state.bytes.copy.replace(copy);
        (state.bytes.reader, state.bytes.is_edited) = (None, false);
        state.note_change(0, 0);
        state.stash(&Shape::File);
        tree.written.insert(&self.inode);
        self.files.has_unsaved.notify_one();
    }

    fn check_size(&self, size: u64) -> Result<()> {
        match self.files.is_stopping.load(Ordering::Relaxed) {
            true => Err(tierio_link::ended()),
            false if size > self.files.view.link.max_file_bytes() => Err(Errno::FBIG.into()),
            false => Ok(()),
        }
    }

    /// The journal has only a copy's latest bytes, in the place of its earliest upload. After a
    /// crash a pointer to a checkpoint would thus reach the origin before the checkpoint, unless it
    /// gets a copy of its own.
    fn would_overtake(&self, copy: &WorkingCopy, range: &Range<u64>) -> bool {
        if copy.shared_part(range).is_empty() || self.inode.state.lock().size > MAX_RECOPIED_BYTES {
            return false;
        }
        let queue = &self.files.tree.lock().queue;
        let first = queue.of_copy(copy.id).find(|(_, upload)| upload.is_promised);
        first.is_some_and(|(serial, _)| {
            queue
                .after(serial)
                .any(|(_, it)| it.is_promised && !Arc::ptr_eq(&it.inode, &self.inode))
        })
    }

    /// Gives the working copy, ready for a change to `range`. The caller keeps writers out.
    async fn prepare(&self, range: &Range<u64>, may_overdraw: bool) -> Result<Arc<WorkingCopy>> {
        let (copy, is_saved) = {
            let bytes = &self.inode.state.lock().bytes;
            (bytes.copy.clone(), bytes.unsaved.is_none())
        };
        let may_be_discarded = is_saved && self.is_kept_whole.load(Ordering::Relaxed);
        let may_be_shared =
            |copy: &Arc<WorkingCopy>| copy.can_preserve(range) && !self.would_overtake(copy, range);
        let Some(copy) = copy.filter(|copy| !may_be_discarded && may_be_shared(copy)) else {
            let kept_bytes = if range.end == u64::MAX { range.start } else { u64::MAX };
            let copy =
                self.files.applier().copies.copy_up(&self.inode, kept_bytes, may_overdraw).await?;
            if may_be_discarded {
                self.inode.state.lock().note_replaced(self.id(), true);
            }
            self.files.has_unsaved.notify_one();
            return Ok(copy);
        };
        if copy.is_sealed.load(Ordering::Relaxed) {
            self.files.uploader.recorder.update_copy(&copy, Sealing::Open).await?;
        }
        Ok(copy)
    }

    /// Makes one change to the bytes. `range` maps the file's size to the bytes that change, which
    /// for a truncation is all from there on. `room` maps those to the bytes that need room.
    async fn change(
        &self,
        range: impl FnOnce(u64) -> Result<Range<u64>>,
        room: impl FnOnce(&Range<u64>) -> Range<u64>,
        may_overdraw: bool,
        change: impl AsyncFnOnce(&mut Stage, u64) -> Result<()>,
    ) -> Result<()> {
        let _turn = self.inode.writing.lock().await;
        let old_size = self.inode.state.lock().size;
        let range = range(old_size)?;
        let copy = self.prepare(&range, may_overdraw).await?;
        let room = copy.stage.read().await.await_room(room(&range), may_overdraw);
        room.await?;
        let mut stage = copy.stage.write().await;
        copy.preserve(&stage, &range).await?;
        stage.may_overdraw = may_overdraw;
        stage.enter(Phase::Growing);
        self.inode.state.lock().stash_changing(true);
        change(&mut stage, range.start).await?;
        let mut state = self.inode.state.lock();
        if !range.is_empty() || stage.size() != old_size {
            state.note_change(range.start.min(old_size), stage.size());
        }
        state.stash_changing(false);
        Ok(())
    }

    fn has_begun_anew(&self, state: &InodeState) -> bool {
        state.bytes.replaced.as_ref().is_some_and(|replaced| replaced.by == Some(self.id()))
    }

    /// Gives the name back to the old file, unless another writer would then write to the wrong one.
    async fn set_aside(&self, keeps: bool) -> bool {
        // Earlier writers may have gone. One that keeps closing copies of its descriptor has not.
        let is_another = |handle, (): &()| handle != self.id();
        let released = async { while self.inode.closes.wait_for(is_another).await {} };
        let _ = tokio::time::timeout(RELEASED_WITHIN, released).await;
        let is_alone = self.inode.state.lock().kernel.writers == 1;
        is_alone && self.files.set_aside(&self.inode, keeps).await
    }

    async fn save_at_close(&self, Close { has_written, is_killed }: Close) -> Result<()> {
        let is_unfinished = is_killed || self.failure.lock().is_some();
        let is_set_aside = self.minds_a_kill() && is_unfinished && self.set_aside(true).await;
        let failure = self.replace_failure(None);
        if is_set_aside {
            return failure.map_or(Ok(()), Err);
        }
        // A shell closes the descriptor that it has just duplicated, before anything is written.
        let is_just_emptied = {
            let state = self.inode.state.lock();
            state.size == 0 && state.bytes.is_protected()
        };
        if !self.is_writer
            || (is_just_emptied && !has_written && !self.is_kept_whole.load(Ordering::Relaxed))
        {
            return Ok(());
        }
        self.files.save(&self.inode, Reason::Close).await
    }
}

#[async_trait]
impl OpenFile for OriginFile {
    fn id(&self) -> u64 {
        self.entry.id()
    }

    fn caching(&self) -> Caching {
        self.caching
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let pieces = Current(&self.files.applier().copies, &self.inode).read(offset, len).await?;
        // The first read may have been the check of access.
        if !pieces.is_empty() && !self.has_read.swap(true, Ordering::Relaxed) {
            self.inode.stash();
        }
        Ok(pieces)
    }

    fn try_write(&self, position: Position<'_>, bytes: &[u8], may_use_disk: bool) -> bool {
        let write = || {
            let _turn = self.inode.writing.try_lock().ok()?;
            let copy = {
                let own = &self.inode.state.lock().bytes;
                own.unsaved
                    .and(own.copy.clone())
                    .filter(|it| !it.is_sealed.load(Ordering::Relaxed))?
            };
            let mut stage = copy.stage.try_write().ok()?;
            let (range, old_size) = (position.range(bytes.len(), stage.size()), stage.size());
            self.check_size(range.end).ok().filter(|()| copy.shared_part(&range).is_empty())?;
            stage.may_overdraw = false;
            stage.try_write(range.start, bytes, may_use_disk).then_some(())?;
            self.inode.state.lock().note_change(range.start.min(old_size), stage.size());
            self.replace_failure(None);
            Some(())
        };
        write().is_some()
    }

    async fn write(&self, position: Position<'_>, bytes: &[u8]) -> Result<()> {
        let range = |size| {
            let range = position.range(bytes.len(), size);
            self.check_size(range.end).map(|()| range)
        };
        let write = async |stage: &mut Stage, offset| stage.write(offset, bytes).await;
        let outcome =
            self.change(range, Range::clone, matches!(position, Position::Mapped(_)), write).await;
        self.replace_failure(outcome.clone().err());
        outcome
    }

    async fn set_size(&self, size: u64) -> Result<()> {
        self.check_size(size)?;
        if size == 0 {
            let _turn = self.inode.writing.lock().await;
            self.start_afresh();
            return Ok(());
        }
        let range = |old_size: u64| Ok(size.min(old_size)..u64::MAX);
        self.change(range, |_| 0..0, false, async |stage, _| stage.set_size(size).await).await
    }

    async fn allocate(&self, asked: Allocation) -> Result<()> {
        self.check_size(asked.range.end)?;
        let range = |size| Ok(if asked.clears { asked.range.clone() } else { size..size });
        self.change(
            range,
            |_| if asked.reserves { asked.range.clone() } else { 0..0 },
            false,
            async |stage, _| stage.allocate(&asked).await,
        )
        .await
    }

    fn check_mapping(&self, len: usize) -> Result<()> {
        let limit_bytes = self.files.applier().area.staging.room_bytes().0;
        let state = self.inode.state.lock();
        // The first write copies all of the origin's file. In a copy, only what is written takes
        // room.
        let needed_bytes = match state.bytes.copy {
            Some(_) => state.size.min(self.mapped_bytes.add(len) + len as u64),
            None => state.size,
        };
        if to_usize(needed_bytes) <= to_usize(limit_bytes) {
            return Ok(());
        }
        let limit = bytesize::ByteSize(limit_bytes);
        let cause = format!(
            "it is mapped for writing, and files that are written can have {limit}; raise --disk"
        );
        Err(Error::refused(Errno::NOSPC, cause))
    }

    fn clear_set_id(&self) {
        let mut state = self.inode.state.lock();
        let access = &mut state.attributes.access;
        let mode = access.mode_without_set_id();
        if std::mem::replace(&mut access.mode, mode) != mode {
            state.stash(&Shape::File);
        }
    }

    async fn sync(&self) -> Result<()> {
        self.files.save(&self.inode, Reason::Sync).await
    }

    fn minds_a_kill(&self) -> bool {
        let state = self.inode.state.lock();
        let may_be_alone = state.kernel.writers == 1 || self.has_begun_anew(&state);
        self.is_writer && state.bytes.is_protected() && may_be_alone
    }

    async fn close(&self, close: Close) -> Result<()> {
        let closed = self.save_at_close(close).await;
        self.entry.set_word(CLOSED_AT_MS, now_ms());
        self.inode.closes.set(self.id(), (), RELEASED_WITHIN);
        closed
    }

    fn keep_whole(&self) {
        self.is_kept_whole.store(true, Ordering::Relaxed);
        self.entry.set_word(FLAGS, self.entry.word(FLAGS) | IS_KEPT_WHOLE);
        let is_new = !self.inode.is_known_beyond_mount();
        let mut state = self.inode.state.lock();
        if is_new {
            state.note_replaced(self.id(), true);
        }
        if let Some(replaced) = &mut state.bytes.replaced {
            (replaced.is_kept_whole, replaced.size) = (true, replaced.size.filter(|_| !is_new));
        }
        state.stash(&Shape::File);
    }

    async fn discard(&self) -> Result<()> {
        let is_saved = self.inode.state.lock().bytes.unsaved.is_none();
        match is_saved || self.set_aside(false).await || self.inode.paths.first().is_none() {
            true => Ok(()),
            false => Err(Error::refused(
                Errno::BUSY,
                "others write to the file too, so it cannot be discarded",
            )),
        }
    }

    async fn release(&self) {
        let (is_last_writer, must_save) = {
            let mut state = self.inode.state.lock();
            state.end_use(self.is_writer, self.caching);
            let is_last_writer = self.is_writer && state.kernel.writers == 0;
            // This is decided under the lock, since the next writer may empty the file at once.
            let is_due = is_last_writer || self.has_begun_anew(&state);
            (is_last_writer, is_due && state.bytes.unsaved.is_some())
        };
        if must_save && let Err(error) = self.files.save(&self.inode, Reason::Release).await {
            let file = self.files.view.name_of(&self.inode.paths.first().unwrap_or_default());
            tracing::warn!(
                ?file,
                "the journal cannot take it, so a crash before its upload would lose it: {error}"
            );
        }
        if is_last_writer {
            self.files.note_closed(&self.inode);
        }
        self.inode.closes.set(self.id(), (), Duration::ZERO);
        let idle_copy = {
            let mut state = self.inode.state.lock();
            state.kernel.handles -= 1;
            let is_closed = state.kernel.handles == 0;
            state.bytes.reader.take_if(|_| is_closed);
            state.bytes.copy.clone().filter(|_| is_closed)
        };
        if let Some(copy) = idle_copy {
            copy.stage.write().await.rest();
        }
        self.files.applier().copies.put_away(&self.inode, 0).await;
    }

    fn lendable(&self) -> Option<Lendable> {
        let state = self.inode.state.lock();
        let is_as_at_origin = state.bytes.copy.is_none() && state.kernel.writers == 0;
        state.bytes.reader.clone().filter(|_| is_as_at_origin).map(Lendable::Object)
    }
}
