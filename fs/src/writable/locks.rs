//! `flock` and `fcntl` locks. The node keeps them because the kernel's own locks are per inode, and
//! one name may have several inodes, in several mounts.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use fuser::{Errno, FileHandle, FopenFlags, INodeNo, LockOwner};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_writes::{LiveNames, Paths, Store};
use tokio::sync::Notify;

use super::handle::OpenHandle;
use crate::handles::Handles;

/// How long a non-blocking request waits for a lock whose handle was just closed. The kernel sends
/// the release after `close` has returned, so the program's next request may overtake it.
const RELEASED_WITHIN: Duration = Duration::from_millis(100);
/// The same wait for a lock held by a KV file's reader. Its close is not reported at all, so any of
/// its locks may be about to be released.
const READER_RELEASED_WITHIN: Duration = Duration::from_millis(10);

/// The locks of all mounts, by the full name that the store gives each file.
pub static BY_NAME: LazyLock<Mutex<LiveNames<Locks>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum LockMode {
    Unlocked,
    Shared,
    Exclusive,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FileLock {
    pub owner: u64,
    pub is_flock: bool,
    pub mode: LockMode,
    /// The first byte of the locked range, which includes `last`.
    pub first: u64,
    pub last: u64,
    pub pid: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct HeldLock {
    lock: FileLock,
    /// The number of the handle that took the lock, which is unique across mounts.
    handle: u64,
    is_close_unreported: bool,
    #[serde(skip)]
    closed_at: Option<Instant>,
}

impl Stashed for HeldLock {
    const KIND: [u8; 8] = *b"fs-lock ";
}

#[derive(Default)]
pub struct Locks {
    paths: Paths,
    held: Mutex<Vec<(HeldLock, StashEntry)>>,
    released: Notify,
}

/// A mount's locks by inode, since a file may have several names or none.
#[derive(Default)]
pub struct LockTable(Mutex<HashMap<INodeNo, Weak<Locks>>>);

impl AsRef<Paths> for Locks {
    fn as_ref(&self) -> &Paths {
        &self.paths
    }
}

impl FileLock {
    fn overlaps(&self, other: &Self) -> bool {
        self.is_flock == other.is_flock && self.first <= other.last && other.first <= self.last
    }

    fn is_blocked_by(&self, other: &Self) -> bool {
        self.overlaps(other)
            && self.owner != other.owner
            && self.mode != LockMode::Unlocked
            && [self.mode, other.mode].contains(&LockMode::Exclusive)
    }
}

impl Locks {
    pub fn blocker(&self, lock: &FileLock) -> Option<FileLock> {
        self.held.lock().iter().map(|(held, _)| held.lock).find(|other| lock.is_blocked_by(other))
    }

    /// Sets the lock, or returns the lock that conflicts with it.
    fn try_set(&self, lock: FileLock, handle: &OpenHandle) -> Result<(), HeldLock> {
        let mut all = self.held.lock();
        let is_own = |(held, _): &mut (HeldLock, _)| {
            held.lock.owner == lock.owner && held.lock.overlaps(&lock)
        };
        // Converting a `flock` drops the old one first. Otherwise two processes that both convert
        // would deadlock.
        if lock.is_flock && all.extract_if(.., is_own).count() > 0 {
            self.released.notify_waiters();
        }
        if let Some((other, _)) = all.iter().find(|(other, _)| lock.is_blocked_by(&other.lock)) {
            return Err(*other);
        }
        // The old locks leave the stash last, so that a crash leaves no byte unguarded.
        let replaced: Vec<_> = all.extract_if(.., is_own).collect();
        for (old, entry) in &replaced {
            let part = |first, last| {
                let part = HeldLock { lock: FileLock { first, last, ..old.lock }, ..*old };
                (part, entry.stash().add(&part))
            };
            all.extend((old.lock.first < lock.first).then(|| part(old.lock.first, lock.first - 1)));
            all.extend((lock.last < old.lock.last).then(|| part(lock.last + 1, old.lock.last)));
            self.released.notify_waiters();
        }
        if lock.mode != LockMode::Unlocked {
            let is_close_unreported = handle.flags.contains(FopenFlags::FOPEN_NOFLUSH);
            let held =
                HeldLock { lock, handle: handle.number, is_close_unreported, closed_at: None };
            all.push((held, handle.stash().add(&held)));
        }
        Ok(())
    }

    pub async fn set(
        &self,
        lock: FileLock,
        handle: &OpenHandle,
        may_wait: bool,
    ) -> Result<(), Errno> {
        let began = Instant::now();
        loop {
            let released = self.released.notified();
            let Err(other) = self.try_set(lock, handle) else { return Ok(()) };
            if may_wait {
                released.await;
                continue;
            }
            let left = match other.is_close_unreported {
                true => READER_RELEASED_WITHIN.checked_sub(began.elapsed()),
                false => other.closed_at.and_then(|at| RELEASED_WITHIN.checked_sub(at.elapsed())),
            };
            let _ = tokio::time::timeout(left.ok_or(Errno::EAGAIN)?, released).await;
        }
    }

    /// Drops the owner's `fcntl` locks, as POSIX requires when a process closes the file.
    fn close(&self, handle: u64, owner: LockOwner) {
        let mut all = self.held.lock();
        all.retain(|(held, _)| held.lock.is_flock || held.lock.owner != owner.0);
        all.iter_mut()
            .filter(|(held, _)| held.handle == handle)
            .for_each(|(held, _)| held.closed_at = Some(Instant::now()));
        self.released.notify_waiters();
    }

    pub fn release(&self, handle: &OpenHandle) {
        self.held.lock().retain(|(held, _)| held.handle != handle.number);
        self.released.notify_waiters();
    }
}

impl LockTable {
    /// Takes over the predecessor's locks, once `handles` has its open files.
    pub fn inherit(&self, stash: &Stash, store: &dyn Store, handles: &Handles<OpenHandle>) {
        for (entry, held) in stash.take::<HeldLock>() {
            if let Ok(handle) = handles.get(FileHandle(held.handle)) {
                // Its handle's release may be among the requests that are about to come again.
                let held = HeldLock { closed_at: Some(Instant::now()), ..held };
                self.of(store, &handle).held.lock().push((held, entry));
            }
        }
    }

    pub fn of(&self, store: &dyn Store, handle: &OpenHandle) -> Arc<Locks> {
        let find = || {
            let name = store.name_of(handle.inode.0).map(PathBuf::from);
            let (mut by_inode, mut by_name) = (self.0.lock(), BY_NAME.lock());
            let named = name.as_ref().and_then(|name| by_name.get(name));
            let locks = by_inode
                .get(&handle.inode)
                .and_then(Weak::upgrade)
                .or(named.clone())
                .unwrap_or_default();
            name.filter(|_| named.is_none())
                .into_iter()
                .for_each(|name| by_name.insert(name, &locks));
            if by_inode.len() == by_inode.capacity() {
                by_inode.retain(|_, locks| locks.strong_count() > 0);
            }
            by_inode.insert(handle.inode, Arc::downgrade(&locks));
            locks
        };
        handle.locks.get_or_init(find).clone()
    }

    pub fn close(&self, handle: &OpenHandle, owner: LockOwner) {
        let locks = self.0.lock().get(&handle.inode).and_then(Weak::upgrade);
        locks.iter().for_each(|locks| locks.close(handle.number, owner));
    }
}
