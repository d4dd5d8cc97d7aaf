//! The stash: small values in shared memory, which outlive the process that wrote them.
//!
//! The kernel goes on using a mount's inodes and handles when the serving process has died, so the
//! next one must know what they stand for. A killed process cannot say. So whatever owns such state
//! keeps a copy of it in a [`StashEntry`] at all times, and the supervisor holds the memory. Setting
//! an entry makes no system call, and a kill leaves either its old value or its new one. Dropping
//! the entry removes it. Nothing here ever reaches a disk.
//!
//! The successor [opens](Stash::open) the memfd, and each owner [takes](Stash::take) the entries of
//! its kind. The encoding is postcard's, so a change to a [`Stashed`] type needs a new
//! [`VERSION`].

mod cell;
mod slots;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rustix::fs::MemfdFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use cell::StashCell;
use slots::{Slot, Slots};

/// The version of the stash's layout and of all that is kept in it.
pub const VERSION: u32 = 6;
/// A thread keeps a buffer for encoding values, unless a large one has stretched it beyond this.
const KEPT_BUFFER_BYTES: usize = 64 << 10;

pub trait Stashed: Serialize + DeserializeOwned {
    /// Tells this type's entries from all others.
    const KIND: [u8; 8];
}

struct SharedStash {
    memfd: File,
    /// The predecessor's entries that nobody has taken yet, by their scope and kind.
    inherited: Mutex<HashMap<(u64, u64), Vec<Slot>>>,
    slots: Mutex<Slots>,
}

/// One scope of the node's stash. Each mount has a scope, and the node itself has scope zero.
#[derive(Clone)]
pub struct Stash {
    shared: Arc<SharedStash>,
    scope: u64,
}

pub struct StashEntry {
    shared: Arc<SharedStash>,
    /// This is `None` only while the entry is dropped.
    slot: Option<Slot>,
}

fn kind_of<T: Stashed>() -> u64 {
    u64::from_le_bytes(T::KIND)
}

fn with_encoded<R>(value: &impl Serialize, then: impl FnOnce(&[u8]) -> R) -> R {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::default());
    let mut bytes = postcard::to_extend(value, BUFFER.take()).expect("a vector takes any value");
    let outcome = then(&bytes);
    bytes.clear();
    bytes.shrink_to(KEPT_BUFFER_BYTES);
    BUFFER.set(bytes);
    outcome
}

fn decode<T: Stashed>(slot: &Slot) -> Option<T> {
    postcard::from_bytes(slot.value()?).ok()
}

impl SharedStash {
    /// Running out of memory ends the process, as it does for the heap.
    fn allocate(&self, slots: &mut Slots, bytes: usize) -> Slot {
        slots.allocate(&self.memfd, bytes).expect("the stash cannot grow")
    }
}

impl Stash {
    pub fn new() -> io::Result<Self> {
        Self::open(rustix::fs::memfd_create("tierio-stash", MemfdFlags::CLOEXEC)?)
    }

    /// Opens the stash of a process that has ended.
    pub fn open(memfd: OwnedFd) -> io::Result<Self> {
        let memfd = File::from(memfd);
        let (mut slots, in_use) = Slots::open(&memfd)?;
        let (mut inherited, mut ids) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        for slot in in_use {
            let head = slot.head();
            let [id, scope, kind] =
                [&head.id, &head.scope, &head.kind].map(|word| word.load(Ordering::Relaxed));
            // An entry that was moving to a larger slot is in both, and either value will do.
            match ids.insert(id) {
                true => inherited.entry((scope, kind)).or_default().push(slot),
                false => slots.release(slot),
            }
        }
        let shared = SharedStash { memfd, inherited: inherited.into(), slots: slots.into() };
        Ok(Self { shared: shared.into(), scope: 0 })
    }

    pub fn memfd(&self) -> BorrowedFd<'_> {
        self.shared.memfd.as_fd()
    }

    pub fn scope(&self, scope: u64) -> Self {
        Self { shared: self.shared.clone(), scope }
    }

    pub fn add<T: Stashed>(&self, value: &T) -> StashEntry {
        self.add_with(value, [0; 2])
    }

    /// Adds an entry whose [words](StashEntry::word) have these values from the start.
    pub fn add_with<T: Stashed>(&self, value: &T, words: [u64; 2]) -> StashEntry {
        with_encoded(value, |bytes| {
            let (slot, id) = {
                let mut slots = self.shared.slots.lock();
                (self.shared.allocate(&mut slots, bytes.len()), slots.next_id())
            };
            let slot = fill(slot, [id, self.scope, kind_of::<T>()], words, bytes);
            StashEntry { shared: self.shared.clone(), slot: Some(slot) }
        })
    }

    /// Takes over the predecessor's entries of a kind, oldest first.
    pub fn take<T: Stashed>(&self) -> Vec<(StashEntry, T)> {
        let slots = self.shared.inherited.lock().remove(&(self.scope, kind_of::<T>()));
        let taken = slots.into_iter().flatten().filter_map(|slot| {
            let value = decode(&slot);
            Some(StashEntry { shared: self.shared.clone(), slot: Some(slot) }).zip(value)
        });
        let mut taken: Vec<_> = taken.collect();
        taken.sort_by_cached_key(|(entry, _)| entry.id());
        taken
    }

    /// Reads what [`Self::take`] would give, with each entry's words, and leaves it there. A start
    /// that may yet fail uses this, since an entry that is dropped is gone.
    pub fn peek<T: Stashed>(&self) -> Vec<(T, [u64; 2])> {
        let inherited = self.shared.inherited.lock();
        let slots = inherited.get(&(self.scope, kind_of::<T>())).into_iter().flatten();
        slots.filter_map(|slot| Some((decode(slot)?, words_of(slot)))).collect()
    }

    /// Removes the predecessor's entries that nobody has taken, in all scopes.
    pub fn discard_untaken(&self) {
        let untaken = std::mem::take(&mut *self.shared.inherited.lock());
        untaken.into_values().flatten().for_each(|slot| self.shared.slots.lock().release(slot));
    }
}

fn words_of(slot: &Slot) -> [u64; 2] {
    slot.head().words.each_ref().map(|word| word.load(Ordering::Relaxed))
}

fn fill(mut slot: Slot, [id, scope, kind]: [u64; 3], words: [u64; 2], value: &[u8]) -> Slot {
    let head = slot.head();
    let labels = [(&head.id, id), (&head.scope, scope), (&head.kind, kind)];
    for (word, value) in labels.into_iter().chain(head.words.iter().zip(words)) {
        word.store(value, Ordering::Relaxed);
    }
    assert!(slot.try_replace(value), "the slot was allocated for this value");
    slot
}

impl StashEntry {
    fn slot(&self) -> &Slot {
        self.slot.as_ref().expect("it is there until the drop")
    }

    /// A number that no other entry has had or will have, in this process or another.
    pub fn id(&self) -> u64 {
        self.slot().head().id.load(Ordering::Relaxed)
    }

    /// The scope that the entry is in.
    pub fn stash(&self) -> Stash {
        Stash {
            shared: self.shared.clone(),
            scope: self.slot().head().scope.load(Ordering::Relaxed),
        }
    }

    pub fn get<T: Stashed>(&self) -> Option<T> {
        decode(self.slot())
    }

    /// Replaces the value with one of the same kind.
    pub fn set<T: Stashed>(&mut self, value: &T) {
        with_encoded(value, |bytes| {
            if self.slot.as_mut().is_some_and(|slot| slot.try_replace(bytes)) {
                return;
            }
            // With room for two values, the next change needs no lock.
            let larger = self.shared.allocate(&mut self.shared.slots.lock(), 2 * bytes.len());
            let labels = [self.id(), self.stash().scope, kind_of::<T>()];
            let old = self.slot.replace(fill(larger, labels, words_of(self.slot()), bytes));
            old.into_iter().for_each(|old| self.shared.slots.lock().release(old));
        });
    }

    /// One of two numbers beside the value, for what changes too often to be encoded each time.
    pub fn word(&self, index: usize) -> u64 {
        words_of(self.slot())[index]
    }

    pub fn set_word(&self, index: usize, value: u64) {
        self.slot().head().words[index].store(value, Ordering::Release);
    }
}

impl Drop for StashEntry {
    fn drop(&mut self) {
        self.slot.take().into_iter().for_each(|slot| self.shared.slots.lock().release(slot));
    }
}
