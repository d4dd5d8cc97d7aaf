//! A namespace as the store of a writable mount: its values and directories, and the drafts beside
//! them.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use chrono::Utc;
use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_folders::spelling;
use tierio_io::stash::{Stash, StashEntry};
use tierio_pool::ReplicatedKv;
use tierio_pool::kv::Resolution;
use tierio_staging::{InheritedBytes, Stage};
use tierio_types::attributes::{Attributes, Change};
use tierio_types::counter::Counter;
use tierio_types::entry::Access;
use tierio_types::error::{Error, Result};

use super::body::{Data, FileBody};
use super::file::KvFile;
use super::inodes::{KvInode, KvInodes, OpenPlan};
use super::resuming::KvResumption;
use super::stashed::StashedKvDirectory;
use super::{NamespaceFiles, text_of};
use crate::inherited_names::MoveUnderWay;
use crate::inodes::{InodeId, number_at};
use crate::path_locks::{PathGuard, PathLocks, Reach};
use crate::store::{
    Creation, Cursor, Found, Intent, Name, Names, OpenFile, OpenFiles, Shape, Space, Stat, Store,
};
use crate::{Attempt, WriteArea};

pub struct KvFiles {
    this: Weak<Self>,
    pub(super) values: NamespaceFiles,
    pub(super) stash: Stash,
    pub(super) table: Mutex<KvInodes>,
    /// Held while a name is changed, a draft is published, or a writer takes its first bytes.
    pub(super) paths: PathLocks,
    pub(super) discarded_files: Counter,
    pub(super) is_stopping: AtomicBool,
    /// How long the kernel may cache directories, which change only by going with their last key.
    ttl: Duration,
}

fn not_a_value() -> Error {
    Error::refused(Errno::PERM, "a KV namespace holds only files and directories")
}

impl KvFiles {
    pub async fn open(
        area: &WriteArea,
        kv: Arc<ReplicatedKv>,
        name: &str,
        keeps: bool,
        ttl: Duration,
        stash: Stash,
    ) -> Result<Arc<Self>> {
        let values = NamespaceFiles::open(area, kv, name, keeps).await?;
        let root = values.stat_anywhere("").await.ok_or(Errno::NOENT)?;
        let table = KvInodes::new(root, stash.clone()).into();
        let (paths, discarded_files, is_stopping) = Default::default();
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            values,
            stash,
            table,
            paths,
            discarded_files,
            is_stopping,
            ttl,
        }))
    }

    pub fn address(&self) -> String {
        self.values.address()
    }

    fn inode(&self, id: InodeId) -> Result<Arc<KvInode>> {
        self.table.lock().inodes.get(id)
    }

    /// Locks the paths, after waiting for files that have been closed there to be published.
    async fn lock<const N: usize>(
        &self,
        reach: Reach,
        paths: impl Fn(&KvInodes) -> Result<[PathBuf; N]>,
    ) -> Result<(PathGuard<'_>, [PathBuf; N])> {
        let paths = || paths(&self.table.lock());
        for path in paths()? {
            self.values.await_closings(&path, reach).await;
        }
        self.paths.lock_current(reach, paths).await
    }

    async fn lock_new_name(&self, name: Name<'_>) -> Result<(PathGuard<'_>, PathBuf)> {
        let (turn, [path]) = self.lock(Reach::Itself, |table| Ok([table.path_of(name)?])).await?;
        self.values.check_name(&path)?;
        self.values.check_majority().await?;
        Ok((turn, path))
    }

    fn access_in(
        &self,
        parent: InodeId,
        Creation { access, umask }: Creation,
        is_directory: bool,
    ) -> Result<Access> {
        let access = Access { mode: access.mode & !umask, ..access };
        Ok(access.within(self.inode(parent)?.stat().attributes.access, is_directory))
    }

    fn has_drafts_under(&self, directory: &Path) -> bool {
        self.table.lock().draft_paths().any(|path| path != directory && path.starts_with(directory))
    }

    /// Whether the path is in the namespace. Only a file that has yet to be published is not.
    async fn is_in_namespace(&self, path: &Path) -> Result<bool> {
        let is_draft = self.table.lock().placeholder(path).is_some();
        Ok(!is_draft || self.values.stat_anywhere(text_of(path)?).await.is_some())
    }

    fn attach(
        &self,
        table: &mut KvInodes,
        inode: &Arc<KvInode>,
        body: Arc<FileBody>,
        intent: Intent,
    ) -> Result<Arc<KvFile>> {
        // The kernel has checked the caller's rights against the inode, which may be of another
        // file.
        if body.stat().attributes.access != inode.stat().attributes.access {
            return Err(table.contend(&KvInodes::path_to_open(inode), intent));
        }
        let is_new_draft = body.is_written && body.status.lock().handles == 0;
        let file =
            KvFile::new(self.this.upgrade().ok_or(Errno::NOTCONN)?, inode, body.clone(), intent);
        if is_new_draft {
            table.add_draft(&body, inode);
        }
        table.note_opened(inode, intent.thread);
        Ok(file)
    }

    /// The namespace's answer may be newer than the lookup's.
    async fn load(
        &self,
        inode: &KvInode,
        path: &Path,
        intent: Intent,
    ) -> Result<Option<(Stat, Data)>> {
        let (values, path) = (&self.values, text_of(path)?);
        Ok(match intent.truncates {
            true if inode.path().is_some() => None,
            true => values
                .stat_anywhere(path)
                .await
                .map(|stat| (Stat { size: 0, ..stat }, self.empty())),
            false => values.open_value(path).await?.map(|(stat, value)| (stat, Data::Value(value))),
        })
    }

    async fn open_inode(&self, inode: &Arc<KvInode>, intent: Intent) -> Result<Arc<KvFile>> {
        let (mut turn, mut loaded) = (None::<(PathGuard<'_>, PathBuf)>, None::<(PathBuf, _)>);
        let mut needs_turn = intent.writes || intent.truncates;
        loop {
            if needs_turn {
                drop(turn.take());
                let path = KvInodes::path_to_open(inode);
                // One who has closed a draft and still has it mapped would wait in vain.
                let is_own =
                    |body: Arc<FileBody>| body.status.lock().threads.contains(&intent.thread);
                if intent.truncates || !inode.body().is_some_and(is_own) {
                    self.values.await_closings(&path, Reach::Itself).await;
                }
                turn = Some((self.paths.lock(&path).await, path));
            }
            let path = {
                let table = &mut *self.table.lock();
                let (path, dentry) = match table.plan(inode, intent)? {
                    OpenPlan::Join(body) => return self.attach(table, inode, body, intent),
                    OpenPlan::Load(path, dentry) => (path, dentry),
                };
                if let Some((_, found)) = loaded.take().filter(|(own, _)| *own == path) {
                    let (stat, data) = match (found, dentry.placeholder()) {
                        (Some(found), _) => found,
                        (None, _) if intent.truncates => {
                            (Stat { size: 0, ..inode.stat() }, self.empty())
                        }
                        (None, Some(stat)) => (stat, Data::Absent),
                        // Another lookup says that it has gone, or leads to a create.
                        (None, None) if intent.writes => return Err(table.contend(&path, intent)),
                        (None, None) => return Err(Errno::NOENT.into()),
                    };
                    let body = FileBody::new(
                        &self.stash,
                        dentry,
                        stat,
                        data,
                        intent.writes || intent.truncates,
                    );
                    return self.attach(table, inode, body, intent);
                }
                path
            };
            needs_turn = turn.as_ref().is_some_and(|(_, locked)| *locked != path);
            if !needs_turn {
                let found = self.load(inode, &path, intent).await?;
                // A rename or a publication may be half done.
                needs_turn = found.is_none() && turn.is_none();
                loaded = (!needs_turn).then_some((path, found));
            }
        }
    }

    fn empty(&self) -> Data {
        Data::Staged(Stage::in_memory(&self.values.staging))
    }

    fn announce_move(&self, from: &Path, to: Option<&Path>) -> Option<StashEntry> {
        MoveUnderWay::announce(&self.stash, &self.table.lock().names, from, to)
    }

    async fn rename_locked(
        &self,
        from: &Path,
        to: &Path,
        may_replace: bool,
        before: &Resolution,
    ) -> Result<()> {
        let (values, old, new) = (&self.values, text_of(from)?, text_of(to)?);
        if self.table.lock().names.get(from).is_some_and(|it| it.is_directory) {
            self.table.lock().directory_renames += 1;
            let renamed = values.rename_directory(old, new, may_replace).await;
            self.table.lock().directory_renames -= 1;
            renamed
        } else if self.is_in_namespace(from).await? {
            values.rename_file(old, new, may_replace, before).await
        } else if !may_replace && values.stat_anywhere(new).await.is_some() {
            Err(Errno::EXIST.into())
        } else {
            // A file that has the name stays until the draft is published.
            Ok(())
        }
    }
}

#[async_trait]
impl Store for KvFiles {
    async fn start(&self, inherited: &InheritedBytes, open_files: &HashSet<u64>) -> OpenFiles {
        let Some(this) = self.this.upgrade() else { return OpenFiles::new() };
        KvResumption::run(&this, inherited, open_files).await
    }

    fn has_one_inode_per_file(&self) -> bool {
        false
    }

    fn directory_ttl(&self) -> Duration {
        self.ttl
    }

    fn name_of(&self, inode: InodeId) -> Option<String> {
        Some(self.values.name_of(&self.table.lock().path(inode).ok()?))
    }

    fn number_of(&self, name: Name<'_>) -> InodeId {
        number_at(&self.table.lock().path_of(name).unwrap_or_default())
    }

    fn space(&self) -> Space {
        self.values.space()
    }

    fn discarded_files(&self) -> u64 {
        self.discarded_files.get()
    }

    async fn lookup(&self, name: Name<'_>, thread: u32) -> Result<Option<Found>> {
        let path = self.table.lock().path_of(name)?;
        let Some(text) = spelling::as_text(&path) else { return Ok(None) };
        if let Some(own) = self.table.lock().find_draft(&path, thread) {
            return Ok(Some(own));
        }
        self.values.await_closings(&path, Reach::Itself).await;
        if self.table.lock().directory_renames > 0 {
            drop(self.paths.lock(&path).await);
        }
        loop {
            let had_draft = {
                let mut table = self.table.lock();
                if let Some(own) = table.find_draft(&path, thread) {
                    return Ok(Some(own));
                }
                table.placeholder(&path).is_some()
            };
            let stat = self.values.stat_anywhere(text).await;
            let mut table = self.table.lock();
            match stat.or_else(|| table.placeholder(&path)) {
                Some(stat) => return Ok(Some(table.find(&path, stat))),
                // The draft may have been published meanwhile, so look again.
                None if had_draft => {}
                None => return Ok(None),
            }
        }
    }

    fn forget(&self, inode: InodeId, lookups: u64) {
        self.table.lock().inodes.forget(inode, lookups);
    }

    /// Only a directory is refreshed, since a file's lookup has just done that.
    async fn stat(&self, inode: InodeId) -> Result<Stat> {
        let inode = self.inode(inode)?;
        if let Some(path) = inode.path().filter(|_| inode.stat().shape == Shape::Directory) {
            let current = self.values.stat_anywhere(text_of(&path)?).await;
            current
                .into_iter()
                .filter(|it| it.shape == Shape::Directory)
                .for_each(|it| inode.change_stat(&self.stash, |own| *own = it));
        }
        Ok(inode.stat())
    }

    async fn list(&self, directory: InodeId, from: Option<Cursor>) -> Result<Names> {
        let path = self.table.lock().path(directory)?;
        let (page, drafts) = match from {
            Some(Cursor { page, drafts }) => (Some(page), drafts),
            None => {
                self.values.await_closings(&path, Reach::Tree).await;
                let table = self.table.lock();
                let here = table.draft_paths().filter(|draft| draft.parent() == Some(&path));
                (
                    None,
                    Arc::new(
                        here.filter_map(|draft| draft.file_name().map(OsString::from)).collect(),
                    ),
                )
            }
        };
        let is_first = page.is_none();
        let (mut names, next) = self.values.list(text_of(&path)?, page).await;
        names.retain(|(name, _)| !drafts.contains(name));
        names.extend(drafts.iter().filter(|_| is_first).map(|name| (name.clone(), Shape::File)));
        Ok(Names { names, next: next.map(|page| Cursor { page, drafts }) })
    }

    async fn open(&self, inode: InodeId, intent: Intent) -> Result<Arc<dyn OpenFile>> {
        let file = self.open_inode(&self.inode(inode)?, intent).await?;
        if intent.truncates {
            file.set_size(0).await?;
        }
        Ok(file)
    }

    async fn create(
        &self,
        name: Name<'_>,
        creation: Creation,
        intent: Intent,
    ) -> Result<(Found, Arc<dyn OpenFile>)> {
        let attributes = Attributes::at(Utc::now(), self.access_in(name.0, creation, false)?);
        let (_turn, path) = self.lock_new_name(name).await?;
        let exists = self.values.stat_anywhere(text_of(&path)?).await.is_some();
        let table = &mut *self.table.lock();
        if exists || table.placeholder(&path).is_some() {
            table.contend(&path, intent);
            return Err(Errno::EXIST.into());
        }
        let (stat, dentry) =
            (Stat::new(Shape::File, 0, attributes, u64::MAX), table.dentry(&path, false));
        let ((id, _), inode) = table.add(&dentry, &path, stat.clone());
        let body = FileBody::new(&self.stash, dentry, stat, self.empty(), true);
        let file = self.attach(table, &inode, body, Intent { writes: true, ..intent })?;
        file.note_emptied();
        self.values.touch_parent_of(text_of(&path)?);
        Ok(((id, inode.stat()), file))
    }

    async fn make(&self, name: Name<'_>, shape: Shape, creation: Creation) -> Result<Found> {
        if shape != Shape::Directory {
            return Err(not_a_value());
        }
        let access = self.access_in(name.0, creation, true)?;
        let (_turn, path) = self.lock_new_name(name).await?;
        let stat = self.values.make_directory(text_of(&path)?, access).await?;
        let mut table = self.table.lock();
        let dentry = table.dentry(&path, true);
        let made = StashedKvDirectory { dentry: dentry.paths.key(&self.stash) };
        table.note_made(dentry, self.stash.add(&made));
        Ok(table.find(&path, stat))
    }

    async fn link(&self, _inode: InodeId, _name: Name<'_>) -> Result<Found> {
        Err(not_a_value())
    }

    async fn remove(&self, name: Name<'_>, is_directory: bool, attempt: &Attempt) -> Result<()> {
        let reach = if is_directory { Reach::Tree } else { Reach::Itself };
        let (_turn, [path]) = self.lock(reach, |table| Ok([table.path_of(name)?])).await?;
        if is_directory && self.has_drafts_under(&path) {
            return Err(Errno::NOTEMPTY.into());
        }
        self.values.aim(attempt, text_of(&path)?).await?;
        let _under_way = self.announce_move(&path, None);
        match text_of(&path)? {
            text if is_directory => self.values.remove_directory(text).await?,
            text if self.is_in_namespace(&path).await? => self.values.remove_file(text).await?,
            text => self.values.touch_parent_of(text),
        }
        self.table.lock().names.remove(&path);
        Ok(())
    }

    async fn rename(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        may_replace: bool,
        attempt: &Attempt,
    ) -> Result<()> {
        let paths = |table: &KvInodes| Ok([table.path_of(from)?, table.path_of(to)?]);
        let (_turn, [old, new]) = self.lock(Reach::Tree, paths).await?;
        self.values.check_name(&new)?;
        if self.has_drafts_under(&new) {
            return Err(Errno::NOTEMPTY.into());
        }
        let (values, source, target) = (&self.values, text_of(&old)?, text_of(&new)?);
        let before = values.query_versions(target).await;
        let moving = values.describe_moving(source, values.version_at(target, &before));
        let _value = moving.map(|it| self.stash.add(&it));
        let _under_way = self.announce_move(&old, Some(&new));
        values.aim(attempt, source).await?;
        self.rename_locked(&old, &new, may_replace, &before).await?;
        self.table.lock().names.rename(&old, &new);
        Ok(())
    }

    async fn change(&self, id: InodeId, change: &Change) -> Result<Stat> {
        let inode = self.inode(id)?;
        if *change == Change::default() {
            return Ok(inode.stat());
        }
        let locked =
            self.paths.lock_current(Reach::Itself, || Ok([self.table.lock().path(id)?])).await;
        let mut stored = None;
        // A draft takes its attributes along when it is published.
        let is_draft = inode.body().is_some_and(|body| body.status.lock().is_dirty);
        if let Some((_, [path])) = locked.as_ref().ok().filter(|_| !is_draft)
            && self.is_in_namespace(path).await?
        {
            stored = Some(self.values.change_attributes(text_of(path)?, change).await?.attributes);
        }
        for body in inode.dentry().drafts().into_iter().map(|(body, _)| body).chain(inode.body()) {
            let mut status = body.status.lock();
            status.stat.attributes.apply(change);
            status.stash();
        }
        inode.change_stat(&self.stash, |stat| {
            stat.attributes.apply(change);
            stat.attributes = stored.unwrap_or(stat.attributes);
        });
        Ok(inode.stat())
    }

    async fn sync_directory(&self, directory: InodeId) -> Result<()> {
        let path = self.table.lock().path(directory).unwrap_or_default();
        self.values.await_closings(&path, Reach::Tree).await;
        self.values.flush().await
    }

    fn note_error_sent(&self) {
        self.values.replicated.flushes.note_told(&None);
    }

    /// Files that have been closed are published first, since their release is on its way.
    async fn stop_writers(&self) {
        self.values.await_closings(Path::new(""), Reach::Tree).await;
        self.is_stopping.store(true, Ordering::Relaxed);
    }
}
