//! The index as threads share it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use tierio_io::shared_lock::{LockName, SharedGuard, SharedLock};

use crate::KeyIndex;
use crate::stashed::stash_changes;

/// The index behind its lock.
pub struct SharedIndex(SharedLock<KeyIndex>);

/// Brings the stash up to date as it is dropped, and so before any change is answered.
pub struct IndexGuard<'a>(SharedGuard<'a, KeyIndex>);

impl SharedIndex {
    pub fn new(index: KeyIndex) -> Arc<Self> {
        Arc::new(Self(SharedLock::new(LockName::Keys, index)))
    }

    pub fn lock(&self) -> IndexGuard<'_> {
        IndexGuard(self.0.lock())
    }
}

impl Deref for IndexGuard<'_> {
    type Target = KeyIndex;

    fn deref(&self) -> &KeyIndex {
        &self.0
    }
}

impl DerefMut for IndexGuard<'_> {
    fn deref_mut(&mut self) -> &mut KeyIndex {
        &mut self.0
    }
}

impl Drop for IndexGuard<'_> {
    fn drop(&mut self) {
        stash_changes(self);
    }
}
