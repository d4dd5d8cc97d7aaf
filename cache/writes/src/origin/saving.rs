//! When a file's changes are queued for the origin: at a sync, at a close, and in time while it
//! stays open.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tierio_link::CONFLICT;
use tierio_local::report::ConflictCause;
use tierio_local::wire::WriteMode;
use tierio_staging::{Phase, Snapshot};
use tierio_types::error::{Error, Result};

use super::OriginFiles;
use super::copies::EDITED_COPY_STAYS;
use super::inode::{Inode, InodeState, Unsaved};
use super::pending::{
    LARGE_BYTES, PendingAction, PendingChange, PendingUpload, UploadOrder, resend_time,
};
use super::recorder::{Sealing, sync_data};
use super::tree::Tree;
use super::uploader::QueuedChange;
use crate::path_locks::Reach;

/// An open file is saved after this long, so that a log is at the origin within 30 s.
const SAVE_OPEN_FILE_AFTER: Duration = Duration::from_secs(15);
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Versions that others wait for cannot be skipped, so beyond this their writer waits for the
/// origin.
const MAX_QUEUED_VERSIONS: usize = 64;
const UNFINISHED: &str = "unfinished";

#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Sync,
    Close,
    /// Nobody waits for the origin, as when the last descriptor and mapping are gone.
    Release,
    Time,
}

impl OriginFiles {
    /// What sending the file's changes from `from` on costs.
    fn cost_bytes(&self, state: &InodeState, from: u64) -> u64 {
        let is_append = self.view.link.is_file_system() && from >= state.bytes.saved_size;
        state.size.saturating_sub(if is_append { from } else { 0 })
    }

    /// Writing back, it returns once a crash cannot lose the changes. Writing through, a sync or a
    /// close returns once the origin has them.
    pub(super) async fn save(&self, inode: &Arc<Inode>, reason: Reason) -> Result<()> {
        let is_promised = self.mode == WriteMode::Back && reason != Reason::Time;
        let turn = inode.writing.lock().await;
        let copy = inode.state.lock().bytes.copy.clone();
        let Some(copy) = copy.filter(|_| self.has_place(inode)) else { return Ok(()) };
        let is_unsaved = inode.state.lock().bytes.unsaved.is_some();
        let is_unsynced = is_unsaved
            || self.tree.lock().queue.last_upload_of(inode).is_some_and(|it| !it.1.is_promised);
        if is_promised && is_unsynced {
            sync_data(&copy).await?;
        }
        let snapshot = {
            let stage = copy.stage.read().await;
            stage.enter(Phase::Leaving);
            copy.snapshot(&stage)
        };
        let path = || Ok([inode.paths.first().ok_or(Errno::NOENT)?]);
        let Ok((path_turn, _)) = self.paths.lock_current(Reach::Itself, path).await else {
            return Ok(());
        };
        let queued =
            self.queue_snapshot(&mut self.tree.lock(), inode, snapshot, reason, is_promised);
        drop(path_turn);
        let recorded = match is_promised {
            true => self.uploader.recorder.update_copy(&copy, Sealing::IfNew).await.map(drop),
            false => Ok(()),
        };
        match queued {
            Some(queued) => self.uploader.release(queued).await,
            None => self.uploader.wake(),
        }
        drop(turn);
        recorded?;
        match (reason, self.mode) {
            (Reason::Sync | Reason::Close, WriteMode::Through) => {
                self.await_if_through(inode).await
            }
            (Reason::Sync | Reason::Close, WriteMode::Back) => {
                let oldest = inode.paths.first().and_then(|path| {
                    let queue = &self.tree.lock().queue;
                    let serial = queue
                        .at(&path)
                        .nth_back(MAX_QUEUED_VERSIONS)
                        .filter(|_| queue.failures().next().is_none());
                    Some(queue.get(serial?)?.since)
                });
                if let Some(oldest) = oldest {
                    let _safe_in_the_journal =
                        self.uploader.wait_for(|it| it.since == oldest).await;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// A file that has lost its name to somebody else's change gets one beside it, if it has
    /// changes.
    fn has_place(&self, inode: &Arc<Inode>) -> bool {
        let mut tree = self.tree.lock();
        let mut state = inode.state.lock();
        if inode.paths.first().is_some() {
            return true;
        }
        let unsaved = state.bytes.unsaved.take();
        let Some((lost, unsaved)) = unsaved.and_then(|it| Some((state.lost_name.take()?, it)))
        else {
            return false;
        };
        drop(state);
        self.move_aside(&mut tree, inode, &lost, ConflictCause::Changed, unsaved.since);
        true
    }

    /// Makes the inode a new file beside `path`.
    fn move_aside(
        &self,
        tree: &mut Tree,
        inode: &Arc<Inode>,
        path: &std::path::Path,
        cause: ConflictCause,
        since: Instant,
    ) {
        let ending = if let ConflictCause::Unfinished = cause { UNFINISHED } else { CONFLICT };
        let aside = self.view.link.aside_path(path, ending, fastrand::u64(..));
        self.applier().report(path, &aside, cause);
        let mut state = inode.state.lock();
        // Until the file's ACL is known, only its owner may have access to the copy.
        if state.xattrs.is_none() && state.remote.entry.as_ref().is_some_and(|it| it.acl.is_some())
        {
            state.attributes.access.mode &= 0o700;
        }
        (state.remote, state.links, state.diverted_to) =
            (Default::default(), 1, Some(aside.clone()));
        state.bytes.unsaved = Some(Unsaved { since, from: 0, order: UploadOrder::Free });
        drop(state);
        tree.touch_parent_of(&aside);
        tree.names.insert(aside, inode);
    }

    /// Queues the snapshot for upload. Returns `None` if an upload already queued stands for it.
    fn queue_snapshot(
        &self,
        tree: &mut Tree,
        inode: &Arc<Inode>,
        snapshot: Arc<Snapshot>,
        reason: Reason,
        is_promised: bool,
    ) -> Option<QueuedChange> {
        let mut state = inode.state.lock();
        let is_heavy = reason == Reason::Sync || state.size >= LARGE_BYTES;
        let unsaved = state.bytes.unsaved.take();
        let upload = unsaved.map(|Unsaved { from, .. }| PendingUpload {
            snapshot: snapshot.clone(),
            attributes: state.attributes,
            xattrs: state.xattrs.clone(),
            changed_from: from,
            resend_bytes: if reason == Reason::Time { 0 } else { self.cost_bytes(&state, from) },
        });
        (state.bytes.saved_size, state.bytes.replaced) = (state.size, None);
        state.bytes.is_queued |= unsaved.is_some();
        state.stash(&inode.shape);
        drop(state);
        let last = tree.queue.last_upload_of(inode);
        // An append waits for nothing, so it can always take the place of the upload before it.
        let extends_last = unsaved.is_some_and(|it| it.order == UploadOrder::Free)
            && last.is_some_and(|(_, it)| {
                it.is_idle() && it.copy().is_some_and(|it| it.id == snapshot.copy.id)
            });
        if let Some((unsaved, upload)) = unsaved.zip(upload.clone()).filter(|_| !extends_last) {
            let change = PendingChange::new(
                inode.paths.first()?,
                PendingAction::Upload(upload),
                inode.clone(),
            );
            return Some(self.uploader.enqueue(
                tree,
                PendingChange { order: unsaved.order, is_promised, is_heavy, ..change },
            ));
        }
        let serial = last?.0;
        tree.queue.update(serial, |change| {
            change.is_promised |= is_promised;
            change.is_heavy |= is_heavy;
            if let (PendingAction::Upload(old), Some(new)) = (&mut change.action, upload) {
                let resend_bytes = if self.view.link.is_file_system() {
                    old.resend_bytes + new.resend_bytes
                } else {
                    new.resend_bytes
                };
                *old = PendingUpload { changed_from: old.changed_from, resend_bytes, ..new };
            }
        });
        None
    }

    /// Its last writer has gone, so its upload need not wait for more, unless it is written again
    /// and again.
    pub(super) fn note_closed(&self, inode: &Arc<Inode>) {
        let is_young = inode
            .state
            .lock()
            .remote
            .uploaded_at
            .is_some_and(|at| at.elapsed() < EDITED_COPY_STAYS);
        let is_repeated = is_young && inode.state.lock().bytes.is_edited;
        let queue = &mut self.tree.lock().queue;
        for serial in queue.of_inode(inode).filter(|_| !is_repeated).collect::<Vec<_>>() {
            queue.update(serial, |change| {
                if let PendingAction::Upload(upload) = &mut change.action {
                    upload.resend_bytes = 0;
                }
            });
        }
        self.uploader.wake();
    }

    pub(super) async fn await_if_through(&self, inode: &Arc<Inode>) -> Result<()> {
        if self.mode == WriteMode::Back {
            return Ok(());
        }
        self.uploader.wait_for(|change| Arc::ptr_eq(&change.inode, inode)).await?;
        let Some(aside) = inode.state.lock().diverted_to.take() else { return Ok(()) };
        inode.stash();
        let cause = format!("the origin's file changed meanwhile, so ours is kept as {aside:?}");
        Err(Error::refused(Errno::STALE, cause))
    }

    /// Gives the name back to the file that an unfinished one was to replace, if there is one. What
    /// was written is saved beside it, if `keeps`. Returns whether it has done that.
    pub(super) async fn set_aside(&self, inode: &Arc<Inode>, keeps: bool) -> bool {
        let turn = inode.writing.lock().await;
        let path = || Ok([inode.paths.first().ok_or(Errno::NOENT)?]);
        let Ok((path_turn, [path])) = self.paths.lock_current(Reach::Itself, path).await else {
            return false;
        };
        {
            let tree = &mut *self.tree.lock();
            let Some(is_empty) = tree.restore_replaced(inode) else { return false };
            if keeps && !is_empty {
                self.move_aside(tree, inode, &path, ConflictCause::Unfinished, Instant::now());
                inode.state.lock().diverted_to = None;
            } else {
                self.discarded_files.add(1);
            }
            inode.stash();
        }
        drop((path_turn, turn));
        if let Err(error) = self.save(inode, Reason::Release).await {
            tracing::error!(file = ?self.view.name_of(&path), "cannot keep what was written: {error}");
        }
        true
    }

    /// Saves open files in time, and gives up working copies that are no longer written to.
    pub(super) async fn keep_saving(self: Arc<Self>) {
        loop {
            let written = self.tree.lock().written.all();
            if written.is_empty() {
                self.has_unsaved.notified().await;
            }
            for inode in written {
                let is_due = {
                    let state = inode.state.lock();
                    let is_kept_whole =
                        state.bytes.replaced.as_ref().is_some_and(|it| it.is_kept_whole);
                    state.bytes.unsaved.filter(|_| !is_kept_whole).map(|it| {
                        it.since.elapsed()
                            >= SAVE_OPEN_FILE_AFTER
                                .max(resend_time(self.cost_bytes(&state, it.from)))
                    })
                };
                match is_due {
                    // A file that is being written right now is left for the next round.
                    Some(true) if inode.writing.try_lock().is_ok() => {
                        drop(self.save(&inode, Reason::Time).await)
                    }
                    Some(_) => {}
                    None => self.applier().copies.put_away(&inode, 0).await,
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    /// Saves every file as the mount ends. Whoever is still writing is cut off, as if by a kill.
    pub(super) async fn save_all(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        let written = self.tree.lock().written.all();
        for inode in written {
            let is_protected = inode.state.lock().bytes.is_protected();
            if !(is_protected && self.set_aside(&inode, true).await)
                && let Err(error) = self.save(&inode, Reason::Release).await
            {
                let file = self.view.name_of(&inode.paths.first().unwrap_or_default());
                tracing::error!(?file, "cannot keep what was written: {error}");
            }
        }
    }
}
