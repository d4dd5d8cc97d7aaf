//! A value that each process takes over from the last.

use std::mem::ManuallyDrop;

use parking_lot::Mutex;

use super::{Stash, StashEntry, Stashed};

/// The only value of its kind in a scope. It is never removed, not even by a start that fails.
pub struct StashCell<T>(Mutex<(T, ManuallyDrop<StashEntry>)>);

impl<T: Stashed + Default> StashCell<T> {
    pub fn open(stash: &Stash) -> Self {
        let first = || (stash.add(&T::default()), T::default());
        let (entry, value) = stash.take().pop().unwrap_or_else(first);
        Self(Mutex::new((value, ManuallyDrop::new(entry))))
    }

    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.0.lock().0)
    }

    /// The stash has the changed value by the time this returns.
    pub fn change<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let (value, entry) = &mut *self.0.lock();
        let outcome = change(value);
        entry.set(value);
        outcome
    }
}
