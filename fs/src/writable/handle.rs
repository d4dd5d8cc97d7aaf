//! One open file of a writable mount, and what the stash has of it.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use fuser::{FopenFlags, INodeNo};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_writes::{InheritedBytes, OpenFile};

use super::WritableState;
use super::closing::Holders;
use super::locks::Locks;
use crate::callers::Caller;

/// The entry's words with the request of the last append, or zero, and with where that began.
const APPEND_REQUEST: usize = 0;
const APPEND_OFFSET: usize = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct StashedHandle {
    pub opened_by: u64,
    pub inode: u64,
    /// The store's id for the open file.
    pub file: u64,
    pub is_writer: bool,
    pub may_map_to_write: bool,
    pub flags: u32,
    pub holders: Holders,
}

impl Stashed for StashedHandle {
    const KIND: [u8; 8] = *b"fs-file ";
}

/// The last append of an earlier process, which the kernel may send again.
#[derive(Clone, Copy)]
struct InheritedAppend {
    request: u64,
    offset: u64,
    /// The size that the file had when that process ended.
    size: u64,
}

pub struct OpenHandle {
    pub number: u64,
    pub inode: INodeNo,
    pub file: Arc<dyn OpenFile>,
    pub is_writer: bool,
    /// Whether the file is open for both reading and writing, as a writable shared mapping
    /// requires.
    pub may_map_to_write: bool,
    pub flags: FopenFlags,
    pub locks: OnceLock<Arc<Locks>>,
    stashed: Mutex<(StashEntry, StashedHandle)>,
    inherited_append: Option<InheritedAppend>,
}

impl OpenHandle {
    pub fn new(entry: StashEntry, stashed: StashedHandle, file: Arc<dyn OpenFile>) -> Self {
        Self {
            number: entry.id(),
            inode: INodeNo(stashed.inode),
            file,
            is_writer: stashed.is_writer,
            may_map_to_write: stashed.may_map_to_write,
            flags: FopenFlags::from_bits_retain(stashed.flags),
            locks: OnceLock::new(),
            stashed: (entry, stashed).into(),
            inherited_append: None,
        }
    }

    pub fn stash(&self) -> Stash {
        self.stashed.lock().0.stash()
    }

    pub fn holders<T>(&self, look: impl FnOnce(&Holders) -> T) -> T {
        look(&self.stashed.lock().1.holders)
    }

    /// `change` returns whether it has changed anything.
    pub fn change_holders(&self, change: impl FnOnce(&mut Holders) -> bool) {
        let (entry, stashed) = &mut *self.stashed.lock();
        if change(&mut stashed.holders) {
            entry.set(stashed);
        }
    }

    /// Notes where an append is about to begin, or that it has not begun after all.
    pub fn note_append(&self, caller: Caller, offset: Option<u64>) {
        let (entry, _) = &*self.stashed.lock();
        entry.set_word(APPEND_REQUEST, 0);
        if let Some(offset) = offset {
            entry.set_word(APPEND_OFFSET, offset);
            entry.set_word(APPEND_REQUEST, caller.request_id());
        }
    }

    /// Where an earlier process has put this very append, if it has.
    pub fn appended_at(&self, caller: Caller, len: usize) -> Option<u64> {
        let append = self.inherited_append.filter(|it| it.request == caller.request_id())?;
        (append.size >= append.offset + len as u64).then_some(append.offset)
    }
}

impl WritableState {
    pub(super) async fn inherit_files(&self, inherited: &InheritedBytes) {
        let handles = self.stash.take::<StashedHandle>();
        let ids: HashSet<_> = handles.iter().map(|(_, handle)| handle.file).collect();
        let mut files = self.store.start(inherited, &ids).await;
        for (entry, stashed) in handles {
            let Some(file) = files.remove(&stashed.file) else { continue };
            let (request, offset) = (entry.word(APPEND_REQUEST), entry.word(APPEND_OFFSET));
            let size = self.store.stat(stashed.inode).await.map_or(0, |stat| stat.size);
            // A later successor must not take others' appends for the end of this one.
            if size <= offset {
                entry.set_word(APPEND_REQUEST, 0);
            }
            let (opened_by, handle) = (stashed.opened_by, OpenHandle::new(entry, stashed, file));
            let inherited_append = Some(InheritedAppend { request, offset, size });
            self.files.inherit(handle.number, OpenHandle { inherited_append, ..handle }, opened_by);
        }
    }
}
