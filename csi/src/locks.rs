//! Locks that go by name, so that a slow volume holds up no other.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct NamedLocks {
    held: Mutex<HashSet<String>>,
    released: Condvar,
}

pub struct NamedGuard<'a> {
    locks: &'a NamedLocks,
    name: String,
}

impl NamedLocks {
    pub fn try_lock(&self, name: &str) -> Option<NamedGuard<'_>> {
        let is_free = self.held.lock().insert(name.into());
        is_free.then(|| NamedGuard { locks: self, name: name.into() })
    }

    pub fn lock(&self, name: &str) -> NamedGuard<'_> {
        self.released.wait_while(&mut self.held.lock(), |held| !held.insert(name.into()));
        NamedGuard { locks: self, name: name.into() }
    }
}

impl Drop for NamedGuard<'_> {
    fn drop(&mut self) {
        self.locks.held.lock().remove(&self.name);
        self.locks.released.notify_all();
    }
}
