//! Takes the kernel's requests. One that needs no waiting is answered on the thread that read it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Waker};

use fuser::{
    Errno, FileHandle, FopenFlags, Generation, INodeNo, InitFlags, KernelConfig, LockOwner,
    OpenFlags, ReplyAttr, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyOpen,
    ReplyStatfs, Request, RequestId,
};
use tierio_cache::{Counter, Error, Kind, MAX_NAME_BYTES, View};
use tokio::runtime::Handle;

use crate::callers::{Caller, Callers};
use crate::directories::OpenDirectory;
use crate::errno::errno;
use crate::files::OpenFile;
use crate::handles::Handles;
use crate::inodes::Inodes;

/// Also bounds the size of a read.
const MAX_REQUEST_BYTES: u32 = 1 << 20;
/// Read-ahead that waits on a stalled file counts here, and must not hold up that of others.
const BACKGROUND_REQUESTS: u16 = 4096;
const STATFS_BLOCK_BYTES: u32 = 4096;
const ALWAYS_LOGGED_FAILURES: u64 = 100;

pub struct Shared {
    pub view: View,
    pub inodes: Inodes,
    pub files: Handles<OpenFile>,
    pub directories: Handles<OpenDirectory>,
    pub callers: Callers,
    pub passthrough: AtomicBool,
    pub opens: Counter,
    pub passthrough_opens: Counter,
    pub served_bytes: Counter,
    pub failed_reads: Counter,
    failures: Counter,
}

impl Shared {
    pub fn new(view: View) -> Self {
        Self {
            inodes: Inodes::new(view.root.clone()),
            view,
            files: Handles::default(),
            directories: Handles::default(),
            callers: Callers::default(),
            passthrough: AtomicBool::new(false),
            opens: Counter::default(),
            passthrough_opens: Counter::default(),
            served_bytes: Counter::default(),
            failed_reads: Counter::default(),
            failures: Counter::default(),
        }
    }

    /// A number cannot say why, so the log does.
    pub fn failed(&self, path: &Path, error: &Error) -> Errno {
        let failures = self.failures.add(1) + 1;
        if failures <= ALWAYS_LOGGED_FAILURES || failures.is_power_of_two() {
            tracing::warn!(file = ?self.view.name_of(path), failures, "{error}");
        }
        errno(error)
    }
}

pub struct Filesystem {
    pub shared: Arc<Shared>,
    pub runtime: Handle,
}

impl Filesystem {
    fn serve<F>(&self, request: &Request, work: impl FnOnce(Arc<Shared>, Caller) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let _runtime = self.runtime.enter();
        let mut work = Box::pin(work(self.shared.clone(), Caller::of(request)));
        if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.runtime.spawn(work);
        }
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _request: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config
            .add_capabilities(InitFlags::FUSE_DO_READDIRPLUS)
            .map_err(|_| io::Error::other("the kernel's FUSE has no readdirplus"))?;
        // All that follows is for speed, and older kernels do without.
        for capability in [InitFlags::FUSE_PARALLEL_DIROPS, InitFlags::FUSE_ASYNC_DIO] {
            let _ = config.add_capabilities(capability);
        }
        let _ = config.set_max_write(MAX_REQUEST_BYTES);
        let _ = config.set_max_background(BACKGROUND_REQUESTS);
        // Two levels let the cache be on an overlay, as it is in a container.
        let passthrough = config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok()
            && config.set_max_stack_depth(2).is_ok();
        self.shared.passthrough.store(passthrough, Ordering::Relaxed);
        Ok(())
    }

    fn interrupt(&self, _request: &Request, interrupted: RequestId) -> Result<(), Errno> {
        self.shared.callers.interrupt(interrupted);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.serve(request, |shared, caller| async move {
            match shared.lookup(caller, parent, &name).await {
                Ok((ttl, attributes)) => reply.entry(&ttl, &attributes, Generation(0)),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn forget(&self, _request: &Request, number: INodeNo, lookups: u64) {
        self.shared.inodes.forget(number, lookups);
    }

    fn getattr(&self, request: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(request, |shared, caller| async move {
            match shared.attributes(caller, number).await {
                Ok((ttl, attributes)) => reply.attr(&ttl, &attributes),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn readlink(&self, _request: &Request, number: INodeNo, reply: ReplyData) {
        let inode = match self.shared.inodes.get(number) {
            Ok(inode) => inode,
            Err(errno) => return reply.error(errno),
        };
        let Kind::Symlink(target) = &inode.entry.kind else { return reply.error(Errno::EINVAL) };
        self.shared.view.note_link_followed(&inode.path, target.as_ref());
        reply.data(target.as_bytes());
    }

    fn open(&self, request: &Request, number: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        self.serve(
            request,
            |shared, caller| async move { shared.open(caller, number, reply).await },
        );
    }

    fn read(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.serve(request, |shared, caller| async move {
            shared.read(caller, handle, offset, len, reply).await;
        });
    }

    fn release(
        &self,
        _request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.shared.release(handle);
        reply.ok();
    }

    fn opendir(&self, _request: &Request, number: INodeNo, _flags: OpenFlags, reply: ReplyOpen) {
        match self.shared.open_directory(number) {
            Ok(handle) => reply.opened(handle, FopenFlags::empty()),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdirplus(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        self.serve(request, |shared, caller| async move {
            match shared.list(caller, handle, offset, &mut reply).await {
                Ok(()) => reply.ok(),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.shared.directories.remove(handle);
        reply.ok();
    }

    /// An origin has no size to tell, so `df` shows the cache.
    fn statfs(&self, _request: &Request, _number: INodeNo, reply: ReplyStatfs) {
        let cache = self.shared.view.cache();
        let (disk, memory) = (cache.disk_stats(), cache.memory_stats());
        let (capacity, used) = match disk.capacity_bytes {
            0 => (memory.capacity_bytes, memory.used_bytes),
            capacity => (capacity, disk.used_bytes),
        };
        let block = STATFS_BLOCK_BYTES;
        let (blocks, free) =
            (capacity / u64::from(block), capacity.saturating_sub(used) / u64::from(block));
        let name_limit = u32::try_from(MAX_NAME_BYTES).unwrap_or(u32::MAX);
        reply.statfs(blocks, free, free, 0, 0, block, name_limit, block);
    }
}
