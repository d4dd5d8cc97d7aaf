//! `flock` and `fcntl` locks. The kernel's own are per inode, and a name may have several, in
//! several mounts.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use fuser::{Errno, LockOwner};
use parking_lot::Mutex;
use tierio_cache::weak_maps;
use tokio::sync::Notify;

use super::Shared;
use super::file::Handle;

/// A handle's release comes just after its close has returned, and may be overtaken.
const RELEASED_WITHIN: Duration = Duration::from_millis(100);
/// A reader's close is not reported at all, so any of its locks may be on its way out.
const READER_RELEASED_WITHIN: Duration = Duration::from_millis(10);

/// The node's locked files, by their stores' names for them.
static BY_NAME: LazyLock<Mutex<HashMap<String, Weak<Locks>>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq)]
pub enum Strength {
    Unlocked,
    Shared,
    Exclusive,
}

#[derive(Clone, Copy)]
pub struct Lock {
    pub owner: LockOwner,
    pub is_flock: bool,
    pub strength: Strength,
    /// Both included.
    pub first: u64,
    pub last: u64,
    pub pid: u32,
}

#[derive(Clone, Copy)]
struct Held {
    lock: Lock,
    handle: u64,
    is_of_reader: bool,
    closed_at: Option<Instant>,
}

#[derive(Default)]
pub struct Locks {
    held: Mutex<Vec<Held>>,
    released: Notify,
}

impl Lock {
    fn overlaps(&self, other: &Self) -> bool {
        self.is_flock == other.is_flock && self.first <= other.last && other.first <= self.last
    }

    fn is_blocked_by(&self, other: &Self) -> bool {
        self.overlaps(other)
            && self.owner != other.owner
            && self.strength != Strength::Unlocked
            && [self.strength, other.strength].contains(&Strength::Exclusive)
    }
}

impl Locks {
    fn named(name: String) -> Arc<Self> {
        weak_maps::get_or_add(&mut BY_NAME.lock(), name, Self::default)
    }

    pub fn forget_name(name: &str) {
        BY_NAME.lock().remove(name);
    }

    pub fn rename(old: &str, new: String, locks: Option<Arc<Self>>) {
        let mut by_name = BY_NAME.lock();
        match by_name.remove(old).or(locks.as_ref().map(Arc::downgrade)) {
            Some(locks) => by_name.insert(new, locks),
            None => by_name.remove(&new),
        };
    }

    pub fn blocker(&self, lock: &Lock) -> Option<Lock> {
        self.held.lock().iter().map(|held| held.lock).find(|other| lock.is_blocked_by(other))
    }

    /// Gives the lock that is in the way.
    fn try_set(&self, lock: Lock, handle: &Handle) -> Result<(), Held> {
        let mut all = self.held.lock();
        let is_own = |held: &mut Held| held.lock.owner == lock.owner && held.lock.overlaps(&lock);
        // Converting a `flock` gives the old one up first, or two who both do would wait for ever.
        if lock.is_flock && all.extract_if(.., is_own).count() > 0 {
            self.released.notify_waiters();
        }
        if let Some(other) = all.iter().find(|other| lock.is_blocked_by(&other.lock)) {
            return Err(*other);
        }
        for old in all.extract_if(.., is_own).collect::<Vec<_>>() {
            let part = |first, last| Held { lock: Lock { first, last, ..old.lock }, ..old };
            all.extend((old.lock.first < lock.first).then(|| part(old.lock.first, lock.first - 1)));
            all.extend((lock.last < old.lock.last).then(|| part(lock.last + 1, old.lock.last)));
            self.released.notify_waiters();
        }
        all.extend((lock.strength != Strength::Unlocked).then_some(Held {
            lock,
            handle: handle.id,
            is_of_reader: !handle.is_writer,
            closed_at: None,
        }));
        Ok(())
    }

    pub async fn set(&self, lock: Lock, handle: &Handle, may_wait: bool) -> Result<(), Errno> {
        let began = Instant::now();
        loop {
            let released = self.released.notified();
            let Err(other) = self.try_set(lock, handle) else { return Ok(()) };
            if may_wait {
                released.await;
                continue;
            }
            let left = match other.is_of_reader {
                true => READER_RELEASED_WITHIN.checked_sub(began.elapsed()),
                false => other.closed_at.and_then(|at| RELEASED_WITHIN.checked_sub(at.elapsed())),
            };
            let _ = tokio::time::timeout(left.ok_or(Errno::EAGAIN)?, released).await;
        }
    }

    /// A writer's close ends its process's `fcntl` locks on the file.
    fn close(&self, handle: u64, owner: LockOwner) {
        let mut all = self.held.lock();
        all.retain(|held| held.lock.is_flock || held.lock.owner != owner);
        all.iter_mut()
            .filter(|held| held.handle == handle)
            .for_each(|held| held.closed_at = Some(Instant::now()));
        self.released.notify_waiters();
    }

    pub fn release(&self, handle: u64) {
        self.held.lock().retain(|held| held.handle != handle);
        self.released.notify_waiters();
    }
}

impl Shared {
    pub fn locks_of(&self, handle: &Handle) -> Result<Arc<Locks>, Errno> {
        let mut tree = self.tree.lock();
        let node = tree.inode(handle.inode)?.node;
        let locks = handle.locks.get_or_init(|| {
            let named =
                || tree.path(handle.inode).map(|path| Locks::named(self.store.name_of(&path)));
            tree.node(node).locks.upgrade().or_else(|| named().ok()).unwrap_or_default()
        });
        tree.node_mut(node).locks = Arc::downgrade(locks);
        Ok(locks.clone())
    }

    pub fn close_locks(&self, handle: &Handle, owner: LockOwner) {
        let tree = self.tree.lock();
        let locks =
            tree.inode(handle.inode).ok().and_then(|inode| tree.node(inode.node).locks.upgrade());
        locks.iter().for_each(|locks| locks.close(handle.id, owner));
    }
}
