//! One content of a name, as the kernel knows it.

use std::sync::Arc;

use tierio_cache::Stat;

use super::file::{OpenFile, Status};
use super::redirects::Want;
use super::tree::NodeId;

/// The version of an inode that has none in the store.
pub const UNPUBLISHED: u64 = u64::MAX;
/// The version of an inode that no lookup may find again.
pub const OUTDATED: u64 = u64::MAX - 1;

pub struct Inode {
    pub node: NodeId,
    pub lookups: u64,
    pub handles: usize,
    /// While it is open, the file has the current one.
    pub stat: Stat,
    pub file: Option<Arc<OpenFile>>,
    /// It was made for an open that is being tried again, and no other lookup finds it.
    pub reserved: Option<Want>,
}

impl Inode {
    pub fn stat(&self) -> Stat {
        self.file.as_ref().map_or_else(|| self.stat.clone(), |file| file.status.lock().stat.clone())
    }

    pub fn is(&self, test: impl FnOnce(&Status) -> bool) -> bool {
        self.file.as_ref().is_some_and(|file| test(&file.status.lock()))
    }

    pub fn is_version(&self, stat: &Stat) -> bool {
        let own = self.stat();
        let is_changed = self.is(|status| status.is_dirty || status.is_abandoned);
        !is_changed && own.shape == stat.shape && own.version == stat.version
    }

    pub fn update_links(&mut self, links: u32) {
        self.stat.links = links;
        self.file.iter().for_each(|file| file.status.lock().stat.links = links);
    }

    pub fn update(&mut self, stat: &Stat) {
        match &self.file {
            Some(file) => {
                let mut status = file.status.lock();
                if !status.is_dirty && status.stat.version == stat.version {
                    status.stat = stat.clone();
                }
            }
            None if self.stat.version == stat.version => self.stat = stat.clone(),
            None => {}
        }
    }
}
