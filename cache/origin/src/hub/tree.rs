//! A file in the Hub's listing of a commit.

use chrono::{DateTime, Utc};
use serde::Deserialize;
use tierio_types::entry::Entry;

use crate::file_tree::{FileTree, is_usable_path};

#[derive(Deserialize)]
pub struct TreeItem {
    r#type: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
}

impl TreeItem {
    pub fn file(path: String, size: u64, oid: String) -> Self {
        Self { r#type: "file".into(), path, size, oid }
    }

    /// A file's version is its git blob rather than the commit, so that a commit which changes the
    /// README does not fetch the weights again. A large file's blob holds its SHA-256.
    pub fn add_to(self, tree: &mut FileTree, place: &str, modified: Option<DateTime<Utc>>) {
        if self.r#type == "file" && is_usable_path(&self.path) {
            let place = [b"hub", place.as_bytes(), self.path.as_bytes()];
            tree.insert(self.path.as_ref(), Entry::file(&place, self.oid, self.size, modified));
        }
    }
}
