//! Creates, removes and renames entries, and keeps the locks by name in step.

use std::path::PathBuf;

use fuser::INodeNo;
use rustix::io::Errno;
use tierio_types::error::{Error, Result};
use tierio_writes::{Creation, Found, Name, Shape};

use super::attempts::Attempt;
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
        let mut made = self.store.make(name, shape.clone(), creation).await;
        // The first attempt may not have got to the owner and the mode, so it is undone.
        if attempt.was_done(&made, Errno::EXIST)
            && shape == Shape::Directory
            && self.store.remove(name, true).await.is_ok()
        {
            made = self.store.make(name, shape, creation).await;
        }
        self.or_made_before(attempt, name, made).await
    }

    pub async fn link(&self, attempt: &Attempt, inode: INodeNo, name: Name<'_>) -> Result<Found> {
        self.or_made_before(attempt, name, self.store.link(inode.0, name).await).await
    }

    async fn or_made_before(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        made: Result<Found>,
    ) -> Result<Found> {
        match attempt.was_done(&made, Errno::EXIST) {
            true => self.store.lookup(name, 0).await?.map_or(made, Ok),
            false => made,
        }
    }

    pub async fn remove(
        &self,
        attempt: &Attempt,
        name: Name<'_>,
        is_directory: bool,
    ) -> Result<()> {
        attempt.unless_done(self.store.remove(name, is_directory).await, Errno::NOENT)?;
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
        // A bucket's rename is a copy and a delete, so the first attempt may have made the target.
        let renamed = self.store.rename(from, to, may_replace || attempt.is_repeated).await;
        if attempt.was_done(&renamed, Errno::NOENT) {
            return Ok(());
        }
        renamed?;
        let [from, to] = [from, to].map(|name| self.full_name(name));
        locks::BY_NAME.lock().rename(&from, &to);
        Ok(())
    }
}
