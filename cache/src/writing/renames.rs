//! Renaming: in the journal for what is still owed, and at the origin for all else.

use std::path::Path;

use rustix::io::Errno;

use super::OriginFiles;
use super::account::Debt;
use crate::attributes::Change;
use crate::entry::{Entry, Kind};
use crate::error::Result;
use crate::link::Expected;
use crate::path_locks::Reach;

impl OriginFiles {
    pub(super) async fn rename_node(
        &self,
        from: &Path,
        to: &Path,
        may_replace: bool,
    ) -> Result<()> {
        let mut is_payable = true;
        let _locks = loop {
            let turn = self.at_origin.lock_all(&[from, to], Reach::Tree).await;
            let records = self.in_journal.lock_all(&[from, to], Reach::Tree).await;
            let [is_from_owed, is_to_owed] =
                [from, to].map(|path| self.account.debt(path).is_some());
            if is_to_owed && !may_replace {
                return Err(Errno::EXIST.into());
            }
            if is_from_owed || !is_to_owed || !is_payable {
                break (records, turn);
            }
            // The origin and the journal cannot change at once. After a crash between the two, the
            // replaced file would still be owed, and take the renamed one for somebody else's.
            drop((records, turn));
            is_payable = self.until_paid(&[to.into()]).await.is_ok();
        };
        match self.account.debt(from) {
            Some(debt) => self.rename_owed(from, to, debt, may_replace).await?,
            None => self.rename_at_origin(from, to, may_replace).await?,
        }
        self.touch_parent_of(from, true);
        self.touch_parent_of(to, false);
        Ok(())
    }

    async fn rename_owed(
        &self,
        from: &Path,
        to: &Path,
        debt: Debt,
        may_replace: bool,
    ) -> Result<()> {
        let expected = match self.account.debt(to) {
            Some(replaced) => replaced.expected_after(),
            None => match self.fresh_entry(to).await? {
                None => Expected::default(),
                Some(_) if !may_replace => return Err(Errno::EXIST.into()),
                Some(Entry { kind: Kind::File(version), .. }) => {
                    Expected { tag: Some(version.tag), ..Expected::default() }
                }
                // An upload replaces only a file.
                Some(_) => self.remove_at_origin(to, false).await.map(|()| Expected::default())?,
            },
        };
        let mut moved = Debt { expected, may_have_landed: false, ..debt.clone() };
        moved.attributes.apply(&Change::default());
        self.move_debt(from, to, moved).await?;
        if debt.may_be_at_origin()
            && let Err(error) = self.remove_at_origin(from, false).await
        {
            tracing::warn!(file = ?self.view.name_of(from), "a renamed file keeps its old name too: {error}");
        }
        Ok(())
    }

    async fn rename_at_origin(&self, from: &Path, to: &Path, may_replace: bool) -> Result<()> {
        if self.directories.lock().0.contains_key(from) {
            return Err(Errno::XDEV.into());
        }
        let old = self.entry_before_change(from).await?.ok_or(Errno::NOENT)?;
        let is_directory = old.kind == Kind::Directory;
        if is_directory && !self.account.paths_under(to).is_empty() {
            return Err(Errno::NOTEMPTY.into());
        }
        self.account.paths_under(from).iter().for_each(|path| self.couriers.recall(path));
        let replaced = self.view.catalog.known(to).await;
        let renamed = self.view.link.rename(from, &old, to, may_replace).await;
        let new = renamed
            .inspect_err(|_| [from, to].iter().for_each(|path| self.view.catalog.outdate(path)))?;
        // A bucket's copy was conditional, though it may have another ETag.
        match old.version().filter(|_| !self.view.link.is_file_system()) {
            Some(old) => self.follow(old, to, &new).await,
            None => self.follow_if_same(Some(&old), to, Some(&new)).await,
        }
        self.note_entry(from, None).await;
        self.note_entry(to, Some(new)).await;
        [Some(&old), replaced.as_ref()].into_iter().for_each(|entry| self.outdate_links_of(entry));
        self.forgive(to).await?;
        if is_directory { self.follow_directory(from, to).await } else { Ok(()) }
    }

    async fn follow_directory(&self, from: &Path, to: &Path) -> Result<()> {
        self.view.catalog.outdate_all();
        [from, to].iter().for_each(|path| self.view.catalog.remembered.forget(path));
        let moved = |path: &Path| to.join(path.strip_prefix(from).unwrap_or(path));
        for path in self.account.paths_under(from) {
            if let Some(debt) = self.account.debt(&path) {
                self.move_debt(&path, &moved(&path), debt).await?;
            }
        }
        let files = self.versions.lock().under(from);
        for own in files {
            let path = moved(&own.path);
            if let Ok(Some(new)) = self.entry(&path).await
                && new.version().is_some_and(|new| new.tag == own.version.tag)
            {
                self.follow(&own.version, &path, &new).await;
            }
        }
        Ok(())
    }
}
