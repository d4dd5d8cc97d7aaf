//! Renames a file. In a bucket that is a copy, a check of the copy, and a delete.

use std::path::Path;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_origin::FileAt;
use tierio_origin::sink::{Condition, ObjectMetadata, ObjectStore, Observed, WriteSource};
use tierio_types::attributes::Attributes;
use tierio_types::entry::{Entry, Kind};
use tierio_types::error::{Error, Result};

use super::retry_state::RetryState;
use super::{Expected, OriginWriter};

const COPY_PART_BYTES: u64 = 256 << 20;

/// What tells a copy that a bucket has made for us from another machine's file. The source's tag
/// does not, since a copy may get a new one.
#[derive(Clone, Serialize, Deserialize)]
pub enum OwnCopy {
    Tagged(String),
    /// A copy onto itself replaces its source before its tag is known, so it carries this id.
    Labelled(u64),
}

impl OwnCopy {
    fn is(&self, found: &Observed) -> bool {
        match self {
            Self::Tagged(tag) => found.tag() == Some(tag),
            Self::Labelled(id) => found.labels.copy_id == Some(*id),
        }
    }
}

/// What a rename may destroy under the new name.
pub enum Replace {
    Nothing,
    Anything,
    /// What has just been seen there. A bucket fails with `Changed` if that no longer holds.
    Seen(Option<Box<Observed>>),
}

impl Replace {
    fn condition(&self) -> Condition<'_> {
        match self {
            Self::Anything => Condition::Any,
            Self::Nothing | Self::Seen(None) => Condition::Absent,
            Self::Seen(Some(seen)) => Condition::Holds(seen),
        }
    }
}

impl OriginWriter {
    /// Renames `from`, whose cached entry is `entry`. A bucket fails with `Changed` if it holds
    /// another version, and tells `on_copy` of its copy while it still has the original.
    pub async fn rename(
        &self,
        from: &Path,
        entry: &Entry,
        to: &Path,
        replace: Replace,
        on_copy: impl FnOnce(OwnCopy),
    ) -> Result<Entry> {
        self.link.check_name(to)?;
        let (condition, replace) = (replace.condition(), !matches!(replace, Replace::Nothing));
        let sink = self.link.sink()?;
        let (Some(store), Some(version)) = (sink.object_store(), entry.version()) else {
            return self.once(sink.rename(from, to, replace)).await;
        };
        let file = FileAt { path: from, version, size: entry.size };
        // Check both names first, since some servers ignore conditions.
        let (source, target) = tokio::try_join!(self.still_there(file), self.look(to))?;
        source.ok_or(Error::Changed)?;
        match target {
            Some(_) if !replace => return Err(Errno::EXIST.into()),
            _ if !condition.allows(target.as_ref()) => return Err(Error::Changed),
            Some(target) if target.entry.kind == Kind::Directory => return Err(Errno::ISDIR.into()),
            Some(target) if from == to => return Ok(target.entry),
            _ => {}
        }
        let copy = match self.copy(store, file, to, condition, None).await {
            Err(Error::Changed | Error::NotFound(_)) => {
                self.refused_copy(file, to, replace).await?
            }
            other => other?,
        };
        let (source, target) = tokio::try_join!(self.still_there(file), self.look(to))?;
        // An object's id covers its size, so this also proves that the copy is whole.
        let target =
            target.filter(|target| target.entry.kind == copy.kind).ok_or(Error::Changed)?;
        on_copy(OwnCopy::Tagged(target.tag().ok_or(Error::Changed)?.into()));
        if let Some(source) = &source {
            self.delete_original(from, source).await?;
        }
        Ok(target.entry)
    }

    /// The entry at `path`, if that is `copy`.
    pub async fn find_copy(&self, path: &Path, copy: &OwnCopy) -> Result<Option<Entry>> {
        Ok(self.look(path).await?.filter(|found| copy.is(found)).map(|found| found.entry))
    }

    /// What a rename of `source` may replace, or `None` if `to` is a file of somebody else's.
    pub async fn replaceable(
        &self,
        from: &Path,
        source: &Entry,
        to: &Path,
        expected: &Expected,
    ) -> Result<Option<Replace>> {
        let Some(found) = self.look(to).await? else { return Ok(Some(Replace::Seen(None))) };
        // A bucket has the copy of an earlier attempt, if that got half way.
        let is_ours = self.is_expected(to, &found, expected).await?
            || self.is_copy(from, source, to, &found.entry).await?;
        Ok(is_ours.then(|| Replace::Seen(Some(found.into()))))
    }

    /// Completes a bucket's rename of the version `tag`, if that has got as far as `copy`.
    pub async fn finish_rename(
        &self,
        from: &Path,
        tag: &str,
        to: &Path,
        copy: &OwnCopy,
    ) -> Result<()> {
        match tokio::try_join!(self.look(from), self.find_copy(to, copy))? {
            (Some(source), Some(_)) if source.tag() == Some(tag) => {
                self.delete_original(from, &source).await
            }
            _ => Ok(()),
        }
    }

    /// A newer file under the old name is somebody else's, and stays.
    pub(super) async fn delete_original(&self, path: &Path, original: &Observed) -> Result<()> {
        self.remove_version(path, original).await.map(drop)
    }

    /// Changes an object's attributes, which a bucket can do only by copying it onto itself.
    /// `is_ours` says that it was uploaded with attributes, so a server that shows none drops them.
    pub async fn relabel(
        &self,
        path: &Path,
        entry: &Entry,
        attributes: Attributes,
        is_ours: bool,
        copy_id: Option<u64>,
    ) -> Result<Entry> {
        let (store, version) =
            self.link.sink()?.object_store().zip(entry.version()).ok_or(Errno::INVAL)?;
        let file = FileAt { path, version, size: entry.size };
        let found = self.still_there(file).await?.ok_or(Error::Changed)?;
        if is_ours && found.entry.access.is_none() {
            return Err(Error::refused(Errno::XDEV, "the server keeps no metadata"));
        }
        let labels =
            ObjectMetadata { attributes: Some(attributes), copy_id, ..found.labels.clone() };
        // The condition on the source covers a single request, but not the commit of parts.
        let is_in_parts = file.size > store.max_copy_bytes();
        let condition = if is_in_parts { Condition::Holds(&found) } else { Condition::Any };
        self.copy(store, file, path, condition, Some(&labels)).await
    }

    /// Finds out why a copy was refused. The condition on either name may have failed, or an
    /// earlier attempt whose answer was lost may have succeeded.
    pub(super) async fn refused_copy(
        &self,
        file: FileAt<'_>,
        to: &Path,
        replace: bool,
    ) -> Result<Entry> {
        let source = self.still_there(file).await?.ok_or(Error::Changed)?;
        let target = self.look(to).await?.ok_or(Error::Changed)?;
        if self.is_copy(file.path, &source.entry, to, &target.entry).await? {
            return Ok(target.entry);
        }
        Err(if replace { Error::Changed } else { Errno::EXIST.into() })
    }

    /// Copies an object on the server. Without `labels`, the copy keeps the source's metadata.
    pub(super) async fn copy(
        &self,
        store: &dyn ObjectStore,
        file: FileAt<'_>,
        to: &Path,
        condition: Condition<'_>,
        labels: Option<&ObjectMetadata>,
    ) -> Result<Entry> {
        let (sink, stall_timeout) = (self.link.sink()?, self.server_work_timeout(file.size));
        if file.size <= store.max_copy_bytes() {
            let copy = || store.put(to, file.size, WriteSource::Object(file), condition, labels);
            return match RetryState::new(self).with_retries(stall_timeout, copy).await {
                Err(Error::Refused { errno: Errno::NOTSUP, .. }) => Err(cannot_copy()),
                other => other,
            };
        }
        let own = self.still_there(file).await?.ok_or(Error::Changed)?.labels;
        let begin = || sink.begin(to, file.size, fastrand::u64(..), labels.unwrap_or(&own));
        let draft = RetryState::new(self).with_retries(self.stall_timeout(), begin).await?;
        let draft = &*draft.ok_or_else(cannot_copy)?;
        let part_bytes = sink.part_bytes(file.size).max(COPY_PART_BYTES);
        let receipts = self.each_part(file.size, part_bytes, |part, range| async move {
            let copy = || draft.write(part, range.clone(), WriteSource::Object(file));
            RetryState::new(self).with_retries(self.server_work_timeout(part_bytes), copy).await
        });
        let receipts = receipts.await?;
        if !condition.allows(self.look(to).await?.as_ref()) {
            return Err(Error::Changed);
        }
        RetryState::new(self)
            .with_retries(stall_timeout, || draft.commit(to, &receipts, condition, None))
            .await
    }
}

fn cannot_copy() -> Error {
    Error::refused(Errno::XDEV, "the server cannot copy this object")
}
