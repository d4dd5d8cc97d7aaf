//! Creates, removes and renames entries, and keeps the locks by name in step.

use std::path::PathBuf;

use fuser::INodeNo;
use rustix::io::Errno;
use tierio_types::error::{Error, Result};
use tierio_writes::{Attempt, Creation, Found, Name, Shape};

use super::{WritableState, locks};
use crate::callers::Caller;

impl WritableState {
    /// The path including the store's own name, which makes it unique across mounts.
    fn full_name(&self, (parent, name): Name<'_>) -> PathBuf {
        PathBuf::from(self.store.name_of(parent).unwrap_or_else(|| "(deleted)".into())).join(name)
    }

    pub fn failed_at(&self, name: Name<'_>, error: &Error) -> fuser::Errno {
        self.counters.failed(|| self.full_name(name).display().to_string(), error)
    }

    /// Like [`Self::finish`], for work on a name that may have no inode.
    pub async fn finish_at<T>(
        &self,
        caller: Caller,
        name: Name<'_>,
        work: impl Future<Output = Result<T>>,
        answer: impl FnOnce(std::result::Result<T, fuser::Errno>),
    ) {
        self.callers.to_the_end(caller, work, |error| self.failed_at(name, error), answer).await;
    }

    pub async fn make(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        shape: Shape,
        creation: Creation,
    ) -> Result<Found> {
        if shape == Shape::File {
            return self.create_closed(attempt, name, creation).await;
        }
        let made = self.store.make(name, shape.clone(), creation).await;
        let owners = [creation.access.uid, rustix::process::geteuid().as_raw()];
        let is_ours =
            |(_, it): &Found| it.shape == shape && owners.contains(&it.attributes.access.uid);
        let Some(found) = self.made_before(attempt, name, &made, is_ours).await? else {
            return made;
        };
        // The first attempt may not have got to the owner and the mode, so it is undone.
        if shape == Shape::Directory && self.store.remove(name, true, attempt).await.is_ok() {
            self.store.forget(found.0, 1);
            return self.store.make(name, shape, creation).await;
        }
        Ok(found)
    }

    pub async fn link(&self, attempt: &Attempt, inode: INodeNo, name: Name<'_>) -> Result<Found> {
        let made = self.store.link(inode.0, name).await;
        self.made_before(attempt, name, &made, |found| found.0 == inode.0).await?.map_or(made, Ok)
    }

    /// What an earlier attempt has put at `name`, if that is why this one has failed. Another machine
    /// may have taken the name during the pause, so `is_ours` must tell as far as it can.
    pub async fn made_before<T>(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        outcome: &Result<T>,
        is_ours: impl FnOnce(&Found) -> bool,
    ) -> Result<Option<Found>> {
        if !attempt.was_done(outcome, Errno::EXIST) {
            return Ok(None);
        }
        let Some(found) = self.store.lookup(name, 0).await? else { return Ok(None) };
        if is_ours(&found) {
            return Ok(Some(found));
        }
        self.store.forget(found.0, 1);
        Ok(None)
    }

    /// Whether both names have files of one size and time, as a bucket's rename leaves them half way.
    async fn are_alike(&self, names: [Name<'_>; 2]) -> Result<bool> {
        let mut seen = Vec::new();
        for name in names {
            let Some((inode, stat)) = self.store.lookup(name, 0).await? else { return Ok(false) };
            self.store.forget(inode, 1);
            seen.push((stat.shape, stat.size, stat.attributes.modified));
        }
        Ok(seen[0] == seen[1] && seen[0].0 == Shape::File)
    }

    pub async fn remove(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        is_directory: bool,
    ) -> Result<()> {
        attempt.unless_done(self.store.remove(name, is_directory, attempt).await, Errno::NOENT)?;
        locks::BY_NAME.lock().remove(&self.full_name(name));
        Ok(())
    }

    pub async fn rename(
        &self,
        attempt: &Attempt,
        from: Name<'_>,
        to: Name<'_>,
        may_replace: bool,
    ) -> Result<()> {
        let may_replace =
            may_replace || (attempt.is_repeated && self.are_alike([from, to]).await?);
        let may_be_made = attempt.has_subject();
        let renamed = self.store.rename(from, to, may_replace, attempt).await;
        if may_be_made && attempt.was_done(&renamed, Errno::NOENT) {
            return Ok(());
        }
        renamed?;
        let [from, to] = [from, to].map(|name| self.full_name(name));
        locks::BY_NAME.lock().rename(&from, &to);
        Ok(())
    }
}
