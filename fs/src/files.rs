//! Opening and reading files, through the node or by passthrough.

use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{BackingId, Errno, FileHandle, FopenFlags, INodeNo, ReplyData, ReplyOpen};
use tierio_cache::{Backing, Error, Reader, Stamp};

use crate::callers::Caller;
use crate::filesystem::Shared;
use crate::inodes::Inode;

/// The kernel fails an open whose mode differs from that of the inode's other open files, so the
/// first opener decides for all.
#[derive(Default)]
pub struct Openers {
    count: usize,
    passthrough: Option<(BackingId, Stamp)>,
}

pub struct OpenFile {
    inode: Arc<Inode>,
    /// Also for passthrough, where the kernel still sends some read-ahead here.
    reader: Reader,
}

impl Shared {
    pub async fn open(&self, caller: Caller, number: INodeNo, reply: ReplyOpen) {
        let opening = async {
            let inode = self.inodes.get(number)?;
            let reader = self.view.open_file(&inode.path, &inode.entry);
            let reader = reader.map_err(|error| self.failed(&inode.path, &error))?;
            let backing = match self.passthrough.load(Ordering::Relaxed) {
                true => self.callers.unless_stopped(caller, reader.backing()).await?,
                false => None,
            };
            Ok((OpenFile { inode, reader }, backing))
        };
        match opening.await {
            Ok((file, backing)) => self.answer_open(file, backing, reply),
            Err(errno) => reply.error(errno),
        }
    }

    fn answer_open(&self, file: OpenFile, backing: Option<Backing>, reply: ReplyOpen) {
        let inode = file.inode.clone();
        let mut openers = inode.openers.lock();
        let stamp = backing.as_ref().map(|backing| backing.stamp);
        if openers.passthrough.as_ref().is_some_and(|(_, in_use)| stamp != Some(*in_use)) {
            // The others hold a mirror that has since been evicted or found damaged.
            inode.retire();
        }
        if inode.is_retired() {
            return reply.error(Errno::ESTALE);
        }
        if let Some(backing) = backing.filter(|_| openers.count == 0) {
            match reply.open_backing(&backing.file) {
                Ok(id) => openers.passthrough = Some((id, backing.stamp)),
                Err(error) => self.passthrough_failed(&error),
            }
        }
        openers.count += 1;
        self.opens.add(1);
        let handle = self.files.insert(file);
        match &openers.passthrough {
            Some((id, _)) => {
                self.passthrough_opens.add(1);
                reply.opened_passthrough(handle, FopenFlags::FOPEN_NOFLUSH, id);
            }
            None => reply.opened(handle, FopenFlags::FOPEN_NOFLUSH | FopenFlags::FOPEN_KEEP_CACHE),
        }
    }

    fn passthrough_failed(&self, error: &std::io::Error) {
        let is_passing = error.kind() == std::io::ErrorKind::OutOfMemory;
        if !is_passing && self.passthrough.swap(false, Ordering::Relaxed) {
            tracing::info!("going on without passthrough, which needs CAP_SYS_ADMIN: {error}");
        }
    }

    pub fn release(&self, handle: FileHandle) {
        if let Some(file) = self.files.remove(handle) {
            let mut openers = file.inode.openers.lock();
            openers.count -= 1;
            if openers.count == 0 {
                openers.passthrough = None;
            }
        }
    }

    pub async fn read(
        &self,
        caller: Caller,
        handle: FileHandle,
        offset: u64,
        len: u32,
        reply: ReplyData,
    ) {
        let reading = async {
            let file = self.files.get(handle)?;
            let read = file.reader.read(offset, len as usize);
            self.callers.unless_stopped(caller, read).await?.map_err(|error| {
                self.failed_reads.add(1);
                if let Error::Changed = error {
                    file.inode.retire();
                }
                self.failed(&file.inode.path, &error)
            })
        };
        match reading.await {
            Ok(pieces) => {
                let slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
                self.served_bytes.add(slices.iter().map(|slice| slice.len()).sum());
                reply.data_vectored(&slices);
            }
            Err(errno) => reply.error(errno),
        }
    }
}
