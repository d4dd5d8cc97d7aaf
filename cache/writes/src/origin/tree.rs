//! All that a writable mount knows of an origin's names, under one lock. No I/O happens here.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use chrono::{DateTime, Utc};
use lru::LruCache;
use rustix::io::Errno;
use tierio_files::View;
use tierio_io::stash::Stash;
use tierio_link::Link;
use tierio_types::entry::Entry;
use tierio_types::error::Result;
use tierio_types::paths::moved;

use super::inode::{Inode, Presence, Replaced, link_identity};
use super::pending::{PendingAction, PendingChange, Serial};
use super::queue::UploadQueue;
use crate::inodes::{InodeId, Inodes, ROOT_INODE, number_at, number_for};
use crate::live_names::LiveNames;
use crate::store::{Found, Name, Shape};

const RECENT_INODES: NonZeroUsize = NonZeroUsize::new(65_536).unwrap();

/// Inodes that are kept alive, by their addresses.
#[derive(Default)]
pub struct InodeSet(HashMap<usize, Arc<Inode>>);

impl InodeSet {
    pub fn insert(&mut self, inode: &Arc<Inode>) {
        self.0.insert(Arc::as_ptr(inode).addr(), inode.clone());
    }

    pub fn remove(&mut self, inode: &Arc<Inode>) {
        self.0.remove(&Arc::as_ptr(inode).addr());
    }

    pub fn all(&self) -> Vec<Arc<Inode>> {
        self.0.values().cloned().collect()
    }
}

pub struct Tree {
    link: Arc<Link>,
    pub stash: Stash,
    pub mounted_at: DateTime<Utc>,
    pub inodes: Inodes<Inode>,
    pub names: LiveNames<Inode>,
    pub queue: UploadQueue,
    /// The inodes that have a working copy.
    pub written: InodeSet,
    /// A bucket's directories that only this mount knows of, or keeps.
    pub kept_directories: InodeSet,
    /// The sources of an earlier process's renames, of which it is not known whether they were made.
    pub unsettled_moves: HashSet<PathBuf>,
    /// Inodes changed lately, kept alive so that they show their own times and not the origin's.
    recent: LruCache<usize, Arc<Inode>>,
    /// The inodes with hard links, by their device and number at the origin.
    linked: HashMap<(u64, u64), Weak<Inode>>,
}

impl Tree {
    pub fn new(view: &View, stash: Stash) -> Self {
        let (link, mounted_at) = (view.link.clone(), view.opened_at);
        let (root, mut names) = (Inode::of(view.root.clone(), mounted_at), LiveNames::default());
        root.state.lock().kernel.id = Some(ROOT_INODE);
        names.insert(PathBuf::new(), &root);
        let (queue, written, kept_directories, unsettled_moves, linked) = Default::default();
        let (inodes, recent) = (Inodes::new(root, stash.clone()), LruCache::new(RECENT_INODES));
        Self {
            link,
            stash,
            mounted_at,
            inodes,
            names,
            queue,
            written,
            kept_directories,
            unsettled_moves,
            recent,
            linked,
        }
    }

    pub fn path(&self, id: InodeId) -> Result<PathBuf> {
        Ok(self.inodes.get(id)?.paths.first().ok_or(Errno::NOENT)?)
    }

    pub fn path_of(&self, (parent, name): Name<'_>) -> Result<PathBuf> {
        Ok(self.path(parent)?.join(name))
    }

    pub fn path_at_origin(&self, inode: &Inode) -> Option<PathBuf> {
        self.queue.path_at_origin(&inode.paths.first()?)
    }

    /// Counts a lookup by the kernel.
    pub fn found(&mut self, inode: &Arc<Inode>) -> Found {
        let key = inode.begin_stashing(&self.stash);
        let mut state = inode.state.lock();
        let wanted = state.kernel.id.unwrap_or_else(|| match state.remote.linked_as {
            Some((_, number)) => number_for(&number.to_le_bytes()),
            None => number_at(&inode.paths.first().unwrap_or_default()),
        });
        let id = *state.kernel.id.insert(self.inodes.remember(wanted, inode, key));
        drop(state);
        (id, inode.stat())
    }

    pub fn keep_recent(&mut self, inode: &Arc<Inode>) {
        self.recent.put(Arc::as_ptr(inode).addr(), inode.clone());
    }

    pub fn is_recent(&self, inode: &Arc<Inode>) -> bool {
        self.recent.contains(&Arc::as_ptr(inode).addr())
    }

    /// Whether `entry` is the inode as the mount knows it.
    pub fn is_as_known(&self, inode: &Inode, entry: &Entry) -> bool {
        let is_known = |new: &str| {
            inode.state.lock().remote.tag().is_some_and(|old| self.link.same_version(old, new))
        };
        inode.shape == (&entry.kind).into() && entry.version().is_none_or(|new| is_known(&new.tag))
    }

    /// Makes `path` what the origin has said, unless the mount knows better. A file that somebody
    /// else has changed there becomes a new inode, as one that was replaced does on a disk.
    pub fn adopt(&mut self, path: &Path, entry: Option<Entry>) -> Option<Arc<Inode>> {
        if let Some(inode) = self.names.get(path) {
            let is_as_known = entry.as_ref().is_some_and(|entry| self.is_as_known(&inode, entry));
            if let Some(entry) = entry.clone().filter(|_| is_as_known && !inode.is_local()) {
                self.refresh(&inode, entry);
            }
            if is_as_known || self.names.under(path).iter().any(|one| one.1.is_kept_here()) {
                return Some(inode);
            }
            for (path, lost) in self.names.under(path) {
                lost.state.lock().lost_name = Some(path);
                lost.stash();
            }
            self.names.remove(path);
        }
        let entry = entry?;
        let other_name = link_identity(&entry).and_then(|it| self.linked_as(it));
        let other_name = other_name.filter(|it| it.is_local() || self.is_as_known(it, &entry));
        let inode = other_name.unwrap_or_else(|| Inode::of(entry, self.mounted_at));
        inode.state.lock().lost_name = None;
        self.names.insert(path.into(), &inode);
        self.note_links(&inode);
        Some(inode)
    }

    fn refresh(&mut self, inode: &Arc<Inode>, entry: Entry) {
        let mut state = inode.state.lock();
        let Some(known) = &state.remote.entry else { return state.adopt(entry) };
        if state.pending + state.pending_replacements > 0
            || (entry.version().is_some() && state.kernel.handles > 0)
        {
            return;
        }
        // The same version under another tag is one whose cached bytes have expired.
        state.kernel.has_stale_pages |=
            known.version().map(|it| &it.tag) != entry.version().map(|it| &it.tag);
        state.adopt(entry);
    }

    pub fn linked_as(&self, identity: (u64, u64)) -> Option<Arc<Inode>> {
        // The origin may have given the number to another file since.
        self.linked
            .get(&identity)?
            .upgrade()
            .filter(|it| it.state.lock().remote.linked_as == Some(identity))
    }

    /// Registers an inode with hard links, so that its other names lead to it.
    pub fn note_links(&mut self, inode: &Arc<Inode>) {
        if let Some(identity) = inode.state.lock().remote.linked_as {
            if self.linked.len() == self.linked.capacity() {
                self.linked.retain(|_, inode| inode.strong_count() > 0);
            }
            self.linked.insert(identity, Arc::downgrade(inode));
        }
    }

    /// A name has come or gone at `path`.
    pub fn touch_parent_of(&mut self, path: &Path) {
        if let Some(parent) = path.parent().and_then(|parent| self.names.get(parent)) {
            parent.state.lock().attributes.note_modified();
            parent.stash();
            self.keep_recent(&parent);
        }
        if !self.link.is_file_system() {
            path.ancestors()
                .skip(1)
                .for_each(|level| drop(self.keep_directory(level, Presence::Kept)));
        }
    }

    pub fn keep_directory(&mut self, path: &Path, presence: Presence) -> Arc<Inode> {
        let directory = self.names.get(path).filter(|it| it.is_directory()).unwrap_or_else(|| {
            let directory =
                Inode::new(Shape::Directory, Entry::directory().attributes(self.mounted_at));
            self.names.insert(path.into(), &directory);
            directory
        });
        let mut state = directory.state.lock();
        if state.presence < presence {
            state.presence = presence;
            state.stash(&directory.shape);
            self.kept_directories.insert(&directory);
        }
        drop(state);
        directory
    }

    /// Takes the name `path` from whichever inode has it.
    pub fn unlink(&mut self, path: &Path) {
        if let Some(inode) = self.names.get(path) {
            self.kept_directories.remove(&inode);
            self.names.remove(path);
            let mut state = inode.state.lock();
            state.attributes.changed = Utc::now();
            if inode.paths.first().is_none() {
                self.recent.pop(&Arc::as_ptr(&inode).addr());
                // Names that the mount does not know may lead to it, but no upload can.
                state.lost_name = (state.links > 1 && !inode.is_directory()).then(|| path.into());
            }
        }
        self.touch_parent_of(path);
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.unlink(to);
        self.names.rename(from, to);
        self.touch_parent_of(from);
        if let Some(inode) = self.names.get(to) {
            inode.state.lock().attributes.changed = Utc::now();
            self.keep_recent(&inode);
        }
    }

    /// All that has a name, and all that is waiting in the queue.
    pub fn all_in_use(&self) -> Vec<Arc<Inode>> {
        let queued = self.queue.iter().flat_map(|(_, it)| it.replaces.iter().chain([&it.inode]));
        let named = self.names.under(Path::new("")).into_iter().map(|(_, inode)| inode);
        named.chain(queued.chain(self.inodes.iter()).cloned()).collect()
    }

    /// Gives the inode's names to what it was before its writer began it anew, and leaves it with
    /// none. Returns whether it is empty, or `None` if there is nothing to go back to.
    pub fn restore_replaced(&mut self, inode: &Arc<Inode>) -> Option<bool> {
        let last_copy = self.queue.last_upload_of(inode).and_then(|(_, it)| it.copy().cloned());
        let mut state = inode.state.lock();
        let Replaced { size, attributes, xattrs, .. } = *state.bytes.replaced.take()?;
        let (old, is_empty) = (Inode::new(Shape::File, attributes), state.size == 0);
        {
            let mut own = old.state.lock();
            (own.size, own.bytes.saved_size) = (size.unwrap_or(0), size.unwrap_or(0));
            (own.remote, own.links, own.xattrs) = (state.remote.clone(), state.links, xattrs);
            (own.bytes.is_queued, own.bytes.copy) = (last_copy.is_some(), last_copy);
        }
        drop(state);
        for path in inode.paths.all() {
            if size.is_some() { self.names.insert(path, &old) } else { self.unlink(&path) }
        }
        for serial in self.queue.of_inode(inode).collect::<Vec<_>>() {
            self.queue.update(serial, |change| change.inode = old.clone());
        }
        old.begin_stashing(&self.stash);
        self.written.insert(&old);
        self.keep_recent(&old);
        self.note_links(&old);
        Some(is_empty)
    }

    pub fn enqueue(&mut self, serial: Serial, mut change: PendingChange) {
        change.parents = change.paths().filter_map(|path| self.names.get(path.parent()?)).collect();
        change.parents.iter().for_each(|parent| self.keep_recent(parent));
        change.after = self.queue.of_inode(&change.inode).next_back();
        self.queue.insert(serial, change);
    }

    /// The change `serial` has been made at `aside`, since `path` holds somebody else's file. All
    /// that was to follow it there goes to `aside` too, so that one conflict makes one copy. Gives
    /// those.
    pub fn divert(&mut self, serial: Serial, path: &Path, aside: &Path) -> Vec<Serial> {
        let (mut path, mut aside, mut diverted) = (path.to_owned(), aside.to_owned(), Vec::new());
        for later in self.queue.after(serial).map(|one| one.0).collect::<Vec<_>>() {
            let has_left = self.queue.update(later, |change| {
                let (is_at, is_to) = (change.path == path, change.target() == Some(&path));
                diverted.extend((is_at || is_to).then_some(later));
                match &mut change.action {
                    _ if is_at => change.path = aside.clone(),
                    PendingAction::Rename { to } if is_to => *to = aside.clone(),
                    PendingAction::Rename { to } => {
                        for own in [&mut path, &mut aside] {
                            *own = moved(own, &change.path, to).unwrap_or(own.clone());
                        }
                    }
                    _ => {}
                }
                is_at && change.upload().is_none()
            });
            if has_left == Some(true) {
                return diverted;
            }
        }
        if let Some(inode) = self.names.get(&path) {
            inode.paths.all().iter().for_each(|name| self.names.remove(name));
            self.names.insert(aside, &inode);
        }
        diverted
    }
}
