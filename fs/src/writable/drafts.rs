//! Finding the files that are being written, which the store may know nothing of.

use std::ffi::{OsStr, OsString};

use fuser::INodeNo;
use tierio_cache::{Shape, Stat};

use super::file::Status;
use super::inode::{Inode, UNPUBLISHED};
use super::names::Name;
use super::tree::{NodeId, Tree};

impl Tree {
    /// The newest of the node's drafts that passes the test.
    pub fn draft(&self, node: NodeId, test: impl Fn(&Status) -> bool) -> Option<INodeNo> {
        let mut inodes = self.inodes_of(node).rev();
        inodes.find(|(_, inode)| inode.is(|s| s.is_draft() && test(s))).map(|(number, _)| number)
    }

    /// As [`Self::draft`], or else an open inode that is about to be one again.
    pub fn draft_to_join(&self, node: NodeId, test: impl Fn(&Status) -> bool) -> Option<INodeNo> {
        let is_due = |(number, inode): &(INodeNo, &Inode)| {
            self.redirects.is_promised(*number)
                && inode.is(|s| !s.is_abandoned && !s.is_dirty && test(s))
        };
        self.draft(node, &test).or_else(|| Some(self.inodes_of(node).rfind(is_due)?.0))
    }

    pub fn has_dirty_draft(&self, parent: INodeNo, name: &OsStr) -> bool {
        self.child(parent, name).and_then(|node| self.draft(node, |s| s.is_dirty)).is_some()
    }

    /// The names in the directory that the store may not have yet.
    pub fn drafts_in(&self, directory: NodeId) -> Vec<OsString> {
        let drafts = self.written.iter().filter_map(|&number| self.inode(number).ok());
        let dirty = drafts.filter(|inode| inode.is(|status| status.is_draft() && status.is_dirty));
        let nodes = dirty.map(|inode| self.node(inode.node));
        let here = nodes.filter(|node| node.is_linked && node.parent == directory);
        let mut names: Vec<_> = here.map(|node| node.name.clone()).collect();
        names.sort();
        names.dedup();
        names
    }

    /// What those who may not see a draft see of a file that was never published.
    pub fn placeholder(&self, node: NodeId) -> Option<Stat> {
        let attributes =
            self.inode(self.draft(node, |status| status.is_dirty)?).ok()?.stat().attributes;
        Some(Stat::new(Shape::File, 0, attributes, UNPUBLISHED))
    }

    pub fn has_drafts_in(&self, (parent, name): Name<'_>) -> bool {
        self.child(parent, name).is_some_and(|node| !self.drafts_in(node).is_empty())
    }
}
