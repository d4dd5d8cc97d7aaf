//! Lookups and directory listings on a read-only mount.

use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{Errno, FileAttr, FileHandle, Generation, INodeNo, ReplyDirectoryPlus};
use parking_lot::Mutex;
use tierio_types::entry::{Entry, Kind, Listing, MAX_NAME_BYTES};

use super::ReadOnlyState;
use super::inodes::{VersionInode, natural_number};
use super::upper::Merged;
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
    listing: Arc<Listing>,
    valid_until: Instant,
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
        let (ttl, found) = self.find(caller, &path).await?;
        let absent = || self.inodes.attributes(INodeNo(0), &Entry::directory());
        Ok((ttl, self.remember(path, found).unwrap_or_else(absent)))
    }

    async fn find(&self, caller: Caller, path: &Path) -> Result<(Duration, Merged), Errno> {
        if let Some(overlay) = self.overlay() {
            return self.ask(caller, path, overlay.look_up(path)).await;
        }
        let known = self.ask(caller, path, self.view.lookup(path)).await?;
        Ok((known.time_left(), known.value.map_or(Merged::Absent, Merged::Entry)))
    }

    /// Counts one lookup, which the kernel will undo with [`Self::forget`].
    pub fn remember(&self, path: PathBuf, found: Merged) -> Option<FileAttr> {
        match found {
            Merged::Absent => None,
            Merged::Entry(entry) => {
                Some(self.inodes.attributes(self.inodes.remember(path, &entry), &entry))
            }
            Merged::UpperFile(own) => Some(self.upper.as_ref()?.files.remember(&path, &own)),
        }
    }

    pub fn forget(&self, number: INodeNo, lookups: u64) {
        match self.upper_files(number) {
            Some(files) => files.forget(number, lookups),
            None => self.inodes.forget(number, lookups),
        }
    }

    pub async fn attributes(
        &self,
        caller: Caller,
        number: INodeNo,
    ) -> Result<(Duration, FileAttr), Errno> {
        if let Some(files) = self.upper_files(number) {
            return Ok((Duration::ZERO, files.stat(number)?));
        }
        let (ttl, entry) = self.entry(caller, number).await?;
        Ok((ttl, self.inodes.attributes(number, &entry)))
    }

    /// Returns the inode's current entry, and how long the kernel may cache it.
    pub async fn entry(&self, caller: Caller, number: INodeNo) -> Result<(Duration, Entry), Errno> {
        let inode = self.inodes.get(number)?;
        if inode.entry.kind != Kind::Directory {
            return Ok((Duration::from_secs(u32::MAX.into()), inode.entry.clone()));
        }
        Ok(match self.find(caller, &inode.path).await? {
            (ttl, Merged::Entry(entry)) if entry.kind == Kind::Directory => (ttl, entry),
            (ttl, _) => (ttl, inode.entry.clone()),
        })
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
        let cursor = match ongoing {
            Some(position) => position,
            None => self.ask(caller, path, self.begin_listing(path)).await?,
        };
        let ListingCursor { listing, valid_until, resume } = cursor;
        let (ttl, generation) =
            (valid_until.saturating_duration_since(Instant::now()), Generation(0));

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
        let entries = listing.range::<OsString, _>((after, Bound::Unbounded)).skip(skipped);
        let (mut last, mut served) = (None, Vec::new());
        for (next, (name, entry)) in (offset.max(DOTS).saturating_add(1)..u64::MAX).zip(entries) {
            let Some(attributes) = self.remember_listed(path.join(name), entry) else {
                served.push(name.clone());
                continue;
            };
            // A zero TTL makes the kernel look the name up before it trusts a partial entry.
            let ttl = if entry.is_partial { Duration::ZERO } else { ttl };
            if reply.add(attributes.ino, next, name, &ttl, &attributes, generation) {
                self.forget(attributes.ino, 1);
                break;
            }
            last = Some((next, name));
            served.push(name.clone());
        }
        directory.served.lock().note(start, served);
        let resume = last.map(|(next, name)| (next, name.clone()));
        *directory.position.lock() = Some(ListingCursor { listing, valid_until, resume });
        Ok(())
    }

    async fn begin_listing(&self, path: &Path) -> tierio_types::error::Result<ListingCursor> {
        let (ttl, listing) = match self.overlay() {
            Some(overlay) => {
                overlay.list(path).await.map(|(ttl, listing)| (ttl, listing.into()))?
            }
            None => self.view.list(path).await.map(|known| (known.time_left(), known.value))?,
        };
        Ok(ListingCursor { listing, valid_until: Instant::now() + ttl, resume: None })
    }

    /// Gives `None` for a name of the upper layer that has gone since the listing began.
    fn remember_listed(&self, path: PathBuf, entry: &Entry) -> Option<FileAttr> {
        if let Some(overlay) = self.overlay().filter(|_| entry.is_partial) {
            let own = overlay.own(&path).ok()?;
            return self.remember(path, own);
        }
        let (number, shown) = self.inodes.remember_listed(path, entry);
        Some(self.inodes.attributes(number, &shown))
    }

    pub async fn ask<T>(
        &self,
        caller: Caller,
        path: &Path,
        work: impl Future<Output = tierio_types::error::Result<T>>,
    ) -> Result<T, Errno> {
        self.callers.ask(caller, work, |error| self.failed(path, error)).await
    }
}
