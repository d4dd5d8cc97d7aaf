//! Moving a file's bytes between the origin's cached version and a working copy.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tierio_files::{Piece, View};
use tierio_io::checksum::digest;
use tierio_link::OriginWriter;
use tierio_local::wire::WriteMode;
use tierio_staging::{Content, Phase, Stage, StagingArea, WorkingCopy, blocking};
use tierio_store::memory::OnDisk;
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};
use tierio_types::object::Object;

use super::inode::{AtOrigin, Inode};
use super::tree::Tree;
use super::unanswered::QueuedRename;
use crate::path_locks::PathLocks;
use crate::store::Shape;

/// How long an edited file keeps its working copy after an upload. A log that is opened for each
/// line would otherwise be copied again each time.
pub const EDITED_COPY_STAYS: Duration = Duration::from_secs(60);

pub struct Copies {
    pub staging: Arc<StagingArea>,
    pub view: Arc<View>,
    pub writer: Arc<OriginWriter>,
    pub tree: Arc<Mutex<Tree>>,
    pub at_origin: Arc<PathLocks>,
    pub mode: WriteMode,
}

/// An open file's bytes, wherever they are at each read.
pub struct Current<'a>(pub &'a Copies, pub &'a Inode);

#[async_trait]
impl Content for Current<'_> {
    fn size(&self) -> u64 {
        self.1.state.lock().size
    }

    async fn read(&self, offset: u64, len: usize) -> Result<Vec<Piece>> {
        let Self(copies, inode) = self;
        let sources = || {
            let bytes = &inode.state.lock().bytes;
            (bytes.copy.clone(), bytes.reader.clone())
        };
        loop {
            let reader = match sources() {
                (Some(copy), _) => return copy.stage.read().await.read(offset, len).await,
                (None, reader) => reader.ok_or(Error::Changed)?,
            };
            let outcome = reader.read(offset, len).await;
            if let Err(Error::Changed) = outcome {
                // The change may have been our own rename or upload, so wait for that.
                QueuedRename::settle(copies, reader.path()).await;
                drop(copies.at_origin.lock(reader.path()).await);
                if !matches!(sources(), (None, Some(now)) if Arc::ptr_eq(&now, &reader)) {
                    continue;
                }
            }
            return outcome;
        }
    }
}

impl Copies {
    pub fn new_stage(&self) -> Stage {
        let staging = &self.staging;
        match self.mode == WriteMode::Back || staging.has_working_disk() {
            true => Stage::on_disk(staging),
            false => Stage::in_memory(staging),
        }
    }

    /// Gives an open file a new working copy with its first `kept_bytes`. The caller keeps writers
    /// out.
    pub async fn copy_up(
        &self,
        inode: &Arc<Inode>,
        kept_bytes: u64,
        may_overdraw: bool,
    ) -> Result<Arc<WorkingCopy>> {
        let (mut stage, current) = (self.new_stage(), Current(self, inode));
        stage.may_overdraw = may_overdraw;
        stage.fill_from(&current, kept_bytes).await?;
        // The digest tells a real conflict from a file that was only touched at the origin.
        let is_origins = stage.size() == current.size() && inode.state.lock().bytes.copy.is_none();
        let sums = if is_origins { stage.sums().await.ok() } else { None };
        let found = sums.map(|sums| (stage.size(), digest(stage.size(), &sums)));
        let copy = WorkingCopy::new(stage);
        let mut tree = self.tree.lock();
        let mut state = inode.state.lock();
        state.remote.expected.earlier.extend(found);
        let _freed_once_stashed = state.bytes.copy.replace(copy.clone());
        state.bytes.is_edited = true;
        state.stash(&inode.shape);
        tree.written.insert(inode);
        Ok(copy)
    }

    /// Copies an open file before the origin loses it, so that it stays whole for its readers.
    pub async fn keep_readable(&self, inode: &Arc<Inode>) {
        let is_at_risk = || {
            let state = inode.state.lock();
            let reader = state.bytes.reader.as_ref().filter(|_| state.bytes.copy.is_none());
            reader.is_some_and(|it| self.view.cache.local.cached_bytes(it.object().id) < state.size)
        };
        // Once the origin has lost the file, it can no longer say that the mount may read it.
        let reader = inode.state.lock().bytes.reader.clone();
        if let Some(reader) = reader
            && reader.check_access().await.is_ok()
        {
            inode.stash();
        }
        // A writer who holds the lock is making a copy already, or may be waiting for the caller.
        if is_at_risk()
            && let Ok(_turn) = inode.writing.try_lock()
            && let Err(error) = self.copy_up(inode, u64::MAX, false).await
        {
            tracing::warn!(
                "a file that is removed while it is open cannot be kept for its readers: {error}"
            );
        }
    }

    /// Hands the working copy to the cache, if the origin has all of it and no more is expected.
    /// `finished` of its changes are done, but still in the queue.
    pub async fn put_away(&self, inode: &Arc<Inode>, finished: usize) {
        let (capacity_bytes, used_bytes) = self.staging.room_bytes();
        self.put_away_unless(inode, finished, used_bytes <= capacity_bytes / 2).await;
    }

    pub async fn put_away_all(&self) {
        let written = self.tree.lock().written.all();
        for inode in written {
            self.put_away_unless(&inode, 0, false).await;
        }
    }

    async fn put_away_unless(&self, inode: &Arc<Inode>, finished: usize, may_stay: bool) {
        let Ok(_turn) = inode.writing.try_lock() else { return };
        let (copy, place, entry) = {
            let mut tree = self.tree.lock();
            let mut state = inode.state.lock();
            if state.pending > finished || state.kernel.writers > 0 {
                return;
            }
            let place = tree.path_at_origin(inode);
            if inode.paths.first().is_none() && state.kernel.handles == 0 {
                (state.bytes.copy, state.bytes.unsaved) = (None, None);
            }
            let Some(copy) = state.bytes.copy.clone() else { return tree.written.remove(inode) };
            let is_young =
                state.remote.uploaded_at.is_some_and(|at| at.elapsed() < EDITED_COPY_STAYS);
            let stays =
                state.bytes.unsaved.is_some() || (may_stay && state.bytes.is_edited && is_young);
            let Some((place, entry)) = place.zip(state.remote.entry.clone()).filter(|_| !stays)
            else {
                return;
            };
            (copy, place, entry)
        };
        if let Some(object) = self.object_at(&place, &entry) {
            self.hand_to_cache(&mut *copy.stage.write().await, object).await;
        }
        let mut tree = self.tree.lock();
        tree.written.remove(inode);
        let mut state = inode.state.lock();
        // A rename may have given the origin's file another version meanwhile.
        let current = state.remote.entry.clone().unwrap_or(entry);
        drop(state);
        let place = tree.path_at_origin(inode).unwrap_or(place);
        state = inode.state.lock();
        let reader = (state.kernel.handles > 0).then(|| self.view.reader(&place, &current).ok());
        (state.bytes.copy, state.bytes.is_edited) = (None, false);
        state.bytes.reader = reader.flatten().map(Arc::new);
        state.stash(&inode.shape);
    }

    fn object_at(&self, path: &Path, entry: &Entry) -> Option<Object> {
        Some(Object {
            id: entry.version()?.object,
            size: entry.size,
            name: self.view.name_of(path),
        })
    }

    async fn hand_to_cache(&self, stage: &mut Stage, object: Object) {
        let cache = &self.view.cache;
        stage.enter(Phase::Leaving);
        if let Some(disk) = cache.disk.as_ref().filter(|_| stage.is_on_disk() && object.size > 0) {
            if let (Ok(sums), Ok((_, path))) = (stage.sums().await, blocking(|| stage.file()).await)
            {
                disk.adopt(object, path, &sums).await;
                stage.give_up_room();
            }
            return;
        }
        for index in 0..object.block_count() {
            let room = cache.memory.try_allocate_ahead(object.block_len(index));
            let (Some(mut room), Ok(block)) =
                (room, stage.read_unchecked(object.block_range(index)))
            else {
                break;
            };
            room.copy_from_slice(&block);
            cache.memory.insert((object.id, index), room.into(), OnDisk::No, false);
        }
    }

    /// The origin has the bytes of `old` as `new` at `path` now, so what is cached of them follows.
    pub async fn follow(&self, old: &Entry, path: &Path, new: &Entry) {
        let (cache, object) = (&self.view.cache, self.object_at(path, new));
        if let Some((old, new)) =
            old.version().zip(object).filter(|(old, new)| old.object != new.id)
        {
            self.view.catalog.pass_grant_on(old.object, path, new.id);
            cache.memory.rename_object(old.object, new.id);
            if let Some(disk) = &cache.disk {
                disk.rename(old.object, new).await;
            }
        }
    }

    /// As [`Self::follow`], for an inode, which stays open.
    pub async fn follow_inode(&self, inode: &Inode, path: &Path, new: Entry) {
        let old = inode.state.lock().remote.entry.clone();
        if let Some(old) = &old {
            self.follow(old, path, &new).await;
        }
        let mut state = inode.state.lock();
        if state.bytes.reader.is_some() {
            state.bytes.reader = self.view.reader(path, &new).ok().map(Arc::new);
        }
        state.remote.follow(new);
        state.stash(&inode.shape);
    }

    /// Follows the inode to the copy that a bucket was asked to make, and says whether `path` has it.
    pub async fn follow_own_copy(&self, inode: &Inode, path: &Path) -> bool {
        let AtOrigin { own_copy, entry, .. } = inode.state.lock().remote.clone();
        let Some(copy) = own_copy else { return false };
        let found = self.writer.find_copy(path, &copy).await.ok().flatten();
        // Some programs keep an object's metadata when they rewrite it.
        let Some(new) = found.filter(|new| entry.is_none_or(|old| old.size == new.size)) else {
            return false;
        };
        self.follow_inode(inode, path, new).await;
        true
    }

    /// Follows the inode to what the origin has at `path`, unless somebody has changed its bytes.
    pub async fn follow_if_same(&self, inode: &Inode, path: &Path) {
        if self.follow_own_copy(inode, path).await {
            return;
        }
        let link = &self.view.link;
        let Ok(Some(new)) = link.stat(path).await else { return };
        let known = inode.state.lock().remote.tag().map(String::from);
        let is_same = match new.version() {
            Some(new) => known.is_some_and(|known| link.same_content(&known, &new.tag)),
            None => inode.shape == (&new.kind).into(),
        };
        if is_same {
            self.follow_inode(inode, path, new).await;
        }
    }

    /// Follows the files at and under `inode` to the versions and link counts that our own change has
    /// given them.
    pub async fn follow_tree(&self, inode: &Arc<Inode>) {
        let tree = &self.tree;
        let under = inode.paths.first().map(|path| tree.lock().names.under(&path));
        for (_, file) in under.unwrap_or_default() {
            let is_in_use = Arc::ptr_eq(&file, inode) || file.state.lock().kernel.handles > 0;
            let place = tree.lock().path_at_origin(&file);
            if let Some(place) = place.filter(|_| is_in_use && file.shape == Shape::File) {
                self.follow_if_same(&file, &place).await;
                let mut state = file.state.lock();
                let details = state.remote.entry.as_ref().and_then(|entry| entry.details);
                state.links = details.map_or(state.links, |details| details.links);
                state.stash(&file.shape);
                drop(state);
                tree.lock().note_links(&file);
            }
        }
    }
}
