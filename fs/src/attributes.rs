//! Converts the cache's file attributes to the form that the kernel's `stat` takes.

use fuser::{FileAttr, FileType, INodeNo};
use tierio_types::attributes::Attributes;
use tierio_writes::{Shape, Stat};

/// The `st_blksize` of every file. Programs size their reads and writes by it.
const PREFERRED_IO_BYTES: u32 = 128 << 10;

pub fn file_type(shape: &Shape) -> FileType {
    match shape {
        Shape::Directory => FileType::Directory,
        Shape::File => FileType::RegularFile,
        Shape::Symlink(_) => FileType::Symlink,
        Shape::Special { format, .. } => match rustix::fs::FileType::from_raw_mode(*format) {
            rustix::fs::FileType::Fifo => FileType::NamedPipe,
            rustix::fs::FileType::CharacterDevice => FileType::CharDevice,
            rustix::fs::FileType::BlockDevice => FileType::BlockDevice,
            _ => FileType::Socket,
        },
    }
}

/// The user and group that a mount shows in place of each file's own, if it has any. The kernel
/// checks permissions against what is shown.
pub type ShownOwner = Option<(u32, u32)>;

pub fn for_kernel(number: INodeNo, stat: &Stat, owner: ShownOwner) -> FileAttr {
    let Attributes { access, accessed, modified, changed } = stat.attributes;
    let (uid, gid) = owner.unwrap_or((access.uid, access.gid));
    FileAttr {
        ino: number,
        size: stat.size,
        // A lower block count would make `cp` and `tar` look for holes.
        blocks: stat.size.div_ceil(512),
        atime: accessed.into(),
        mtime: modified.into(),
        ctime: changed.into(),
        crtime: modified.into(),
        kind: file_type(&stat.shape),
        perm: access.mode,
        // For a directory, 1 tells `find` that the count of subdirectories is not known.
        nlink: stat.links,
        uid,
        gid,
        rdev: if let Shape::Special { device, .. } = stat.shape { device } else { 0 },
        blksize: PREFERRED_IO_BYTES,
        flags: 0,
    }
}
