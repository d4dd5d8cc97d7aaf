//! Serves `write`. A write that needs no waiting is done on the thread that read the request.
//! Any other is copied out of that thread's buffer and finished on the runtime.

use std::sync::Arc;

use fuser::{FopenFlags, ReplyWrite, Request, WriteFlags};
use rustix::fs::OFlags;
use tierio_writes::{Close, Position};

use super::handle::OpenHandle;
use super::{WritableFs, WritableState};
use crate::callers::Caller;

pub struct FuseWrite<'a> {
    pub offset: u64,
    pub bytes: &'a [u8],
    pub kind: WriteFlags,
    /// The open file's flags at the time of the write.
    pub flags: OFlags,
}

pub fn write(
    fs: &WritableFs,
    request: &Request,
    handle: Arc<OpenHandle>,
    FuseWrite { offset, bytes, kind, flags }: FuseWrite<'_>,
    reply: ReplyWrite,
) {
    let len = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
    let bypasses = handle.flags.contains(FopenFlags::FOPEN_DIRECT_IO);
    let is_of_mapping = kind.contains(WriteFlags::FUSE_WRITE_CACHE);
    let caller = Caller::of(request);
    let offset = match !is_of_mapping && bypasses && flags.contains(OFlags::APPEND) {
        true => handle.appended_at(caller, bytes.len()),
        false => Some(offset),
    };
    let fixed = offset.map(if is_of_mapping { Position::Mapped } else { Position::At });
    if !is_of_mapping {
        handle.change_holders(|holders| holders.note(caller.thread, true));
    }
    if kind.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID) {
        handle.file.clear_set_id();
    }
    let is_killed = is_of_mapping && fs.state.is_mapper_killed(&handle);
    // The kernel syncs only what goes through its page cache.
    let must_sync = bypasses && !is_of_mapping && flags.intersects(OFlags::SYNC);
    let _runtime = fs.server.runtime.enter();
    let may_try = !must_sync && !is_killed && !fs.server.is_paused();
    if may_try && try_write(&fs.state, &handle, caller, fixed, bytes) {
        fs.state.counters.written_bytes.add(bytes.len());
        return reply.written(len);
    }
    let bytes = bytes.to_owned();
    fs.serve(request, |state, caller| async move {
        let (file, answer) = (&handle.file, |outcome| match outcome {
            Ok(()) => reply.written(len),
            Err(errno) => reply.error(errno),
        });
        let note = |end| handle.note_append(caller, Some(end));
        let writing = file.write(fixed.unwrap_or(Position::End(&note)), &bytes);
        if let Err(errno) = state.ask(caller, handle.inode, writing).await {
            return answer(Err(errno));
        }
        state.counters.written_bytes.add(bytes.len());
        let finishing = async {
            match () {
                () if is_killed => file.close(Close { has_written: true, is_killed }).await,
                () if must_sync => file.sync().await,
                () => Ok(()),
            }
        };
        state.finish(caller, handle.inode, finishing, answer).await;
    });
}

/// Writes on the calling thread if that needs no waiting, which spares a copy of the bytes.
/// Without a `fixed` position it appends. Returns whether it wrote.
fn try_write(
    state: &WritableState,
    handle: &OpenHandle,
    caller: Caller,
    fixed: Option<Position<'_>>,
    bytes: &[u8],
) -> bool {
    let (disk_permit, note) =
        (state.disk_permits.try_acquire(), |end| handle.note_append(caller, Some(end)));
    let position = fixed.unwrap_or(Position::End(&note));
    let has_written = handle.file.try_write(position, bytes, disk_permit.is_ok());
    if !has_written && fixed.is_none() {
        handle.note_append(caller, None);
    }
    has_written
}
