//! Removing and renaming at the origin, for a program that waits or from the queue.
//!
//! A queued change was made to what the mount saw then. It leaves alone what others have written
//! since.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;
use tierio_link::{CONFLICT, Copied, Replace};
use tierio_local::report::ConflictCause;
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};

use super::applier::Applier;
use super::inode::Inode;
use super::pending::{Serial, UploadProgress};
use super::recorder::RecordSubject;
use super::tree::Tree;
use crate::path_locks::Reach;
use crate::store::Shape;

pub struct Mover<'a> {
    pub applier: &'a Applier,
    /// The change's serial if it is from the queue. The mount's names then show it already.
    pub queued: Option<Serial>,
}

/// Whether retrying would not help, and would only hold up the changes that wait for this one.
fn is_final(error: &Error) -> bool {
    use Errno as E;
    let lasting = [
        E::NOTEMPTY,
        E::EXIST,
        E::ISDIR,
        E::NOTDIR,
        E::XDEV,
        E::PERM,
        E::ACCESS,
        E::INVAL,
        E::BUSY,
        E::NAMETOOLONG,
    ];
    matches!(error, Error::Refused { errno, .. } if lasting.contains(errno))
}

impl Mover<'_> {
    /// The origin has the change. `change_names` makes it here, unless that was done when it was
    /// queued.
    async fn finish(&self, change_names: impl FnOnce(&mut Tree)) {
        let Some(serial) = self.queued else { return change_names(&mut self.applier.tree.lock()) };
        self.applier.restore_times_around(serial).await;
        self.applier
            .tree
            .lock()
            .queue
            .update(serial, |change| change.progress = UploadProgress::Done);
    }

    /// A queued change that the origin will never take is given up, and its old name shows again.
    async fn unless_final(&self, path: &Path, error: Error) -> Result<()> {
        self.applier.view.catalog.outdate_all();
        if self.queued.is_none() || !is_final(&error) {
            return Err(error);
        }
        tracing::warn!(file = ?self.applier.view.name_of(path), "{error}");
        if let Some(inode) = self
            .queued
            .and_then(|serial| Some(self.applier.tree.lock().queue.get(serial)?.inode.clone()))
        {
            inode.state.lock().refusal = Some(error);
        }
        self.applier.report(path, path, ConflictCause::NotApplied);
        self.finish(|_| ()).await;
        Ok(())
    }

    pub async fn remove(&self, path: &Path, inode: &Arc<Inode>) -> Result<()> {
        let applier = self.applier;
        applier.copies.keep_readable(inode).await;
        let _moving = applier.note_moving();
        let _turn = applier.at_origin.lock(path).await;
        let remote = inode.state.lock().remote.clone();
        let removed = match (inode.shape == Shape::File, self.queued) {
            (false, _) => applier.writer.remove(path, inode.is_directory()).await,
            (true, None) => applier.writer.remove_file(path, remote.entry).await,
            (true, Some(_)) if !remote.expected.may_be_a_file() => Ok(()),
            (true, Some(_)) => applier.writer.remove_expected(path, &remote.expected).await,
        };
        match removed {
            Ok(()) | Err(Error::Refused { errno: Errno::NOENT, .. }) => {}
            Err(error) => return self.unless_final(path, error).await,
        }
        applier.view.note_change(path, None).await;
        self.follow_other_name(inode, path).await;
        self.finish(|tree| {
            tree.unlink(path);
            lose_link(inode);
        })
        .await;
        Ok(())
    }

    /// Losing a name gives a file another version under those that are left.
    async fn follow_other_name(&self, inode: &Inode, lost: &Path) {
        let (link, others) = (&self.applier.view.link, inode.paths.all());
        if !inode.is_directory()
            && (others.iter().any(|other| other != lost) || inode.state.lock().links > 1)
        {
            self.applier.view.catalog.outdate_all();
        }
        let other = others.iter().find_map(|it| {
            self.applier.tree.lock().queue.path_at_origin(it).filter(|it| it != lost)
        });
        if let Some(other) = other.filter(|_| link.is_file_system()) {
            self.applier.copies.follow_if_same(inode, &other).await;
        }
    }

    /// Gives the later changes that a conflict has diverted.
    pub async fn rename(
        &self,
        from: &Path,
        to: &Path,
        inode: &Arc<Inode>,
        replaced: Option<&Arc<Inode>>,
        may_replace: bool,
    ) -> Result<Vec<Serial>> {
        let (applier, link) = (self.applier, &self.applier.view.link);
        if let Some(replaced) = replaced {
            applier.copies.keep_readable(replaced).await;
        }
        let _moving = applier.note_moving();
        if inode.is_directory() && !link.is_file_system() {
            return self.rename_keys(from, to).await.map(|()| Vec::new());
        }
        let _turn = applier.at_origin.lock_all(&[from, to], Reach::Tree).await;
        let there = link.stat(from).await?;
        let was_tried = self.queued.is_some() || applier.tree.lock().unsettled_moves.remove(from);
        let Some(old) = there else {
            // An earlier attempt has done it, unless somebody else has removed the file.
            applier.view.catalog.outdate_all();
            if !was_tried {
                return Err(Errno::NOENT.into());
            } else if inode.shape == Shape::File {
                applier.copies.follow_if_same(inode, to).await;
            }
            applier.view.learn_of_move(&[from, to], inode.is_directory()).await;
            self.finish(|tree| tree.rename(from, to)).await;
            if inode.is_directory() {
                self.follow_files_in(inode).await;
            }
            return Ok(Vec::new());
        };
        let replaceable = self.replaceable(from, to, &old, inode, replaced).await?;
        let aside = replaceable.is_none().then(|| link.aside_path(to, CONFLICT, fastrand::u64(..)));
        let replace =
            if may_replace { replaceable.unwrap_or(Replace::Anything) } else { Replace::Nothing };
        let place = aside.as_deref().unwrap_or(to);
        // A change of name sets the ctime, which may be the only sign of someone else's rewrite.
        let is_known = applier.tree.lock().is_as_known(inode, &old);
        let on_copy = |copy| {
            if is_known {
                inode.expect_copy(copy);
            }
        };
        let new = match applier.writer.rename(from, &old, place, replace, on_copy).await {
            Ok(new) => new,
            Err(error) => return self.unless_final(from, error).await.map(|()| Vec::new()),
        };
        if is_known && !inode.is_directory() {
            applier.copies.follow_inode(inode, place, new.clone()).await;
        }
        applier.view.note_change(from, None).await;
        applier.view.note_change(place, Some(new)).await;
        if let Some(replaced) = replaced {
            self.follow_other_name(replaced, to).await;
        }
        if inode.is_directory() {
            applier.view.catalog.forget_trees(&[from, to]).await;
        }
        self.finish(|tree| {
            tree.rename(from, to);
            replaced.into_iter().for_each(|replaced| lose_link(replaced));
        })
        .await;
        if inode.is_directory() {
            self.follow_files_in(inode).await;
        }
        let diverted = aside.zip(self.queued);
        Ok(diverted.map_or_else(Vec::new, |(aside, serial)| {
            applier.divert(&mut applier.tree.lock(), serial, to, &aside)
        }))
    }

    /// Gives `None` if a queued rename would destroy a file that somebody else has written since.
    async fn replaceable(
        &self,
        from: &Path,
        to: &Path,
        source: &Entry,
        inode: &Inode,
        replaced: Option<&Arc<Inode>>,
    ) -> Result<Option<Replace>> {
        if self.queued.is_none()
            || inode.is_directory()
            || replaced.is_some_and(|it| it.shape != Shape::File)
        {
            return Ok(Some(Replace::Anything));
        }
        let expected =
            replaced.map(|it| it.state.lock().remote.expected.clone()).unwrap_or_default();
        self.applier.writer.replaceable(from, source, to, &expected).await
    }

    /// A file is cached under its path. That is worth a request for those that are open or were
    /// written.
    async fn follow_files_in(&self, directory: &Inode) {
        let files: Vec<_> = {
            let tree = self.applier.tree.lock();
            let under =
                directory.paths.first().map(|path| tree.names.under(&path)).unwrap_or_default();
            let is_in_use =
                |it: &Arc<Inode>| tree.is_recent(it) || it.state.lock().kernel.handles > 0;
            let files =
                under.into_iter().filter(|(_, it)| it.shape == Shape::File && is_in_use(it));
            files
                .filter_map(|(path, inode)| Some((tree.queue.path_at_origin(&path)?, inode)))
                .collect()
        };
        for (place, inode) in files {
            if let Ok(Some(new)) = self.applier.view.link.stat(&place).await
                && self.applier.tree.lock().is_as_known(&inode, &new)
            {
                self.applier.copies.follow_inode(&inode, &place, new).await;
            }
        }
    }

    /// Points inodes at their copies in the bucket, and returns those that have a new version. An
    /// inode from the journal is matched by its tag alone.
    async fn follow_copies(&self, files: &[Copied]) -> Vec<Arc<Inode>> {
        let (mut by_object, mut by_tag) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for inode in self.applier.tree.lock().all_in_use() {
            let remote = inode.state.lock().remote.clone();
            match (remote.entry.as_ref().and_then(Entry::version), remote.tag()) {
                (Some(version), _) => drop(by_object.insert(version.object, inode)),
                (None, Some(tag)) => by_tag.entry(tag.to_owned()).or_default().push(inode),
                (None, None) => {}
            }
        }
        let (copies, mut followed) = (&self.applier.copies, Vec::new());
        for file in files {
            let old = file.old.version();
            for inode in old.and_then(|version| by_tag.remove(&*version.tag)).into_iter().flatten()
            {
                inode.state.lock().remote.expected.tag =
                    file.new.version().map(|new| new.tag.clone());
                followed.push(inode);
            }
            match old.and_then(|version| by_object.remove(&version.object)) {
                Some(inode) => {
                    copies.follow_inode(&inode, &file.to, file.new.clone()).await;
                    followed.push(inode);
                }
                None => copies.follow(&file.old, &file.to, &file.new).await,
            }
        }
        followed
    }

    /// Renames a bucket's directory key by key. It is always queued, so a crash is made good.
    async fn rename_keys(&self, from: &Path, to: &Path) -> Result<()> {
        let applier = self.applier;
        let _turn = applier.at_origin.lock_all(&[from, to], Reach::Tree).await;
        let copied = match applier.writer.copy_tree(from, to).await {
            Ok(copied) => copied,
            Err(error) => return self.unless_final(from, error).await,
        };
        let followed = self.follow_copies(&copied.files).await;
        // The journal is updated before the originals go, or a restart could not tell what the
        // copies were.
        let subjects = {
            let queue = &mut applier.tree.lock().queue;
            self.queued.and_then(|serial| queue.update(serial, |change| change.is_copied = true));
            let serials =
                followed.iter().flat_map(|inode| queue.relying_on(inode)).chain(self.queued);
            serials
                .filter_map(|serial| Some(RecordSubject::of(serial, queue.get(serial)?)))
                .collect::<Vec<_>>()
        };
        applier.recorder.update_all(subjects).await;
        applier.view.catalog.forget_trees(&[from, to]).await;
        let above = copied.files.iter().flat_map(|file| file.to.ancestors().skip(1));
        let directories: HashSet<_> =
            above.filter(|it| it.starts_with(to)).map(Path::to_owned).collect();
        applier.writer.delete_originals(copied).await?;
        applier.view.learn_of_move(&[from, to], true).await;
        // No lookup would tell the remembered names of the directories that were made here.
        for directory in directories {
            applier.view.catalog.note_implied_directory(&directory).await;
        }
        self.finish(|_| ()).await;
        Ok(())
    }
}

fn lose_link(inode: &Inode) {
    let mut state = inode.state.lock();
    state.links = state.links.saturating_sub(1).max(1);
}
