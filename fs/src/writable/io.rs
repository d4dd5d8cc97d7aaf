//! Reading and changing an open file's bytes.

use std::ops::Range;

use fuser::{Errno, FileHandle};
use futures::FutureExt;
use tierio_cache::{Content, Error, Lendable, Piece, Stage};

use super::Shared;
use super::file::{Data, Gap, Handle};
use crate::callers::Caller;

#[derive(Clone, Copy)]
pub enum Position {
    At(u64),
    End,
}

pub struct Allocation {
    pub range: Range<u64>,
    pub keeps_size: bool,
    pub clears: bool,
    pub reserves: bool,
}

impl Position {
    fn in_file_of(self, size: u64) -> u64 {
        if let Self::At(offset) = self { offset } else { size }
    }
}

impl Shared {
    pub async fn read(
        &self,
        caller: Caller,
        handle: FileHandle,
        offset: u64,
        len: u32,
    ) -> Result<Vec<Piece>, Errno> {
        let handle = self.files.get(handle)?;
        let reading = async {
            let content = match &*handle.file.data.read().await {
                Data::Absent => return Err(rustix::io::Errno::NOENT.into()),
                Data::Staged(stage) => return stage.read(offset, len as usize).await,
                Data::Whole(content) => content.clone(),
            };
            content.read(offset, len as usize).await
        };
        let failed = |error: &Error| {
            self.tally.failed_reads.add(1);
            self.failed_at(handle.inode, error)
        };
        self.callers.ask(caller, reading, failed).await
    }

    pub async fn lendable(&self, handle: FileHandle) -> Option<Lendable> {
        let handle = self.files.get(handle).ok()?;
        let Data::Whole(content) = &*handle.file.data.read().await else { return None };
        content.lendable()
    }

    /// A file's first change copies it, as far as `kept_bytes`.
    pub async fn stage<'a>(
        &self,
        data: &'a mut Data,
        kept_bytes: u64,
    ) -> Result<&'a mut Stage, Error> {
        if !matches!(data, Data::Staged(_)) {
            let mut stage = self.store.stage();
            if let Data::Whole(content) = data {
                stage.fill_from(&**content, kept_bytes).await?;
            }
            *data = Data::Staged(stage);
        }
        let Data::Staged(stage) = data else { unreachable!("it has just been staged") };
        Ok(stage)
    }

    fn check_change(&self, handle: &Handle, size: u64) -> Result<(), Error> {
        let grows = {
            let status = handle.file.status.lock();
            if status.is_abandoned {
                return Err(Error::Invalid(
                    "another writer of the file was killed or failed, so it is discarded".into(),
                ));
            }
            size > status.stat.size
        };
        let has_name = || {
            let tree = self.tree.lock();
            tree.inode(handle.inode).is_ok_and(|inode| tree.node(inode.node).is_linked)
        };
        if grows && has_name() { self.store.check_size(size) } else { Ok(()) }
    }

    fn note_written(&self, caller: Caller, handle: &Handle, range: Range<u64>, size: u64) {
        self.tally.written_bytes.add(tierio_transports::to_usize(range.end - range.start));
        let mut status = handle.file.status.lock();
        status.gaps.retain(|gap| gap.thread != caller.thread || !range.contains(&gap.offset));
        status.note_change(handle, size);
    }

    /// Spares a copy of the bytes, if nothing has to be waited for. Returns whether it is done.
    pub fn write_at_once(
        &self,
        caller: Caller,
        handle: &Handle,
        position: Position,
        bytes: &[u8],
    ) -> bool {
        let Ok(mut data) = handle.file.data.try_write() else { return false };
        let Data::Staged(stage) = &mut *data else { return false };
        let offset = position.in_file_of(stage.size());
        let range = offset..offset.saturating_add(bytes.len() as u64);
        let has_room = self.check_change(handle, range.end).is_ok()
            && matches!(stage.make_room(range.clone()).now_or_never(), Some(Ok(())));
        let turn = (has_room && stage.is_on_disk()).then(|| self.disk_turns.try_acquire());
        let is_done =
            has_room && !matches!(turn, Some(Err(_))) && stage.write_now(offset, bytes).is_ok();
        if is_done {
            self.note_written(caller, handle, range, stage.size());
        }
        is_done
    }

    pub async fn write(
        &self,
        caller: Caller,
        handle: &Handle,
        position: Position,
        bytes: &[u8],
    ) -> Result<(), Errno> {
        let writing = async {
            let mut data = handle.file.data.write().await;
            let offset = position.in_file_of(handle.file.status.lock().stat.size);
            let range = offset..offset.saturating_add(bytes.len() as u64);
            self.check_change(handle, range.end)?;
            let stage = self.stage(&mut data, u64::MAX).await?;
            stage.write(offset, bytes).await?;
            self.note_written(caller, handle, range, stage.size());
            Ok(())
        };
        let outcome =
            self.callers.ask(caller, writing, |error| self.failed_at(handle.inode, error)).await;
        outcome.inspect_err(|&errno| {
            let mut status = handle.file.status.lock();
            let offset = position.in_file_of(status.stat.size);
            let errno = if errno == Errno::EINTR { Errno::EIO } else { errno };
            let gap = Gap { offset, thread: caller.thread, errno };
            if status.gaps.last() != Some(&gap) {
                status.gaps.push(gap);
            }
            status.note_changer(handle);
        })
    }

    pub async fn set_size(&self, caller: Caller, handle: &Handle, size: u64) -> Result<(), Errno> {
        let resizing = async {
            let mut data = handle.file.data.write().await;
            self.check_change(handle, size)?;
            self.stage(&mut data, size).await?.set_size(size).await?;
            let mut status = handle.file.status.lock();
            status.gaps.retain(|gap| gap.offset < size);
            status.note_change(handle, size);
            Ok(())
        };
        self.callers.ask(caller, resizing, |error| self.failed_at(handle.inode, error)).await
    }

    pub async fn allocate(
        &self,
        caller: Caller,
        handle: FileHandle,
        asked: Allocation,
    ) -> Result<(), Errno> {
        let handle = self.files.get(handle)?;
        let allocating = async {
            let mut data = handle.file.data.write().await;
            let old_size = handle.file.status.lock().stat.size;
            let size = if asked.keeps_size { old_size } else { old_size.max(asked.range.end) };
            self.check_change(&handle, size)?;
            let stage = self.stage(&mut data, u64::MAX).await?;
            if asked.reserves {
                stage.make_room(asked.range.clone()).await?;
            }
            if asked.clears {
                stage.clear(asked.range).await?;
            }
            stage.set_size(size).await?;
            if asked.clears || size > old_size {
                handle.file.status.lock().note_change(&handle, size);
            }
            Ok(())
        };
        self.callers.ask(caller, allocating, |error| self.failed_at(handle.inode, error)).await
    }
}
