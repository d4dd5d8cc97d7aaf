//! Modes, owners, times and extended attributes. A file that is going to be uploaded takes them
//! along.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use rustix::io::Errno;
use tierio_link::OwnCopy;
use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};
use tierio_types::xattrs::{ACCESS_ACL, CAPABILITIES, Xattrs};

use super::OriginFiles;
use super::inode::{Inode, InodeState, Presence};
use super::pending::PendingAction;
use super::recorder::RecordSubject;
use crate::path_locks::{PathGuard, Reach};
use crate::store::Shape;

/// What an upload into a directory needs of its owner's rights.
const OWNER_MAY_WRITE_AND_SEARCH: u16 = 0o300;
/// How long the origin is waited for: as long as a lookup waits before using remembered names.
const SILENT_AFTER: Duration = Duration::from_secs(3);

impl OriginFiles {
    pub(super) async fn xattrs_of(&self, inode: &Inode) -> Result<Arc<Xattrs>> {
        if !self.view.link.is_file_system() {
            return Err(Errno::NOSYS.into());
        }
        if let Some(known) = &inode.state.lock().xattrs {
            return Ok(known.clone());
        }
        let Some(path) = inode.paths.first() else { return Ok(Arc::default()) };
        let (_at_origin, [place]) = self.lock_at_origin([&path]).await?;
        let loaded = match self.writer.xattrs(&place).await {
            // The upload that is to make it is still on its way.
            Err(Error::Refused { errno: Errno::NOENT, .. }) => return Ok(Arc::default()),
            loaded => loaded?,
        };
        let (mut state, loaded) = (inode.state.lock(), Arc::new(loaded));
        state.remote.xattrs = Some(loaded.clone());
        Ok(state.xattrs.get_or_insert(loaded).clone())
    }

    /// The extended attributes, or `None` in an outage, for calls that must work during one.
    pub(super) async fn xattrs_unless_silent(&self, inode: &Inode) -> Option<Arc<Xattrs>> {
        tokio::time::timeout(SILENT_AFTER, self.xattrs_of(inode)).await.ok()?.ok()
    }

    /// Gets one attribute. The ACL and capabilities have shortcuts, since the kernel asks for them
    /// by itself to check rights and before each write.
    pub(super) async fn xattr_of(&self, inode: &Inode, name: &OsStr) -> Result<Option<Vec<u8>>> {
        let (looked_up, is_loaded, is_written) = {
            let state = inode.state.lock();
            let acl = state.remote.entry.as_ref().and_then(|entry| entry.acl.clone());
            (acl, state.xattrs.is_some(), state.kernel.writers > 0)
        };
        let is_file_system = self.view.link.is_file_system();
        let all = match name.to_str() {
            Some(ACCESS_ACL) if is_file_system && !(is_loaded && inode.is_local()) => {
                if looked_up.is_some() || !self.view.is_private() {
                    return Ok(looked_up.map(|acl| acl.to_vec()));
                }
                self.xattrs_unless_silent(inode).await.unwrap_or_default()
            }
            Some(CAPABILITIES) if is_file_system && is_written && !is_loaded => return Ok(None),
            _ => self.xattrs_of(inode).await?,
        };
        Ok(all.get(name).map(Vec::from))
    }

    /// Makes the change here if an upload is to come, and gives `None`. Otherwise gives the inode's
    /// path, locked, for the change to be made at the origin.
    async fn change_unless_at_origin(
        &self,
        inode: &Arc<Inode>,
        change: impl Fn(&mut InodeState),
    ) -> Result<Option<(PathGuard<'_>, PathBuf)>> {
        loop {
            let locked = self
                .paths
                .lock_current(Reach::Itself, || Ok([inode.paths.first().ok_or(Errno::NOENT)?]))
                .await;
            let subject = {
                let queue = &mut self.tree.lock().queue;
                let last = queue.last_upload_of(inode).map(|(serial, it)| (serial, it.is_unseen()));
                let is_unsaved = inode.state.lock().bytes.unsaved.is_some();
                match (locked, last) {
                    (Ok((turn, [path])), None) if !is_unsaved => return Ok(Some((turn, path))),
                    (Ok(_), Some((_, false))) if !is_unsaved => None,
                    (_, last) => {
                        let mut state = inode.state.lock();
                        change(&mut state);
                        let (attributes, xattrs) = (state.attributes, state.xattrs.clone());
                        drop(state);
                        let Some((serial, true)) = last else { return Ok(None) };
                        queue.update(serial, |change| {
                            if let PendingAction::Upload(upload) = &mut change.action {
                                (upload.attributes, upload.xattrs) = (attributes, xattrs);
                            }
                            RecordSubject::of(serial, change)
                        })
                    }
                }
            };
            match subject {
                Some(subject) => {
                    return Ok(self.uploader.recorder.update(&subject).await.map(|()| None)?);
                }
                None => self.uploader.wait_for(|change| Arc::ptr_eq(&change.inode, inode)).await?,
            }
        }
    }

    /// Waits for uploads into a directory, before a change that may forbid writing there.
    async fn await_uploads_into(&self, inode: &Arc<Inode>) -> Result<()> {
        if !inode.is_directory() || !self.view.link.is_file_system() {
            return Ok(());
        }
        self.uploader
            .wait_for(|it| it.parents.iter().any(|parent| Arc::ptr_eq(parent, inode)))
            .await
    }

    pub(super) async fn change_node(&self, inode: &Arc<Inode>, change: &Change) -> Result<()> {
        let link = &self.view.link;
        let has_acl = inode.state.lock().remote.entry.as_ref().is_some_and(|it| it.acl.is_some());
        if has_acl && change.mode.is_some() {
            self.xattrs_of(inode).await?;
        }
        let shuts = change
            .mode
            .is_some_and(|mode| mode & OWNER_MAY_WRITE_AND_SEARCH != OWNER_MAY_WRITE_AND_SEARCH);
        if shuts {
            self.await_uploads_into(inode).await?;
        }
        self.tree.lock().keep_recent(inode);
        let locked = self.change_unless_at_origin(inode, |state| state.apply(change)).await?;
        let Some((_turn, path)) = locked else { return Ok(()) };
        if link.is_file_system() {
            let changing = async |place: &Path| self.writer.change(place, change).await;
            return self
                .change_at_origin(inode, &path, changing, |state| state.apply(change))
                .await;
        }
        let mut attributes = inode.stat().attributes;
        attributes.apply(change);
        let is_kept = *change != Change { accessed: change.accessed, ..Change::default() };
        if inode.is_directory() {
            inode.state.lock().attributes = attributes;
            self.tree.lock().keep_directory(&path, Presence::Made);
            let has_key = is_kept && !path.as_os_str().is_empty();
            return if has_key { self.mark_directory(&path, inode).await } else { Ok(()) };
        }
        if is_kept {
            self.relabel(inode, &path, attributes).await?;
        }
        inode.state.lock().attributes = attributes;
        Ok(())
    }

    async fn relabel(&self, inode: &Inode, path: &Path, attributes: Attributes) -> Result<()> {
        let applier = self.applier();
        let (_at_origin, [place]) = self.lock_at_origin([path]).await?;
        let attempt = async || {
            let remote = inode.state.lock().remote.clone();
            let Some(old) = remote.entry else { return Ok(None) };
            // The id stays until a copy has been followed, since an earlier one may still be made.
            let id = match remote.own_copy {
                Some(OwnCopy::Labelled(id)) => id,
                _ => fastrand::u64(..),
            };
            inode.expect_copy(OwnCopy::Labelled(id));
            let is_ours = remote.uploaded_at.is_some();
            self.writer.relabel(&place, &old, attributes, is_ours, Some(id)).await.map(Some)
        };
        let outcome = match attempt().await {
            Err(Error::Changed) if applier.copies.follow_own_copy(inode, &place).await => {
                attempt().await
            }
            other => other,
        };
        match outcome {
            Ok(None) => {}
            Ok(Some(new)) => {
                applier.copies.follow_inode(inode, &place, new.clone()).await;
                applier.view.note_change(&place, Some(new)).await;
                inode.state.lock().remote.access = Some(attributes.access);
            }
            // The origin cannot relabel the object, so only this mount remembers the change.
            Err(Error::Refused { errno: Errno::XDEV, .. }) => {
                inode.state.lock().remote.own_copy = None;
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub(super) async fn set_xattr_of(
        &self,
        inode: &Arc<Inode>,
        name: &OsStr,
        value: Option<&[u8]>,
    ) -> Result<()> {
        let loaded = self.xattrs_of(inode).await?;
        if (*loaded).clone().set(name, value, OWNER_MAY_WRITE_AND_SEARCH)
            & OWNER_MAY_WRITE_AND_SEARCH
            != OWNER_MAY_WRITE_AND_SEARCH
        {
            self.await_uploads_into(inode).await?;
        }
        let set = |state: &mut InodeState| {
            let xattrs = Arc::make_mut(state.xattrs.get_or_insert_with(|| loaded.clone()));
            state.attributes.access.mode = xattrs.set(name, value, state.attributes.access.mode);
            state.attributes.changed = Utc::now();
        };
        let Some((_turn, path)) = self.change_unless_at_origin(inode, set).await? else {
            return Ok(());
        };
        let changing = async |place: &Path| self.writer.set_xattr(place, name, value).await;
        self.change_at_origin(inode, &path, changing, set).await
    }

    /// Makes a change at a file system origin. `apply` makes the same change to the inode.
    async fn change_at_origin(
        &self,
        inode: &Inode,
        path: &Path,
        change: impl AsyncFnOnce(&Path) -> Result<Entry>,
        apply: impl FnOnce(&mut InodeState),
    ) -> Result<()> {
        let (_at_origin, [place]) = self.lock_at_origin([path]).await?;
        // The change sets the ctime, which may be the only sign of someone else's rewrite.
        let old =
            if inode.shape == Shape::File { self.view.link.stat(&place).await? } else { None };
        let new = change(&place).await.inspect_err(|_| self.view.catalog.outdate(&place))?;
        if old.is_none_or(|old| old.size == new.size && self.tree.lock().is_as_known(inode, &old)) {
            self.applier().copies.follow_inode(inode, &place, new.clone()).await;
        }
        self.view.note_change(&place, Some(new.clone())).await;
        let mut state = inode.state.lock();
        apply(&mut state);
        state.attributes.access = new.access.unwrap_or(state.attributes.access);
        (state.remote.access, state.remote.xattrs) =
            (Some(state.attributes.access), state.xattrs.clone());
        Ok(())
    }
}
