//! The directories that a mount has made or changed in a bucket, which has none of its own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use futures::StreamExt;

use super::{OriginFiles, by_path};
use crate::attributes::Attributes;
use crate::entry::{Access, Entry, Kind};

const MARKERS_AT_ONCE: usize = 16;

pub struct Local {
    pub attributes: Attributes,
    /// It was made here, and so should outlast the mount even if it is empty.
    pub is_made: bool,
    pub may_be_empty: bool,
}

#[derive(Default)]
pub struct Directories(pub BTreeMap<PathBuf, Local>);

impl Directories {
    /// So that it stays when its last key has gone. `usual` are the attributes that it had so far.
    pub fn keep(&mut self, path: &Path, usual: Attributes) -> &mut Local {
        for above in path.ancestors().skip(1) {
            self.get_or_add(above, usual).may_be_empty = false;
        }
        self.get_or_add(path, usual)
    }

    fn get_or_add(&mut self, path: &Path, attributes: Attributes) -> &mut Local {
        self.0.entry(path.into()).or_insert(Local {
            attributes,
            is_made: false,
            may_be_empty: true,
        })
    }

    pub fn names_in(&self, directory: &Path) -> Vec<OsString> {
        by_path::names_in(&self.0, directory).map(OsString::from).collect()
    }

    fn wanting_markers(&self) -> Vec<PathBuf> {
        let wanting = self.0.iter().filter(|(_, local)| local.is_made && local.may_be_empty);
        wanting.map(|(path, _)| path.clone()).collect()
    }
}

impl OriginFiles {
    /// In a bucket, keeps the directory of `path` there whatever becomes of its keys.
    pub(super) fn touch_parent_of(&self, path: &Path, may_be_empty: bool) {
        if let Some(parent) = path.parent().filter(|_| !self.view.link.is_file_system()) {
            let usual = self.attributes_of(&Entry::directory());
            let mut directories = self.directories.lock();
            let local = directories.keep(parent, usual);
            local.may_be_empty = may_be_empty;
            local.attributes.note_modified();
        }
    }

    /// A marker for each directory as it is made would cost a request, and most get a file.
    pub(super) async fn mark_empty_directories(&self) {
        let wanting = self.directories.lock().wanting_markers();
        let mark = |path: PathBuf| async move {
            self.view.catalog.outdate(&path);
            if let Ok(None) = self.entry(&path).await
                && let Err(error) =
                    self.view.link.make(&path, &Kind::Directory, Access::own(0o755)).await
            {
                tracing::warn!(directory = ?self.view.name_of(&path), "cannot keep it, as it is empty: {error}");
            }
        };
        futures::stream::iter(wanting).for_each_concurrent(MARKERS_AT_ONCE, mark).await;
    }
}
