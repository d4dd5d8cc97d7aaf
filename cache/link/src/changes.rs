//! Changes to an origin's names and attributes, and what it allows.

use std::ffi::OsStr;
use std::path::Path;

use rustix::io::Errno;
use tierio_origin::sink::{OriginSink, is_temporary};
use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::{Entry, Kind, MAX_NAME_BYTES};
use tierio_types::error::{Error, Result};
use tierio_types::xattrs::Xattrs;
use tokio::time::timeout;

use super::{Link, ended};

impl Link {
    pub(super) fn sink(&self) -> Result<&dyn OriginSink> {
        self.origin.sink().ok_or_else(|| Errno::ROFS.into())
    }

    pub fn is_writable(&self) -> bool {
        self.origin.sink().is_some()
    }

    /// Whether the origin keeps attributes, real directories and links.
    pub fn is_file_system(&self) -> bool {
        self.origin.sink().is_some_and(|sink| sink.object_store().is_none())
    }

    /// Whether the origin can hold something at `path`. Makes no request.
    pub fn check_name(&self, path: &Path) -> Result<()> {
        match path.file_name().unwrap_or_default() {
            name if name.len() > MAX_NAME_BYTES => Err(Errno::NAMETOOLONG.into()),
            name if is_temporary(name) => {
                Err(Error::refused(Errno::INVAL, "the name is reserved for unfinished uploads"))
            }
            _ => self.sink()?.check_name(path),
        }
    }

    pub fn max_file_bytes(&self) -> u64 {
        self.origin.sink().map_or(0, OriginSink::max_file_bytes)
    }

    /// Whether two versions of a file differ in no more than names and attributes.
    pub fn same_content(&self, old_tag: &str, new_tag: &str) -> bool {
        self.origin.sink().map_or(old_tag == new_tag, |sink| sink.same_content(old_tag, new_tag))
    }

    /// Whether two tags are of one version, even if its cached bytes do not hold for both.
    pub fn same_version(&self, old_tag: &str, new_tag: &str) -> bool {
        self.origin.sink().map_or(old_tag == new_tag, |sink| sink.same_version(old_tag, new_tag))
    }

    /// Makes a directory, a symlink or a special file.
    pub async fn make(&self, path: &Path, kind: &Kind, attributes: Attributes) -> Result<Entry> {
        self.check_name(path)?;
        let sink = self.sink()?;
        self.alter(path, || sink.make(path, kind, attributes)).await
    }

    pub async fn hard_link(&self, from: &Path, to: &Path) -> Result<Entry> {
        self.check_name(to)?;
        self.once(self.sink()?.hard_link(from, to)).await
    }

    /// Removes a directory, or anything in a file system. In a bucket, it need not exist.
    pub async fn remove(&self, path: &Path, is_directory: bool) -> Result<()> {
        let sink = self.sink()?;
        self.alter(path, || sink.remove(path, is_directory)).await
    }

    /// Changes attributes, without following a final symlink.
    pub async fn change(&self, path: &Path, change: &Change) -> Result<Entry> {
        self.once(self.sink()?.change(path, change)).await
    }

    pub async fn xattrs(&self, path: &Path) -> Result<Xattrs> {
        self.once(self.sink()?.xattrs(path)).await
    }

    pub async fn set_xattr(
        &self,
        path: &Path,
        name: &OsStr,
        value: Option<&[u8]>,
    ) -> Result<Entry> {
        self.once(self.sink()?.set_xattr(path, name, value)).await
    }

    pub async fn sync_directory(&self, path: &Path) -> Result<()> {
        if !self.is_file_system() {
            return Ok(());
        }
        self.once(self.sink()?.sync_directory(path)).await
    }

    /// Makes a change. It is retried only on an object store, since on a file system a repeat of a
    /// change that had succeeded would fail.
    async fn alter<T, F>(&self, path: &Path, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        match self.is_file_system() {
            true => self.once(request()).await,
            false => self.ask(path, self.timeout, request).await,
        }
    }

    pub(super) async fn once<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.counters.requests.add(1);
        let answer = self.stop.run_until_cancelled(timeout(self.timeout, request)).await;
        answer.ok_or_else(ended)?.unwrap_or(Err(Error::Stalled(self.timeout)))
    }
}
