//! The *upper layer* of a mount of the whole Hub: what programs write there, laid over the origin.
//!
//! `huggingface_hub` keeps locks, notes and downloads of its own beside a repository's files. They go
//! to a plain folder in the cache directory (`folder`), so that the Hub's files keep their fixed
//! inodes and passthrough. A name in that folder hides the origin's, and directories are merged
//! (`names`). Its regular files can change, so they have inodes and handles of their own (`files`),
//! and outlive their names (`removed`). Locks are left to the kernel.

mod files;
mod folder;
mod names;
mod removed;

use std::path::PathBuf;

use tierio_io::stash::Stash;
use tierio_writes::{Attempts, Space};

use crate::attributes::ShownOwner;
pub use files::{UpperFiles, is_upper};
use folder::UpperFolder;
pub use names::{Merged, Overlay};
pub use removed::REMOVED_FOLDER;

pub struct Upper {
    folder: UpperFolder,
    pub files: UpperFiles,
    pub attempts: Attempts,
}

impl Upper {
    /// Takes up the inodes and handles that are in the stash.
    pub fn open(root: PathBuf, owner: ShownOwner, stash: &Stash) -> Self {
        let folder = UpperFolder(root);
        let files = UpperFiles::inherit(folder.clone(), owner, stash.clone());
        Self { folder, files, attempts: Attempts::inherit(stash) }
    }

    pub fn space(&self) -> std::io::Result<Space> {
        let disk = rustix::fs::statvfs(self.folder.0.parent().unwrap_or(&self.folder.0))?;
        let [capacity_bytes, free_bytes] =
            [disk.f_blocks, disk.f_bavail].map(|it| it * disk.f_frsize);
        Ok(Space { capacity_bytes, free_bytes })
    }
}
