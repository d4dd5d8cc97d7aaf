//! Lookups and directory listings on a read-only mount.

use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fuser::{Errno, FileAttr, FileHandle, Generation, INodeNo, ReplyDirectoryPlus};
use parking_lot::Mutex;
use tierio_link::catalog::Known;
use tierio_types::entry::{Entry, Kind, Listing, MAX_NAME_BYTES};

use super::ReadOnlyState;
use super::inodes::{VersionInode, natural_number};
use crate::callers::Caller;
use crate::served_names::ServedNames;

/// The number of offsets that `.` and `..` take at the start of a listing.
const DOTS: u64 = 2;

pub struct OpenDirectory {
    inode: Arc<VersionInode>,
    position: Mutex<Option<ListingCursor>>,
    served: Mutex<ServedNames>,
}

/// How far a directory has been read. One listing serves a whole pass, so that no name is skipped
/// or repeated.
#[derive(Clone)]
struct ListingCursor {
    listing: Known<Arc<Listing>>,
    /// The offset that the next call is expected at, and the name before it.
    resume: Option<(u64, OsString)>,
}

impl ReadOnlyState {
    /// An absent name gets inode zero, which the kernel caches like any other answer.
    pub async fn lookup(
        &self,
        caller: Caller,
        parent: INodeNo,
        name: &OsStr,
    ) -> Result<(Duration, FileAttr), Errno> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Errno::ENAMETOOLONG);
        }
        let path = self.inodes.get(parent)?.path.join(name);
        let known = self.ask(caller, &path, self.view.lookup(&path)).await?;
        let attributes = match &known.value {
            Some(entry) => self.inodes.attributes(self.inodes.remember(path, entry), entry),
            None => self.inodes.attributes(INodeNo(0), &Entry::directory()),
        };
        Ok((known.time_left(), attributes))
    }

    /// Returns the inode's current entry, and how long the kernel may cache it.
    pub async fn entry(&self, caller: Caller, number: INodeNo) -> Result<(Duration, Entry), Errno> {
        let inode = self.inodes.get(number)?;
        if inode.entry.kind != Kind::Directory {
            return Ok((Duration::from_secs(u32::MAX.into()), inode.entry.clone()));
        }
        let known = self.ask(caller, &inode.path, self.view.lookup(&inode.path)).await?;
        let current = known.value.as_ref().filter(|entry| entry.kind == Kind::Directory);
        Ok((known.time_left(), current.unwrap_or(&inode.entry).clone()))
    }

    pub fn open_directory(&self, number: INodeNo) -> Result<FileHandle, Errno> {
        self.add_directory(number, ServedNames::new(&self.stash, number))
    }

    pub fn inherit_directories(&self) {
        for (number, served) in ServedNames::inherit(&self.stash) {
            let _ = self.add_directory(number, served);
        }
    }

    fn add_directory(&self, number: INodeNo, served: ServedNames) -> Result<FileHandle, Errno> {
        let (handle, inode) = (served.handle(), self.inodes.get(number)?);
        let directory = OpenDirectory { inode, position: Mutex::new(None), served: served.into() };
        Ok(self.directories.insert(handle, directory))
    }

    pub async fn list(
        &self,
        caller: Caller,
        handle: FileHandle,
        offset: u64,
        reply: &mut ReplyDirectoryPlus,
    ) -> Result<(), Errno> {
        let directory = self.directories.get(handle)?;
        let path = &directory.inode.path;
        let ongoing = directory.position.lock().clone().filter(|_| offset > 0);
        let ListingCursor { listing, resume } = match ongoing {
            Some(position) => position,
            None => ListingCursor {
                listing: self.ask(caller, path, self.view.list(path)).await?,
                resume: None,
            },
        };
        let (ttl, generation) = (listing.time_left(), Generation(0));

        let parent = natural_number(path.parent().unwrap_or(path), &Kind::Directory);
        for (next, name, number) in [(1, ".", directory.inode.number), (DOTS, "..", parent)] {
            if offset < next {
                let attributes = self.inodes.attributes(number, &Entry::directory());
                let _always_fits = reply.add(number, next, name, &ttl, &attributes, generation);
            }
        }
        let start = tierio_io::to_usize(offset.saturating_sub(DOTS));
        let expected = resume.filter(|(expected, _)| *expected == offset).map(|(_, name)| name);
        let (after, skipped) = match expected.or_else(|| directory.served.lock().name_before(start))
        {
            Some(name) => (Bound::Excluded(name), 0),
            None => (Bound::Unbounded, start),
        };
        let entries = listing.value.range::<OsString, _>((after, Bound::Unbounded)).skip(skipped);
        let (mut last, mut served) = (None, Vec::new());
        for (next, (name, entry)) in (offset.max(DOTS).saturating_add(1)..u64::MAX).zip(entries) {
            let (number, shown) = self.inodes.remember_listed(path.join(name), entry);
            // A zero TTL makes the kernel look the name up before it trusts a partial entry.
            let ttl = if entry.is_partial { Duration::ZERO } else { ttl };
            if reply.add(
                number,
                next,
                name,
                &ttl,
                &self.inodes.attributes(number, &shown),
                generation,
            ) {
                self.inodes.forget(number, 1);
                break;
            }
            last = Some((next, name));
            served.push(name.clone());
        }
        directory.served.lock().note(start, served);
        let resume = last.map(|(next, name)| (next, name.clone()));
        *directory.position.lock() = Some(ListingCursor { listing, resume });
        Ok(())
    }

    async fn ask<T>(
        &self,
        caller: Caller,
        path: &Path,
        work: impl Future<Output = tierio_types::error::Result<T>>,
    ) -> Result<T, Errno> {
        self.callers.ask(caller, work, |error| self.failed(path, error)).await
    }
}
