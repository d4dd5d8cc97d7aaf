//! The upper layer on the disk. Every call here blocks.
//!
//! Programs make symbolic links in it, and may have fewer rights than the node. So a path is walked
//! by descriptor, and no link is ever followed.

use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags};
use tierio_io::anchor::path_of;

use super::removed::{REMOVED_FOLDER, RemovedFiles};

const DIRECTORY_MODE: u32 = 0o755;
const PERMISSIONS: u32 = 0o777;

#[derive(Clone)]
pub struct UpperFolder(pub PathBuf);

/// Whether it is a *whiteout*, which says that the origin's name has been removed.
pub fn is_whiteout(metadata: &Metadata) -> bool {
    metadata.file_type().is_fifo()
}

/// The node must always be able to use what it keeps, and it keeps nothing that is set-user-ID.
pub fn file_mode(asked: u32) -> Mode {
    Mode::from_raw_mode(asked & PERMISSIONS | 0o600)
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}

impl UpperFolder {
    pub fn removed(&self) -> RemovedFiles {
        RemovedFiles(self.0.with_file_name(REMOVED_FOLDER))
    }

    /// With `makes`, it adds the levels that only the origin has so far.
    fn enter(&self, directory: &Path, makes: bool) -> io::Result<OwnedFd> {
        let step = |path: PathBuf| {
            if makes && fs::symlink_metadata(&path).is_ok_and(|it| is_whiteout(&it)) {
                fs::remove_file(&path)?;
            }
            if makes && rustix::fs::mkdir(&path, Mode::RWXU).is_ok() {
                set_directory_mode(&path, DIRECTORY_MODE)?;
            }
            open_directory(&path)
        };
        directory
            .iter()
            .try_fold(step(self.0.clone())?, |above, name| step(path_of(&above).join(name)))
    }

    /// Calls `work` with a path whose last name alone may be a link.
    fn at<T>(
        &self,
        path: &Path,
        makes: bool,
        work: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<T> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::NotFound)?;
        let parent = self.enter(parent, makes)?;
        work(&path_of(&parent).join(name))
    }

    pub fn stat(&self, path: &Path) -> io::Result<Option<Metadata>> {
        unless_absent(self.at(path, false, |path| fs::symlink_metadata(path)))
    }

    pub fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        self.at(path, false, |path| fs::read_link(path))
    }

    pub fn names_in(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let Some(directory) = unless_absent(self.enter(directory, false))? else {
            return Ok(Vec::new());
        };
        fs::read_dir(path_of(&directory))?.map(|entry| Ok(entry?.file_name())).collect()
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        self.at(path, false, |path| Ok(rustix::fs::open(path, flags, Mode::empty())?.into()))
    }

    /// Calls `make` where the mount shows nothing, though a whiteout may be there.
    fn make<T>(&self, path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        self.at(path, true, |path| {
            remove_whiteout(path)?;
            make(path)
        })
    }

    pub fn create(&self, path: &Path, mode: u32) -> io::Result<File> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = self.make(path, |path| Ok(rustix::fs::open(path, flags, file_mode(mode))?))?;
        // The node's own umask must not apply.
        rustix::fs::fchmod(&file, file_mode(mode))?;
        Ok(file.into())
    }

    pub fn make_directory(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.make(path, |path| {
            rustix::fs::mkdir(path, Mode::RWXU)?;
            set_directory_mode(path, mode)
        })
    }

    pub fn set_directory_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.enter(path, true)?;
        self.at(path, false, |path| set_directory_mode(path, mode))
    }

    pub fn make_symlink(&self, path: &Path, target: &Path) -> io::Result<()> {
        self.make(path, |path| std::os::unix::fs::symlink(target, path))
    }

    pub fn make_whiteout(&self, path: &Path) -> io::Result<()> {
        self.make(path, |path| {
            Ok(rustix::fs::mknodat(rustix::fs::CWD, path, FileType::Fifo, Mode::RUSR, 0)?)
        })
    }

    /// Removes what is at `path`, if anything is. A directory may have only whiteouts.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let remove = |path: &Path| {
            if !fs::symlink_metadata(path)?.is_dir() {
                return self.removed().keep(path, || fs::remove_file(path));
            }
            let directory = open_directory(path)?;
            fs::read_dir(path_of(&directory))?
                .try_for_each(|entry| remove_whiteout(&entry?.path()))?;
            fs::remove_dir(path)
        };
        unless_absent(self.at(path, false, remove)).map(drop)
    }

    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.at(from, false, |from| {
            self.at(to, true, |to| self.removed().keep(to, || fs::rename(from, to)))
        })
    }

    pub fn sync_directory(&self, path: &Path) -> io::Result<()> {
        unless_absent(self.enter(path, false))?.map_or(Ok(()), |it| File::from(it).sync_all())
    }
}

fn open_directory(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::open(path, flags, Mode::empty())?)
}

fn set_directory_mode(path: &Path, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::fchmod(
        open_directory(path)?,
        Mode::from_raw_mode(mode & PERMISSIONS) | Mode::RWXU,
    )?)
}

fn remove_whiteout(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(there) if is_whiteout(&there) => fs::remove_file(path),
        _ => Ok(()),
    }
}
