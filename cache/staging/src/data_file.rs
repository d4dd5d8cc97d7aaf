//! The name of a staged file in `writes`, whose extension says whether it outlives the node.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::StagingArea;

/// The extension of unfinished files, which a start removes.
pub const STAGED: &str = "staged";
/// The extension of a pending upload's data, which only the journal removes.
pub const OWED: &str = "data";

pub struct DataFile {
    staging: Arc<StagingArea>,
    id: u64,
    extension: &'static str,
}

impl DataFile {
    pub fn new(staging: Arc<StagingArea>, id: u64, extension: &'static str) -> Self {
        Self { staging, id, extension }
    }

    pub fn path(&self) -> PathBuf {
        self.staging.path_of(self.id, self.extension)
    }

    /// Blocks while it renames the file to have this extension.
    pub fn mark(&mut self, extension: &'static str) -> io::Result<()> {
        std::fs::rename(self.path(), self.staging.path_of(self.id, extension))?;
        self.extension = extension;
        Ok(())
    }
}

impl Drop for DataFile {
    fn drop(&mut self) {
        if self.extension == STAGED {
            // Unlinking a large file takes a while.
            let path = self.path();
            self.staging.runtime.spawn_blocking(|| std::fs::remove_file(path));
        }
    }
}
