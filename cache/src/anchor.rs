//! A folder held by descriptor.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// If the folder is deleted, its path leads nowhere for good. So a node whose cache directory has
/// been removed never writes into that of the next node.
pub struct Anchor(File);

impl Anchor {
    pub fn open(folder: &Path) -> io::Result<Self> {
        File::open(folder).map(Self)
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
