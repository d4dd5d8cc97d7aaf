//! The ioctls of a writable mount. Besides those for direct reads, a writer can discard what it
//! has written, or ask that nothing be published before a sync or a close.

use fuser::{Errno, FileHandle, IoctlFlags, ReplyIoctl, Request};
use tierio_local::socket::handle_token::{DISCARD, KEEP_WHOLE, SHOW_VERSION};

use super::WritableFs;
use crate::handle_tokens::answer_version;

pub fn answer(
    fs: &WritableFs,
    request: &Request,
    handle: FileHandle,
    flags: IoctlFlags,
    command: u32,
    reply: ReplyIoctl,
) {
    if command == SHOW_VERSION {
        return answer_version(fs.state.lendable(handle), reply);
    }
    if ![DISCARD, KEEP_WHOLE].contains(&command) || flags.contains(IoctlFlags::FUSE_IOCTL_DIR) {
        return fs.server.handle_tokens.answer(handle, command, reply);
    }
    let Some(handle) = fs.state.files.get(handle).ok().filter(|handle| handle.is_writer) else {
        return reply.error(Errno::EBADF);
    };
    if command == KEEP_WHOLE {
        handle.file.keep_whole();
        return reply.ioctl(0, &[]);
    }
    fs.serve(request, |state, caller| async move {
        let answer = |outcome| match outcome {
            Ok(()) => reply.ioctl(0, &[]),
            Err(errno) => reply.error(errno),
        };
        state.finish(caller, handle.inode, handle.file.discard(), answer).await;
    });
}
