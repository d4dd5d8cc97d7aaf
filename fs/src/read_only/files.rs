//! Opening and reading files, through the node or by passthrough.

use std::sync::Arc;

use fuser::{Errno, FileHandle, FopenFlags, INodeNo, ReplyOpen};
use tierio_cache::{Backing, Error, Lendable, Piece, Reader};

use super::Shared;
use super::inodes::Inode;
use crate::callers::Caller;

pub struct OpenFile {
    inode: Arc<Inode>,
    /// Also for passthrough, where the kernel still sends some read-ahead here.
    reader: Arc<Reader>,
}

impl Shared {
    pub async fn open(&self, caller: Caller, number: INodeNo, reply: ReplyOpen) {
        let opening = async {
            let inode = self.inodes.get(number)?;
            let reader = self.view.open_file(&inode.path, &inode.entry);
            let reader = reader.map_err(|error| self.failed(&inode.path, &error))?;
            let backing = match self.passthrough.is_on() {
                true => self.callers.unless_stopped(caller, reader.backing()).await?,
                false => None,
            };
            Ok((OpenFile { inode, reader: reader.into() }, backing))
        };
        match opening.await {
            Ok((file, backing)) => self.answer_open(file, backing, reply),
            Err(errno) => reply.error(errno),
        }
    }

    fn answer_open(&self, file: OpenFile, backing: Option<Backing>, reply: ReplyOpen) {
        let inode = file.inode.clone();
        let mut openers = inode.openers.lock();
        if !openers.admit(backing.as_ref()) {
            inode.retire();
        }
        if inode.is_retired() {
            return reply.error(Errno::ESTALE);
        }
        openers.add(backing, &self.passthrough, &reply);
        let flags = FopenFlags::FOPEN_NOFLUSH | FopenFlags::FOPEN_KEEP_CACHE;
        openers.answer(self.files.insert(file), flags, &self.tally, reply);
    }

    pub fn release(&self, handle: FileHandle) {
        if let Some(file) = self.files.remove(handle) {
            file.inode.openers.lock().remove();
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
        let read = file.reader.read(offset, len as usize);
        self.callers.unless_stopped(caller, read).await?.map_err(|error| {
            self.tally.failed_reads.add(1);
            if let Error::Changed = error {
                file.inode.retire();
            }
            self.failed(&file.inode.path, &error)
        })
    }
}
