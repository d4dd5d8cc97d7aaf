//! The inodes that the kernel knows. Each version of a file has its own, so the page cache can
//! never mix two.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use fuser::{Errno, FileAttr, FileType, INodeNo};
use parking_lot::Mutex;
use tierio_cache::{Access, Entry, Kind, ObjectId};

use crate::files::Openers;

/// Programs size their reads by it.
const PREFERRED_READ_BYTES: u32 = 128 << 10;

pub struct Inode {
    pub number: INodeNo,
    pub path: PathBuf,
    /// As first looked up. Only a directory's can change.
    pub entry: Entry,
    pub openers: Mutex<Openers>,
    retired: AtomicBool,
}

impl Inode {
    /// Makes opening it fail with `ESTALE`, on which the kernel looks the name up again and gets
    /// another inode.
    pub fn retire(&self) {
        self.retired.store(true, Ordering::Relaxed);
    }

    pub fn is_retired(&self) -> bool {
        self.retired.load(Ordering::Relaxed)
    }
}

struct Counted {
    inode: Arc<Inode>,
    lookups: u64,
}

pub struct Inodes {
    table: Mutex<HashMap<INodeNo, Counted>>,
    mounted_at: SystemTime,
    owner: (u32, u32),
}

pub fn file_type(kind: &Kind) -> FileType {
    match kind {
        Kind::Directory => FileType::Directory,
        Kind::File(_) => FileType::RegularFile,
        Kind::Symlink(_) => FileType::Symlink,
        Kind::Special { format, .. } => match rustix::fs::FileType::from_raw_mode(*format) {
            rustix::fs::FileType::Fifo => FileType::NamedPipe,
            rustix::fs::FileType::CharacterDevice => FileType::CharDevice,
            rustix::fs::FileType::BlockDevice => FileType::BlockDevice,
            _ => FileType::Socket,
        },
    }
}

/// A hash, so that a file keeps its number when the kernel forgets it and across mounts.
pub fn natural_number(path: &std::path::Path, kind: &Kind) -> INodeNo {
    if path.as_os_str().is_empty() {
        return INodeNo::ROOT;
    }
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one((path, kind));
    INodeNo((hash >> 2) + 2)
}

impl Inodes {
    pub fn new(root: Entry) -> Self {
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let inodes = Self { table: Mutex::default(), mounted_at: SystemTime::now(), owner };
        inodes.remember(PathBuf::new(), &root);
        inodes
    }

    pub fn get(&self, number: INodeNo) -> Result<Arc<Inode>, Errno> {
        self.table.lock().get(&number).map(|counted| counted.inode.clone()).ok_or(Errno::ESTALE)
    }

    /// Counts one lookup, which the kernel will undo with [`Self::forget`].
    pub fn remember(&self, path: PathBuf, entry: &Entry) -> INodeNo {
        let mut number = natural_number(&path, &entry.kind);
        let mut table = self.table.lock();
        while let Some(Counted { inode, lookups }) = table.get_mut(&number) {
            if inode.path == path && inode.entry.kind == entry.kind && !inode.is_retired() {
                *lookups += 1;
                return number;
            }
            number.0 += 1;
        }
        let (openers, retired) = Default::default();
        let inode = Arc::new(Inode { number, path, entry: entry.clone(), openers, retired });
        table.insert(number, Counted { inode, lookups: 1 });
        number
    }

    pub fn forget(&self, number: INodeNo, lookups: u64) {
        let mut table = self.table.lock();
        if let Some(counted) = table.get_mut(&number).filter(|_| number != INodeNo::ROOT) {
            counted.lookups = counted.lookups.saturating_sub(lookups);
            if counted.lookups == 0 {
                table.remove(&number);
            }
        }
    }

    /// So that their next open starts with an empty page cache.
    pub fn retire_objects(&self, is_evicted: impl Fn(ObjectId) -> bool) {
        for Counted { inode, .. } in self.table.lock().values() {
            if matches!(&inode.entry.kind, Kind::File(version) if is_evicted(version.object)) {
                inode.retire();
            }
        }
    }

    pub fn attributes(&self, number: INodeNo, entry: &Entry) -> FileAttr {
        let mode = if entry.kind == Kind::Directory { 0o755 } else { 0o644 };
        let access = entry.access.unwrap_or(Access { mode, uid: self.owner.0, gid: self.owner.1 });
        let modified = entry.modified.map_or(self.mounted_at, SystemTime::from);
        FileAttr {
            ino: number,
            size: entry.size,
            // Fewer would make `cp` and `tar` look for holes.
            blocks: entry.size.div_ceil(512),
            atime: modified,
            mtime: modified,
            ctime: modified,
            crtime: modified,
            kind: file_type(&entry.kind),
            perm: access.mode,
            // For a directory this tells `find` that the count of subdirectories is not known.
            nlink: 1,
            uid: access.uid,
            gid: access.gid,
            rdev: 0,
            blksize: PREFERRED_READ_BYTES,
            flags: 0,
        }
    }
}
