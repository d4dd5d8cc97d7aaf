//! Serves the requests that change something, which only a mount with an upper layer is sent.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use fuser::{Errno, FileAttr, INodeNo, TimeOrNow};
use rustix::io::Errno as Cause;
use tierio_types::entry::Kind;
use tierio_types::error::Result;
use tierio_writes::Attempt;

use super::ReadOnlyState;
use super::upper::{Overlay, is_upper};
use crate::callers::Caller;

/// One request's way to the upper layer. It must be held until the request has been answered.
pub struct Changing<'a> {
    state: &'a ReadOnlyState,
    attempt: Option<Attempt>,
    caller: Caller,
}

type Outcome<T> = std::result::Result<T, Errno>;

impl<'a> Changing<'a> {
    pub fn new(state: &'a ReadOnlyState, caller: Caller) -> Self {
        let attempt = state.upper.as_ref().map(|upper| upper.attempts.begin(caller.request_id()));
        Self { state, attempt, caller }
    }

    fn overlay(&self) -> Outcome<Overlay<'a>> {
        self.state.overlay().ok_or(Errno::EROFS)
    }

    fn path_of(&self, (parent, name): (INodeNo, &OsStr)) -> Outcome<PathBuf> {
        Ok(self.state.inodes.get(parent)?.path.join(name))
    }

    /// `done` is the error with which the change fails if an earlier attempt has made it.
    async fn once(
        &self,
        path: &Path,
        done: Cause,
        change: impl Future<Output = Result<()>>,
    ) -> Outcome<()> {
        let attempt = self.attempt.as_ref().ok_or(Errno::EROFS)?;
        let change = async { attempt.unless_done(change.await, done) };
        self.state.ask(self.caller, path, change).await
    }

    pub async fn make(
        &self,
        name: (INodeNo, &OsStr),
        make: impl FnOnce(Overlay<'_>, &Path) -> Result<()>,
    ) -> Outcome<FileAttr> {
        let (path, overlay) = (self.path_of(name)?, self.overlay()?);
        self.once(&path, Cause::EXIST, async { make(overlay, &path) }).await?;
        let made = self.overlay()?.own(&path).map_err(|error| self.state.failed(&path, &error))?;
        self.state.remember(path, made).ok_or(Errno::ENOENT)
    }

    pub async fn remove(&self, name: (INodeNo, &OsStr), is_directory: bool) -> Outcome<()> {
        let path = self.path_of(name)?;
        self.once(&path, Cause::NOENT, self.overlay()?.remove(&path, is_directory)).await
    }

    pub async fn rename(&self, from: (INodeNo, &OsStr), to: (INodeNo, &OsStr)) -> Outcome<()> {
        let (from, to) = (self.path_of(from)?, self.path_of(to)?);
        self.once(&from, Cause::NOENT, self.overlay()?.rename(&from, &to)).await
    }

    /// Copies the origin's file up. The error is `ESTALE` then, on which the kernel looks the name up
    /// again and repeats its request to the copy.
    pub async fn copy_up<T>(&self, number: INodeNo) -> Outcome<T> {
        let (inode, overlay) = (self.state.inodes.get(number)?, self.overlay()?);
        let copying = overlay.copy_up(&inode.path, &inode.entry);
        self.state.ask(self.caller, &inode.path, copying).await.and(Err(Errno::ESTALE))
    }

    /// The times of directories and links cannot be set, and a request for that succeeds all the same.
    pub async fn change(
        &self,
        number: INodeNo,
        mode: Option<u32>,
        size: Option<u64>,
        times: [Option<TimeOrNow>; 2],
    ) -> Outcome<FileAttr> {
        if is_upper(number) {
            return self.overlay()?.upper.files.change(number, mode, size, times);
        }
        let inode = self.state.inodes.get(number)?;
        match (&inode.entry.kind, mode) {
            (Kind::File(_), _) => return self.copy_up(number).await,
            (Kind::Directory, Some(mode)) => {
                let changed = self.overlay()?.set_directory_mode(&inode.path, mode);
                changed.map_err(|error| self.state.failed(&inode.path, &error))?
            }
            _ => {}
        }
        Ok(self.state.attributes(self.caller, number).await?.1)
    }

    pub async fn sync_directory(&self, number: INodeNo) -> Outcome<()> {
        let path = &self.state.inodes.get(number)?.path;
        self.state.ask(self.caller, path, self.overlay()?.sync_directory(path)).await
    }
}
