//! The upper layer's files that have lost their names while they were open. Every call here blocks.
//!
//! The node's descriptor of such a file would end with a crash. So the file has another link until
//! its last close, which is named by its inode number. Mounts may share a layer, so each says which
//! files it has open by a shared lock on them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// It lies beside the layers. A node that starts afresh can delete it.
pub const REMOVED_FOLDER: &str = "removed";

pub struct RemovedFiles(pub PathBuf);

impl RemovedFiles {
    fn path_of(&self, inode: u64) -> PathBuf {
        self.0.join(inode.to_string())
    }

    /// Calls `unlink`, which removes or replaces `path`, and keeps the file that was there if it is
    /// open. A disk that has no room for the link must still let files be removed.
    pub fn keep(&self, path: &Path, unlink: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let Some(file) = fs::symlink_metadata(path).ok().filter(|it| it.is_file()) else {
            return unlink();
        };
        let link = self.path_of(file.ino());
        let _ = fs::create_dir_all(&self.0).and_then(|()| fs::hard_link(path, &link));
        let outcome = unlink();
        match outcome {
            Ok(()) => self.forget_unless_open(file.ino()),
            Err(_) => drop(fs::remove_file(link)),
        }
        outcome
    }

    pub fn has(&self, inode: u64) -> bool {
        self.path_of(inode).exists()
    }

    pub fn open(&self, inode: u64) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path_of(inode))
    }

    pub fn forget_unless_open(&self, inode: u64) {
        if self.open(inode).is_ok_and(|file| file.try_lock().is_ok()) {
            let _ = fs::remove_file(self.path_of(inode));
        }
    }
}
