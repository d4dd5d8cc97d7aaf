//! Request handling that the read-only and the writable file system share.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};

use fuser::{Errno, InitFlags, KernelConfig, ReplyEmpty, ReplyStatfs, ReplyXattr};
use tierio_io::allocator::FUSE_WRITE_BYTES;
use tierio_types::entry::MAX_NAME_BYTES;
use tierio_writes::Space;
use tokio::runtime::Handle;

use crate::connection::KernelTerms;
use crate::handle_tokens::HandleTokens;

/// The limit on the kernel's background requests. It is high because read-ahead on a stalled file
/// counts against it, and must not hold up read-ahead on other files.
const BACKGROUND_REQUESTS: u16 = 4096;
const STATFS_BLOCK_BYTES: u32 = 4096;

/// What serves a mount's requests, whichever file system it has.
pub struct Server {
    pub runtime: Handle,
    pub handle_tokens: HandleTokens,
    pub terms: OnceLock<KernelTerms>,
    is_paused: AtomicBool,
}

impl Server {
    pub fn new(runtime: Handle, handle_tokens: HandleTokens) -> Self {
        Self { runtime, handle_tokens, terms: OnceLock::new(), is_paused: false.into() }
    }

    /// A request that needs no waiting is answered on the thread that read it.
    pub fn serve(&self, work: impl Future<Output = ()> + Send + 'static) {
        if self.is_paused() {
            // Dropping the request would answer it with an error.
            return std::mem::forget(work);
        }
        let _runtime = self.runtime.enter();
        let mut work = Box::pin(work);
        if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.runtime.spawn(work);
        }
    }

    /// Leaves all further requests to the successor, if the kernel can send them again.
    pub fn pause(&self) {
        let can_resend = self.terms.get().is_some_and(|terms| terms.can_resend());
        self.is_paused.store(can_resend, Ordering::Relaxed);
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused.load(Ordering::Relaxed)
    }

    /// Asks for options that only improve speed, so it is no error if an older kernel lacks them.
    pub fn negotiate(&self, config: &mut KernelConfig) {
        self.terms.get_or_init(|| KernelTerms::of(config));
        for capability in [InitFlags::FUSE_PARALLEL_DIROPS, InitFlags::FUSE_ASYNC_DIO] {
            let _ = config.add_capabilities(capability);
        }
        let _ = config.set_max_write(FUSE_WRITE_BYTES);
        let _ = config.set_max_background(BACKGROUND_REQUESTS);
    }
}

pub fn require(config: &mut KernelConfig, capabilities: InitFlags) -> io::Result<()> {
    let lacks = |missing| io::Error::other(format!("the kernel's FUSE has no {missing:?}"));
    config.add_capabilities(capabilities).map_err(lacks)
}

/// Replies with an extended attribute, or with its size if the caller's buffer (`room`) is empty.
pub fn answer_xattr(value: Option<&[u8]>, room: u32, reply: ReplyXattr) {
    let Some(value) = value else { return reply.error(Errno::ENODATA) };
    match u32::try_from(value.len()) {
        Ok(len) if room == 0 => reply.size(len),
        Ok(len) if len <= room => reply.data(value),
        _ => reply.error(Errno::ERANGE),
    }
}

pub fn answer_statfs(space: &Space, reply: ReplyStatfs) {
    let block = STATFS_BLOCK_BYTES;
    let [blocks, free] = [space.capacity_bytes, space.free_bytes].map(|n| n / u64::from(block));
    let name_limit = u32::try_from(MAX_NAME_BYTES).unwrap_or(u32::MAX);
    reply.statfs(blocks, free, free, 0, 0, block, name_limit, block);
}

pub fn done(reply: ReplyEmpty) -> impl FnOnce(Result<(), Errno>) {
    |outcome| match outcome {
        Ok(()) => reply.ok(),
        Err(errno) => reply.error(errno),
    }
}
