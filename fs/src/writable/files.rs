//! Opens, creates, reads and truncates files.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{Errno, FileHandle, FopenFlags, INodeNo};
use rustix::fs::OFlags;
use tierio_files::{Lendable, Piece};
use tierio_types::attributes::Change;
use tierio_types::error::Error;
use tierio_writes::{
    Attempt, Caching, Close, Creation, Found, Intent, Name, OpenFile, Shape, Stat,
};

use super::WritableState;
use super::closing::Holders;
use super::convert::intent;
use super::handle::{OpenHandle, StashedHandle};
use super::processes;
use crate::callers::Caller;

/// How the node closes a file that it opened itself within one request.
const OWN_CLOSE: Close = Close { has_written: true, is_killed: false };

impl WritableState {
    fn add_handle(
        &self,
        caller: Caller,
        inode: INodeNo,
        file: Arc<dyn OpenFile>,
        asked: OFlags,
    ) -> (FileHandle, FopenFlags) {
        let (Caching { bypasses, refills }, intent) = (file.caching(), intent(asked, caller));
        let is_writer = intent.writes || intent.truncates || asked.contains(OFlags::CREATE);
        let reads_a_value = !is_writer && !self.store.has_one_inode_per_file();
        // Through the page cache, the kernel sends the parts of a large `O_DIRECT` read all at
        // once.
        let bypasses = bypasses && !(reads_a_value && asked.contains(OFlags::DIRECT));
        let mut flags = FopenFlags::empty();
        flags.set(
            FopenFlags::FOPEN_DIRECT_IO,
            bypasses && self.can_map_uncached.load(Ordering::Relaxed),
        );
        flags.set(FopenFlags::FOPEN_KEEP_CACHE, !refills);
        flags.set(FopenFlags::FOPEN_NOFLUSH, reads_a_value);
        let mut holders = Holders::default();
        if is_writer {
            holders.note(caller.thread, false);
        }
        self.counters.opens.add(1);
        let stashed = StashedHandle {
            opened_by: caller.request_id(),
            inode: inode.0,
            file: file.id(),
            is_writer,
            may_map_to_write: intent.reads && intent.writes,
            flags: flags.bits(),
            holders,
        };
        let handle = OpenHandle::new(self.stash.add(&stashed), stashed, file);
        (self.files.insert(handle.number, handle), flags)
    }

    /// The file that an earlier process has opened for this very request, and not told it of.
    fn unanswered(&self, caller: Caller) -> Option<Arc<OpenHandle>> {
        self.files.get(self.files.unanswered(caller)?).ok()
    }

    pub async fn open(
        &self,
        caller: Caller,
        inode: INodeNo,
        flags: OFlags,
        clears_set_id: bool,
    ) -> Result<(FileHandle, FopenFlags), Errno> {
        if let Some(handle) = self.unanswered(caller) {
            return Ok((FileHandle(handle.number), handle.flags));
        }
        let file = match self
            .callers
            .unless_stopped(caller, self.store.open(inode.0, intent(flags, caller)))
            .await?
        {
            // `ESTALE` makes the kernel look the name up again.
            Err(Error::Changed) => return Err(Errno::ESTALE),
            opened => opened.map_err(|error| self.failed(inode, &error))?,
        };
        if clears_set_id {
            file.clear_set_id();
        }
        if let Some(notifier) = self.notifier.get().filter(|_| file.caching().refills) {
            // This invalidates only attributes. It touches no pages, and so cannot wait for a
            // request.
            let _ = notifier.inval_inode(inode, -1, 0);
        }
        Ok(self.add_handle(caller, inode, file, flags - OFlags::CREATE))
    }

    pub async fn create(
        &self,
        caller: Caller,
        attempt: &Attempt,
        name: Name<'_>,
        creation: Creation,
        flags: OFlags,
    ) -> Result<(Found, FileHandle, FopenFlags), Errno> {
        if let Some(handle) = self.unanswered(caller) {
            let stat = self.ask(caller, handle.inode, self.store.stat(handle.inode.0)).await?;
            return Ok(((handle.inode.0, stat), FileHandle(handle.number), handle.flags));
        }
        let creating = self.create_once(attempt, name, creation, intent(flags, caller));
        let (found, file) =
            match self.callers.ask(caller, creating, |error| self.failed_at(name, error)).await {
                // `ESTALE` makes the kernel look the file up and open it, checking the caller's
                // rights.
                Err(Errno::EEXIST) if !flags.contains(OFlags::EXCL) => return Err(Errno::ESTALE),
                created => created?,
            };
        let (handle, flags) =
            self.add_handle(caller, INodeNo(found.0), file, flags | OFlags::CREATE);
        Ok((found, handle, flags))
    }

    async fn create_once(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        creation: Creation,
        intent: Intent,
    ) -> tierio_types::error::Result<(Found, Arc<dyn OpenFile>)> {
        let created = self.store.create(name, creation, intent).await;
        // The kernel checks no rights now, so this must not be a file that another machine has made.
        let is_ours = |(_, it): &Found| {
            (&it.shape, it.size, it.attributes.access.uid) == (&Shape::File, 0, creation.access.uid)
        };
        let Some(found) = self.made_before(attempt, name, &created, is_ours).await? else {
            return created;
        };
        let opened =
            self.store.open(found.0, Intent { writes: true, truncates: false, ..intent }).await;
        opened.inspect_err(|_| self.store.forget(found.0, 1)).map(|file| (found, file))
    }

    /// Creates an empty file without leaving it open, as `mknod` does.
    pub async fn create_closed(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        creation: Creation,
    ) -> tierio_types::error::Result<Found> {
        let intent = Intent { reads: false, writes: true, truncates: false, thread: 0 };
        let (found, file) = self.create_once(attempt, name, creation, intent).await?;
        let closed = file.close(OWN_CLOSE).await;
        file.release().await;
        closed.inspect_err(|_| self.store.forget(found.0, 1)).map(|()| found)
    }

    /// Reads from a handle. A page fault is the last moment at which a write through a mapping can
    /// be refused, so page-ins on writable handles are checked first.
    pub async fn read(
        &self,
        caller: Caller,
        handle: FileHandle,
        offset: u64,
        len: usize,
        is_page_in: bool,
    ) -> Result<Vec<Piece>, Errno> {
        let handle = self.files.get(handle)?;
        let reading = async {
            let checked = if is_page_in && handle.may_map_to_write {
                handle.file.check_mapping(len)
            } else {
                Ok(())
            };
            checked.or_else(|error| {
                if processes::may_be_faulting(caller.thread) { Err(error) } else { Ok(()) }
            })?;
            handle.file.read(offset, len).await
        };
        self.ask(caller, handle.inode, reading).await.inspect_err(|errno| {
            self.counters.failed_reads.add((*errno != Errno::EINTR).into());
        })
    }

    pub fn lendable(&self, handle: FileHandle) -> Option<Lendable> {
        // Whoever may only write a file must not read it by its token.
        let may_read = |handle: &Arc<OpenHandle>| !handle.is_writer || handle.may_map_to_write;
        self.files.get(handle).ok().filter(may_read)?.file.lendable()
    }

    pub async fn change(
        &self,
        caller: Caller,
        inode: INodeNo,
        handle: Option<FileHandle>,
        size: Option<u64>,
        mut change: Change,
        clears_set_id: bool,
    ) -> tierio_types::error::Result<Stat> {
        let handle = handle.map(|handle| self.files.get(handle).map_err(|_| rustix::io::Errno::IO));
        match (size, handle.filter(|_| size.is_some()).transpose()?) {
            (None, _) => {}
            (Some(size), Some(handle)) => {
                handle.change_holders(|holders| holders.note(caller.thread, true));
                handle.file.set_size(size).await?;
            }
            (Some(size), None) => self.truncate_closed(caller, inode, size).await?,
        }
        if clears_set_id && change.mode.is_none() {
            let access = self.store.stat(inode.0).await?.attributes.access;
            change.mode = Some(access.mode_without_set_id()).filter(|mode| *mode != access.mode);
        }
        self.store.change(inode.0, &change).await
    }

    async fn truncate_closed(
        &self,
        caller: Caller,
        inode: INodeNo,
        size: u64,
    ) -> tierio_types::error::Result<()> {
        let intent = Intent { reads: false, writes: true, truncates: false, thread: caller.thread };
        let file = self.store.open(inode.0, intent).await?;
        let outcome = async {
            file.set_size(size).await?;
            file.close(OWN_CLOSE).await
        };
        let outcome = outcome.await;
        file.release().await;
        outcome
    }
}
