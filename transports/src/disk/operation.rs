//! One read or write, which may take the kernel several steps.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use io_uring::{opcode, squeue, types};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::arena::{Buffer, PAGE_BYTES};

pub enum Transfer {
    Read(Buffer, oneshot::Sender<io::Result<Buffer>>),
    Write(Arc<Buffer>, oneshot::Sender<io::Result<()>>),
}

pub struct Operation {
    file: Arc<File>,
    offset: u64,
    moved_bytes: usize,
    transfer: Transfer,
    _place: OwnedSemaphorePermit,
}

impl Operation {
    pub fn new(
        file: Arc<File>,
        offset: u64,
        transfer: Transfer,
        place: OwnedSemaphorePermit,
    ) -> Self {
        Self { file, offset, moved_bytes: 0, transfer, _place: place }
    }

    /// The next step for a ring. It points into the arena, so `self` may move but must live.
    #[expect(clippy::cast_possible_truncation, reason = "a buffer is at most 1 MiB")]
    pub fn next_entry(&mut self) -> squeue::Entry {
        let fd = types::Fd(self.file.as_raw_fd());
        let offset = self.offset + self.moved_bytes as u64;
        match &mut self.transfer {
            Transfer::Read(buffer, _) => {
                let rest = &mut buffer.padded_mut()[self.moved_bytes..];
                opcode::Read::new(fd, rest.as_mut_ptr(), rest.len() as u32).offset(offset).build()
            }
            Transfer::Write(buffer, _) => {
                let rest = &buffer.padded()[self.moved_bytes..];
                opcode::Write::new(fd, rest.as_ptr(), rest.len() as u32).offset(offset).build()
            }
        }
    }

    pub fn run_blocking(mut self) {
        loop {
            let offset = self.offset + self.moved_bytes as u64;
            let step = match &mut self.transfer {
                Transfer::Read(buffer, _) => {
                    self.file.read_at(&mut buffer.padded_mut()[self.moved_bytes..], offset)
                }
                Transfer::Write(buffer, _) => {
                    self.file.write_at(&buffer.padded()[self.moved_bytes..], offset)
                }
            };
            match self.advance(step) {
                Some(unfinished) => self = unfinished,
                None => return,
            }
        }
    }

    /// Takes the result of a step. Returns the operation if it needs another.
    pub fn advance(mut self, step: io::Result<usize>) -> Option<Self> {
        let (needed_bytes, is_read) = match &self.transfer {
            Transfer::Read(buffer, _) => (buffer.len(), true),
            Transfer::Write(buffer, _) => (buffer.padded_len(), false),
        };
        let outcome = match step {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Some(self),
            Err(error) => Err(error),
            Ok(count) if self.moved_bytes + count >= needed_bytes => Ok(()),
            // Direct I/O cannot go on from the middle of a page, where only a file's end stops it.
            Ok(count) if is_read && (count == 0 || count % PAGE_BYTES != 0) => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            Ok(0) => Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => {
                self.moved_bytes += count;
                return Some(self);
            }
        };
        match self.transfer {
            Transfer::Read(buffer, done) => drop(done.send(outcome.map(|()| buffer))),
            Transfer::Write(buffer, done) => {
                drop(buffer);
                drop(done.send(outcome));
            }
        }
        None
    }
}
