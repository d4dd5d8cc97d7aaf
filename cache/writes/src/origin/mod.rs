//! An origin as the store of a writable mount.
//!
//! On the mount it behaves as a disk: a file is one [`Inode`](inode::Inode) with one *working
//! copy*, the local bytes that all its openers share. A sync or a close *saves* the file, which
//! puts a snapshot of that copy in the [`UploadQueue`](queue::UploadQueue). A removal or rename
//! that would overtake an upload is queued too. The [`Uploader`] works the queue off in an order
//! that leaves the origin usable at every moment: an old checkpoint is not removed before the new
//! one is there.
//!
//! A change is *promised* once a program has been told that it is kept, and the *journal* in the
//! cache directory then keeps it through a crash. Until the origin has it, it is *owed*. Writing
//! through is the same, but the program waits for the origin, and the journal takes only what has
//! failed. If somebody else has changed the file at the origin, that is a *conflict*, and ours is
//! *diverted* to a name beside theirs.
//!
//! What the journal lacks is in the stash, so that open files outlive the process (`stashed.rs`,
//! `resuming.rs`).
//!
//! Locks are taken in this order: an inode's `writing`, `paths`, `at_origin`, a copy's `recorded`
//! and its stage, the tree, an inode's state. Start with `saving.rs`, then `queue.rs` and
//! `uploader.rs`.

mod applier;
mod coalescing;
mod copies;
mod file;
mod inode;
mod journal;
mod lookup;
mod metadata;
mod moves;
mod names;
mod pending;
mod queue;
mod record;
mod recorder;
mod replay;
mod resuming;
mod saving;
mod stashed;
mod tree;
mod unanswered;
mod uploader;

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_files::View;
use tierio_io::stash::Stash;
use tierio_link::OriginWriter;
use tierio_local::report::{OwedTo, UploadStats};
use tierio_local::wire::WriteMode;
use tierio_staging::InheritedBytes;
use tierio_types::attributes::Change;
use tierio_types::counter::Counter;
use tierio_types::error::{Error, Result};
use tierio_types::xattrs::Xattrs;
use tokio::sync::Notify;

use crate::inodes::{InodeId, number_at};
use crate::path_locks::PathLocks;
use crate::store::{
    Creation, Cursor, Found, Intent, Name, Names, OpenFile, OpenFiles, Shape, Space, Stat, Store,
};
use crate::{Attempt, WriteArea};
use applier::Applier;
use copies::Copies;
use file::OriginFile;
pub use journal::WriteJournal;
use recorder::Recorder;
use resuming::{ChangeUnderWay, OriginResumption};
use tree::Tree;
use uploader::Uploader;

/// The mount's own changes reach the kernel by themselves. This bounds the wait for those of
/// others.
const MAX_DIRECTORY_TTL: Duration = Duration::from_secs(1);

pub struct OriginFiles {
    this: Weak<Self>,
    view: Arc<View>,
    writer: Arc<OriginWriter>,
    mode: WriteMode,
    tree: Arc<Mutex<Tree>>,
    uploader: Arc<Uploader>,
    /// Locks on the mount's own paths, held while a name is changed or a change to it is queued.
    paths: PathLocks,
    /// What `OriginSink::mounting` gave when the journal's changes were made.
    mounting: usize,
    has_unsaved: Notify,
    is_stopping: AtomicBool,
    discarded_files: Counter,
}

impl OriginFiles {
    /// Opens the store, and takes up the pending uploads that earlier mounts left for this origin.
    pub async fn open(
        area: &Arc<WriteArea>,
        view: Arc<View>,
        mode: WriteMode,
        stash: Stash,
    ) -> Result<Arc<Self>> {
        let (link, staging) = (view.link.clone(), area.staging.clone());
        if mode == WriteMode::Back && staging.budget.is_none() {
            let cause = "--write back needs a disk; give a size in place of --disk 0, or use --write through";
            return Err(Error::Invalid(cause.into()));
        }
        let account = area.journal.account(&view.home(), &view.stats().name);
        let (tree, at_origin) =
            (Arc::new(Mutex::new(Tree::new(&view, stash))), Arc::<PathLocks>::default());
        let recorder = Recorder {
            account: account.clone(),
            staging,
            link: link.clone(),
            tree: tree.clone(),
            other_records: Default::default(),
        };
        let writer = OriginWriter::new(link.clone());
        let copies = Copies {
            writer: writer.clone(),
            staging: area.staging.clone(),
            view: view.clone(),
            tree: tree.clone(),
            at_origin: at_origin.clone(),
            mode,
        };
        let (progressed, sent_bytes, uploaded_files, conflicts) = Default::default();
        let applier = Applier {
            writer: writer.clone(),
            area: area.clone(),
            view: view.clone(),
            tree: tree.clone(),
            recorder: recorder.into(),
            copies,
            at_origin,
            progressed,
            sent_bytes,
            uploaded_files,
            conflicts,
        };
        let (uploader, stored) = {
            let mut stored = account.stored.lock();
            let is_taken = account.active_uploaders().iter().any(|other| other.is_sole);
            if is_taken && mode == WriteMode::Back {
                let cause = "another mount of this node writes it back, or is still uploading; use that one, or wait until `tierio stats` shows nothing owed";
                return Err(Error::Invalid(cause.into()));
            }
            let stored = if is_taken { Vec::new() } else { std::mem::take(&mut *stored) };
            let uploader = Uploader::new(applier, mode == WriteMode::Back || !stored.is_empty());
            let mut uploaders = account.uploaders.lock();
            uploaders.retain(|other| other.strong_count() > 0);
            uploaders.push(Arc::downgrade(&uploader));
            (uploader, stored)
        };
        let mounting = stored.iter().map(|one| one.record.mounting).max().unwrap_or(0);
        replay::replay(&tree, stored, !link.is_file_system()).await;
        let (paths, has_unsaved, is_stopping, discarded_files) = Default::default();
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            view,
            writer,
            mode,
            tree,
            uploader,
            paths,
            mounting,
            has_unsaved,
            is_stopping,
            discarded_files,
        }))
    }

    fn applier(&self) -> &Applier {
        &self.uploader.applier
    }

    pub fn view(&self) -> &Arc<View> {
        &self.view
    }

    pub fn owed(&self) -> OwedTo {
        self.uploader.owed()
    }

    pub fn stats(&self) -> UploadStats {
        let (applier, owed) = (self.applier(), self.owed());
        UploadStats {
            mode: self.mode,
            sent_bytes: applier.sent_bytes.get(),
            files: applier.uploaded_files.get(),
            owed_files: owed.files,
            error: owed.error,
            conflicts: applier.conflicts.lock().clone(),
        }
    }

    /// Waits for the uploads under `tree`. Commands that act on the cache need this, since the
    /// cache has a file only once the origin has.
    pub async fn until_uploaded(&self, tree: &Path) -> Result<()> {
        let is_related = |path: &Path| path.starts_with(tree) || tree.starts_with(path);
        self.uploader
            .wait_for(|change| change.target().is_some() || is_related(&change.path))
            .await?;
        self.applier().copies.put_away_all().await;
        Ok(())
    }

    /// Returns when no change is pending, or all that can go has failed once more.
    pub async fn drain(&self) {
        self.mark_empty_directories().await;
        self.uploader.drain().await;
        self.applier().copies.put_away_all().await;
    }

    /// Call this once the view is closed. Uploads that are still pending wait for the next mount.
    pub async fn close(&self) {
        self.uploader.close().await;
    }

    fn inode(&self, id: InodeId) -> Result<Arc<inode::Inode>> {
        self.tree.lock().inodes.get(id)
    }

    /// Runs a change that may give the file another version at the origin, and stashes the outcome.
    async fn changing<T>(&self, inode: &Arc<inode::Inode>, change: impl Future<Output = T>) -> T {
        let stash = self.tree.lock().stash.clone();
        let _under_way = stash.add(&ChangeUnderWay(inode.paths.key(&stash)));
        let outcome = change.await;
        inode.stash();
        outcome
    }

    async fn open_inode(
        &self,
        inode: Arc<inode::Inode>,
        intent: Intent,
    ) -> Result<Arc<dyn OpenFile>> {
        Ok(OriginFile::open(self.this.upgrade().ok_or(Errno::NOTCONN)?, inode, intent).await?)
    }
}

#[async_trait]
impl Store for OriginFiles {
    async fn start(&self, inherited: &InheritedBytes, open_files: &HashSet<u64>) -> OpenFiles {
        let Some(this) = self.this.upgrade() else { return OpenFiles::new() };
        let resumed = OriginResumption::run(&this, inherited, open_files).await;
        self.uploader.start(self.mounting);
        tokio::spawn(self.view.link.stop.clone().run_until_cancelled_owned(this.keep_saving()));
        resumed
    }

    fn has_one_inode_per_file(&self) -> bool {
        true
    }

    fn directory_ttl(&self) -> Duration {
        self.view.catalog.ttl.min(MAX_DIRECTORY_TTL)
    }

    fn name_of(&self, inode: InodeId) -> Option<String> {
        let path = self.tree.lock().path(inode).ok()?;
        Some(self.view.name_of(&path))
    }

    fn number_of(&self, name: Name<'_>) -> InodeId {
        let tree = self.tree.lock();
        let path = tree.path_of(name).unwrap_or_default();
        tree.names
            .get(&path)
            .and_then(|it| it.state.lock().kernel.id)
            .unwrap_or_else(|| number_at(&path))
    }

    /// An origin has no size to tell, so this is the room for files on their way to it.
    fn space(&self) -> Space {
        let (capacity_bytes, used_bytes) = self.applier().area.staging.room_bytes();
        Space { capacity_bytes, free_bytes: capacity_bytes.saturating_sub(used_bytes) }
    }

    fn discarded_files(&self) -> u64 {
        self.discarded_files.get()
    }

    async fn lookup(&self, name: Name<'_>, thread: u32) -> Result<Option<Found>> {
        self.look_up(name, thread).await
    }

    fn forget(&self, inode: InodeId, lookups: u64) {
        self.tree.lock().inodes.forget(inode, lookups);
    }

    async fn stat(&self, inode: InodeId) -> Result<Stat> {
        Ok(self.refreshed(inode).await?.stat())
    }

    async fn list(&self, directory: InodeId, _from: Option<Cursor>) -> Result<Names> {
        let names = self.names_in(&*self.inode(directory)?).await?;
        Ok(Names { names: names.into_iter().collect(), next: None })
    }

    async fn open(&self, inode: InodeId, intent: Intent) -> Result<Arc<dyn OpenFile>> {
        let inode = self.inode(inode)?;
        self.confirm(&inode, intent.thread).await?;
        self.open_inode(inode, intent).await
    }

    async fn create(
        &self,
        name: Name<'_>,
        creation: Creation,
        intent: Intent,
    ) -> Result<(Found, Arc<dyn OpenFile>)> {
        let inode = self.create_file(name, creation).await?;
        // Even one who only reads has made the file, and that is saved at the close.
        let file = self
            .open_inode(inode.clone(), Intent { writes: true, truncates: false, ..intent })
            .await?;
        Ok((self.tree.lock().found(&inode), file))
    }

    async fn make(&self, name: Name<'_>, shape: Shape, creation: Creation) -> Result<Found> {
        let inode = self.make_node(name, shape, creation).await?;
        Ok(self.tree.lock().found(&inode))
    }

    async fn link(&self, inode: InodeId, name: Name<'_>) -> Result<Found> {
        let inode = self.changing(&self.inode(inode)?, self.link_file(inode, name)).await?;
        Ok(self.tree.lock().found(&inode))
    }

    async fn remove(&self, name: Name<'_>, _is_directory: bool, attempt: &Attempt) -> Result<()> {
        self.remove_node(name, attempt).await
    }

    async fn rename(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        may_replace: bool,
        attempt: &Attempt,
    ) -> Result<()> {
        self.rename_node(from, to, may_replace, attempt).await
    }

    async fn change(&self, inode: InodeId, change: &Change) -> Result<Stat> {
        let inode = self.inode(inode)?;
        if *change != Change::default() {
            self.changing(&inode, self.change_node(&inode, change)).await?;
        }
        Ok(inode.stat())
    }

    async fn sync_directory(&self, directory: InodeId) -> Result<()> {
        self.uploader.await_unrecorded().await?;
        let place = self.inode(directory).ok().and_then(|it| self.tree.lock().path_at_origin(&it));
        match self.writer.sync_directory(&place.unwrap_or_default()).await {
            Err(Error::Refused { errno: Errno::NOENT, .. }) => Ok(()),
            other => other,
        }
    }

    async fn xattrs(&self, inode: InodeId) -> Result<Arc<Xattrs>> {
        self.xattrs_of(&*self.inode(inode)?).await
    }

    async fn xattr(&self, inode: InodeId, name: &OsStr) -> Result<Option<Vec<u8>>> {
        self.xattr_of(&*self.inode(inode)?, name).await
    }

    async fn set_xattr(&self, inode: InodeId, name: &OsStr, value: Option<&[u8]>) -> Result<()> {
        let inode = self.inode(inode)?;
        self.changing(&inode, self.set_xattr_of(&inode, name, value)).await
    }

    async fn stop_writers(&self) {
        self.save_all().await;
    }
}
