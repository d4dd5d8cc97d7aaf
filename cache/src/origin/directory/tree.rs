//! The blocking calls that read a directory origin.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use tierio_transports::anchor::path_of;
use tierio_transports::to_usize;

use super::{links, versions};
use crate::entry::{Access, Details, Entry, Kind};
use crate::error::{Error, Result};
use crate::origin::sink::is_temporary;
use crate::origin::{Bookmark, Page};

const NAMES_PER_PAGE: usize = 256;

pub fn classify(error: io::Error) -> Error {
    use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound, PermissionDenied};
    match error.kind() {
        NotFound | NotADirectory | InvalidFilename => Error::NotFound(error.to_string()),
        PermissionDenied => Error::Denied(error.to_string()),
        _ => Error::unavailable(error.to_string()),
    }
}

/// Takes the 64 bits of a `dev_t` to the 32 that the kernel uses, which are the low ones.
fn short_device(device: u64) -> u32 {
    device.try_into().unwrap_or_default()
}

pub fn entry_of(place: &Path, metadata: &Metadata, link: Option<PathBuf>) -> Entry {
    entry_in(None, place, metadata, link)
}

fn entry_in(
    image: Option<&str>,
    place: &Path,
    metadata: &Metadata,
    link: Option<PathBuf>,
) -> Entry {
    let mut entry = match link {
        Some(target) => Entry {
            size: target.as_os_str().len() as u64,
            kind: Kind::Symlink(target.into()),
            ..Entry::directory()
        },
        None if metadata.is_dir() => Entry::directory(),
        None if metadata.is_file() => {
            let place = [b"directory", place.as_os_str().as_bytes()];
            Entry::file(&place, versions::tag_in(image, metadata), metadata.size(), None)
        }
        None => {
            let format = FileType::from_raw_mode(metadata.mode()).as_raw_mode();
            let kind = Kind::Special { format, device: short_device(metadata.rdev()) };
            Entry { kind, ..Entry::directory() }
        }
    };
    entry.modified = time(metadata.mtime(), metadata.mtime_nsec());
    entry.access = Some(access_of(metadata));
    entry.details = Some(Details {
        inode: metadata.ino(),
        links: metadata.nlink().try_into().unwrap_or(u32::MAX),
        accessed: time(metadata.atime(), metadata.atime_nsec()).unwrap_or_default(),
        changed: time(metadata.ctime(), metadata.ctime_nsec()).unwrap_or_default(),
    });
    entry
}

pub fn access_of(metadata: &Metadata) -> Access {
    Access { mode: (metadata.mode() & 0o7777) as u16, uid: metadata.uid(), gid: metadata.gid() }
}

fn time(seconds: i64, nanoseconds: i64) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp(seconds, nanoseconds.try_into().ok()?)
}

pub struct Tree {
    pub root: PathBuf,
    /// Following a link skips the permissions of the directories on its way, so a mount that
    /// others can see does not.
    pub follows_links_out: bool,
    /// Links and special files show as they are, since a writer must find what it made.
    pub verbatim: bool,
    /// Tells this mount from any other.
    pub nonce: u64,
}

impl Tree {
    pub fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        match self.describe(path).map_err(classify) {
            Err(Error::NotFound(_)) => Ok(None),
            other => other,
        }
    }

    /// A path to `directory` that holds while the descriptor does. The kernel has checked the
    /// caller's right to each level, so none of them may have been swapped for a link since.
    pub fn way_to(&self, directory: &Path) -> io::Result<(OwnedFd, PathBuf)> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut level = match rustix::fs::open(&self.root, flags, Mode::empty()) {
            // Its file system has been unmounted, most likely, which says nothing of its files.
            Err(Errno::NOENT | Errno::NOTDIR) => {
                return Err(io::Error::other("the origin's directory is gone"));
            }
            other => other?,
        };
        for name in directory {
            level = rustix::fs::openat(level, name, flags | OFlags::NOFOLLOW, Mode::empty())?;
        }
        let way = path_of(&level).join("");
        Ok((level, way))
    }

    fn describe(&self, path: &Path) -> io::Result<Option<Entry>> {
        if path.file_name().is_some_and(is_temporary) {
            return Ok(None);
        }
        let (_parent, way) = self.way_to(path.parent().unwrap_or(path))?;
        let way = way.join(path.file_name().unwrap_or_default());
        let mut place = self.root.join(path);
        let mut metadata = way.symlink_metadata()?;
        let (mut link, mut reached) = (None, way.clone());
        if metadata.is_symlink() {
            let target = way.read_link()?;
            link =
                if self.verbatim { Some(target.clone()) } else { self.link_within(path, &target) };
            if link.is_none() {
                match self.file_behind(&place) {
                    Some((file, its)) => (reached, place, metadata) = (file.clone(), file, its),
                    None => link = place.parent().map(|parent| parent.join(target)),
                }
            }
        }
        let mut image = None;
        if metadata.is_file() && versions::is_coarse(&metadata) {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            image = self.image_of(&rustix::fs::open(reached, flags, Mode::empty())?.into());
        }
        let entry = entry_in(image.as_deref(), &place, &metadata, link);
        Ok(Some(entry).filter(|entry| self.verbatim || !matches!(entry.kind, Kind::Special { .. })))
    }

    /// A model's snapshot is all links to files outside it, and those are worth caching.
    fn file_behind(&self, link: &Path) -> Option<(PathBuf, Metadata)> {
        self.follows_links_out.then(|| links::follow(link))?.filter(|(_, file)| file.is_file())
    }

    /// The target of the link at `path` as it resolves inside the mount, unless it leads out.
    fn link_within(&self, path: &Path, target: &Path) -> Option<PathBuf> {
        let depth = path.components().count() - 1;
        let target = match target.strip_prefix(&self.root) {
            Ok(inside) if depth == 0 => Path::new(".").join(inside),
            Ok(inside) => std::iter::repeat_n("..", depth).collect::<PathBuf>().join(inside),
            Err(_) => target.into(),
        };
        target.components().try_fold(depth, |depth, component| match component {
            Component::CurDir => Some(depth),
            Component::Normal(_) => Some(depth + 1),
            Component::ParentDir => depth.checked_sub(1),
            Component::RootDir | Component::Prefix(_) => None,
        })?;
        Some(target)
    }

    fn names(&self, directory: &Path) -> io::Result<Arc<[OsString]>> {
        let (_directory, way) = self.way_to(directory)?;
        way.read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
    }

    pub fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<Page> {
        let (all, done) = match from {
            Some(Bookmark::Names { all, done }) => (all, done),
            _ => (self.names(directory).map_err(classify)?, 0),
        };
        let end = all.len().min(done + NAMES_PER_PAGE);
        let mut entries = Vec::new();
        for name in &all[done..end] {
            entries.extend(self.stat(&directory.join(name))?.map(|entry| (name.clone(), entry)));
        }
        let next = (end < all.len()).then_some(Bookmark::Names { all, done: end });
        Ok(Page { entries, next, ..Page::default() })
    }

    /// A writable mount compares tags with those of what it has written, which name no image.
    fn image_of(&self, file: &File) -> Option<String> {
        (!self.verbatim).then(|| versions::image_of(file, self.nonce))?
    }

    pub fn open_version(&self, path: &Path, tag: &str) -> Result<File> {
        // Not blocking, in case a pipe has taken the file's place.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = match rustix::fs::open(self.root.join(path), flags, Mode::empty()) {
            Ok(file) => File::from(file),
            Err(errno) => match classify(errno.into()) {
                Error::NotFound(_) => {
                    return self.way_to(Path::new("")).map_err(classify).and(Err(Error::Changed));
                }
                other => return Err(other),
            },
        };
        versions::settle(&file, tag)?;
        if self.image_of(&file).as_deref() != versions::image_in(tag) {
            return Err(Error::Changed);
        }
        Ok(file)
    }
}

pub fn read_chunk(file: &File, tag: &str, range: Range<u64>) -> Result<Bytes> {
    let mut chunk = vec![0; to_usize(range.end - range.start)];
    let outcome = file.read_exact_at(&mut chunk, range.start);
    // After the read: a writer stamps a file before it changes its bytes.
    versions::require_unchanged(file, tag)?;
    outcome.map_err(classify)?;
    Ok(chunk.into())
}
