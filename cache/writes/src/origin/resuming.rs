//! Takes up the inodes and open files that an earlier process served.
//!
//! The journal has been replayed by then, so the tree has an inode for each promised change. The
//! stash's inodes are laid over those. They add what the journal lacks: the kernel's numbers, and
//! changes that were not saved or not promised.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tierio_io::stash::{StashEntry, Stashed};
use tierio_link::OwnCopy;
use tierio_staging::{InheritedBytes, WorkingCopy};
use tierio_types::error::{Error, Result};

use super::OriginFiles;
use super::file::{OriginFile, StashedFile};
use super::inode::{Inode, Presence, Unsaved};
use super::pending::UploadOrder;
use super::saving::Reason;
use super::stashed::{IS_CHANGING, StashedOriginInode};
use super::unanswered::{ANSWER_WITHIN, QueuedRename};
use crate::inherited_names::{InheritedNames, MoveUnderWay};
use crate::store::{OpenFiles, Shape};

/// Says that the file with this key is being changed at the origin, which gives it another version.
#[derive(Serialize, Deserialize)]
pub struct ChangeUnderWay(pub u64);

impl Stashed for ChangeUnderWay {
    const KIND: [u8; 8] = *b"or-chang";
}

pub struct OriginResumption<'a> {
    files: &'a Arc<OriginFiles>,
    bytes: &'a InheritedBytes,
    names: InheritedNames,
    /// The inodes from the journal that have no name, and have not been matched yet.
    nameless: Vec<Arc<Inode>>,
    /// The inodes whose saved changes are in no queue.
    unqueued: Vec<Arc<Inode>>,
}

impl<'a> OriginResumption<'a> {
    pub async fn run(
        files: &'a Arc<OriginFiles>,
        bytes: &'a InheritedBytes,
        open_files: &HashSet<u64>,
    ) -> OpenFiles {
        let stash = files.tree.lock().stash.clone();
        let mut nameless = files.tree.lock().all_in_use();
        nameless.retain(|inode| inode.paths.first().is_none());
        let names = InheritedNames::take(&stash);
        let mut this = Self { files, bytes, names, nameless, unqueued: Vec::new() };
        let (moves, changes) = (stash.take::<MoveUnderWay>(), stash.take::<ChangeUnderWay>());
        let stashed = stash.take::<StashedOriginInode>();
        for (_, under_way) in &moves {
            let find = |key| stashed.iter().map(|(_, inode)| inode).find(|it| it.key == key);
            let subject = find(under_way.subject);
            if let Some((to, subject)) = under_way.to.as_ref().zip(subject) {
                this.finish_rename(subject, under_way.from.as_ref(), to.as_ref()).await;
            }
            let is_only_on_mount = subject.is_some_and(StashedOriginInode::is_only_on_mount);
            let has_happened = this.is_gone(under_way.from.as_ref(), is_only_on_mount).await;
            this.names.settle(under_way, has_happened == Some(true));
            if has_happened == Some(true) {
                let is_directory = subject.is_some_and(|it| it.shape == Shape::Directory);
                this.learn_of(under_way, is_directory).await;
            }
            if has_happened == Some(false)
                && let Some((to, subject)) = under_way.to.as_ref().zip(subject)
                && let Some(replaced) = under_way.replaced.and_then(find)
                && this.is_copied_over(subject, to.as_ref(), replaced).await
            {
                this.names.take_away(replaced.key, to.as_ref());
            }
            if has_happened.is_none() {
                files.tree.lock().unsettled_moves.insert(under_way.from.clone().into());
            }
        }

        let mut handles = stash.take::<StashedFile>();
        handles.retain(|(entry, _)| open_files.contains(&entry.id()));
        let mut has_writer = HashMap::new();
        handles.iter().for_each(|(_, it)| *has_writer.entry(it.key).or_default() |= it.is_writer);
        let mut inodes = HashMap::new();
        for (entry, inode) in stashed {
            let (key, path) = (inode.key, this.names.paths(inode.key).first().cloned());
            match this.restore(entry, inode, has_writer.get(&key).copied()).await {
                Ok(inode) => drop(inodes.insert(key, inode)),
                Err(error) => tracing::error!(
                    file = ?files.view.name_of(&path.unwrap_or_default()),
                    "what was not saved is lost, and its descriptors fail: {error}"
                ),
            }
        }
        files.tree.lock().inodes.resume(|id, key| {
            inodes.get(&key).inspect(|inode| inode.state.lock().kernel.id = Some(id)).cloned()
        });
        let resumed = handles.into_iter().filter_map(|(entry, file)| {
            let (id, inode) = (entry.id(), inodes.get(&file.key)?.clone());
            Some((id, OriginFile::resume(files.clone(), inode, entry, &file) as _))
        });
        let resumed = resumed.collect();

        let copies = &files.applier().copies;
        let moved = moves.iter().flat_map(|(_, it)| it.replaced.into_iter().chain([it.subject]));
        for key in moved.chain(changes.iter().map(|(_, change)| change.0)) {
            if let Some(inode) = inodes.get(&key) {
                let _ = tokio::time::timeout(ANSWER_WITHIN, copies.follow_tree(inode)).await;
            }
        }
        // The queue may not go on for a while.
        if let Some(rename) = QueuedRename::oldest(copies) {
            let _ = tokio::time::timeout(ANSWER_WITHIN, rename.complete_if_copied()).await;
        }
        for inode in &this.unqueued {
            if let Err(error) = files.save(inode, Reason::Release).await {
                let file = files.view.name_of(&inode.paths.first().unwrap_or_default());
                tracing::warn!(?file, "the journal cannot take it: {error}");
            }
        }
        resumed
    }

    /// Deletes the original of a file that a bucket has copied. The last process's request may
    /// still be on its way, and would otherwise change the outcome after it has been settled.
    async fn finish_rename(&self, subject: &StashedOriginInode, from: &Path, to: &Path) {
        if let Some((tag, copy @ OwnCopy::Tagged(_))) = subject.tag().zip(subject.own_copy())
            && !self.has_queued_changes(from)
            && !self.has_queued_changes(to)
        {
            let finishing = self.files.writer.finish_rename(from, tag, to, copy);
            let _ = tokio::time::timeout(ANSWER_WITHIN, finishing).await;
        }
    }

    /// Brings the remembered names up to date with a move that the last process has made at the origin.
    async fn learn_of(&self, made: &MoveUnderWay, is_directory: bool) {
        let paths: Vec<&Path> = made.to.iter().chain([&made.from]).map(AsRef::as_ref).collect();
        if !paths.iter().any(|path| self.has_queued_changes(path)) {
            let learning = self.files.view.learn_of_move(&paths, is_directory);
            let _ = tokio::time::timeout(ANSWER_WITHIN, learning).await;
        }
    }

    fn has_queued_changes(&self, path: &Path) -> bool {
        self.files.tree.lock().queue.has_changes_at(path)
    }

    /// Whether neither the journal nor the origin has anything at `path`, if the origin answers.
    async fn is_gone(&self, path: &Path, is_only_on_mount: bool) -> Option<bool> {
        let place = {
            let tree = self.files.tree.lock();
            if tree.names.get(path).is_some() {
                return Some(false);
            }
            tree.queue.path_at_origin(path).filter(|_| !is_only_on_mount)
        };
        let Some(place) = place else { return Some(true) };
        let answer = tokio::time::timeout(ANSWER_WITHIN, self.files.view.link.stat(&place)).await;
        Some(answer.ok()?.ok()?.is_none())
    }

    /// Whether a bucket has got half way through a rename, so that `replaced` has lost its name to
    /// a copy. It would otherwise take the copy for another machine's file, and be kept beside it.
    async fn is_copied_over(
        &self,
        subject: &StashedOriginInode,
        to: &Path,
        replaced: &StashedOriginInode,
    ) -> bool {
        let link = &self.files.view.link;
        if link.is_file_system() || self.has_queued_changes(to) {
            return false;
        }
        let asking = async {
            let there = link.stat(to).await.ok()??;
            let is_intact = Some(&*there.version()?.tag) == replaced.tag();
            Some(!is_intact && Some(there.size) == subject.size_at_origin())
        };
        tokio::time::timeout(ANSWER_WITHIN, asking).await == Ok(Some(true))
    }

    /// The journal's inode for the same file, if it has one.
    fn replayed(&mut self, stashed: &StashedOriginInode) -> Option<Arc<Inode>> {
        let paths = self.names.paths(stashed.key);
        if !paths.is_empty() {
            let tree = self.files.tree.lock();
            let mut named = paths.iter().filter_map(|path| tree.names.get(path));
            return named.find(|it| it.shape == stashed.shape && it.state.lock().stashed.is_none());
        }
        let is_it = |inode: &mut Arc<Inode>| {
            let state = inode.state.lock();
            let copy = state.bytes.copy.as_ref().map(|copy| copy.id);
            match copy.is_some() {
                true => copy == stashed.copy,
                false => stashed.tag().is_some() && state.remote.tag() == stashed.tag(),
            }
        };
        let matches: Vec<_> = self.nameless.extract_if(.., is_it).collect();
        matches.into_iter().find(|inode| inode.state.lock().stashed.is_none())
    }

    /// `has_writer` is `None` for a file that is not open.
    async fn restore(
        &mut self,
        entry: StashEntry,
        stashed: StashedOriginInode,
        has_writer: Option<bool>,
    ) -> Result<Arc<Inode>> {
        let (files, is_nameless) = (self.files, self.names.paths(stashed.key).is_empty());
        let new = || Inode::new(stashed.shape.clone(), stashed.attributes.into());
        let inode = self.replayed(&stashed).unwrap_or_else(new);
        let journaled = stashed.copy.and_then(|id| {
            files.tree.lock().queue.of_copy(id).next().and_then(|(_, it)| it.copy().cloned())
        });
        let is_unqueued = stashed.is_queued && journaled.is_none();
        let is_unsaved = stashed.is_unsaved || is_unqueued || entry.word(IS_CHANGING) != 0;
        let is_open = has_writer.is_some();
        let is_needed = if is_nameless { is_open } else { is_unsaved };
        // A copy that only repeats the origin's file spares a writer a download, unless it has just
        // gone to the cache.
        let is_wanted = (is_needed || has_writer == Some(true)) && journaled.is_none();
        let copy = match stashed.copy.filter(|_| is_wanted) {
            Some(id) => match self.bytes.resume(id, files.applier().copies.new_stage()).await {
                Err(error) if is_needed => return Err(error),
                stage => stage.ok().map(WorkingCopy::new),
            },
            None => journaled.or(inode.state.lock().bytes.copy.clone()),
        };
        let size = match &copy {
            Some(copy) => Some(copy.stage.read().await.size()),
            None => None,
        };
        if is_unqueued && !stashed.is_unsaved {
            self.unqueued.push(inode.clone());
        }

        let mut tree = files.tree.lock();
        self.names.restore(stashed.key, &inode, &mut tree.names);
        let (presence, has_access) = (stashed.presence, stashed.has_access);
        let place =
            stashed.read_from.clone().map(PathBuf::from).or_else(|| tree.path_at_origin(&inode));
        let is_queued = tree.queue.last_upload_of(&inode).is_some();
        let mut state = inode.state.lock();
        stashed.restore(entry, &mut state);
        if is_open && copy.is_none() {
            let (place, entry) = place.zip(state.remote.entry.as_ref()).ok_or(Error::Changed)?;
            let reader = files.view.reader(&place, entry)?;
            if has_access {
                reader.assume_access();
            }
            state.bytes.reader = Some(reader.into());
        }
        let unsaved = Unsaved { since: Instant::now(), from: 0, order: UploadOrder::AfterAll };
        state.bytes.unsaved = Some(unsaved).filter(|_| is_unsaved && copy.is_some());
        (state.size, state.bytes.is_queued) = (size.unwrap_or(state.size), is_queued);
        if copy.is_some() {
            tree.written.insert(&inode);
        }
        state.bytes.copy = copy;
        if presence != Presence::AsAtOrigin && !is_nameless {
            state.presence = presence;
            tree.kept_directories.insert(&inode);
        }
        state.stash(&inode.shape);
        state.stash_changing(false);
        drop(state);
        tree.note_links(&inode);
        Ok(inode)
    }
}
