//! The names of an origin that lists all its files at once and never changes, such as one commit.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tierio_types::entry::{Entry, Listing, is_file_name};

use crate::ListingPage;

#[derive(Default)]
pub struct FileTree {
    directories: HashMap<PathBuf, Listing>,
}

/// Whether a name from a server stays inside the mount. It warns of one that does not.
pub fn is_usable_path(path: &str) -> bool {
    let is_usable = path.split('/').all(is_file_name);
    if !is_usable {
        tracing::warn!(key = ?path, "skipping a file whose name cannot be a path");
    }
    is_usable
}

impl FileTree {
    /// Also adds the directories above it.
    pub fn insert(&mut self, path: &Path, mut entry: Entry) {
        for path in path.ancestors() {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { break };
            let above = Entry { modified: entry.modified, ..Entry::directory() };
            self.directories.entry(parent.into()).or_default().insert(name.into(), entry);
            entry = above;
        }
    }

    pub fn get(&self, path: &Path) -> Option<Entry> {
        self.directories.get(path.parent()?)?.get(path.file_name()?).cloned()
    }

    pub fn list(&self, directory: &Path) -> ListingPage {
        let entries = self.directories.get(directory).cloned().into_iter().flatten().collect();
        ListingPage { entries, ..ListingPage::default() }
    }
}
