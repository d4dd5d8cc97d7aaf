//! Opening and reading files, through the node or by passthrough.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{Errno, FileHandle, INodeNo, ReplyEmpty, ReplyOpen};
use serde::{Deserialize, Serialize};
use tierio_files::{Backing, Lendable, Piece, Reader};
use tierio_io::stash::{StashEntry, Stashed};
use tierio_types::error::Error;

use super::ReadOnlyState;
use super::inodes::VersionInode;
use crate::callers::Caller;
use crate::passthrough::RegisteredBacking;

/// The entry's word that says whether the origin has let the file be read.
const HAS_ACCESS: usize = 0;

#[derive(Serialize, Deserialize)]
struct StashedReadHandle {
    inode: u64,
    opened_by: u64,
}

impl Stashed for StashedReadHandle {
    const KIND: [u8; 8] = *b"ro-file ";
}

pub struct ReadHandle {
    inode: Arc<VersionInode>,
    /// Passthrough handles need a reader too, since the kernel still sends some read-ahead here.
    reader: Arc<Reader>,
    entry: StashEntry,
}

impl ReadOnlyState {
    /// Takes over the predecessor's open files, each at the version that it had.
    pub fn inherit_files(&self) {
        let backings = self.stash.take::<RegisteredBacking>().into_iter();
        let mut backings: HashMap<_, _> = backings.map(|one| (one.1.inode, one)).collect();
        for (entry, StashedReadHandle { inode, opened_by }) in self.stash.take() {
            let Ok(inode) = self.inodes.get(INodeNo(inode)) else { continue };
            let Ok(reader) = self.view.reader(&inode.path, &inode.entry).map(Arc::new) else {
                continue;
            };
            if entry.word(HAS_ACCESS) != 0 {
                reader.assume_access();
            }
            inode.openers.lock().inherit(backings.remove(&inode.number.0));
            self.files.inherit(entry.id(), ReadHandle { inode, reader, entry }, opened_by);
        }
        backings.into_values().for_each(|unused| self.passthrough.unregister(unused));
    }

    pub async fn open(&self, caller: Caller, number: INodeNo, is_direct: bool, reply: ReplyOpen) {
        self.files.unanswered(caller).into_iter().for_each(|handle| drop(self.close(handle)));
        let opening = async {
            let inode = self.inodes.get(number)?;
            let reader = self.view.open_file(&inode.path, &inode.entry);
            let reader = reader.map_err(|error| self.failed(&inode.path, &error))?;
            let ready = async {
                reader.check_access_at_open(inode.note_opened()).await?;
                let backing = if self.passthrough.is_on() { reader.backing().await } else { None };
                let way = match &backing {
                    Some(_) => "by passthrough",
                    None if !self.passthrough.is_on() => "through the node, as passthrough is off",
                    None => "through the node, as the disk has no whole and checked copy",
                };
                tracing::debug!(file = ?inode.path, "opening a file {way}");
                Ok((backing, inode.dropping_pages.clone().lock_owned().await))
            };
            let failed = |error: &Error| self.failed_at(&inode, error);
            let (backing, turn) = self.callers.ask(caller, ready, failed).await?;
            Ok((inode, reader, backing, turn))
        };
        match opening.await {
            Ok((inode, reader, backing, _turn)) => {
                self.answer_open(caller, inode, reader, backing, is_direct, reply);
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn answer_open(
        &self,
        caller: Caller,
        inode: Arc<VersionInode>,
        reader: Reader,
        backing: Option<Backing>,
        is_direct: bool,
        reply: ReplyOpen,
    ) {
        let mut openers = inode.openers.lock();
        if !openers.admit(backing.as_ref()) {
            inode.retire();
        }
        if inode.is_retired() {
            return reply.error(Errno::ESTALE);
        }
        let reads_through_node = is_direct && backing.as_ref().is_some_and(|b| !b.takes_direct_io);
        openers.add(inode.number, backing, &self.passthrough, &self.stash);
        let stashed = StashedReadHandle { inode: inode.number.0, opened_by: caller.request_id() };
        let entry = self.stash.add_with(&stashed, [reader.has_access().into(), 0]);
        let (number, file) =
            (entry.id(), ReadHandle { inode: inode.clone(), reader: reader.into(), entry });
        openers.answer(self.files.insert(number, file), reads_through_node, &self.counters, reply);
    }

    /// The handle leaves the stash before its backing does, and before the kernel is answered.
    fn close(&self, handle: FileHandle) -> Option<(Arc<VersionInode>, Arc<Reader>)> {
        let (inode, reader) =
            self.files.remove(handle).map(|it| (it.inode.clone(), it.reader.clone()))?;
        inode.openers.lock().remove(&self.passthrough);
        Some((inode, reader))
    }

    /// Closes a handle. After the last close of a file that was mostly read, its mirror is
    /// completed so that the next open can use passthrough.
    pub async fn release(&self, handle: FileHandle, reply: ReplyEmpty) {
        let closed = self.close(handle);
        reply.ok();
        let Some((inode, reader)) = &closed else { return };
        let is_mostly_read = inode.served_bytes.load(Ordering::Relaxed) > inode.entry.size / 2;
        if is_mostly_read && inode.openers.lock().is_empty() && reader.complete_backing().await {
            self.drop_pages(inode).await;
        }
    }

    /// Drops the kernel's cached pages of a file that now has passthrough. They are of no further
    /// use, and the next open would otherwise wait for their removal.
    async fn drop_pages(&self, inode: &VersionInode) {
        // With no opener there is no read under way, for which the kernel would wait unkillably.
        let _no_opens = inode.dropping_pages.lock().await;
        let notifier = self.notifier.get().filter(|_| inode.openers.lock().is_empty());
        if let (Some(notifier), number) = (notifier.cloned(), inode.number) {
            inode.served_bytes.store(0, Ordering::Relaxed);
            let _ = tokio::task::spawn_blocking(move || notifier.inval_inode(number, 0, 0)).await;
        }
    }

    pub fn lendable(&self, handle: FileHandle) -> Option<Lendable> {
        Some(Lendable::Object(self.files.get(handle).ok()?.reader.clone()))
    }

    pub async fn read(
        &self,
        caller: Caller,
        handle: FileHandle,
        offset: u64,
        len: u32,
    ) -> Result<Vec<Piece>, Errno> {
        let file = self.files.get(handle)?;
        file.inode.served_bytes.fetch_add(len.into(), Ordering::Relaxed);
        let read = file.reader.read(offset, len as usize);
        let outcome = self.callers.unless_stopped(caller, read).await?;
        file.entry.set_word(HAS_ACCESS, file.reader.has_access().into());
        outcome.map_err(|error| {
            self.counters.failed_reads.add(1);
            self.failed_at(&file.inode, &error)
        })
    }

    fn failed_at(&self, inode: &VersionInode, error: &Error) -> Errno {
        if let Error::Changed = error {
            inode.retire();
        }
        self.failed(&inode.path, error)
    }
}
