//! Decodes the kernel's requests to a writable mount, and passes each to the code that serves it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, FopenFlags, INodeNo, InitFlags, IoctlFlags, KernelConfig,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
    Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{FallocateFlags, FileType, XattrFlags};
use tierio_types::attributes::Change;
use tierio_types::entry::MAX_NAME_BYTES;
use tierio_writes::{Allocation, Shape};

use super::convert::{MODE_BITS, creation, lock, lock_kind, open_flags, time};
use super::listing::DirectoryHandle;
use super::locks::{FileLock, LockMode};
use super::replies::{attr, created, entry};
use super::writes::{self, FuseWrite};
use super::{WritableFs, ioctls, xattrs};
use crate::callers::Caller;
use crate::served_names::ServedNames;
use crate::serving::{self, done};

impl WritableFs {
    fn set_lock(
        &self,
        request: &Request,
        handle: FileHandle,
        lock: Result<FileLock, Errno>,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        let (state, caller) = (self.state.clone(), Caller::of(request));
        self.server.serve(async move {
            let locking = async {
                let handle = state.files.get(handle)?;
                let locks = state.locks.of(&*state.store, &handle);
                state
                    .callers
                    .unless_interrupted(caller, locks.set(lock?, &handle, may_wait))
                    .await?
            };
            done(reply)(locking.await);
        });
    }
}

impl fuser::Filesystem for WritableFs {
    fn init(&mut self, _request: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let locks = InitFlags::FUSE_POSIX_LOCKS | InitFlags::FUSE_FLOCK_LOCKS;
        let modes = InitFlags::FUSE_POSIX_ACL | InitFlags::FUSE_DONT_MASK;
        serving::require(config, locks | modes | InitFlags::FUSE_ATOMIC_O_TRUNC)?;
        // Without this flag, the kernel asks for a file's capabilities before each write.
        let _ = config.add_capabilities(InitFlags::FUSE_HANDLE_KILLPRIV_V2);
        let can_map = config.add_capabilities(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP).is_ok();
        self.state.can_map_uncached.store(can_map, Ordering::Relaxed);
        self.server.negotiate(config);
        Ok(())
    }

    fn interrupt(&self, _request: &Request, interrupted: RequestId) -> Result<(), Errno> {
        self.state.callers.interrupt(interrupted)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            if name.len() > MAX_NAME_BYTES {
                return reply.error(Errno::ENAMETOOLONG);
            }
            let name = (parent.0, &*name);
            let finding = state.store.lookup(name, caller.thread);
            let found =
                state.callers.ask(caller, finding, |error| state.failed_at(name, error)).await;
            entry(&state, reply)(found.and_then(|found| found.ok_or(Errno::ENOENT)));
        });
    }

    fn forget(&self, _request: &Request, number: INodeNo, lookups: u64) {
        self.state.store.forget(number.0, lookups);
    }

    fn getattr(&self, request: &Request, number: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(request, |state, caller| async move {
            attr(&state, number, reply)(
                state.ask(caller, number, state.store.stat(number.0)).await,
            );
        });
    }

    fn setattr(
        &self,
        request: &Request,
        number: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        handle: Option<FileHandle>,
        _created: Option<SystemTime>,
        _attributes_changed: Option<SystemTime>,
        _backed_up: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        clears_set_id: bool,
        reply: ReplyAttr,
    ) {
        let mode = mode.map(|mode| (mode & MODE_BITS) as u16);
        // A truncation sets the time by itself.
        let modified = modified.filter(|_| size.is_none()).map(time);
        let change = Change { mode, uid, gid, accessed: accessed.map(time), modified };
        self.serve(request, |state, caller| async move {
            let changing = state.change(caller, number, handle, size, change, clears_set_id);
            state.finish(caller, number, changing, attr(&state, number, reply)).await;
        });
    }

    fn getxattr(
        &self,
        request: &Request,
        number: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        let name = name.to_owned();
        self.serve(request, |state, caller| async move {
            match state.ask(caller, number, state.store.xattr(number.0, &name)).await {
                Ok(value) => serving::answer_xattr(value.as_deref(), room, reply),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn listxattr(&self, request: &Request, number: INodeNo, room: u32, reply: ReplyXattr) {
        let is_root = request.uid() == Some(0);
        self.serve(request, |state, caller| async move {
            match state.ask(caller, number, xattrs::names(&*state.store, number.0, is_root)).await {
                Ok(names) => serving::answer_xattr(Some(&names), room, reply),
                Err(errno) => reply.error(errno),
            }
        });
    }

    fn setxattr(
        &self,
        request: &Request,
        number: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        self.set_xattr(
            request,
            number,
            name,
            Some(value),
            XattrFlags::from_bits_retain(flags.cast_unsigned()),
            reply,
        );
    }

    fn removexattr(&self, request: &Request, number: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.set_xattr(request, number, name, None, XattrFlags::empty(), reply);
    }

    fn readlink(&self, request: &Request, number: INodeNo, reply: ReplyData) {
        self.serve(request, |state, caller| async move {
            match state.ask(caller, number, state.store.stat(number.0)).await.map(|stat| stat.shape)
            {
                Ok(Shape::Symlink(target)) => reply.data(target.as_bytes()),
                other => reply.error(other.err().unwrap_or(Errno::EINVAL)),
            }
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let shape = match FileType::from_raw_mode(mode) {
            FileType::RegularFile => Shape::File,
            _ => Shape::Special { format: mode & !MODE_BITS, device },
        };
        self.make(request, (parent.0, name), shape, creation(mode, umask, owner), reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, (parent.0, name), Shape::Directory, creation(mode, umask, owner), reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            request,
            (parent.0, name),
            Shape::Symlink(target.into()),
            creation(0o777, 0, owner),
            reply,
        );
    }

    fn link(
        &self,
        request: &Request,
        number: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        self.add_name(request, number, (parent.0, name), reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, (parent.0, name), false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, (parent.0, name), true, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _owner: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        self.move_name(
            request,
            [(parent.0, name), (new_parent.0, new_name)],
            flags.is_empty(),
            reply,
        );
    }

    fn open(
        &self,
        request: &Request,
        number: INodeNo,
        flags: OpenFlags,
        clears_set_id: bool,
        reply: ReplyOpen,
    ) {
        self.serve(request, |state, caller| async move {
            match state.open(caller, number, open_flags(flags.0), clears_set_id).await {
                Ok((handle, flags)) => reply.opened(handle, flags),
                Err(errno) => reply.error(errno),
            }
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
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let (name, flags) = (name.to_owned(), open_flags(flags));
        self.serve(request, |state, caller| async move {
            let (attempt, creation) =
                (state.attempts.begin(caller.request_id()), creation(mode, umask, owner));
            let creating = state.create(caller, &attempt, (parent.0, &name), creation, flags);
            created(&state, reply)(creating.await);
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
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a read that goes past the page cache has an owner.
        let is_page_in = owner.is_none();
        self.serve(request, |state, caller| async move {
            state
                .counters
                .answer_read(state.read(caller, handle, offset, len as usize, is_page_in), reply)
                .await;
        });
    }

    fn write(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        _owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self.state.files.get(handle) {
            Ok(handle) => writes::write(
                self,
                request,
                handle,
                FuseWrite { offset, bytes, kind, flags: open_flags(flags.0) },
                reply,
            ),
            Err(errno) => reply.error(errno),
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        // The kernel lets no other mode through.
        let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        let asked = Allocation {
            range: offset..offset.saturating_add(len),
            keeps_size: mode.contains(FallocateFlags::KEEP_SIZE),
            clears: mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE),
            reserves: !mode.contains(FallocateFlags::PUNCH_HOLE),
        };
        self.serve(request, |state, caller| async move {
            let Ok(handle) = state.files.get(handle) else { return reply.error(Errno::EIO) };
            done(reply)(state.ask(caller, handle.inode, handle.file.allocate(asked)).await)
        });
    }

    fn flush(
        &self,
        request: &Request,
        number: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, caller| async move {
            state.finish(caller, number, state.flush(caller, handle, owner), done(reply)).await;
        });
    }

    fn fsync(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, caller| async move {
            let Ok(handle) = state.files.get(handle) else { return reply.error(Errno::EIO) };
            state.finish(caller, handle.inode, handle.file.sync(), done(reply)).await;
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
        self.serve(request, |state, _| async move {
            state.release(handle).await;
            reply.ok();
        });
    }

    fn opendir(&self, _request: &Request, number: INodeNo, _flags: OpenFlags, reply: ReplyOpen) {
        let served = ServedNames::new(&self.state.stash, number);
        let (handle, directory) = (served.handle(), DirectoryHandle::new(number, served));
        reply.opened(self.state.directories.insert(handle, directory), FopenFlags::empty());
    }

    fn readdir(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        self.serve(request, |state, caller| async move {
            let Ok(directory) = state.directories.get(handle) else {
                return reply.error(Errno::EIO);
            };
            match directory.list(&state, caller, offset, &mut reply).await {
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

    fn fsyncdir(
        &self,
        request: &Request,
        number: INodeNo,
        _: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(request, |state, caller| async move {
            state.finish(caller, number, state.store.sync_directory(number.0), done(reply)).await;
        });
    }

    fn statfs(&self, _request: &Request, _number: INodeNo, reply: ReplyStatfs) {
        serving::answer_statfs(&self.state.store.space(), reply);
    }

    fn getlk(
        &self,
        _request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let testing = || {
            let (lock, handle) =
                (lock(owner, (first, last), kind, pid)?, self.state.files.get(handle)?);
            let blocker = self.state.locks.of(&*self.state.store, &handle).blocker(&lock);
            Ok(blocker.unwrap_or(FileLock { mode: LockMode::Unlocked, ..lock }))
        };
        match testing() {
            Ok(lock) => reply.locked(lock.first, lock.last, lock_kind(lock.mode), lock.pid),
            Err(errno) => reply.error(errno),
        }
    }

    fn setlk(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(request, handle, lock(owner, (first, last), kind, pid), may_wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        _number: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        pid: u32,
        may_wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock =
            lock(owner, (0, u64::MAX), kind, pid).map(|lock| FileLock { is_flock: true, ..lock });
        self.set_lock(request, handle, lock, may_wait, reply);
    }

    fn ioctl(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        flags: IoctlFlags,
        command: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        ioctls::answer(self, request, handle, flags, command, reply);
    }
}
