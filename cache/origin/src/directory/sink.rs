//! Writes to a directory origin, each blocking call on a thread of its own.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use futures::TryStreamExt;
use rustix::io::Errno;
use tierio_types::attributes::{Attributes, Change};
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};
use tierio_types::object::MAX_OBJECT_BYTES;
use tierio_types::xattrs::Xattrs;
use tokio::runtime::Handle;

use super::Directory;
use super::changes::{set_attributes, sync};
use super::draft::TempFile;
use super::tree::DirectoryTree;
use super::versions;
use crate::Body;
use crate::sink::{
    Condition, FileMetadata, ObjectMetadata, ObjectStore, Observed, OriginSink, PendingWrite,
    WriteSource, is_temporary, temporary_name,
};

const PART_BYTES: u64 = 32 << 20;

struct FileDraft {
    directory: Directory,
    /// The key for the draft's share of threads, so that it leaves the file's own share to readers.
    hidden_path: PathBuf,
    /// This is `None` only during `drop`.
    temp_file: Option<Arc<TempFile>>,
    size: u64,
    trace: Option<String>,
}

#[async_trait]
impl OriginSink for Directory {
    fn object_store(&self) -> Option<&dyn ObjectStore> {
        None
    }

    fn check_name(&self, _path: &Path) -> Result<()> {
        Ok(())
    }

    fn max_file_bytes(&self) -> u64 {
        MAX_OBJECT_BYTES
    }

    fn part_bytes(&self, _size: u64) -> u64 {
        PART_BYTES
    }

    fn same_content(&self, old_tag: &str, new_tag: &str) -> bool {
        versions::same_content(old_tag, new_tag)
    }

    fn same_version(&self, old_tag: &str, new_tag: &str) -> bool {
        versions::same_version(old_tag, new_tag)
    }

    fn size_if_same_file(&self, old_tag: &str, new_tag: &str) -> Option<u64> {
        versions::size_if_same_file(old_tag, new_tag)
    }

    fn mounting(&self) -> usize {
        self.tree.mounting.load(Ordering::Relaxed)
    }

    /// A container may have the same directory mounted in another way, so a root that holds files
    /// is accepted at any depth.
    async fn require_mounting(&self, mounting: usize) {
        let is_filled =
            |tree: &DirectoryTree, root: &Path| Ok(!tree.list(root, None)?.entries.is_empty());
        if mounting > self.mounting() && !self.run(Path::new(""), is_filled).await.unwrap_or(false)
        {
            self.tree.mounting.fetch_max(mounting, Ordering::Relaxed);
        }
    }

    async fn look(&self, path: &Path) -> Result<Option<Observed>> {
        Ok(self.run(path, DirectoryTree::stat).await?.map(Observed::of))
    }

    async fn begin(
        &self,
        path: &Path,
        size: u64,
        id: u64,
        _: &ObjectMetadata,
    ) -> Result<Option<Box<dyn PendingWrite>>> {
        let directory = self.clone();
        let draft = self.run(path, move |tree, path| {
            let temp_file = TempFile::create(tree, path, size, id)?;
            Ok(FileDraft {
                directory,
                hidden_path: path.with_file_name(temporary_name(id)),
                trace: temp_file.was_created_named.then(|| temporary_name(id)),
                temp_file: Some(Arc::new(temp_file)),
                size,
            })
        });
        Ok(Some(Box::new(draft.await?)))
    }

    async fn write_in_place(
        &self,
        path: &Path,
        found: &Observed,
        range: Range<u64>,
        mut body: Body,
        metadata: &FileMetadata,
    ) -> Result<Entry> {
        let (tag, metadata) = (found.tag().ok_or(Error::Changed)?.to_owned(), metadata.clone());
        let open =
            move |tree: &DirectoryTree, path: &Path| tree.open_to_write(path, &tag).map(Arc::new);
        let (file, mut offset) = (self.run(path, open).await?, range.start);
        while let Some(bytes) = body.try_next().await? {
            let (file, len) = (file.clone(), bytes.len() as u64);
            self.run(path, move |_, _| Ok(file.write_all_at(&bytes, offset)?)).await?;
            offset += len;
        }
        let finish = move |tree: &DirectoryTree, path: &Path| {
            file.set_len(range.end)?;
            tree.set_metadata(&file, &metadata)?;
            file.sync_all()?;
            tree.describe_node(path, &file)
        };
        self.run(path, finish).await
    }

    async fn abandon(&self, path: &Path, trace: &str) -> Result<()> {
        if !is_temporary(trace.as_ref()) {
            return Err(Errno::INVAL.into());
        }
        self.remove(&path.with_file_name(trace), false).await
    }

    async fn adopt(&self, path: &Path, found: &Observed, attributes: &Attributes) -> Result<Entry> {
        let tag = found.tag().ok_or(Error::Changed)?.to_owned();
        let attributes = Change::from(*attributes);
        let adopt = move |tree: &DirectoryTree, path: &Path| {
            let file = tree.open_version(path, &tag)?;
            set_attributes(&file, &attributes)?;
            let entry = tree.describe_node(path, &file)?;
            file.sync_all()?;
            sync(tree.made_parent_of(path)?)?;
            Ok(entry)
        };
        self.run(path, adopt).await
    }

    async fn make(&self, path: &Path, kind: &Kind, attributes: Attributes) -> Result<Entry> {
        let kind = kind.clone();
        self.run(path, move |tree, path| tree.make(path, &kind, attributes.access)).await
    }

    async fn remove(&self, path: &Path, is_directory: bool) -> Result<()> {
        self.run(path, move |tree, path| tree.remove(path, is_directory)).await
    }

    async fn hard_link(&self, from: &Path, to: &Path) -> Result<Entry> {
        let to = to.to_owned();
        self.run(from, move |tree, from| tree.hard_link(from, &to)).await
    }

    async fn rename(&self, from: &Path, to: &Path, replace: bool) -> Result<Entry> {
        let to = to.to_owned();
        self.run(from, move |tree, from| tree.rename(from, &to, replace)).await
    }

    async fn change(&self, path: &Path, change: &Change) -> Result<Entry> {
        let change = *change;
        self.run(path, move |tree, path| tree.change(path, &change)).await
    }

    async fn xattrs(&self, path: &Path) -> Result<Xattrs> {
        self.run(path, DirectoryTree::xattrs).await
    }

    async fn set_xattr(&self, path: &Path, name: &OsStr, value: Option<&[u8]>) -> Result<Entry> {
        let (name, value) = (name.to_owned(), value.map(Vec::from));
        self.run(path, move |tree, path| tree.set_xattr(path, &name, value.as_deref())).await
    }

    async fn sync_directory(&self, path: &Path) -> Result<()> {
        self.run(path, |tree, path| sync(tree.enter(path)?)).await
    }
}

impl FileDraft {
    async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&DirectoryTree, &TempFile) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let temp_file = self.temp_file.clone().ok_or(Errno::BADF)?;
        self.directory.run(&self.hidden_path, move |tree, _| call(tree, &temp_file)).await
    }
}

#[async_trait]
impl PendingWrite for FileDraft {
    fn trace(&self) -> Option<String> {
        self.trace.clone()
    }

    async fn write(
        &self,
        _part: usize,
        range: Range<u64>,
        source: WriteSource<'_>,
    ) -> Result<String> {
        let WriteSource::Bytes(mut body) = source else { return Err(Errno::XDEV.into()) };
        let mut offset = range.start;
        while let Some(bytes) = body.try_next().await? {
            let len = bytes.len() as u64;
            self.run(move |_, temp_file| temp_file.write(&bytes, offset)).await?;
            offset += len;
        }
        // One sync of a whole large file would be silent for long enough to look like a stall.
        if self.size > PART_BYTES {
            self.run(|_, temp_file| temp_file.sync_data()).await?;
        }
        Ok(String::new())
    }

    async fn commit(
        &self,
        path: &Path,
        _receipts: &[String],
        condition: Condition<'_>,
        metadata: Option<&FileMetadata>,
    ) -> Result<Entry> {
        let replaced = match condition {
            Condition::Holds(found) => found.tag().map(String::from),
            Condition::Absent | Condition::Any => None,
        };
        let (path, metadata) = (path.to_owned(), metadata.cloned());
        self.run(move |tree, temp_file| {
            temp_file.publish(tree, &path, replaced.as_deref(), metadata.as_ref())
        })
        .await
    }
}

impl Drop for FileDraft {
    /// Drops the file on a blocking thread, since closing and unlinking can hang like any other
    /// call.
    fn drop(&mut self) {
        let (temp_file, directory) = (self.temp_file.take(), self.directory.clone());
        let path = std::mem::take(&mut self.hidden_path);
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move { directory.threads.run(&path, || drop(temp_file)).await });
        }
    }
}
