//! The writable file system, which turns the kernel's requests into calls on a [`Store`].
//!
//! The store, an origin or a KV namespace, owns the inodes, the names and the bytes. This module
//! adds what concerns processes: which closes count and whether the writer was killed (`closing`,
//! `processes`), and file locks (`locks`). The kernel is never allowed to cache a file's name,
//! since another mount or an SDK client may replace the file at any time.
//!
//! A request that the kernel sends again, after the node has died, takes effect once ([`Attempts`],
//! `handle`).
//!
//! Start with `requests`, which decodes each request and passes it on.

mod changes;
mod closing;
mod convert;
mod files;
mod handle;
mod ioctls;
mod listing;
mod locks;
mod names;
mod processes;
mod replies;
mod requests;
mod writes;
mod xattrs;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use fuser::{Errno, INodeNo, Notifier, Request};
use tierio_io::stash::Stash;
use tierio_types::error::Error;
use tierio_writes::{Attempts, InheritedBytes, Store};
use tokio::sync::Semaphore;
use tokio_util::task::TaskTracker;

use crate::attributes::ShownOwner;
use crate::callers::{Caller, Callers};
use crate::counters::MountCounters;
use crate::handles::Handles;
use crate::served_names::ServedNames;
use crate::serving::Server;
use handle::OpenHandle;
use listing::DirectoryHandle;
use locks::LockTable;

pub struct WritableFs {
    pub state: Arc<WritableState>,
    pub server: Arc<Server>,
}

impl WritableFs {
    fn serve<F>(&self, request: &Request, work: impl FnOnce(Arc<WritableState>, Caller) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let work = work(self.state.clone(), Caller::of(request));
        self.server.serve(self.state.requests.track_future(work));
    }
}

/// What the requests to one mount share.
pub struct WritableState {
    pub store: Arc<dyn Store>,
    owner: ShownOwner,
    files: Handles<OpenHandle>,
    directories: Handles<DirectoryHandle>,
    locks: LockTable,
    callers: Callers,
    /// Before Linux 6.6, a file that bypasses the page cache cannot be mapped for sharing.
    can_map_uncached: AtomicBool,
    /// Permits for request threads to write to the disk themselves. There is one fewer than there
    /// are threads, so that a slow disk cannot block them all.
    disk_permits: Semaphore,
    releases: TaskTracker,
    /// The requests under way, apart from those that wait for a lock.
    pub requests: TaskTracker,
    attempts: Attempts,
    stash: Stash,
    pub notifier: OnceLock<Notifier>,
    pub counters: MountCounters,
}

impl WritableState {
    /// Starts the store, and takes up the handles and locks that are in the stash.
    pub async fn new(
        store: Arc<dyn Store>,
        owner: ShownOwner,
        threads: usize,
        stash: Stash,
        inherited: &InheritedBytes,
    ) -> Self {
        let (files, directories, locks, callers, can_map_uncached, releases, notifier, counters) =
            Default::default();
        let state = Self {
            store,
            owner,
            files,
            directories,
            locks,
            callers,
            can_map_uncached,
            disk_permits: Semaphore::new(threads - 1),
            releases,
            requests: TaskTracker::new(),
            attempts: Attempts::inherit(&stash),
            stash,
            notifier,
            counters,
        };
        state.inherit_files(inherited).await;
        state.locks.inherit(&state.stash, &*state.store, &state.files);
        for (number, served) in ServedNames::inherit(&state.stash) {
            state.directories.insert(served.handle(), DirectoryHandle::new(number, served));
        }
        state
    }

    fn failed(&self, inode: INodeNo, error: &Error) -> Errno {
        self.counters
            .failed(|| self.store.name_of(inode.0).unwrap_or_else(|| "(deleted)".into()), error)
    }

    /// Runs work on an inode that may be cancelled at any point if the caller is stopped.
    async fn ask<T>(
        &self,
        caller: Caller,
        inode: INodeNo,
        work: impl Future<Output = tierio_types::error::Result<T>>,
    ) -> Result<T, Errno> {
        self.callers.ask(caller, work, |error| self.failed(inode, error)).await
    }

    /// Runs work on an inode to its end, even if the caller is stopped and answered early.
    async fn finish<T>(
        &self,
        caller: Caller,
        inode: INodeNo,
        work: impl Future<Output = tierio_types::error::Result<T>>,
        answer: impl FnOnce(Result<T, Errno>),
    ) {
        let answer = |outcome: Result<T, Errno>| {
            let is_error = outcome.is_err();
            answer(outcome);
            if is_error {
                self.store.note_error_sent();
            }
        };
        self.callers.to_the_end(caller, work, |error| self.failed(inode, error), answer).await;
    }
}
