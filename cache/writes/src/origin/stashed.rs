//! An inode as the stash has it.
//!
//! [`InodeState::stash`] is called after each change that a program has been or will be told of, and
//! before anything that the old entry names is given up. The entry may lag in between, because the
//! request is then sent again. The queue is not stashed: the journal has what was promised, and the
//! successor saves again whatever else was on its way.

use std::ffi::OsString;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_link::{Expected, OwnCopy};
use tierio_types::entry::Access;
use tierio_types::stashed::{StashedAttributes, StashedEntry};
use tierio_types::xattrs::Xattrs;

use super::inode::{AtOrigin, Inode, InodeState, Presence, Replaced};
use crate::store::Shape;

/// The entry's word with the time of a write since the entry was set.
const WRITTEN_AT: usize = 0;
/// The entry's word that says that the working copy is being changed, and so may differ from the
/// origin's file although the entry says that all is saved.
pub const IS_CHANGING: usize = 1;

#[derive(Serialize, Deserialize)]
pub struct StashedOriginInode {
    pub key: u64,
    pub shape: Shape,
    size: u64,
    saved_size: u64,
    pub attributes: StashedAttributes,
    links: u32,
    xattrs: Option<Arc<Xattrs>>,
    remote: StashedRemote,
    pub copy: Option<u64>,
    /// Where the origin had the file when it was last opened there.
    pub read_from: Option<OsString>,
    /// The origin has let the mount read it, which it may not be able to say again.
    pub has_access: bool,
    pub is_unsaved: bool,
    pub is_queued: bool,
    replaced: Option<StashedReplaced>,
    pub presence: Presence,
    has_stale_pages: bool,
    lost_name: Option<OsString>,
    diverted_to: Option<OsString>,
}

#[derive(Serialize, Deserialize)]
struct StashedRemote {
    entry: Option<StashedEntry>,
    expected: Expected,
    is_same_file: bool,
    own_copy: Option<OwnCopy>,
    linked_as: Option<(u64, u64)>,
    access: Option<Access>,
    xattrs: Option<Arc<Xattrs>>,
}

#[derive(Serialize, Deserialize)]
struct StashedReplaced {
    size: Option<u64>,
    attributes: StashedAttributes,
    xattrs: Option<Arc<Xattrs>>,
    is_kept_whole: bool,
}

impl Stashed for StashedOriginInode {
    const KIND: [u8; 8] = *b"or-inode";
}

impl Inode {
    /// Stashes the inode, now and from now on. Returns its key.
    pub fn begin_stashing(&self, stash: &Stash) -> u64 {
        let (key, mut state) = (self.paths.key(stash), self.state.lock());
        match state.stashed {
            Some(_) => state.stash(&self.shape),
            None => state.stashed = Some((key, stash.add(&state.describe(key, &self.shape)))),
        }
        key
    }

    pub fn stash(&self) {
        self.state.lock().stash(&self.shape);
    }
}

impl InodeState {
    fn describe(&self, key: u64, shape: &Shape) -> StashedOriginInode {
        let (bytes, remote) = (&self.bytes, &self.remote);
        StashedOriginInode {
            key,
            shape: shape.clone(),
            size: self.size,
            saved_size: bytes.saved_size,
            attributes: self.attributes.into(),
            links: self.links,
            xattrs: self.xattrs.clone(),
            remote: StashedRemote {
                entry: remote.entry.as_ref().map(Into::into),
                expected: remote.expected.clone(),
                is_same_file: remote.is_same_file,
                own_copy: remote.own_copy.clone(),
                linked_as: remote.linked_as,
                access: remote.access,
                xattrs: remote.xattrs.clone(),
            },
            copy: bytes.copy.as_ref().map(|copy| copy.id),
            read_from: (bytes.reader.as_ref().filter(|_| bytes.copy.is_none()))
                .map(|reader| reader.path().into()),
            has_access: bytes.reader.as_ref().is_some_and(|reader| reader.has_access()),
            is_unsaved: bytes.unsaved.is_some(),
            is_queued: bytes.is_queued,
            replaced: (bytes.replaced.as_ref()).map(|old| StashedReplaced {
                size: old.size,
                attributes: old.attributes.into(),
                xattrs: old.xattrs.clone(),
                is_kept_whole: old.is_kept_whole,
            }),
            presence: self.presence,
            has_stale_pages: self.kernel.has_stale_pages,
            lost_name: self.lost_name.clone().map(Into::into),
            diverted_to: self.diverted_to.clone().map(Into::into),
        }
    }

    pub fn stash(&mut self, shape: &Shape) {
        let Some(key) = self.stashed.as_ref().map(|(key, _)| *key) else { return };
        let described = self.describe(key, shape);
        if let Some((_, entry)) = &mut self.stashed {
            entry.set(&described);
            entry.set_word(WRITTEN_AT, 0);
        }
    }

    pub fn stash_changing(&self, is_changing: bool) {
        self.stashed.iter().for_each(|(_, entry)| entry.set_word(IS_CHANGING, is_changing.into()));
    }

    /// Stashes a write that has changed nothing else. The working copy stashes its own size.
    pub fn stash_time_of_write(&self) {
        let time = StashedAttributes::word_of_write(&self.attributes);
        self.stashed.iter().for_each(|(_, entry)| entry.set_word(WRITTEN_AT, time));
    }
}

impl StashedOriginInode {
    pub fn tag(&self) -> Option<&str> {
        self.remote.expected.tag.as_deref()
    }

    pub fn own_copy(&self) -> Option<&OwnCopy> {
        self.remote.own_copy.as_ref()
    }

    pub fn size_at_origin(&self) -> Option<u64> {
        self.remote.entry.as_ref().map(|entry| entry.size)
    }

    pub fn is_only_on_mount(&self) -> bool {
        self.shape == Shape::File && !self.remote.expected.may_be_a_file()
    }

    /// Restores all but the bytes and the paths. For an inode from the journal, that knows best what
    /// the origin has before the inode's first queued change.
    pub fn restore(self, entry: StashEntry, state: &mut InodeState) {
        let StashedRemote {
            entry: at_origin,
            expected,
            is_same_file,
            own_copy,
            linked_as,
            access,
            xattrs,
        } = self.remote;
        let journaled = std::mem::take(&mut state.remote);
        let at_origin = at_origin.map(Into::into);
        let uploaded_at = None;
        state.remote = AtOrigin {
            entry: at_origin,
            expected,
            is_same_file,
            own_copy,
            linked_as,
            access,
            xattrs,
            uploaded_at,
        };
        if state.pending + state.pending_replacements > 0 {
            let own = std::mem::replace(&mut state.remote.expected, journaled.expected);
            // The stash learns of a file's new version before the journal does.
            if journaled.is_same_file && state.remote.entry.is_some() {
                state.remote.expected.tag = own.tag;
            }
            state.remote.expected.earlier.extend(own.earlier);
            state.remote.expected.may_be_torn |= own.may_be_torn;
            state.remote.is_same_file = journaled.is_same_file;
        }
        (state.size, state.bytes.saved_size) = (self.size, self.saved_size);
        (state.attributes, state.links, state.xattrs) =
            (self.attributes.after_write(entry.word(WRITTEN_AT)), self.links, self.xattrs);
        state.bytes.replaced =
            self.replaced.map(|StashedReplaced { size, attributes, xattrs, is_kept_whole }| {
                Replaced { size, attributes: attributes.into(), xattrs, is_kept_whole, by: None }
                    .into()
            });
        (state.kernel.was_opened, state.kernel.has_stale_pages) = (true, self.has_stale_pages);
        (state.lost_name, state.diverted_to) =
            (self.lost_name.map(Into::into), self.diverted_to.map(Into::into));
        state.stashed = Some((self.key, entry));
    }
}
