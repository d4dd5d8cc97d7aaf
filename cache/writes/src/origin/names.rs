//! Making, removing and renaming names.
//!
//! A removal or rename is made at the origin at once, unless it would overtake something there.
//! Then it is made to the mount's names, and queued.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use rustix::io::Errno;
use tierio_io::stash::StashEntry;
use tierio_local::wire::WriteMode;
use tierio_staging::WorkingCopy;
use tierio_types::attributes::Attributes;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::Result;
use tierio_types::xattrs::Xattrs;

use super::OriginFiles;
use super::inode::{Inode, Presence, Unsaved};
use super::moves::Mover;
use super::pending::{PendingAction, PendingChange, UploadOrder, UploadProgress};
use super::saving::Reason;
use super::tree::Tree;
use super::uploader::QueuedChange;
use crate::attempts::{Attempt, Subject};
use crate::inherited_names::MoveUnderWay;
use crate::inodes::InodeId;
use crate::path_locks::{PathGuard, Reach};
use crate::store::{Creation, Name, Shape};

impl OriginFiles {
    async fn lock_new_name(&self, name: Name<'_>) -> Result<(PathGuard<'_>, PathBuf)> {
        let (turn, [path]) = self
            .paths
            .lock_current(Reach::Itself, || Ok([self.tree.lock().path_of(name)?]))
            .await?;
        self.view.link.check_name(&path)?;
        Ok((turn, path))
    }

    /// What the kernel would give a new node in that directory.
    async fn inherit(
        &self,
        parent: InodeId,
        shape: &Shape,
        asked: Creation,
    ) -> Result<(Attributes, Option<Xattrs>)> {
        let parent = self.tree.lock().inodes.get(parent)?;
        let mut access =
            asked.access.within(parent.stat().attributes.access, *shape == Shape::Directory);
        let inherited = match shape {
            Shape::Symlink(_) => None,
            _ => self
                .xattrs_unless_silent(&parent)
                .await
                .map(|it| it.inherited(access.mode, asked.umask)),
        };
        access.mode = inherited.as_ref().map_or(access.mode & !asked.umask, |it| it.1);
        Ok((Attributes::at(Utc::now(), access), inherited.map(|it| it.0)))
    }

    /// Creates a file on the mount only. The origin hears of it when it is saved.
    pub(super) async fn create_file(&self, name: Name<'_>, asked: Creation) -> Result<Arc<Inode>> {
        let (attributes, xattrs) = self.inherit(name.0, &Shape::File, asked).await?;
        let (_turn, path) = self.lock_new_name(name).await?;
        let (inode, mut tree) = (Inode::new(Shape::File, attributes), self.tree.lock());
        if tree.names.get(&path).is_some() {
            return Err(Errno::EXIST.into());
        }
        let order = UploadOrder::AfterHeavy { began: self.applier().area.journal.next_serial() };
        let mut state = inode.state.lock();
        state.xattrs = xattrs.map(Arc::new);
        state.bytes.copy = Some(WorkingCopy::new(self.applier().copies.new_stage()));
        state.bytes.unsaved = Some(Unsaved { since: Instant::now(), from: 0, order });
        drop(state);
        tree.names.insert(path.clone(), &inode);
        tree.written.insert(&inode);
        tree.touch_parent_of(&path);
        self.has_unsaved.notify_one();
        Ok(inode)
    }

    /// Where the origin has these paths, which stays so while the guard is held. It waits for a
    /// removal or rename that is to free one of them.
    pub(super) async fn lock_at_origin<const N: usize>(
        &self,
        paths: [&Path; N],
    ) -> Result<(PathGuard<'_>, [PathBuf; N])> {
        let places = || {
            let places = paths.map(|path| self.tree.lock().queue.path_at_origin(path));
            match places.iter().all(Option::is_some) {
                true => Ok(places.map(Option::unwrap_or_default)),
                false => Err(tierio_types::error::Error::Changed),
            }
        };
        loop {
            match self.applier().at_origin.lock_current(Reach::Itself, places).await {
                Err(tierio_types::error::Error::Changed) => {
                    self.uploader.wait_for(|it| it.upload().is_none()).await?
                }
                locked => return locked,
            }
        }
    }

    pub(super) async fn make_node(
        &self,
        name: Name<'_>,
        shape: Shape,
        asked: Creation,
    ) -> Result<Arc<Inode>> {
        let (attributes, _) = self.inherit(name.0, &shape, asked).await?;
        let (_turn, path) = self.lock_new_name(name).await?;
        let kind = match shape {
            Shape::Symlink(target) => Kind::Symlink(target),
            Shape::Special { format, device } => Kind::Special { format, device },
            Shape::Directory | Shape::File => Kind::Directory,
        };
        if kind == Kind::Directory && !self.view.link.is_file_system() {
            return self.make_bucket_directory(&path, attributes).await;
        }
        let (_at_origin, [place]) = self.lock_at_origin([&path]).await?;
        let made = self.writer.make(&place, &kind, attributes).await;
        let entry = made.inspect_err(|_| self.view.catalog.outdate(&place))?;
        self.view.note_change(&place, Some(entry.clone())).await;
        if kind == Kind::Directory {
            self.view.catalog.note_new_directory(&place);
        }
        let mut tree = self.tree.lock();
        let inode = Inode::of(entry, tree.mounted_at);
        tree.unlink(&path);
        tree.names.insert(path, &inode);
        Ok(inode)
    }

    /// Makes a directory in a bucket. It gets a marker key now only if its mode or owner is
    /// unusual, since that costs a request and most directories soon get a file.
    async fn make_bucket_directory(
        &self,
        path: &Path,
        attributes: Attributes,
    ) -> Result<Arc<Inode>> {
        let directory = {
            let mut tree = self.tree.lock();
            // The origin may still have another directory at `path`, whose rename is queued.
            if let Some(place) = tree.queue.path_at_origin(path) {
                self.view.catalog.note_new_directory(&place);
            }
            tree.unlink(path);
            tree.keep_directory(path, Presence::Made)
        };
        directory.state.lock().attributes = attributes;
        if attributes.access != Entry::directory().attributes(attributes.modified).access {
            self.mark_directory(path, &directory).await?;
        }
        Ok(directory)
    }

    pub(super) async fn mark_directory(&self, path: &Path, directory: &Arc<Inode>) -> Result<()> {
        let mark = PendingAction::Mark { is_only_if_empty: false };
        self.uploader.defer(|_| PendingChange::new(path.into(), mark, directory.clone())).await;
        self.await_if_through(directory).await
    }

    /// Queues marker keys for the empty directories made here, so that they outlast the mount.
    pub async fn mark_empty_directories(&self) {
        let queued: Vec<_> = {
            let tree = &mut *self.tree.lock();
            let kept = tree.kept_directories.all();
            kept.iter().filter_map(|directory| self.queue_mark_if_empty(tree, directory)).collect()
        };
        for change in queued {
            self.uploader.release(change).await;
        }
    }

    fn queue_mark_if_empty(&self, tree: &mut Tree, directory: &Arc<Inode>) -> Option<QueuedChange> {
        let path = directory.paths.first().filter(|path| path.parent().is_some())?;
        let is_made = directory.state.lock().presence == Presence::Made;
        if !is_made || tree.names.children(&path).next().is_some() {
            return None;
        }
        // The origin is about to have it, so `drain` does not queue it again.
        directory.state.lock().presence = Presence::Kept;
        // A queued key may be for the directory's attributes, so this one must not take its place.
        let is_mark = |change: &PendingChange| matches!(change.action, PendingAction::Mark { .. });
        if tree.queue.of_inode(directory).any(|serial| tree.queue.get(serial).is_some_and(is_mark))
        {
            return None;
        }
        let mark = PendingAction::Mark { is_only_if_empty: true };
        Some(self.uploader.enqueue(tree, PendingChange::new(path, mark, directory.clone())))
    }

    pub(super) async fn link_file(&self, id: InodeId, name: Name<'_>) -> Result<Arc<Inode>> {
        let (inode, link) = (self.tree.lock().inodes.get(id)?, &self.view.link);
        if !link.is_file_system() {
            return Err(tierio_types::error::Error::refused(
                Errno::PERM,
                "a bucket has no hard links",
            ));
        }
        // Only the origin can link a file, so the file must be uploaded first.
        self.save(&inode, Reason::Close).await?;
        let paths = || {
            let tree = self.tree.lock();
            Ok([tree.path(id)?, tree.path_of(name)?])
        };
        let (_turn, [from, to]) = self.paths.lock_current(Reach::Itself, paths).await?;
        self.uploader.wait_for(|_| true).await?;
        let (_at_origin, [source, target]) = self.lock_at_origin([&from, &to]).await?;
        let old = link.stat(&source).await?.ok_or(Errno::NOENT)?;
        let new = self.writer.hard_link(&source, &target).await?;
        self.view.note_change(&target, Some(new.clone())).await;
        let is_known = self.tree.lock().is_as_known(&inode, &old);
        if let Some(new) = link.stat(&source).await?.filter(|_| is_known) {
            self.applier().copies.follow_inode(&inode, &source, new).await;
        }
        let mut state = inode.state.lock();
        state.links = new.details.map_or(1, |details| details.links);
        state.attributes.changed = Utc::now();
        drop(state);
        let mut tree = self.tree.lock();
        tree.unlink(&to);
        tree.names.insert(to, &inode);
        tree.note_links(&inode);
        Ok(inode)
    }

    /// Whether a removal or rename of these paths has to be queued. Writing through, that is only
    /// when something has failed. For a file with hard links it waits instead, since a queued
    /// change to one name could not be told from the others after a crash.
    async fn must_queue(&self, paths: &[&Path]) -> Result<bool> {
        let is_linked =
            |path: &&Path| self.tree.lock().names.get(path).is_some_and(|it| it.has_hard_links());
        if paths.iter().any(is_linked) {
            return self.uploader.wait_for(|_| true).await.map(|()| false);
        }
        if self.mode == WriteMode::Through {
            let is_related =
                |own: &Path| paths.iter().any(|it| it.starts_with(own) || own.starts_with(it));
            let _ = self
                .uploader
                .wait_for(|it| it.failure.is_none() && it.paths().any(is_related))
                .await;
        }
        Ok(self.tree.lock().queue.would_hold_up(paths))
    }

    async fn require_empty(&self, directory: &Inode, path: &Path, is_queued: bool) -> Result<()> {
        let has_own = self.tree.lock().names.children(path).any(|(_, child)| child.is_kept_here());
        match has_own || (is_queued && !self.names_in(directory).await?.is_empty()) {
            true => Err(Errno::NOTEMPTY.into()),
            false => Ok(()),
        }
    }

    /// What was written through this name must reach the file's other names too.
    async fn save_if_linked(&self, name: Name<'_>) -> Result<()> {
        let path = self.tree.lock().path_of(name)?;
        let live = self.tree.lock().names.get(&path);
        match live.filter(|inode| inode.shape == Shape::File && inode.has_hard_links()) {
            Some(inode) => self.save(&inode, Reason::Close).await,
            None => Ok(()),
        }
    }

    fn aim(&self, attempt: &Attempt, inode: &Inode) -> Result<()> {
        let key = inode.paths.key(&self.tree.lock().stash);
        let tag = inode.state.lock().remote.tag().map(String::from);
        // The death of its writer gives the name to a new inode, which has the same version.
        let is_other_than = |earlier: &Subject| {
            let Subject::Origin { key: old_key, tag: old_tag } = earlier else { return true };
            let tags = old_tag.as_ref().zip(tag.as_ref());
            let is_same_version =
                tags.is_some_and(|(old, new)| self.view.link.same_version(old, new));
            inode.shape == Shape::File && *old_key != key && !is_same_version
        };
        attempt.aim_at(Subject::Origin { key, tag: tag.clone() }, is_other_than)
    }

    fn announce_move(&self, from: &Path, to: Option<&Path>) -> Option<StashEntry> {
        let tree = self.tree.lock();
        MoveUnderWay::announce(&tree.stash, &tree.names, from, to)
    }

    pub(super) async fn remove_node(&self, name: Name<'_>, attempt: &Attempt) -> Result<()> {
        self.save_if_linked(name).await?;
        let (_turn, [path]) =
            self.paths.lock_current(Reach::Tree, || Ok([self.tree.lock().path_of(name)?])).await?;
        let is_queued = self.must_queue(&[&path]).await?;
        // A queued change spares any other file than it has seen, so that must be the present one.
        let wants_fresh = is_queued || attempt.is_repeated;
        let inode =
            self.resolve(|_| Ok(path.clone()), wants_fresh).await?.ok_or(Errno::NOENT)?.inode;
        if inode.is_directory() {
            self.require_empty(&inode, &path, is_queued).await?;
        }
        self.aim(attempt, &inode)?;
        let _under_way = self.announce_move(&path, None);
        if !inode.is_known_beyond_mount() {
            self.tree.lock().unlink(&path);
        } else if is_queued {
            let removal = |tree: &mut Tree| {
                tree.unlink(&path);
                PendingChange::new(path.clone(), PendingAction::Remove, inode.clone())
            };
            self.uploader.defer(removal).await;
        } else {
            Mover { applier: self.applier(), queued: None }.remove(&path, &inode).await?;
        }
        inode.stash();
        self.applier().copies.put_away(&inode, 0).await;
        Ok(())
    }

    pub(super) async fn rename_node(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        may_replace: bool,
        attempt: &Attempt,
    ) -> Result<()> {
        self.save_if_linked(to).await?;
        let paths = || {
            let tree = self.tree.lock();
            Ok([tree.path_of(from)?, tree.path_of(to)?])
        };
        let (_turn, [old, new], inode, replaced) = loop {
            let (turn, [old, new]) = self.paths.lock_current(Reach::Tree, paths).await?;
            self.view.link.check_name(&new)?;
            let found = self.resolve(|_| Ok(old.clone()), attempt.is_repeated).await?;
            let inode = found.ok_or(Errno::NOENT)?.inode;
            // The kernel has just looked the target up, but only an absent one was asked of the
            // origin.
            let is_there = self.tree.lock().names.get(&new).is_some();
            let replaced =
                if is_there { self.resolve(|_| Ok(new.clone()), true).await? } else { None };
            let replaced = replaced.map(|found| found.inode);
            if replaced.is_some() && !may_replace {
                return Err(Errno::EXIST.into());
            }
            let is_kept = match self.tree.lock().queue.last_upload_of(&inode) {
                Some((_, upload)) => upload.is_promised || self.mode == WriteMode::Through,
                None => inode.is_known_beyond_mount(),
            };
            if is_kept || !replaced.as_ref().is_some_and(|it| it.is_known_beyond_mount()) {
                break (turn, [old, new], inode, replaced);
            }
            // The origin must never be left with neither file, so this one is saved first, as on
            // ext4.
            drop(turn);
            self.save(&inode, Reason::Release).await?;
        };
        let is_bucket_directory = inode.is_directory() && !self.view.link.is_file_system();
        let is_queued = self.must_queue(&[&old, &new]).await? || is_bucket_directory;
        if let Some(replaced) = replaced.as_ref().filter(|it| it.is_directory()) {
            self.require_empty(replaced, &new, is_queued).await?;
        }
        let known = replaced.clone().filter(|it| it.is_known_beyond_mount());
        self.aim(attempt, &inode)?;
        let _under_way = self.announce_move(&old, Some(&new));
        if !inode.is_known_beyond_mount() {
            self.tree.lock().rename(&old, &new);
            inode
                .state
                .lock()
                .bytes
                .unsaved
                .iter_mut()
                .for_each(|it| it.order = UploadOrder::AfterAll);
        } else if is_queued {
            self.uploader.defer(|tree| queue_rename(tree, &old, &new, &inode, known)).await;
            self.await_if_through(&inode).await?;
            let refusal = inode.state.lock().refusal.take();
            if let Some(refusal) = refusal.filter(|_| self.mode == WriteMode::Through) {
                self.tree.lock().rename(&new, &old);
                return Err(refusal);
            }
        } else {
            let mover = Mover { applier: self.applier(), queued: None };
            mover.rename(&old, &new, &inode, known.as_ref(), may_replace).await?;
        }
        inode.stash();
        if let Some(replaced) = replaced {
            replaced.stash();
            self.applier().copies.put_away(&replaced, 0).await;
        }
        Ok(())
    }
}

/// A file that the origin has never seen, and that nothing waits for, is simply uploaded elsewhere.
fn queue_rename(
    tree: &mut Tree,
    from: &Path,
    to: &Path,
    inode: &Arc<Inode>,
    replaces: Option<Arc<Inode>>,
) -> PendingChange {
    tree.rename(from, to);
    let queue = &mut tree.queue;
    let is_new = {
        let state = inode.state.lock();
        state.pending == 1 && !state.remote.expected.may_be_a_file()
    };
    let movable = queue.last_upload_of(inode).filter(|(serial, upload)| {
        let replaces_file = replaces.as_ref().is_none_or(|it| it.shape == Shape::File);
        let is_alone = upload.replaces.is_none() && !queue.is_awaited(*serial, u64::MAX);
        is_new && upload.is_unseen() && is_alone && replaces_file
    });
    match movable.map(|one| one.0).and_then(|serial| queue.remove(serial)) {
        Some(upload) => {
            upload.cancel.cancel();
            PendingChange {
                path: to.into(),
                replaces,
                order: UploadOrder::AfterAll,
                progress: UploadProgress::Held,
                ..upload
            }
        }
        None => PendingChange {
            replaces,
            ..PendingChange::new(
                from.into(),
                PendingAction::Rename { to: to.into() },
                inode.clone(),
            )
        },
    }
}
