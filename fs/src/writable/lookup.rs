//! Which inode a name leads to, which depends on who asks.

use std::ffi::OsStr;

use fuser::{Errno, INodeNo};
use tierio_cache::{MAX_NAME_BYTES, Shape, Stat};

use super::Shared;
use super::file::Status;
use super::inode::Inode;
use super::redirects::Want;
use super::tree::Tree;
use crate::callers::Caller;

pub type Found = (INodeNo, Stat);

impl Tree {
    /// For what is no file, or a file that is not about to be opened.
    pub fn remember(&mut self, parent: INodeNo, name: &OsStr, stat: Stat) -> Result<Found, Errno> {
        self.remember_for(parent, name, stat, None, |_| false)
    }

    fn remember_for(
        &mut self,
        parent: INodeNo,
        name: &OsStr,
        stat: Stat,
        want: Option<Want>,
        may_see: impl Fn(&Status) -> bool,
    ) -> Result<Found, Errno> {
        let node = self.find_or_add(self.inode(parent)?.node, name, &stat.shape);
        let stat = self.with_touch(node, stat);
        let want = want.filter(|_| stat.shape == Shape::File);
        let is_current = |s: &Status| may_see(s) && (s.is_dirty || s.stat.version == stat.version);
        let draft = match want {
            Some(Want::Writers) => self.draft_to_join(node, is_current),
            _ => self.draft(node, is_current),
        };
        let fits = |inode: &Inode| match want {
            Some(Want::Own) => false,
            Some(Want::Writers) => inode.reserved == want,
            None => {
                inode.reserved.is_none() && !inode.is(Status::is_draft) && inode.is_version(&stat)
            }
        };
        let found = draft.or_else(|| Some(self.inodes_of(node).rfind(|(_, inode)| fits(inode))?.0));
        let number = found.unwrap_or_else(|| self.add_inode(node, stat.clone(), want));
        self.inode_mut(number)?.update(&stat);
        Ok(self.count_lookup(number))
    }
}

impl Shared {
    pub fn may_see(&self, draft: &Status, thread: u32) -> bool {
        !self.store.hides_drafts() || (thread != 0 && draft.threads.contains(&thread))
    }

    pub async fn lookup(
        &self,
        caller: Caller,
        parent: INodeNo,
        name: &OsStr,
    ) -> Result<Found, Errno> {
        if name.len() > MAX_NAME_BYTES {
            return Err(Errno::ENAMETOOLONG);
        }
        let want = self.tree.lock().redirects.want(caller.thread, name);
        let may_see = |draft: &Status| {
            want.map_or_else(|| self.may_see(draft, caller.thread), |want| want == Want::Writers)
        };
        let promise = |tree: &mut Tree, found: Found| {
            if want == Some(Want::Writers) {
                tree.redirects.promise(caller.thread, name, found.0);
            }
            found
        };
        loop {
            let (path, had_draft) = {
                let mut tree = self.tree.lock();
                let node = tree.child(parent, name);
                if let Some(draft) =
                    node.and_then(|id| tree.draft(id, |s| s.is_dirty && may_see(s)))
                {
                    let found = tree.count_lookup(draft);
                    return Ok(promise(&mut tree, found));
                }
                (tree.path(parent)?.join(name), tree.has_dirty_draft(parent, name))
            };
            let stat = self.ask(caller, &path, self.store.stat(&path)).await?;
            let mut tree = self.tree.lock();
            match stat.or_else(|| tree.placeholder(tree.child(parent, name)?)) {
                Some(stat) => {
                    let found = tree.remember_for(parent, name, stat, want, may_see)?;
                    return Ok(promise(&mut tree, found));
                }
                // It may have been published meanwhile.
                None if had_draft => {}
                None => {
                    tree.redirects.end(caller.thread, name);
                    return Err(Errno::ENOENT);
                }
            }
        }
    }

    /// Only a directory's attributes are asked for, since any other's lookup has just brought them.
    pub async fn attributes(&self, caller: Caller, number: INodeNo) -> Result<Stat, Errno> {
        let (mut stat, path) = {
            let tree = self.tree.lock();
            (tree.inode(number)?.stat(), tree.path(number))
        };
        match path {
            Err(_) => stat.links = 0,
            Ok(path) if stat.shape == Shape::Directory => {
                let current = self.ask(caller, &path, self.store.stat(&path)).await?;
                stat = current.filter(|current| current.shape == Shape::Directory).unwrap_or(stat);
                let mut tree = self.tree.lock();
                stat = tree.with_touch(tree.inode(number)?.node, stat);
                tree.inode_mut(number)?.update(&stat);
            }
            Ok(_) => {}
        }
        Ok(stat)
    }
}
