//! The table of open files or directories, by the handle number that the kernel was given.
//!
//! A handle's number is the id of its entry in the stash, so no process gives one out twice.

use std::collections::HashMap;
use std::sync::Arc;

use fuser::{Errno, FileHandle};
use parking_lot::Mutex;

use crate::callers::Caller;

pub struct Handles<T> {
    open: Mutex<HashMap<u64, Arc<T>>>,
    /// The inherited handles, by the ids of the requests that opened them.
    inherited: Mutex<HashMap<u64, FileHandle>>,
}

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self { open: Mutex::default(), inherited: Mutex::default() }
    }
}

impl<T> Handles<T> {
    pub fn insert(&self, number: u64, value: T) -> FileHandle {
        self.open.lock().insert(number, Arc::new(value));
        FileHandle(number)
    }

    /// Adds a handle that an earlier process has opened for the request `opened_by`.
    pub fn inherit(&self, number: u64, value: T, opened_by: u64) {
        self.inherited.lock().insert(opened_by, self.insert(number, value));
    }

    /// The handle that an earlier process has opened for this very request, and not told it of.
    pub fn unanswered(&self, caller: Caller) -> Option<FileHandle> {
        self.inherited.lock().remove(&caller.request_id())
    }

    /// The kernel names no handle that it was not given, so an absent one could not be inherited.
    pub fn get(&self, handle: FileHandle) -> Result<Arc<T>, Errno> {
        self.open.lock().get(&handle.0).cloned().ok_or(Errno::EIO)
    }

    pub fn numbers(&self) -> Vec<FileHandle> {
        self.open.lock().keys().copied().map(FileHandle).collect()
    }

    pub fn remove(&self, handle: FileHandle) -> Option<Arc<T>> {
        self.open.lock().remove(&handle.0)
    }
}
