//! Making, removing and changing. Only what is still owed is changed without the origin.

use std::path::Path;

use rustix::io::Errno;

use super::OriginFiles;
use crate::attributes::{Attributes, Change};
use crate::entry::{Access, Entry, Kind};
use crate::error::{Error, Result};
use crate::path_locks::Reach;
use crate::store::{Shape, Stat};

/// What an upload into a directory needs of its owner's rights.
const OWNER_MAY_WRITE: u16 = 0o300;

impl OriginFiles {
    pub(super) async fn make_node(
        &self,
        path: &Path,
        shape: Shape,
        access: Access,
    ) -> Result<Stat> {
        let kind = match shape {
            Shape::Symlink(target) => Kind::Symlink(target),
            Shape::Special { format, device } => Kind::Special { format, device },
            Shape::Directory | Shape::File => Kind::Directory,
        };
        if kind == Kind::Directory && !self.view.link.is_file_system() {
            self.touch_parent_of(path, false);
            self.view.catalog.note_new_directory(path);
            let attributes = Attributes::at(chrono::Utc::now(), access);
            let mut directories = self.directories.lock();
            let local = directories.keep(path, self.attributes_of(&Entry::directory()));
            (local.attributes, local.is_made) = (attributes, true);
            return Ok(Stat::new(Shape::Directory, 0, attributes, 0));
        }
        let made = self.view.link.make(path, &kind, access).await;
        let entry = made.inspect_err(|_| self.view.catalog.outdate(path))?;
        self.note_entry(path, Some(entry.clone())).await;
        if kind == Kind::Directory {
            self.view.catalog.note_new_directory(path);
        }
        Ok(self.stat_of(&entry))
    }

    pub(super) async fn link_file(&self, from: &Path, to: &Path) -> Result<Stat> {
        if self.view.link.is_file_system() {
            self.until_paid(&[from.into()]).await?;
        }
        let _turn = self.at_origin.lock_all(&[from, to], Reach::Itself).await;
        let old = self.entry_before_change(from).await?;
        let entry = self.view.link.hard_link(from, to).await?;
        self.view.catalog.outdate_all();
        self.follow_if_same(old.as_ref(), from, self.entry(from).await?.as_ref()).await;
        Ok(self.stat_of(&entry))
    }

    pub(super) async fn follow_if_same(
        &self,
        old: Option<&Entry>,
        path: &Path,
        new: Option<&Entry>,
    ) {
        if let (Some(old), Some(new)) = (old.and_then(Entry::version), new)
            && new.version().is_some_and(|new| self.view.link.same_content(&old.tag, &new.tag))
        {
            self.follow(old, path, new).await;
        }
    }

    /// Its other names have the same link count and times.
    pub(super) fn outdate_links_of(&self, entry: Option<&Entry>) {
        let has_others = |entry: &&Entry| entry.details.is_some_and(|details| details.links > 1);
        if entry.filter(has_others).is_some_and(|entry| entry.kind != Kind::Directory) {
            self.view.catalog.outdate_all();
        }
    }

    pub(super) async fn remove_at_origin(&self, path: &Path, is_directory: bool) -> Result<()> {
        let old = self.view.catalog.known(path).await;
        match self.view.link.remove(path, is_directory).await {
            Ok(()) | Err(Error::Refused { errno: Errno::NOENT, .. }) => {}
            Err(error) => return Err(error),
        }
        self.note_entry(path, None).await;
        self.outdate_links_of(old.as_ref());
        Ok(())
    }

    pub(super) async fn remove_node(&self, path: &Path, is_directory: bool) -> Result<()> {
        let _turn = self.at_origin.lock(path).await;
        let _records = self.in_journal.lock(path).await;
        let has_children = || {
            !self.account.paths_under(path).is_empty()
                || !self.directories.lock().names_in(path).is_empty()
        };
        if is_directory && has_children() {
            return Err(Errno::NOTEMPTY.into());
        }
        match self.account.debt(path) {
            None => self.remove_at_origin(path, is_directory).await?,
            Some(mut debt) if debt.may_be_at_origin() => {
                // A crash may leave the debt after the removal. A full disk must not prevent it.
                debt.expected.may_be_removed = true;
                let _ = self.move_debt(path, path, debt).await;
                self.remove_at_origin(path, is_directory).await?;
            }
            Some(_) => {}
        }
        self.forgive(path).await?;
        self.directories.lock().0.remove(path);
        self.touch_parent_of(path, true);
        Ok(())
    }

    pub(super) async fn change_node(&self, path: &Path, change: &Change) -> Result<Stat> {
        {
            let _records = self.in_journal.lock(path).await;
            if let Some(mut debt) = self.account.debt(path) {
                debt.attributes.apply(change);
                self.move_debt(path, path, debt.clone()).await?;
                return Ok(debt.stat());
            }
        }
        if !self.view.link.is_file_system() {
            return self.change_in_memory(path, change).await;
        }
        if change.mode.is_some_and(|mode| mode & OWNER_MAY_WRITE != OWNER_MAY_WRITE) {
            self.until_paid(&self.account.paths_under(path)).await?;
        }
        let _turn = self.at_origin.lock(path).await;
        let old = self.entry_before_change(path).await?;
        let changed = self.view.link.change(path, change).await;
        let new = changed.inspect_err(|_| self.view.catalog.outdate(path))?;
        let is_same = |old: &&Entry| match (old.version(), new.version(), change.modified) {
            (Some(old), Some(new), None) => self.view.link.same_content(&old.tag, &new.tag),
            _ => old.size == new.size,
        };
        if let Some(old) = old.as_ref().filter(is_same).and_then(Entry::version) {
            self.follow(old, path, &new).await;
        }
        self.view.catalog.note(path, Some(new.clone())).await;
        self.outdate_links_of(Some(&new));
        if let Some(modified) = change.modified.filter(|_| new.kind == Kind::Directory) {
            self.keep_time_of_directory(path, modified);
        }
        Ok(self.stat_of(&new))
    }

    async fn change_in_memory(&self, path: &Path, change: &Change) -> Result<Stat> {
        let mut stat = self.find(path, false).await?.ok_or(Errno::NOENT)?;
        stat.attributes.apply(change);
        if stat.shape == Shape::Directory {
            let usual = self.attributes_of(&Entry::directory());
            self.directories.lock().keep(path, usual).attributes = stat.attributes;
        } else if let Some(entry) = self.entry(path).await? {
            self.note_version(self.stat_of(&entry).version, path, &entry, Some(stat.attributes));
        }
        Ok(stat)
    }
}
