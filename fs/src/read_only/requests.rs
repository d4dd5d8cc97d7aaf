//! Decodes the kernel's requests, and passes each to the code that serves it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileHandle, FopenFlags, Generation, INodeNo, InitFlags, IoctlFlags,
    KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyWrite,
    ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::OFlags;
use tierio_local::socket::handle_token::SHOW_VERSION;
use tierio_types::entry::Kind;
use tierio_types::xattrs::ACCESS_ACL;
use tierio_writes::Space;

use super::ReadOnlyState;
use super::changes::Changing;
use super::upper::{Overlay, Upper, is_upper};
use crate::callers::Caller;
use crate::handle_tokens::answer_version;
use crate::serving::{self, Server, done};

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

    fn make(
        &self,
        request: &Request,
        (parent, name): (INodeNo, OsString),
        make: impl FnOnce(Overlay<'_>, &Path) -> tierio_types::error::Result<()> + Send + 'static,
        reply: ReplyEntry,
    ) {
        self.serve(request, |state, caller| async move {
            let changing = Changing::new(&state, caller);
            match changing.make((parent, &name), make).await {
                Ok(attributes) => reply.entry(&Duration::ZERO, &attributes, Generation(0)),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn remove(
        &self,
        request: &Request,
        (parent, name): (INodeNo, OsString),
        is_directory: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, caller| async move {
            let changing = Changing::new(&state, caller);
            done(reply)(changing.remove((parent, &name), is_directory).await);
        });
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
        self.state.forget(number, lookups);
    }

    fn getattr(&self, request: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(request, |state, caller| async move {
            match state.attributes(caller, number).await {
                Ok((ttl, attributes)) => reply.attr(&ttl, &attributes),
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
        if name != ACCESS_ACL || is_upper(number) {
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
        if is_upper(number) {
            return serving::answer_xattr(Some(&[]), room, reply);
        }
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
        let flags = OFlags::from_bits_retain(flags.0.cast_unsigned());
        self.serve(request, |state, caller| async move {
            let opened = match state.upper_files(number) {
                Some(files) => files.open(caller, number),
                None if flags.intersects(OFlags::WRONLY | OFlags::RDWR) => {
                    Changing::new(&state, caller).copy_up(number).await
                }
                None => {
                    return state.open(caller, number, flags.contains(OFlags::DIRECT), reply).await;
                }
            };
            match opened {
                Ok(handle) => reply.opened(handle, FopenFlags::empty()),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn read(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.serve(request, |state, caller| async move {
            match state.upper_files(number) {
                Some(files) => {
                    state.counters.answer_read(files.read(handle, offset, len), reply).await
                }
                None => {
                    state.counters.answer_read(state.read(caller, handle, offset, len), reply).await
                }
            }
        });
    }

    fn release(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        _flags: OpenFlags,
        _owner: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, _| async move {
            let Some(files) = state.upper_files(number) else {
                return state.release(handle, reply).await;
            };
            files.release(number, handle);
            reply.ok();
        });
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
        number: INodeNo,
        handle: FileHandle,
        _: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        match command {
            _ if is_upper(number) => reply.error(Errno::ENOTTY),
            SHOW_VERSION => answer_version(self.state.lendable(handle), reply),
            _ => self.server.handle_tokens.answer(handle, command, reply),
        }
    }

    fn setattr(
        &self,
        request: &Request,
        number: INodeNo,
        mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        _handle: Option<FileHandle>,
        _created: Option<SystemTime>,
        _attributes_changed: Option<SystemTime>,
        _backed_up: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        _clears_set_id: bool,
        reply: ReplyAttr,
    ) {
        self.serve(request, |state, caller| async move {
            match Changing::new(&state, caller)
                .change(number, mode, size, [accessed, modified])
                .await
            {
                Ok(attributes) => reply.attr(&Duration::ZERO, &attributes),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            (parent, name.into()),
            move |it, path| it.make_directory(path, mode & !umask),
            reply,
        );
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let target = target.to_owned();
        self.make(
            request,
            (parent, name.into()),
            move |it, path| it.make_symlink(path, &target),
            reply,
        );
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, (parent, name.into()), false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, (parent, name.into()), true, reply);
    }

    /// The kernel has seen to `RENAME_NOREPLACE` already.
    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        self.serve(request, |state, caller| async move {
            let (from, to) = ((parent, &*name), (new_parent, &*new_name));
            let changing = Changing::new(&state, caller);
            done(reply)(changing.rename(from, to).await);
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let is_exclusive = OFlags::from_bits_retain(flags.cast_unsigned()).contains(OFlags::EXCL);
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            let changing = Changing::new(&state, caller);
            let creating = async {
                let made = changing
                    .make((parent, &name), |it, path| it.create(path, mode & !umask))
                    .await?;
                Ok((
                    made,
                    state.upper_files(made.ino).ok_or(Errno::EEXIST)?.open(caller, made.ino)?,
                ))
            };
            match creating.await {
                Ok((made, handle)) => reply.created(
                    &Duration::ZERO,
                    &made,
                    Generation(0),
                    handle,
                    FopenFlags::empty(),
                ),
                // Another mount has made it. The kernel now looks it up again, and opens that.
                Err(Errno::EEXIST) if !is_exclusive => reply.error(Errno::ESTALE),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn write(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (len, bytes) = (u32::try_from(bytes.len()).unwrap_or(u32::MAX), bytes.to_vec());
        self.serve(request, |state, _| async move {
            let Some(files) = state.upper_files(number) else { return reply.error(Errno::EROFS) };
            match files.write(handle, offset, bytes).await {
                Ok(()) => reply.written(len),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn fsync(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, _| async move {
            let Some(files) = state.upper_files(number) else { return reply.ok() };
            done(reply)(files.with_file(handle, std::fs::File::sync_all).await);
        });
    }

    fn fsyncdir(
        &self,
        request: &Request,
        number: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, caller| async move {
            match state.takes_changes() {
                true => done(reply)(Changing::new(&state, caller).sync_directory(number).await),
                false => reply.ok(),
            }
        });
    }

    /// An origin has no capacity to report, so `df` shows that of the cache, or of the disk that
    /// programs write to.
    fn statfs(&self, _request: &Request, _number: INodeNo, reply: ReplyStatfs) {
        if let Some(Ok(space)) = self.state.upper.as_ref().map(Upper::space) {
            return serving::answer_statfs(&space, reply);
        }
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
