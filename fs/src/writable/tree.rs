//! The names and inodes that the kernel knows.
//!
//! A *node* is a name. It has an inode for each content that is in use: versions that are being
//! read, and *drafts* that are being written. So the page cache can never mix two.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Weak;

use chrono::{DateTime, Utc};
use fuser::{Errno, INodeNo};
use tierio_cache::{Shape, Stat};

use super::inode::{Inode, OUTDATED};
use super::link_numbers::LinkNumbers;
use super::locks::Locks;
use super::redirects::{Redirects, Want};
use crate::attributes::number_for;

pub type NodeId = u64;
const ROOT: NodeId = 0;

#[derive(Default)]
pub struct Node {
    pub parent: NodeId,
    pub name: OsString,
    /// If not, it has lost its name to an unlink or a rename.
    pub is_linked: bool,
    is_directory: bool,
    children: HashMap<OsString, NodeId>,
    /// The nodes that have it as their parent, linked or not.
    dependents: usize,
    pub inodes: Vec<INodeNo>,
    /// What its writers found in the store, or last published there.
    pub base: Option<Stat>,
    pub publications: u64,
    pub locks: Weak<Locks>,
    /// When a name in it last came or went, which the store may hear of later or never.
    pub touched: Option<DateTime<Utc>>,
}

pub struct Tree {
    nodes: HashMap<NodeId, Node>,
    inodes: HashMap<INodeNo, Inode>,
    /// The inodes that are open and have had a writer.
    pub written: HashSet<INodeNo>,
    pub redirects: Redirects,
    pub link_numbers: LinkNumbers,
    last_id: u64,
}

impl Tree {
    pub fn new(stat: Stat) -> Self {
        let inodes = vec![INodeNo::ROOT];
        let root = Node { is_linked: true, is_directory: true, inodes, ..Node::default() };
        let inode = Inode { node: ROOT, lookups: 1, handles: 0, stat, file: None, reserved: None };
        let (nodes, inodes) = ([(ROOT, root)].into(), [(INodeNo::ROOT, inode)].into());
        let (written, redirects, link_numbers) = Default::default();
        Self { nodes, inodes, written, redirects, link_numbers, last_id: 0 }
    }

    pub fn inode(&self, number: INodeNo) -> Result<&Inode, Errno> {
        self.inodes.get(&number).ok_or(Errno::ESTALE)
    }

    pub fn inode_mut(&mut self, number: INodeNo) -> Result<&mut Inode, Errno> {
        self.inodes.get_mut(&number).ok_or(Errno::ESTALE)
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[&id]
    }

    pub fn node_mut(&mut self, id: NodeId) -> &mut Node {
        self.nodes.get_mut(&id).expect("a node lasts while anything refers to it")
    }

    pub fn inodes_of(&self, id: NodeId) -> impl DoubleEndedIterator<Item = (INodeNo, &Inode)> {
        self.node(id).inodes.iter().map(|number| (*number, &self.inodes[number]))
    }

    pub fn child(&self, parent: INodeNo, name: &OsStr) -> Option<NodeId> {
        self.node(self.inodes.get(&parent)?.node).children.get(name).copied()
    }

    /// Gives `ENOENT` for what has no name any more.
    pub fn path(&self, number: INodeNo) -> Result<PathBuf, Errno> {
        self.path_of_node(self.inode(number)?.node).ok_or(Errno::ENOENT)
    }

    fn path_of_node(&self, mut id: NodeId) -> Option<PathBuf> {
        let mut names = Vec::new();
        while id != ROOT {
            let node = Some(self.node(id)).filter(|node| node.is_linked)?;
            names.push(&node.name);
            id = node.parent;
        }
        Some(names.into_iter().rev().collect())
    }

    /// The caller gives a new node an inode at once.
    pub fn find_or_add(&mut self, parent: NodeId, name: &OsStr, shape: &Shape) -> NodeId {
        let is_directory = *shape == Shape::Directory;
        match self.node(parent).children.get(name) {
            Some(&id) if self.node(id).is_directory == is_directory => return id,
            Some(&id) => self.unlink(id),
            None => {}
        }
        self.last_id += 1;
        self.nodes.insert(self.last_id, Node { is_directory, ..Node::default() });
        self.attach(self.last_id, parent, name);
        self.last_id
    }

    fn attach(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let node = self.node_mut(id);
        (node.parent, node.name, node.is_linked) = (parent, name.into(), true);
        self.node_mut(parent).children.insert(name.into(), id);
        self.node_mut(parent).dependents += 1;
    }

    pub fn touch(&mut self, directory: INodeNo) {
        if let Ok(node) = self.inode(directory).map(|inode| inode.node) {
            self.node_mut(node).touched = Some(Utc::now());
        }
    }

    /// The store's `stat` of the node, with what only the mount knows.
    pub fn with_touch(&self, node: NodeId, mut stat: Stat) -> Stat {
        if let Some(touched) = self.node(node).touched {
            stat.attributes.modified = stat.attributes.modified.max(touched);
            stat.attributes.changed = stat.attributes.changed.max(touched);
        }
        stat
    }

    pub fn unlink(&mut self, id: NodeId) {
        let node = self.node_mut(id);
        if std::mem::take(&mut node.is_linked) {
            let (parent, name) = (node.parent, node.name.clone());
            self.node_mut(parent).children.remove(&name);
        }
    }

    /// In place of any node that has the name.
    pub fn rename(&mut self, id: NodeId, parent: NodeId, name: &OsStr) {
        let (old_parent, replaced) = (self.node(id).parent, self.node(parent).children.get(name));
        replaced.copied().into_iter().chain([id]).for_each(|id| self.unlink(id));
        self.attach(id, parent, name);
        self.node_mut(old_parent).dependents -= 1;
        self.drop_unused(old_parent);
    }

    /// For an inode that lost its name between its lookup and its open: it takes the name's node.
    pub fn follow_name(&mut self, number: INodeNo) -> Result<(), Errno> {
        let old = self.inode(number)?.node;
        let Node { is_linked: false, parent, name, .. } = self.node(old) else { return Ok(()) };
        let node = self.find_or_add(*parent, &name.clone(), &Shape::File);
        self.node_mut(old).inodes.retain(|other| *other != number);
        self.node_mut(node).inodes.push(number);
        let inode = self.inode_mut(number)?;
        (inode.node, inode.stat.version) = (node, OUTDATED);
        self.drop_unused(old);
        Ok(())
    }

    /// It has no lookups yet.
    pub fn add_inode(&mut self, node: NodeId, stat: Stat, reserved: Option<Want>) -> INodeNo {
        let mut number = number_for(self.path_of_node(node).unwrap_or_default());
        while self.inodes.contains_key(&number) || self.link_numbers.is_taken(number) {
            self.last_id += 1;
            number = number_for(self.last_id);
        }
        self.inodes
            .insert(number, Inode { node, lookups: 0, handles: 0, stat, file: None, reserved });
        self.node_mut(node).inodes.push(number);
        number
    }

    /// The kernel will undo it with [`Self::forget`].
    pub fn count_lookup(&mut self, number: INodeNo) -> (INodeNo, Stat) {
        let inode = self.inodes.get_mut(&number).expect("it has just been found");
        inode.lookups += 1;
        (number, inode.stat())
    }

    /// Also to be called, with none, once an inode has lost a handle.
    pub fn forget(&mut self, number: INodeNo, lookups: u64) {
        let Some(inode) = self.inodes.get_mut(&number).filter(|_| number != INodeNo::ROOT) else {
            return;
        };
        inode.lookups = inode.lookups.saturating_sub(lookups);
        if inode.lookups == 0 && inode.handles == 0 {
            let node = inode.node;
            self.inodes.remove(&number);
            self.node_mut(node).inodes.retain(|other| *other != number);
            self.drop_unused(node);
        }
    }

    fn drop_unused(&mut self, mut id: NodeId) {
        while self.node(id).inodes.is_empty() && self.node(id).dependents == 0 {
            self.unlink(id);
            id = self.nodes.remove(&id).map_or(ROOT, |node| node.parent);
            self.node_mut(id).dependents -= 1;
        }
    }

    /// So that their next open starts with an empty page cache.
    pub fn outdate_closed_files(&mut self) {
        let files = self.inodes.values_mut().filter(|inode| inode.stat.shape == Shape::File);
        files.for_each(|inode| inode.stat.version = OUTDATED);
    }
}
