//! The directories that a mount has made or changed in a bucket, which has none of its own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::by_path;
use crate::attributes::Attributes;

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

    pub fn wanting_markers(&self) -> Vec<PathBuf> {
        let wanting = self.0.iter().filter(|(_, local)| local.is_made && local.may_be_empty);
        wanting.map(|(path, _)| path.clone()).collect()
    }
}
