//! Makes one change at the origin, and tells the mount and its cache what the origin has then.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tierio_files::View;
use tierio_link::{Committed, Expected, OriginWriter, Sent, UploadBody};
use tierio_local::report::{Conflict, ConflictCause};
use tierio_staging::{Moving, Phase, StagingArea, blocking};
use tierio_types::attributes::{Attributes, Change};
use tierio_types::clock;
use tierio_types::counter::Counter;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};
use tierio_types::xattrs::Xattrs;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::copies::Copies;
use super::inode::Inode;
use super::moves::Mover;
use super::pending::{PendingAction, PendingUpload, Serial, UploadProgress};
use super::record::{self, TRACE, Trace};
use super::recorder::{RecordSubject, Recorder};
use super::tree::Tree;
use crate::WriteArea;
use crate::path_locks::PathLocks;

const CONFLICTS_SHOWN: usize = 100;
const OWNER_MAY_WRITE: u16 = 0o200;

pub struct Applier {
    pub area: Arc<WriteArea>,
    pub view: Arc<View>,
    pub writer: Arc<OriginWriter>,
    pub tree: Arc<Mutex<Tree>>,
    pub recorder: Arc<Recorder>,
    pub copies: Copies,
    /// Locks on the origin's paths, held from a change there until the mount has caught up.
    pub at_origin: Arc<PathLocks>,
    /// Fires whenever a change has been made, has failed or has been dropped.
    pub progressed: Notify,
    pub sent_bytes: Arc<Counter>,
    pub uploaded_files: Counter,
    pub conflicts: Mutex<Vec<Conflict>>,
}

/// An upload's trace, which records what it has left at the origin so far. Dropping this removes it
/// from the journal, so only a crash leaves it there.
struct Traced(Arc<StagingArea>, OnceLock<u64>);

impl Drop for Traced {
    fn drop(&mut self) {
        if let Some(&id) = self.1.get() {
            let staging = self.0.clone();
            tokio::task::spawn_blocking(move || record::remove(&staging, id, TRACE));
        }
    }
}

impl Applier {
    /// Clears away what an earlier node's unfinished uploads have left, since ours may have their
    /// names.
    pub async fn clear_traces(&self) {
        let traces = std::mem::take(&mut *self.recorder.account.traces.lock());
        for (id, trace) in traces {
            self.writer.abandon(&trace.destination.path, &trace.trace).await;
            blocking(|| record::remove(&self.recorder.staging, id, TRACE)).await;
        }
    }

    /// Leaves the change `Done`, and gives the later ones that a conflict has diverted.
    pub async fn apply(&self, serial: Serial, cancel: &CancellationToken) -> Result<Vec<Serial>> {
        let found =
            self.tree.lock().queue.get(serial).map(|it| {
                (it.path.clone(), it.action.clone(), it.inode.clone(), it.replaces.clone())
            });
        let Some((path, action, inode, replaces)) = found else { return Ok(Vec::new()) };
        let mover = Mover { applier: self, queued: Some(serial) };
        match action {
            PendingAction::Upload(upload) => {
                self.upload(serial, &path, &inode, upload, cancel).await
            }
            PendingAction::Remove => mover.remove(&path, &inode).await.map(|()| Vec::new()),
            PendingAction::Rename { to } => {
                mover.rename(&path, &to, &inode, replaces.as_ref(), true).await
            }
            PendingAction::Mark { is_only_if_empty } => {
                self.mark(serial, &path, &inode, is_only_if_empty).await.map(|()| Vec::new())
            }
        }
    }

    async fn mark(
        &self,
        serial: Serial,
        path: &Path,
        directory: &Inode,
        is_only_if_empty: bool,
    ) -> Result<()> {
        let (link, _moving) = (&self.view.link, self.note_moving());
        let _turn = self.at_origin.lock(path).await;
        let marking = async {
            if !is_only_if_empty || link.stat(path).await?.is_none() {
                let attributes = directory.stat().attributes;
                let entry = self.writer.make(path, &Kind::Directory, attributes).await?;
                self.view.note_change(path, Some(entry)).await;
            }
            Ok(())
        };
        match marking.await {
            // It would hold up every later removal and rename, for the sake of no bytes.
            Err(error @ (Error::Denied(_) | Error::Refused { .. })) if is_only_if_empty => {
                let directory = self.view.name_of(path);
                tracing::warn!(?directory, "cannot keep it, as it is empty: {error}");
            }
            outcome => outcome?,
        }
        self.view.catalog.outdate(path);
        self.tree.lock().queue.update(serial, |change| change.progress = UploadProgress::Done);
        Ok(())
    }

    async fn upload(
        &self,
        serial: Serial,
        path: &Path,
        inode: &Inode,
        upload: PendingUpload,
        cancel: &CancellationToken,
    ) -> Result<Vec<Serial>> {
        let (snapshot, copy) = (&upload.snapshot, &upload.snapshot.copy);
        copy.stage.read().await.enter(Phase::Leaving);
        let preparing = async {
            let moving = self.note_moving();
            let own = (snapshot.size(), snapshot.digest().await?);
            let is_same_file = inode.state.lock().remote.is_same_file;
            let there = if is_same_file { self.view.link.stat(path).await? } else { None };
            let sent = self.send(path, inode, &upload, there.as_ref()).await?;
            drop(moving);
            self.await_turn(serial).await;
            let replaced = self.tree.lock().queue.get(serial).and_then(|it| it.replaces.clone());
            if let Some(replaced) = replaced {
                self.copies.keep_readable(&replaced).await;
            }
            Result::Ok((own, there, sent, self.at_origin.lock(path).await))
        };
        let Some(prepared) = cancel.run_until_cancelled(preparing).await else {
            return Ok(Vec::new());
        };
        let ((own, there, (sent, _trace, overwrites), _turn), _moving) =
            (prepared?, self.note_moving());
        let Some((upload, expected)) = self.begin_commit(serial, own, cancel) else {
            return Ok(Vec::new());
        };
        inode.state.lock().remote.expected.may_be_torn |= overwrites;
        inode.stash();
        // An open record's bytes keep changing, so a restart knows the upload only by its digest.
        if overwrites || !copy.is_sealed.load(std::sync::atomic::Ordering::Relaxed) {
            self.recorder.update_all([RecordSubject::Copy(copy.clone())]).await;
        }
        let (attributes, xattrs) = self.metadata_for(inode, &upload, there);
        let committed = sent.commit(&expected, attributes, xattrs).await;
        let mut committed = committed.inspect_err(|error| {
            self.view.catalog.outdate(path);
            if let (Error::Denied(_), Some(change)) = (error, self.tree.lock().queue.get(serial)) {
                change.inode.state.lock().remote.expected = expected.clone();
            }
        })?;
        let place = committed.aside.clone().unwrap_or(path.into());
        // An upload in parts has the attributes that it began with.
        if committed.attributes != attributes
            && let Ok(entry) =
                self.writer.relabel(&place, &committed.entry, attributes, true, None).await
        {
            committed.entry = entry;
        }
        {
            let remote = &mut inode.state.lock().remote;
            (remote.access, remote.xattrs) =
                (Some(upload.attributes.access), upload.xattrs.clone());
        }
        Ok(self.note_committed(serial, path, own, committed).await)
    }

    /// `there` is the origin's file, which keeps all that the mount has not changed.
    fn metadata_for(
        &self,
        inode: &Inode,
        upload: &PendingUpload,
        there: Option<Entry>,
    ) -> (Attributes, Option<Arc<Xattrs>>) {
        let (known, mut attributes) = (inode.state.lock().remote.clone(), upload.attributes);
        let is_ours = |there: &Entry| {
            there.version().zip(known.tag()).is_some_and(|(new, old)| {
                self.view.link.same_version(old, &new.tag)
                    || self.view.link.same_content(old, &new.tag)
            })
        };
        let Some(there) = there.filter(is_ours) else { return (attributes, upload.xattrs.clone()) };
        if let Some((base, theirs)) = known.access.zip(there.access) {
            attributes.access = attributes.access.merged(base, theirs);
        }
        (attributes, upload.xattrs.clone().filter(|own| known.xattrs.as_ref() != Some(own)))
    }

    pub fn note_moving(&self) -> Option<Moving> {
        self.recorder.staging.budget.as_ref().map(|budget| budget.note_moving())
    }

    /// Sends the bytes without committing them. Also says whether the commit will overwrite bytes
    /// of the origin's file in place.
    async fn send(
        &self,
        path: &Path,
        inode: &Inode,
        upload: &PendingUpload,
        there: Option<&Entry>,
    ) -> Result<(Sent, Traced, bool)> {
        let traced = Traced(self.recorder.staging.clone(), OnceLock::new());
        let on_trace = |trace| {
            let trace = Trace { destination: self.recorder.account.destination(path), trace };
            let id = *traced.1.get_or_init(|| fastrand::u64(..));
            // If the trace is not written, a crash only leaves some litter at the origin.
            let _ = tokio::task::block_in_place(|| record::write(&traced.0, id, TRACE, &trace));
        };
        let there = there.filter(|_| self.view.link.is_file_system());
        let in_place_from = there.and_then(|there| in_place_from(there, upload));
        let overwrites = there.zip(in_place_from).is_some_and(|(there, from)| {
            from < there.size && self.tree.lock().is_as_known(inode, there)
        });
        let upload = tierio_link::Upload {
            path,
            upload_body: upload.snapshot.clone(),
            id: upload.snapshot.copy.id,
            attributes: upload.attributes,
            in_place_from,
            sent: self.sent_bytes.clone(),
        };
        Ok((self.writer.send(upload, &on_trace).await?, traced, overwrites))
    }

    async fn await_turn(&self, serial: Serial) {
        loop {
            let progressed = self.progressed.notified();
            {
                let queue = &self.tree.lock().queue;
                if queue.get(serial).is_none_or(|change| !queue.is_blocked(serial, change)) {
                    return;
                }
            }
            progressed.await;
        }
    }

    /// From here on the origin may have `own`, which is the upload's size and digest.
    fn begin_commit(
        &self,
        serial: Serial,
        own: (u64, u64),
        cancel: &CancellationToken,
    ) -> Option<(PendingUpload, Expected)> {
        let queue = &mut self.tree.lock().queue;
        queue.get(serial).filter(|_| !cancel.is_cancelled())?;
        queue.update(serial, |change| {
            change.progress = UploadProgress::Committing;
            let inherited =
                change.replaces.take().map(|it| it.state.lock().remote.expected.clone());
            let expected = &mut change.inode.state.lock().remote.expected;
            *expected = inherited.unwrap_or(expected.clone());
            let before = expected.clone();
            expected.earlier.extend((!before.earlier.contains(&own)).then_some(own));
            Some((change.upload()?.clone(), before))
        })?
    }

    async fn note_committed(
        &self,
        serial: Serial,
        path: &Path,
        own: (u64, u64),
        committed: Committed,
    ) -> Vec<Serial> {
        let Committed { entry, aside, .. } = committed;
        let place = aside.as_deref().unwrap_or(path);
        entry
            .version()
            .iter()
            .for_each(|it| self.view.catalog.note_readable(place, it.object, clock::now()));
        self.view.note_change(place, Some(entry.clone())).await;
        self.restore_times_around(serial).await;
        self.uploaded_files.add(1);
        let mut tree = self.tree.lock();
        let Some(inode) = tree.queue.update(serial, |change| {
            change.progress = UploadProgress::Done;
            change.inode.clone()
        }) else {
            return Vec::new();
        };
        tree.keep_recent(&inode);
        let is_queued = tree.queue.last_upload_of(&inode).is_some_and(|(last, _)| last != serial);
        let mut state = inode.state.lock();
        state.bytes.is_queued = is_queued;
        state.links = entry.details.map_or(1, |details| details.links);
        state.bytes.is_edited |= state.remote.uploaded_at.is_some() && state.kernel.writers > 0;
        state.remote.expected = Expected { earlier: vec![own], ..Expected::default() };
        state.remote.follow(entry);
        (state.remote.uploaded_at, state.diverted_to) = (Some(Instant::now()), aside.clone());
        drop(state);
        let diverted = aside.map(|aside| self.divert(&mut tree, serial, path, &aside));
        inode.stash();
        diverted.unwrap_or_default()
    }

    pub fn divert(
        &self,
        tree: &mut Tree,
        serial: Serial,
        path: &Path,
        aside: &Path,
    ) -> Vec<Serial> {
        self.view.catalog.outdate(path);
        self.report(path, aside, ConflictCause::Changed);
        tree.divert(serial, path, aside)
    }

    pub fn report(&self, path: &Path, kept_as: &Path, cause: ConflictCause) {
        let conflict =
            Conflict { name: self.view.name_of(path), kept_as: self.view.name_of(kept_as), cause };
        tracing::warn!(file = ?conflict.name, kept_as = ?conflict.kept_as, "{}", cause.summary());
        let mut conflicts = self.conflicts.lock();
        let excess = (conflicts.len() + 1).saturating_sub(CONFLICTS_SHOWN);
        conflicts.drain(..excess);
        conflicts.push(conflict);
    }

    /// Gives the directories of a queued change the times back that the mount has shown for them.
    pub async fn restore_times_around(&self, serial: Serial) {
        let parents: Vec<(PathBuf, Arc<Inode>)> = {
            let tree = self.tree.lock();
            let change = tree.queue.get(serial).filter(|_| self.view.link.is_file_system());
            let change = change.filter(|it| it.parents.len() == it.paths().count());
            let paths = change.iter().flat_map(|it| {
                it.paths().filter_map(Path::parent).map(PathBuf::from).zip(it.parents.clone())
            });
            paths.collect()
        };
        for (path, parent) in parents {
            let change =
                Change { modified: Some(parent.stat().attributes.modified), ..Change::default() };
            // Only its owner may set a directory's times. For others they are hidden all the same.
            let entry = match self.writer.change(&path, &change).await {
                Ok(entry) => Some(entry),
                Err(_) => self.view.link.stat(&path).await.ok().flatten(),
            };
            let changed_at = |entry: &Option<Entry>| Some(entry.as_ref()?.details?.changed);
            self.view.catalog.outdate(&path);
            let known = &mut parent.state.lock().remote.entry;
            if changed_at(&entry) >= changed_at(known) {
                *known = entry;
            }
        }
    }
}

/// The offset from which to write the origin's file in place, if it should be. A new file that
/// takes the old one's place is atomic. But it would not have the old one's other names, nor an
/// owner whom the node cannot give it, and for an append it would be a waste.
fn in_place_from(there: &Entry, upload: &PendingUpload) -> Option<u64> {
    let (access, user) =
        (there.access.filter(|_| there.version().is_some())?, rustix::process::geteuid());
    let from = upload.changed_from.min(there.size).min(upload.snapshot.size());
    let is_anothers = !user.is_root() && access.uid != user.as_raw();
    let is_append = from == there.size && from > 0;
    let is_wanted =
        is_anothers || is_append || there.details.is_some_and(|details| details.links > 1);
    (is_wanted && (user.is_root() || is_anothers || access.mode & OWNER_MAY_WRITE != 0))
        .then_some(from)
}
