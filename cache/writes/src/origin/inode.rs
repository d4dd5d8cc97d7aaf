//! A file or directory of a writable origin, which is one object for all its names and openers.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_files::Reader;
use tierio_io::stash::StashEntry;
use tierio_link::{Expected, OwnCopy};
use tierio_staging::WorkingCopy;
use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::{Access, Entry};
use tierio_types::pending_closes::PendingCloses;
use tierio_types::xattrs::{CAPABILITIES, Xattrs};

use super::pending::UploadOrder;
use crate::inodes::InodeId;
use crate::live_names::Paths;
use crate::store::{Caching, Intent, Shape, Stat};

pub struct Inode {
    pub paths: Paths,
    pub shape: Shape,
    /// Held for a change to the bytes, and while they are saved. Taken before a path's lock.
    pub writing: tokio::sync::Mutex<()>,
    pub closes: PendingCloses<()>,
    /// Taken after the tree's lock.
    pub state: Mutex<InodeState>,
}

pub struct InodeState {
    pub size: u64,
    pub attributes: Attributes,
    pub links: u32,
    /// The extended attributes, or `None` while only the origin has them.
    pub xattrs: Option<Arc<Xattrs>>,
    pub remote: AtOrigin,
    pub bytes: FileBytes,
    pub kernel: KernelView,
    /// How many queued changes are to this inode, and (below) to names in it.
    pub pending: usize,
    pub pending_children: usize,
    /// How many queued changes give one of its names to another file.
    pub pending_replacements: usize,
    pub presence: Presence,
    /// The path that it had until somebody else replaced or removed it at the origin.
    pub lost_name: Option<PathBuf>,
    /// Where its last upload was kept because of a conflict, until its writer has been told.
    pub diverted_to: Option<PathBuf>,
    /// Why the origin has not made its queued rename, for a program that waits.
    pub refusal: Option<tierio_types::error::Error>,
    /// The key of its paths, and its entry, once a successor would need them. See `stashed.rs`.
    pub stashed: Option<(u64, StashEntry)>,
}

/// What the origin has of an inode.
#[derive(Clone, Default)]
pub struct AtOrigin {
    pub entry: Option<Entry>,
    /// What an upload may replace.
    pub expected: Expected,
    /// The expected file is an earlier version of this very file, whose other names must follow.
    pub is_same_file: bool,
    /// The copy by which a bucket is renaming or relabelling the file, until it has been followed.
    pub own_copy: Option<OwnCopy>,
    /// The file's device and inode number at the origin, if it has hard links.
    pub linked_as: Option<(u64, u64)>,
    /// What the mount last took from the origin or gave it. An upload changes only what differs
    /// from these, so that it does not undo somebody else's `chmod`.
    pub access: Option<Access>,
    pub xattrs: Option<Arc<Xattrs>>,
    pub uploaded_at: Option<Instant>,
}

/// Where a file's bytes are.
#[derive(Default)]
pub struct FileBytes {
    /// The working copy, from the first write until the origin has it all. It overrules `reader`.
    pub copy: Option<Arc<WorkingCopy>>,
    /// A reader of the origin's version, while the file is open.
    pub reader: Option<Arc<Reader>>,
    pub unsaved: Option<Unsaved>,
    /// Saved changes have yet to reach the origin.
    pub is_queued: bool,
    /// The size when it was last saved, or copied from the origin.
    pub saved_size: u64,
    /// The file was not written in one go, so it may well be opened for more.
    pub is_edited: bool,
    pub replaced: Option<Box<Replaced>>,
}

/// Changes that are not in the queue yet.
#[derive(Clone, Copy)]
pub struct Unsaved {
    pub since: Instant,
    /// No byte before this has changed.
    pub from: u64,
    pub order: UploadOrder,
}

/// What a file was before its writer began it anew, until any of that has been saved.
pub struct Replaced {
    /// The old file's size, or `None` if there was no file.
    pub size: Option<u64>,
    pub attributes: Attributes,
    pub xattrs: Option<Arc<Xattrs>>,
    /// Only a sync or a close saves the new content, and it may be discarded.
    pub is_kept_whole: bool,
    /// The handle that began the file anew, unless that was in an earlier process.
    pub by: Option<u64>,
}

#[derive(Default)]
pub struct KernelView {
    pub id: Option<InodeId>,
    pub handles: usize,
    pub writers: usize,
    /// The handles that use the page cache, and the writers that go past it.
    pub caching_handles: usize,
    pub bypassing_writers: usize,
    pub was_opened: bool,
    pub has_stale_pages: bool,
    /// A thread for which the origin has just been asked about this inode, and for how many more of
    /// its lookups that answer holds.
    pub confirmed_for: Option<(u32, u8)>,
}

/// Why a directory exists on the mount. A bucket has no real directories, so the mount keeps some.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Presence {
    AsAtOrigin,
    /// Names in it were changed here, so it stays when its last key has gone.
    Kept,
    /// The directory was made here, and so should outlast the mount even if it is empty.
    Made,
}

pub fn link_identity(entry: &Entry) -> Option<(u64, u64)> {
    let details =
        entry.details.filter(|it| it.links > 1 && Shape::from(&entry.kind) != Shape::Directory)?;
    Some((details.device, details.inode))
}

impl AsRef<Paths> for Inode {
    fn as_ref(&self) -> &Paths {
        &self.paths
    }
}

impl Inode {
    pub fn new(shape: Shape, attributes: Attributes) -> Arc<Self> {
        let state = InodeState {
            size: 0,
            attributes,
            links: 1,
            xattrs: None,
            remote: AtOrigin::default(),
            bytes: FileBytes::default(),
            kernel: KernelView::default(),
            pending: 0,
            pending_children: 0,
            pending_replacements: 0,
            presence: Presence::AsAtOrigin,
            lost_name: None,
            diverted_to: None,
            refusal: None,
            stashed: None,
        };
        Arc::new(Self {
            paths: Paths::default(),
            shape,
            writing: Default::default(),
            closes: PendingCloses::default(),
            state: state.into(),
        })
    }

    /// An inode for the origin's entry. `otherwise` is its time if the entry has none.
    pub fn of(entry: Entry, otherwise: DateTime<Utc>) -> Arc<Self> {
        let inode = Self::new((&entry.kind).into(), entry.attributes(otherwise));
        inode.state.lock().adopt(entry);
        inode
    }

    pub fn is_directory(&self) -> bool {
        self.shape == Shape::Directory
    }

    pub fn expect_copy(&self, copy: OwnCopy) {
        let mut state = self.state.lock();
        state.remote.own_copy = Some(copy);
        state.stash(&self.shape);
    }

    pub fn has_hard_links(&self) -> bool {
        !self.is_directory() && self.state.lock().links > 1
    }

    pub fn stat(&self) -> Stat {
        let state = self.state.lock();
        let is_gone = self.paths.first().is_none() && (self.is_directory() || state.links <= 1);
        let links = if is_gone { 0 } else { state.links };
        Stat { links, ..Stat::new(self.shape.clone(), state.size, state.attributes, 0) }
    }

    /// Whether the mount knows better than the origin what it is.
    pub fn is_local(&self) -> bool {
        let state = self.state.lock();
        state.bytes.unsaved.is_some()
            || (state.pending > 0 && state.bytes.copy.is_some())
            || state.presence == Presence::Made
    }

    /// Whether it has its name whatever the origin says.
    pub fn is_kept_here(&self) -> bool {
        let state = self.state.lock();
        state.bytes.unsaved.is_some()
            || state.pending + state.pending_children > 0
            || state.presence != Presence::AsAtOrigin
    }

    /// Whether the origin has something under its name, or is going to.
    pub fn is_known_beyond_mount(&self) -> bool {
        let state = self.state.lock();
        self.shape != Shape::File || state.pending > 0 || state.remote.expected.may_be_a_file()
    }
}

impl FileBytes {
    /// Whether there is something to go back to if its writer does not finish.
    pub fn is_protected(&self) -> bool {
        self.replaced.as_ref().is_some_and(|it| it.is_kept_whole || it.size > Some(0))
    }

    pub fn are_at_hand(&self) -> bool {
        self.copy.is_some() || self.reader.is_some()
    }
}

impl AtOrigin {
    /// Records that the origin now has the same bytes as `entry`.
    pub fn follow(&mut self, entry: Entry) {
        self.expected.tag = entry.version().map(|version| version.tag.clone());
        self.linked_as = link_identity(&entry);
        (self.entry, self.is_same_file, self.own_copy) = (Some(entry), true, None);
    }

    pub fn tag(&self) -> Option<&str> {
        self.expected.tag.as_deref()
    }
}

impl InodeState {
    /// Takes over what the origin says of something that has no changes here.
    pub fn adopt(&mut self, entry: Entry) {
        let changed_at = |entry: &Entry| entry.details.map(|details| details.changed);
        let known = self.remote.entry.as_ref();
        // Uploads set a directory's times at the origin, which must not show.
        if self.pending_children == 0 && known.map(changed_at) != Some(changed_at(&entry)) {
            let modified = entry.modified.unwrap_or(self.attributes.modified);
            self.attributes = Attributes::at(modified, self.attributes.access);
            if let Some(details) = entry.details {
                (self.attributes.accessed, self.attributes.changed) =
                    (details.accessed, details.changed);
            }
            self.xattrs = None;
        }
        self.attributes.access = entry.access.unwrap_or(self.attributes.access);
        self.remote.access = Some(self.attributes.access);
        self.links = entry.details.map_or(1, |details| details.links);
        (self.size, self.bytes.saved_size) = (entry.size, entry.size);
        self.remote.follow(entry);
    }

    pub fn apply(&mut self, change: &Change) {
        self.attributes.apply(change);
        if let Some((xattrs, mode)) = self.xattrs.as_mut().zip(change.mode) {
            Arc::make_mut(xattrs).follow_mode(mode);
        }
    }

    /// Handles and mappings stay coherent through the page cache. A write-only handle that is alone
    /// bypasses it to spare a copy, as do all opened meanwhile.
    pub fn choose_caching(&mut self, intent: Intent) -> Caching {
        let kernel = &mut self.kernel;
        let bypasses =
            kernel.bypassing_writers > 0 || (!intent.reads && kernel.caching_handles == 0);
        Caching { bypasses, refills: std::mem::take(&mut kernel.has_stale_pages) || bypasses }
    }

    pub fn add_handle(&mut self, is_writer: bool, Caching { bypasses, .. }: Caching) {
        let kernel = &mut self.kernel;
        kernel.handles += 1;
        kernel.writers += usize::from(is_writer);
        kernel.bypassing_writers += usize::from(bypasses && is_writer);
        kernel.caching_handles += usize::from(!bypasses);
        kernel.was_opened = true;
    }

    /// Undoes [`Self::add_handle`], except that the handle still counts until it is released in full.
    pub fn end_use(&mut self, is_writer: bool, Caching { bypasses, .. }: Caching) {
        let kernel = &mut self.kernel;
        kernel.writers -= usize::from(is_writer);
        kernel.bypassing_writers -= usize::from(bypasses && is_writer);
        kernel.caching_handles -= usize::from(!bypasses);
    }

    pub fn note_replaced(&mut self, handle: u64, is_kept_whole: bool) {
        let by = Some(handle);
        let (size, attributes, xattrs) = (Some(self.size), self.attributes, self.xattrs.clone());
        self.bytes.replaced = Some(Replaced { size, attributes, xattrs, is_kept_whole, by }.into());
    }

    pub fn note_change(&mut self, from: u64, size: u64) {
        let mut is_news = self.bytes.unsaved.is_none();
        let new = || Unsaved { since: Instant::now(), from, order: UploadOrder::Free };
        let unsaved = self.bytes.unsaved.get_or_insert_with(new);
        unsaved.from = unsaved.from.min(from);
        if from < self.bytes.saved_size && unsaved.order == UploadOrder::Free {
            unsaved.order = UploadOrder::AfterAll;
        }
        self.size = size;
        self.attributes.note_modified();
        if let Some(xattrs) = self.xattrs.as_mut().filter(|it| it.get(CAPABILITIES).is_some()) {
            Arc::make_mut(xattrs).set(CAPABILITIES.as_ref(), None, 0);
            is_news = true;
        }
        if is_news { self.stash(&Shape::File) } else { self.stash_time_of_write() }
    }
}
