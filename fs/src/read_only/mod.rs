//! The read-only file system, which serves a [`View`] of an origin.
//!
//! Each version of a file has an inode of its own (`inodes`), so its contents never change and the
//! kernel may keep its pages and attributes for as long as it likes. Only names expire. An open
//! that finds its inode outdated fails with `ESTALE`, and the kernel then looks the name up again.
//!
//! This file decodes the kernel's requests. `directories` and `files` do the work.

mod directories;
mod files;
mod inodes;

use std::ffi::OsStr;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use fuser::{
    Errno, FileHandle, FopenFlags, Generation, INodeNo, InitFlags, IoctlFlags, KernelConfig,
    LockOwner, Notifier, OpenFlags, ReplyAttr, ReplyData, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyXattr, Request, RequestId,
};
use rustix::fs::OFlags;
use tierio_files::View;
use tierio_io::stash::Stash;
use tierio_local::socket::handle_token::SHOW_VERSION;
use tierio_types::entry::Kind;
use tierio_types::error::Error;
use tierio_types::xattrs::ACCESS_ACL;
use tierio_writes::Space;

use crate::attributes::ShownOwner;
use crate::callers::{Caller, Callers};
use crate::counters::MountCounters;
use crate::handle_tokens::answer_version;
use crate::handles::Handles;
use crate::passthrough::Passthrough;
use crate::serving::{self, Server};
use directories::OpenDirectory;
use files::ReadHandle;
use inodes::InodeTable;

pub struct ReadOnlyState {
    view: Arc<View>,
    inodes: InodeTable,
    files: Handles<ReadHandle>,
    directories: Handles<OpenDirectory>,
    callers: Callers,
    passthrough: Passthrough,
    /// Sends invalidations to the kernel. It is set once the mount exists.
    notifier: OnceLock<Notifier>,
    stash: Stash,
    pub counters: MountCounters,
}

impl ReadOnlyState {
    /// Takes up the inodes and handles that are in the stash.
    pub fn new(view: Arc<View>, owner: ShownOwner, stash: Stash) -> Arc<Self> {
        let (files, directories, callers, passthrough, notifier, counters) = Default::default();
        let inodes = InodeTable::open(&view, owner, stash.clone());
        let state = Self {
            view,
            inodes,
            files,
            directories,
            callers,
            passthrough,
            notifier,
            stash,
            counters,
        };
        state.inherit_directories();
        state.into()
    }

    /// Connects it to the kernel, before any request is read.
    pub fn attach(&self, notifier: Notifier, device: Arc<OwnedFd>) {
        self.notifier.get_or_init(|| notifier);
        self.passthrough.device.get_or_init(|| device);
        self.inherit_files();
    }

    fn failed(&self, path: &Path, error: &Error) -> Errno {
        self.counters.failed(|| self.view.name_of(path), error)
    }
}

pub struct ReadOnlyFs {
    pub state: Arc<ReadOnlyState>,
    pub server: Arc<Server>,
}

impl ReadOnlyFs {
    fn serve<F>(&self, request: &Request, work: impl FnOnce(Arc<ReadOnlyState>, Caller) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.server.serve(work(self.state.clone(), Caller::of(request)));
    }
}

impl fuser::Filesystem for ReadOnlyFs {
    fn init(&mut self, _request: &Request, config: &mut KernelConfig) -> io::Result<()> {
        serving::require(config, InitFlags::FUSE_DO_READDIRPLUS | InitFlags::FUSE_POSIX_ACL)?;
        self.server.negotiate(config);
        self.state.passthrough.negotiate(config);
        Ok(())
    }

    fn interrupt(&self, _request: &Request, interrupted: RequestId) -> Result<(), Errno> {
        self.state.callers.interrupt(interrupted)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            match state.lookup(caller, parent, &name).await {
                Ok((ttl, attributes)) => reply.entry(&ttl, &attributes, Generation(0)),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn forget(&self, _request: &Request, number: INodeNo, lookups: u64) {
        self.state.inodes.forget(number, lookups);
    }

    fn getattr(&self, request: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(request, |state, caller| async move {
            match state.entry(caller, number).await {
                Ok((ttl, entry)) => reply.attr(&ttl, &state.inodes.attributes(number, &entry)),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn readlink(&self, _request: &Request, number: INodeNo, reply: ReplyData) {
        let inode = match self.state.inodes.get(number) {
            Ok(inode) => inode,
            Err(errno) => return reply.error(errno),
        };
        let Kind::Symlink(target) = &inode.entry.kind else { return reply.error(Errno::EINVAL) };
        self.state.view.note_link_followed(&inode.path, target.as_ref());
        reply.data(target.as_bytes());
    }

    fn getxattr(
        &self,
        request: &Request,
        number: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        if name != ACCESS_ACL {
            return reply.error(Errno::ENODATA);
        }
        self.serve(request, |state, caller| async move {
            match state.entry(caller, number).await {
                Ok((_, entry)) => serving::answer_xattr(entry.acl.as_deref(), room, reply),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn listxattr(&self, request: &Request, number: INodeNo, room: u32, reply: ReplyXattr) {
        self.serve(request, |state, caller| async move {
            match state.entry(caller, number).await {
                Ok((_, entry)) => {
                    let names = entry.acl.map(|_| format!("{ACCESS_ACL}\0")).unwrap_or_default();
                    serving::answer_xattr(Some(names.as_bytes()), room, reply);
                }
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn open(
        &self,
        request: &Request,
        number: INodeNo,
        flags: OpenFlags,
        _: bool,
        reply: ReplyOpen,
    ) {
        let is_direct = OFlags::from_bits_retain(flags.0.cast_unsigned()).contains(OFlags::DIRECT);
        self.serve(request, |state, caller| async move {
            state.open(caller, number, is_direct, reply).await;
        });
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
        self.serve(request, |state, caller| async move {
            state.counters.answer_read(state.read(caller, handle, offset, len), reply).await;
        });
    }

    fn release(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, _| async move { state.release(handle, reply).await });
    }

    fn opendir(&self, _request: &Request, number: INodeNo, _flags: OpenFlags, reply: ReplyOpen) {
        match self.state.open_directory(number) {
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
        self.serve(request, |state, caller| async move {
            match state.list(caller, handle, offset, &mut reply).await {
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
        self.state.directories.remove(handle);
        reply.ok();
    }

    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        match command {
            SHOW_VERSION => answer_version(self.state.lendable(handle), reply),
            _ => self.server.handle_tokens.answer(handle, command, reply),
        }
    }

    /// An origin has no capacity to report, so `df` shows that of the cache.
    fn statfs(&self, _request: &Request, _number: INodeNo, reply: ReplyStatfs) {
        let cache = &self.state.view.cache;
        let (disk, memory) = (cache.disk_stats(), cache.memory.stats());
        let (capacity, used) = match disk.capacity_bytes {
            0 => (memory.capacity_bytes, memory.used_bytes),
            capacity => (capacity, disk.used_bytes),
        };
        let space = Space { capacity_bytes: capacity, free_bytes: capacity.saturating_sub(used) };
        serving::answer_statfs(&space, reply);
    }
}
