//! The inodes and handles of the upper layer's regular files.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{File, FileTimes, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use chrono::DateTime;
use fuser::{Errno, FileAttr, FileHandle, INodeNo, TimeOrNow};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_files::Piece;
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_types::attributes::Attributes;
use tierio_types::entry::Access;
use tierio_types::object::BLOCK_BYTES;
use tierio_writes::{Shape, Stat};

use super::folder::{UpperFolder, file_mode};
use crate::attributes::{ShownOwner, for_kernel};
use crate::callers::Caller;
use crate::handles::Handles;

/// A file's number is that on the disk with this bit, which the origin's files never have.
const UPPER_BIT: u64 = 1 << 63;
/// The entry's word that counts the lookups which the kernel has yet to give back.
const LOOKUPS: usize = 0;

#[derive(Serialize, Deserialize)]
struct StashedUpperInode {
    number: u64,
    path: OsString,
}

#[derive(Serialize, Deserialize)]
struct StashedUpperHandle {
    inode: u64,
    opened_by: u64,
}

impl Stashed for StashedUpperInode {
    const KIND: [u8; 8] = *b"up-inode";
}

impl Stashed for StashedUpperHandle {
    const KIND: [u8; 8] = *b"up-file ";
}

struct UpperInode {
    path: PathBuf,
    /// While it is open, which lets it outlive its name.
    file: Weak<File>,
    entry: StashEntry,
}

struct UpperHandle {
    file: Arc<File>,
    _entry: StashEntry,
}

pub struct UpperFiles {
    folder: UpperFolder,
    inodes: Mutex<HashMap<INodeNo, UpperInode>>,
    handles: Handles<UpperHandle>,
    owner: ShownOwner,
    stash: Stash,
}

pub fn is_upper(number: INodeNo) -> bool {
    number.0 & UPPER_BIT != 0
}

fn number_of(metadata: &Metadata) -> INodeNo {
    INodeNo(metadata.ino() | UPPER_BIT)
}

pub fn access_of(metadata: &Metadata) -> Access {
    Access::own((metadata.mode() & 0o777) as u16)
}

impl UpperFiles {
    pub fn inherit(folder: UpperFolder, owner: ShownOwner, stash: Stash) -> Self {
        let inodes = stash.take().into_iter().map(|(entry, StashedUpperInode { number, path })| {
            (INodeNo(number), UpperInode { path: path.into(), file: Weak::new(), entry })
        });
        let (inodes, handles) = (Mutex::new(inodes.collect()), Handles::default());
        let this = Self { folder, inodes, handles, owner, stash };
        for (_entry, StashedUpperHandle { inode, opened_by }) in this.stash.take() {
            match this.reopen(INodeNo(inode)) {
                Ok(file) => {
                    this.handles.inherit(_entry.id(), UpperHandle { file, _entry }, opened_by)
                }
                Err(error) => {
                    let file = this.inodes.lock().get(&INodeNo(inode)).map(|it| it.path.clone());
                    let error = io::Error::from_raw_os_error(error.code());
                    tracing::error!(
                        ?file,
                        "an open file is lost, and its descriptors fail: {error}"
                    );
                }
            }
        }
        this
    }

    fn reopen(&self, number: INodeNo) -> Result<Arc<File>, Errno> {
        let file = self.file(number).or_else(|_| {
            let file = Arc::new(self.folder.removed().open(number.0 & !UPPER_BIT)?);
            self.inodes.lock().entry(number).and_modify(|it| it.file = Arc::downgrade(&file));
            io::Result::Ok(file)
        })?;
        Ok(file.lock_shared().map(|()| file)?)
    }

    fn attributes(&self, metadata: &Metadata) -> FileAttr {
        let time = |seconds, nanoseconds: i64| {
            DateTime::from_timestamp(seconds, nanoseconds.try_into().unwrap_or(0))
                .unwrap_or_default()
        };
        let attributes = Attributes {
            access: access_of(metadata),
            accessed: time(metadata.atime(), metadata.atime_nsec()),
            modified: time(metadata.mtime(), metadata.mtime_nsec()),
            changed: time(metadata.ctime(), metadata.ctime_nsec()),
        };
        let mut stat = Stat::new(Shape::File, metadata.len(), attributes, 0);
        stat.links = u32::from(metadata.nlink() > 0 && !self.folder.removed().has(metadata.ino()));
        for_kernel(number_of(metadata), &stat, self.owner)
    }

    /// Counts one lookup, which the kernel will undo with [`Self::forget`].
    pub fn remember(&self, path: &Path, metadata: &Metadata) -> FileAttr {
        let number = number_of(metadata);
        let mut inodes = self.inodes.lock();
        let inode = inodes.entry(number).or_insert_with(|| {
            let entry = self.stash.add(&StashedUpperInode { number: number.0, path: path.into() });
            UpperInode { path: path.into(), file: Weak::new(), entry }
        });
        inode.entry.set_word(LOOKUPS, inode.entry.word(LOOKUPS) + 1);
        drop(inodes);
        self.note_path(metadata, path);
        self.attributes(metadata)
    }

    pub fn note_path(&self, metadata: &Metadata, path: &Path) {
        let number = number_of(metadata);
        if let Some(inode) = self.inodes.lock().get_mut(&number).filter(|it| it.path != path) {
            inode.path = path.into();
            inode.entry.set(&StashedUpperInode { number: number.0, path: path.into() });
        }
    }

    pub fn forget(&self, number: INodeNo, lookups: u64) {
        let mut inodes = self.inodes.lock();
        let Some(inode) = inodes.get(&number) else { return };
        match inode.entry.word(LOOKUPS).saturating_sub(lookups) {
            0 => drop(inodes.remove(&number)),
            left => inode.entry.set_word(LOOKUPS, left),
        }
    }

    /// `ESTALE` makes the kernel look the name up again.
    fn file(&self, number: INodeNo) -> Result<Arc<File>, Errno> {
        let mut inodes = self.inodes.lock();
        let inode = inodes.get_mut(&number).ok_or(Errno::ESTALE)?;
        if let Some(file) = inode.file.upgrade() {
            return Ok(file);
        }
        let file = match self.folder.open(&inode.path) {
            Ok(file) if number_of(&file.metadata()?) == number => Arc::new(file),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            _ => return Err(Errno::ESTALE),
        };
        inode.file = Arc::downgrade(&file);
        Ok(file)
    }

    pub fn stat(&self, number: INodeNo) -> Result<FileAttr, Errno> {
        Ok(self.attributes(&self.file(number)?.metadata()?))
    }

    pub fn change(
        &self,
        number: INodeNo,
        mode: Option<u32>,
        size: Option<u64>,
        [accessed, modified]: [Option<TimeOrNow>; 2],
    ) -> Result<FileAttr, Errno> {
        let (file, mut times) = (self.file(number)?, FileTimes::new());
        let time =
            |time| if let TimeOrNow::SpecificTime(time) = time { time } else { SystemTime::now() };
        if let Some(mode) = mode {
            rustix::fs::fchmod(&*file, file_mode(mode)).map_err(io::Error::from)?;
        }
        if let Some(size) = size {
            file.set_len(size)?;
        }
        times = accessed.map_or(times, |it| times.set_accessed(time(it)));
        file.set_times(modified.map_or(times, |it| times.set_modified(time(it))))?;
        self.stat(number)
    }

    pub fn open(&self, caller: Caller, number: INodeNo) -> Result<FileHandle, Errno> {
        if let Some(handle) = self.handles.unanswered(caller) {
            return Ok(handle);
        }
        let file = self.file(number)?;
        file.lock_shared()?;
        let _entry =
            self.stash.add(&StashedUpperHandle { inode: number.0, opened_by: caller.request_id() });
        Ok(self.handles.insert(_entry.id(), UpperHandle { file, _entry }))
    }

    pub fn release(&self, number: INodeNo, handle: FileHandle) {
        self.handles.remove(handle);
        self.folder.removed().forget_unless_open(number.0 & !UPPER_BIT);
    }

    pub async fn read(
        &self,
        handle: FileHandle,
        offset: u64,
        len: u32,
    ) -> Result<Vec<Piece>, Errno> {
        let read = move |file: &File| {
            let mut bytes = vec![
                0;
                tierio_io::to_usize(
                    file.metadata()?.len().saturating_sub(offset).min(len.into())
                )
            ];
            file.read_exact_at(&mut bytes, offset).map(|()| vec![Piece::Copied(bytes.into())])
        };
        self.with_file(handle, read).await
    }

    pub async fn write(
        &self,
        handle: FileHandle,
        offset: u64,
        bytes: Vec<u8>,
    ) -> Result<(), Errno> {
        let write = move |file: &File| {
            // Refs and notes are small, and a library cannot load without them.
            if offset >= BLOCK_BYTES as u64 && !tierio_io::has_spare_room(file)? {
                return Err(rustix::io::Errno::NOSPC.into());
            }
            file.write_all_at(&bytes, offset)
        };
        self.with_file(handle, write).await
    }

    /// Runs `work` where it may block.
    pub async fn with_file<T: Send + 'static>(
        &self,
        handle: FileHandle,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Errno> {
        let file = self.handles.get(handle)?.file.clone();
        Ok(tierio_io::on_thread(move || work(&file)).await?)
    }
}
