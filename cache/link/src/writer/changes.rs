//! Changes to an origin's names and attributes.

use std::ffi::OsStr;
use std::path::Path;

use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::Result;
use tierio_types::xattrs::Xattrs;

use super::OriginWriter;

impl OriginWriter {
    /// Makes a directory, a symlink or a special file.
    pub async fn make(&self, path: &Path, kind: &Kind, attributes: Attributes) -> Result<Entry> {
        self.link.check_name(path)?;
        let sink = self.link.sink()?;
        self.alter(path, || sink.make(path, kind, attributes)).await
    }

    pub async fn hard_link(&self, from: &Path, to: &Path) -> Result<Entry> {
        self.link.check_name(to)?;
        self.once(self.link.sink()?.hard_link(from, to)).await
    }

    /// Removes a directory, or anything in a file system. In a bucket, it need not exist.
    pub async fn remove(&self, path: &Path, is_directory: bool) -> Result<()> {
        let sink = self.link.sink()?;
        self.alter(path, || sink.remove(path, is_directory)).await
    }

    /// Changes attributes, without following a final symlink.
    pub async fn change(&self, path: &Path, change: &Change) -> Result<Entry> {
        self.once(self.link.sink()?.change(path, change)).await
    }

    pub async fn xattrs(&self, path: &Path) -> Result<Xattrs> {
        self.once(self.link.sink()?.xattrs(path)).await
    }

    pub async fn set_xattr(
        &self,
        path: &Path,
        name: &OsStr,
        value: Option<&[u8]>,
    ) -> Result<Entry> {
        self.once(self.link.sink()?.set_xattr(path, name, value)).await
    }

    pub async fn sync_directory(&self, path: &Path) -> Result<()> {
        if !self.link.is_file_system() {
            return Ok(());
        }
        self.once(self.link.sink()?.sync_directory(path)).await
    }

    /// Makes a change. It is retried only on an object store, since on a file system a repeat of a
    /// change that had succeeded would fail.
    async fn alter<T, F>(&self, path: &Path, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        match self.link.is_file_system() {
            true => self.once(request()).await,
            false => self.ask(path, request).await,
        }
    }
}
