//! Making, removing and renaming names.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use fuser::{Errno, INodeNo};
use tierio_cache::{Access, PathGuard, Reach, SET_GROUP_ID, Shape};

use super::Shared;
use super::locks::Locks;
use super::lookup::Found;
use super::tree::Tree;
use crate::callers::Caller;

pub type Name<'a> = (INodeNo, &'a OsStr);

impl Tree {
    /// A directory with the set-group-ID bit hands down its group, and to directories the bit.
    pub fn inherit(&self, parent: INodeNo, access: Access, shape: &Shape) -> Result<Access, Errno> {
        let parent = self.inode(parent)?.stat.attributes.access;
        let mode = access.mode | if *shape == Shape::Directory { SET_GROUP_ID } else { 0 };
        Ok(if parent.mode & SET_GROUP_ID == 0 {
            access
        } else {
            Access { mode, gid: parent.gid, ..access }
        })
    }
}

impl Shared {
    /// A rename above may change the paths until they are locked.
    async fn lock_paths<const N: usize>(
        &self,
        reach: Reach,
        paths: impl Fn(&Tree) -> Result<[PathBuf; N], Errno>,
    ) -> Result<(PathGuard<'_>, [PathBuf; N]), Errno> {
        loop {
            let wanted = paths(&self.tree.lock())?;
            let guard = self.paths.lock_all(&wanted.each_ref().map(PathBuf::as_path), reach).await;
            if paths(&self.tree.lock())? == wanted {
                return Ok((guard, wanted));
            }
        }
    }

    pub async fn lock_inode(&self, number: INodeNo) -> Result<(PathGuard<'_>, PathBuf), Errno> {
        let (guard, [path]) =
            self.lock_paths(Reach::Itself, |tree| Ok([tree.path(number)?])).await?;
        Ok((guard, path))
    }

    async fn lock_name(&self, (parent, name): Name<'_>) -> Result<(PathGuard<'_>, PathBuf), Errno> {
        let paths = |tree: &Tree| Ok([tree.path(parent)?.join(name)]);
        let (guard, [path]) = self.lock_paths(Reach::Itself, paths).await?;
        Ok((guard, path))
    }

    pub async fn lock_new_name(
        &self,
        parent: INodeNo,
        name: &OsStr,
    ) -> Result<(PathGuard<'_>, PathBuf), Errno> {
        let (guard, path) = self.lock_name((parent, name)).await?;
        self.check_name(&path)?;
        Ok((guard, path))
    }

    fn check_name(&self, path: &Path) -> Result<(), Errno> {
        self.store.check_name(path).map_err(|error| self.failed(path, &error))
    }

    pub async fn make(
        &self,
        caller: Caller,
        (parent, name): Name<'_>,
        shape: Shape,
        access: Access,
    ) -> Result<Found, Errno> {
        if shape == Shape::File {
            let created = self.create_handle(caller, parent, name, access).await?;
            let ((number, _), handle) = created.ok_or(Errno::EEXIST)?;
            let published =
                self.finish(&handle).await.map(|()| handle.file.status.lock().stat.clone());
            self.detach(&handle);
            return published
                .map(|stat| (number, stat))
                .inspect_err(|_| self.tree.lock().forget(number, 1));
        }
        let (_turn, path) = self.lock_new_name(parent, name).await?;
        let access = self.tree.lock().inherit(parent, access, &shape)?;
        let stat = self
            .store
            .make(&path, shape, access)
            .await
            .map_err(|error| self.failed(&path, &error))?;
        self.tree.lock().remember(parent, name, stat)
    }

    pub async fn link(
        &self,
        caller: Caller,
        number: INodeNo,
        (parent, name): Name<'_>,
    ) -> Result<Found, Errno> {
        if self.tree.lock().inode(number)?.is(|status| status.is_draft() && status.is_dirty) {
            self.publish_by_name(caller, number).await?;
        }
        let paths = |tree: &Tree| Ok([tree.path(number)?, tree.path(parent)?.join(name)]);
        let (_turn, [from, to]) = self.lock_paths(Reach::Itself, paths).await?;
        self.check_name(&to)?;
        let stat = self.store.link(&from, &to).await.map_err(|error| self.failed(&to, &error))?;
        let mut tree = self.tree.lock();
        tree.inode_mut(number)?.update_links(stat.links);
        if let Some(identity) = stat.identity.filter(|_| stat.links == 2) {
            tree.link_numbers.keep(identity, number);
        }
        tree.remember(parent, name, stat)
    }

    /// Only the store can link a file, so it must have it. KV cannot, and must not get half of it.
    async fn publish_by_name(&self, caller: Caller, number: INodeNo) -> Result<(), Errno> {
        if !self.store.has_links() {
            return Ok(());
        }
        let handle = self.open_handle(caller, number, super::open::Wish::Write).await?;
        let published = self.publish(&handle, false).await;
        self.detach(&handle);
        published
    }

    pub async fn remove(&self, (parent, name): Name<'_>, is_directory: bool) -> Result<(), Errno> {
        let (_turn, path) = self.lock_name((parent, name)).await?;
        let failed = |error| self.failed(&path, &error);
        if is_directory && self.tree.lock().has_drafts_in((parent, name)) {
            return Err(Errno::ENOTEMPTY);
        }
        if self.is_in_store((parent, name), &path).await? {
            self.store.remove(&path, is_directory).await.map_err(failed)?;
        }
        Locks::forget_name(&self.store.name_of(&path));
        let mut tree = self.tree.lock();
        tree.child(parent, name).into_iter().for_each(|node| tree.unlink(node));
        tree.touch(parent);
        Ok(())
    }

    /// Anything is, but for a file that has yet to be published.
    async fn is_in_store(&self, (parent, name): Name<'_>, path: &Path) -> Result<bool, Errno> {
        if !self.tree.lock().has_dirty_draft(parent, name) {
            return Ok(true);
        }
        Ok(self.store.stat(path).await.map_err(|error| self.failed(path, &error))?.is_some())
    }

    pub async fn rename(
        &self,
        from: Name<'_>,
        to: Name<'_>,
        may_replace: bool,
    ) -> Result<(), Errno> {
        let paths =
            |tree: &Tree| Ok([tree.path(from.0)?.join(from.1), tree.path(to.0)?.join(to.1)]);
        let (_turn, [old, new]) = self.lock_paths(Reach::Tree, paths).await?;
        let _replacing = self.rename_targets.lock(&new).await;
        self.check_name(&new)?;
        if self.tree.lock().has_drafts_in(to) {
            return Err(Errno::ENOTEMPTY);
        }
        let failed = |error| self.failed(&new, &error);
        let mut replaced = None;
        if self.is_in_store(from, &old).await? {
            self.store.rename(&old, &new, may_replace).await.map_err(failed)?;
        } else {
            // A file that has the name stays until the draft is published.
            let stat = self.store.stat_afresh(&new).await.map_err(failed)?;
            if stat.is_some() && !may_replace {
                return Err(Errno::EEXIST);
            }
            if stat.as_ref().is_some_and(|stat| stat.shape != Shape::File) {
                self.store.remove(&new, false).await.map_err(failed)?;
            }
            replaced = Some(stat.filter(|stat| stat.shape == Shape::File));
        }
        let mut tree = self.tree.lock();
        [from.0, to.0].into_iter().for_each(|directory| tree.touch(directory));
        let mut locks = None;
        if let Some(node) = tree.child(from.0, from.1) {
            let parent = tree.inode(to.0)?.node;
            tree.rename(node, parent, to.1);
            replaced.into_iter().for_each(|base| tree.node_mut(node).base = base);
            locks = tree.node(node).locks.upgrade();
        }
        Locks::rename(&self.store.name_of(&old), self.store.name_of(&new), locks);
        Ok(())
    }
}
