//! Decides which closes are passed to the store, and whether the closing process was killed.
//!
//! The store must not publish a file that a killed writer left half written. But the kernel reports
//! every close of every descriptor, even by a child that only inherited it, and does not say why.
//! So each handle tracks the processes that opened or wrote it, and only their closes count.

use std::sync::Arc;
use std::time::Duration;

use fuser::{FileHandle, LockOwner};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_types::error::{Error, Result};
use tierio_writes::Close;

use super::WritableState;
use super::handle::OpenHandle;
use super::processes;
use crate::callers::Caller;

/// A killed process still has its signal pending as it closes its files, so the kernel interrupts
/// the request as soon as that process runs again.
const INTERRUPTED_WITHIN: Duration = Duration::from_millis(50);
const MAPPINGS_WRITTEN_WITHIN: Duration = Duration::from_secs(10);
/// The number of holders at which idle ones are dropped. A shell's log gains one for each command.
const MAX_HOLDERS: usize = 64;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Holder {
    thread: u32,
    process: u32,
    /// Whether the process has written since its last close.
    has_written: bool,
}

/// The processes that have opened a handle or written through it. The opener comes first.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Holders {
    all: Vec<Holder>,
    /// Whether the handle has been written or closed, which proves that its `open` returned.
    was_used: bool,
}

impl Holders {
    fn place_of(&self, thread: u32) -> std::result::Result<usize, u32> {
        self.all.iter().position(|holder| holder.thread == thread).map(Ok).unwrap_or_else(|| {
            let process = processes::process_of(thread);
            self.all.iter().position(|holder| holder.process == process).ok_or(process)
        })
    }

    /// Returns whether that is news to a successor.
    pub fn note(&mut self, thread: u32, has_written: bool) -> bool {
        self.was_used |= has_written;
        match self.place_of(thread) {
            Ok(place) => {
                self.all[place].thread = thread;
                std::mem::replace(&mut self.all[place].has_written, has_written) != has_written
            }
            Err(process) => {
                if self.all.len() >= MAX_HOLDERS {
                    self.all.extract_if(1.., |holder| !holder.has_written).for_each(drop);
                }
                self.all.push(Holder { thread, process, has_written });
                true
            }
        }
    }

    fn have_closed(&self) -> bool {
        self.was_used && self.all.iter().all(|holder| !holder.has_written)
    }

    /// Whether the process has written since its last close, or `None` if it is not a holder.
    fn has_written(&self, thread: u32) -> Option<bool> {
        Some(self.all[self.place_of(thread).ok()?].has_written)
    }

    fn note_close(&mut self, thread: u32) {
        self.was_used = true;
        if let Ok(place) = self.place_of(thread) {
            self.all[place].has_written = false;
        }
    }
}

impl WritableState {
    pub async fn flush(&self, caller: Caller, handle: FileHandle, owner: LockOwner) -> Result<()> {
        let handle = self.files.get(handle).map_err(|_| Errno::IO)?;
        let mut closed = Ok(());
        if handle.is_writer {
            closed = self.close_writer(caller, &handle).await;
            // This comes last, so that a close which is sent again knows what it is to save.
            handle.change_holders(|holders| {
                holders.note_close(caller.thread);
                true
            });
        }
        // Locks are released after the close, so that whoever gets one next finds the file closed.
        self.locks.close(&handle, owner);
        closed
    }

    async fn close_writer(&self, caller: Caller, handle: &OpenHandle) -> Result<()> {
        let Some(has_written) = handle.holders(|holders| holders.has_written(caller.thread)) else {
            return Ok(());
        };
        let is_visible = processes::is_visible(caller.thread);
        let is_killed = match () {
            () if !handle.file.minds_a_kill() => false,
            () if is_visible => processes::is_killed(caller.thread),
            () => self.callers.is_interrupted_within(caller, INTERRUPTED_WITHIN).await,
        };
        handle.file.close(Close { has_written, is_killed }).await?;
        let cause = "its writer got a signal as it closed it, and is in a PID namespace that the node cannot see, so it is taken to be killed";
        if is_killed && !is_visible { Err(Error::Invalid(cause.into())) } else { Ok(()) }
    }

    /// Whether a holder of the handle is being killed. A mapping outlasts its descriptor, so its
    /// dirty pages are written back as the process dies, with no close to follow.
    pub fn is_mapper_killed(&self, handle: &OpenHandle) -> bool {
        let is_killed = |holder: &Holder| {
            processes::is_visible(holder.process) && processes::is_killed(holder.process)
        };
        handle.file.minds_a_kill() && handle.holders(|holders| holders.all.iter().any(is_killed))
    }

    pub async fn release(&self, id: FileHandle) {
        let _busy = self.releases.token();
        let Some(handle) = self.files.remove(id) else { return };
        // An `open` whose caller is killed may fail after it has emptied the file, and has no close.
        if !handle.holders(|holders| holders.was_used) && handle.file.minds_a_kill() {
            let _nobody_is_left =
                handle.file.close(Close { has_written: false, is_killed: true }).await;
        }
        handle.file.release().await;
        handle.locks.get().iter().for_each(|locks| locks.release(&handle));
    }

    /// Saves what has been written so far and refuses further writes, because the node is stopping.
    pub async fn stop_writers(self: &Arc<Self>) {
        let this = self.clone();
        // Invalidating a mapped file makes the kernel write its dirty pages back.
        let writing_back = tokio::task::spawn_blocking(move || {
            let handles = this.files.numbers().into_iter().flat_map(|one| this.files.get(one));
            for handle in handles.filter(|handle| handle.may_map_to_write) {
                let _ =
                    this.notifier.get().map(|notifier| notifier.inval_inode(handle.inode, 0, 0));
            }
        });
        let _ = tokio::time::timeout(MAPPINGS_WRITTEN_WITHIN, writing_back).await;
        self.store.stop_writers().await;
    }

    /// Releases all handles after the mount has ended. `was_cut_off` means that the connection was
    /// aborted rather than unmounted, so the writers had not finished.
    pub async fn close(&self, was_cut_off: bool) {
        self.releases.close();
        self.releases.wait().await;
        // An unmount drops the releases that the kernel has queued, of files that were closed in full.
        for id in self.files.numbers().into_iter().filter(|_| !was_cut_off) {
            if self.files.get(id).is_ok_and(|handle| handle.holders(Holders::have_closed)) {
                self.release(id).await;
            }
        }
        self.store.stop_writers().await;
        for handle in self.files.numbers() {
            self.release(handle).await;
        }
    }
}
