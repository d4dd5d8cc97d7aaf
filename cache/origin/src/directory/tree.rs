//! The blocking calls that read a directory origin.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::io::ErrorKind::{InvalidFilename, NotADirectory, NotFound, PermissionDenied};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use rustix::fs::FileType;
use rustix::io::Errno;
use tierio_io::anchor::path_of;
use tierio_io::to_usize;
use tierio_types::entry::{Access, Details, Entry, Kind};
use tierio_types::error::{Error, Result};

use super::links::{self, ResolvedPath, open_path};
use super::{acls, versions};
use crate::sink::is_temporary;
use crate::{Bookmark, ListingPage};

const NAMES_PER_PAGE: usize = 256;
/// A lookup tries to open a file of up to this size, to learn whether it may be read.
const MAX_TRIED_BYTES: u64 = 256 << 10;

pub fn classify(error: io::Error) -> Error {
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

/// Builds an entry. `validity` narrows a version whose times cannot be trusted: see `versions`.
pub fn entry_of(
    validity: Option<&str>,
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
            Entry::file(&place, versions::tag_in(validity, metadata), metadata.size(), None)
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
        device: metadata.dev(),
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

pub struct DirectoryTree {
    pub root: PathBuf,
    /// Only the node's own user can see the mount.
    pub is_private: bool,
    /// Whether symlinks and special files show as they are, since a writer must find what it made.
    pub verbatim: bool,
    /// Tells this mount from any other.
    pub nonce: u64,
    /// The greatest [`ResolvedPath::mounting`] that the root has had. A smaller one means that its
    /// network share is no longer mounted.
    pub mounting: AtomicUsize,
}

impl DirectoryTree {
    /// Whether symlinks that leave the origin are followed. That skips the permissions of the
    /// directories on the way, so a mount that others can see does not do it.
    pub fn follows_links_out(&self) -> bool {
        self.is_private && !self.verbatim
    }

    pub fn stat(&self, path: &Path) -> Result<Option<Entry>> {
        let parent = self.walk_to(path.parent().unwrap_or(path));
        let found = unless_absent(parent.and_then(|parent| self.describe(&parent, path)))?;
        Ok(found.map(|entry| {
            // For a small file that is cached, asking again at its open would be most of the cost.
            let is_small =
                matches!(entry.kind, Kind::File(_)) && (1..=MAX_TRIED_BYTES).contains(&entry.size);
            Entry { is_readable: is_small && self.open(path).is_ok(), ..entry }
        }))
    }

    /// Opens a directory without following symlinks. The kernel has checked the caller's right to
    /// each level, so none of them may have been swapped for a link since.
    pub fn walk_to(&self, directory: &Path) -> io::Result<File> {
        // A missing root has most likely been unmounted, so this is an outage and not a deletion.
        let gone =
            || io::Error::other("the origin's directory is gone, or its share is not mounted");
        let root = match links::follow_to_root(&self.root) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Err(gone()),
            other => other?,
        };
        if self.mounting.fetch_max(root.mounting, Ordering::Relaxed) > root.mounting {
            return Err(gone());
        }
        directory.iter().try_fold(root.node, open_path)
    }

    fn describe(&self, parent: &File, path: &Path) -> io::Result<Option<Entry>> {
        if path.file_name().is_some_and(is_temporary) {
            return Ok(None);
        }
        let (mut place, mut node) =
            (self.root.join(path), open_path(parent, name_in_parent(path))?);
        let (mut metadata, mut link) = examine(&node)?;
        if let Some(target) = link.take_if(|_| !self.verbatim) {
            link = self.link_within(path, &target);
            if link.is_none() {
                match self.file_behind(&place) {
                    Some(found) => (metadata, (place, node)) = (found.1.metadata()?, found),
                    None => link = place.parent().map(|parent| parent.join(target)),
                }
            }
        }
        let entry = self.describe_as(&place, &node, (metadata, link))?;
        Ok(Some(entry).filter(|entry| self.verbatim || !matches!(entry.kind, Kind::Special { .. })))
    }

    pub fn describe_node(&self, path: &Path, node: &File) -> Result<Entry> {
        Ok(self.describe_as(&self.root.join(path), node, examine(node)?)?)
    }

    fn describe_as(
        &self,
        place: &Path,
        node: &File,
        (metadata, link): (Metadata, Option<PathBuf>),
    ) -> io::Result<Entry> {
        let user = rustix::process::geteuid();
        // On NFS an ACL costs a request, and it does not restrict root or the owner.
        let is_moot = self.is_private && (user.is_root() || user.as_raw() == metadata.uid());
        let acl = match is_moot || link.is_some() {
            true => None,
            false => acls::access_acl(node, access_of(&metadata).mode, self.is_private)?,
        };
        let validity = versions::validity_of(node, &metadata, self.nonce);
        Ok(Entry { acl, ..entry_of(validity.as_deref(), place, &metadata, link) })
    }

    /// The file outside the origin that a symlink leads to. A model's snapshot consists of such
    /// links, and the files are worth caching.
    fn file_behind(&self, link: &Path) -> Option<(PathBuf, File)> {
        let found = self.follows_links_out().then(|| links::follow(link))?.ok();
        let found = found.map(|ResolvedPath { path, node, .. }| (path, node));
        found.filter(|(_, node)| node.metadata().is_ok_and(|metadata| metadata.is_file()))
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

    pub fn list(&self, directory: &Path, from: Option<Bookmark>) -> Result<ListingPage> {
        let parent = self.walk_to(directory).map_err(classify)?;
        let names = || -> io::Result<_> {
            path_of(&parent).read_dir()?.map(|entry| Ok(entry?.file_name())).collect()
        };
        let (all, done): (Arc<[OsString]>, _) = match from {
            Some(Bookmark::Names { all, done }) => (all, done),
            _ => (names().map_err(classify)?, 0),
        };
        let end = all.len().min(done + NAMES_PER_PAGE);
        let mut entries = Vec::new();
        for name in &all[done..end] {
            let entry = unless_absent(self.describe(&parent, &directory.join(name)))?;
            entries.extend(entry.map(|entry| (name.clone(), entry)));
        }
        let next = (end < all.len()).then_some(Bookmark::Names { all, done: end });
        Ok(ListingPage { entries, next, ..ListingPage::default() })
    }

    /// Opens whichever version of the file is there.
    pub fn open(&self, path: &Path) -> Result<File> {
        let open = || {
            let mut node =
                open_path(self.walk_to(path.parent().unwrap_or(path))?, name_in_parent(path))?;
            if !node.metadata()?.is_file() {
                node = self.file_behind(&self.root.join(path)).ok_or(Errno::NOENT)?.1;
            }
            File::open(path_of(&node))
        };
        match open().map_err(classify) {
            Err(Error::NotFound(_)) => Err(Error::Changed),
            other => other,
        }
    }

    pub fn open_to_write(&self, path: &Path, tag: &str) -> Result<File> {
        let node = open_path(self.enter(path.parent().unwrap_or(path))?, name_in_parent(path))?;
        versions::require_unchanged(&node, tag)?;
        Ok(File::options().write(true).open(path_of(&node))?)
    }

    pub fn open_version(&self, path: &Path, tag: &str) -> Result<File> {
        let file = self.open(path)?;
        versions::settle(&file, tag, self.nonce)?;
        Ok(file)
    }
}

fn unless_absent(found: io::Result<Option<Entry>>) -> Result<Option<Entry>> {
    match found.map_err(classify) {
        Err(Error::NotFound(_)) => Ok(None),
        other => other,
    }
}

/// Returns the metadata and any link target. The target is read second, as that changes the atime.
fn examine(node: &File) -> io::Result<(Metadata, Option<PathBuf>)> {
    let metadata = node.metadata()?;
    let read = || rustix::fs::readlinkat(node, "", Vec::new());
    let target = metadata.is_symlink().then(read).transpose()?;
    Ok((metadata, target.map(|target| OsString::from_vec(target.into_bytes()).into())))
}

pub fn name_in_parent(path: &Path) -> &OsStr {
    path.file_name().unwrap_or(".".as_ref())
}

pub fn read_chunk(file: &File, tag: &str, range: Range<u64>) -> Result<Bytes> {
    let mut chunk = vec![0; to_usize(range.end - range.start)];
    let outcome = file.read_exact_at(&mut chunk, range.start);
    // The check follows the read, because a writer updates a file's times before its bytes.
    versions::require_unchanged(file, tag)?;
    outcome.map_err(classify)?;
    Ok(chunk.into())
}
