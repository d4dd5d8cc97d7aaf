//! Makes an upload visible, unless that would destroy somebody else's write.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tierio_io::checksum::{checksum, digest};
use tierio_io::to_usize;
use tierio_origin::FileAt;
use tierio_origin::sink::{
    Condition, FileMetadata, ObjectMetadata, Observed, WriteSource, XattrSource,
};
use tierio_types::attributes::Attributes;
use tierio_types::entry::Entry;
use tierio_types::error::{Error, Result};
use tierio_types::object::{block_range, blocks_of};
use tierio_types::xattrs::Xattrs;

use super::retry_state::RetryState;
use super::send::{MAX_RESTARTS, SendState, Sent};
use super::{OriginWriter, UploadBody};

pub const CONFLICT: &str = "conflict";
/// How many names to try for a conflict copy. One is taken only if somebody edited the copy that an
/// earlier attempt left.
const MAX_CONFLICT_NAMES: u64 = 8;

/// What the origin may hold for an upload to replace it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expected {
    /// The version tag of the file to replace, or `None` if there should be no file.
    pub tag: Option<String>,
    /// The size and digest of the version that we found, and of our uploads that may have
    /// committed.
    pub earlier: Vec<(u64, u64)>,
    /// Set by format 1 journals: we had asked to remove the file, so finding none is no conflict.
    #[serde(default)]
    pub may_be_removed: bool,
    /// We have begun to overwrite the file in place, so that inode is ours whatever it holds.
    #[serde(default)]
    pub may_be_torn: bool,
}

impl Expected {
    pub fn may_be_a_file(&self) -> bool {
        self.tag.is_some() || !self.earlier.is_empty()
    }
}

#[derive(Debug)]
pub struct Committed {
    pub entry: Entry,
    /// The path of the conflict copy, if the origin's file had changed. `entry` then describes it.
    pub aside: Option<PathBuf>,
    /// The attributes that the origin was given.
    pub attributes: Attributes,
}

enum CommitAttempt {
    Committed(Entry),
    Unexpected(Option<Observed>),
    Unsent,
    Lost(Error),
}

impl Sent {
    /// Makes the file visible, at once and whole. Safe to repeat after a failure or a crash.
    /// Without `xattrs`, the file keeps those that the origin has.
    pub async fn commit(
        mut self,
        expected: &Expected,
        attributes: Attributes,
        xattrs: Option<Arc<Xattrs>>,
    ) -> Result<Committed> {
        if self.writer.link.is_file_system() || !matches!(self.state, SendState::Parts { .. }) {
            self.attributes = attributes;
        }
        let (wanted, attributes) = (self.path.clone(), self.attributes);
        let xattrs = xattrs.map_or_else(|| XattrSource::Of(wanted.clone()), XattrSource::Given);
        let metadata = FileMetadata { attributes, xattrs };
        if let Some(entry) = self.commit_at_path(expected.clone(), &metadata).await? {
            return Ok(Committed { entry, aside: None, attributes });
        }
        for number in 0..MAX_CONFLICT_NAMES {
            self.path =
                self.writer.link.aside_path(&wanted, CONFLICT, self.id.wrapping_add(number));
            // An object store's parts are tied to their key, so they must be sent again for
            // another.
            let has_parts = matches!(self.state, SendState::Parts { .. });
            if has_parts != self.writer.link.is_file_system() {
                self.forget_parts();
            }
            if let Some(entry) = self.commit_at_path(Expected::default(), &metadata).await? {
                return Ok(Committed { entry, aside: Some(self.path), attributes });
            }
        }
        Err(Error::refused(Errno::EXIST, "every name for the conflicting file is taken"))
    }

    /// Commits under `self.path`, with retries. Returns `None` if somebody else has written there.
    async fn commit_at_path(
        &mut self,
        mut expected: Expected,
        metadata: &FileMetadata,
    ) -> Result<Option<Entry>> {
        let writer = self.writer.clone();
        let (mut retry_state, mut restarts) = (RetryState::new(&writer), 0);
        loop {
            let attempt = self.attempt(&mut retry_state, expected.tag.as_deref(), metadata).await;
            retry_state.check_upload_body()?;
            let error = match attempt {
                Ok(CommitAttempt::Committed(entry)) => return Ok(Some(entry)),
                Ok(CommitAttempt::Unexpected(None)) if expected.may_be_removed => {
                    expected.tag = None;
                    continue;
                }
                Ok(CommitAttempt::Unexpected(None)) => return Ok(None),
                Ok(CommitAttempt::Unexpected(Some(found))) => {
                    match self.author(&found, &expected).await {
                        Ok(Author::Other) => return Ok(None),
                        Ok(Author::Earlier) => {
                            expected.tag = found.tag().map(String::from);
                            retry_state.progressed();
                            continue;
                        }
                        Ok(Author::This) => {
                            match writer
                                .once(writer.link.sink()?.adopt(
                                    &self.path,
                                    &found,
                                    &metadata.attributes,
                                ))
                                .await
                            {
                                Ok(entry) => return Ok(Some(entry)),
                                Err(error) => error,
                            }
                        }
                        Err(error) => error,
                    }
                }
                Ok(CommitAttempt::Unsent) => {
                    self.send_parts(&drop).await?;
                    retry_state.progressed();
                    continue;
                }
                Ok(CommitAttempt::Lost(error)) if restarts == MAX_RESTARTS => return Err(error),
                Ok(CommitAttempt::Lost(_)) => {
                    restarts += 1;
                    self.forget_parts();
                    continue;
                }
                Err(error) => error,
            };
            retry_state
                .pause(match error {
                    Error::Changed => Error::unavailable("the file changed during its upload"),
                    other => other,
                })
                .await?;
        }
    }

    /// Makes one attempt to commit. It checks the path first, since some servers ignore conditions,
    /// and holds its permit throughout so that the write follows the check closely.
    async fn attempt(
        &self,
        retry_state: &mut RetryState<'_>,
        tag: Option<&str>,
        metadata: &FileMetadata,
    ) -> Result<CommitAttempt> {
        let (writer, path, size) = (&self.writer, &self.path, self.streamer.upload_body.size());
        let (sink, _permit) = (writer.link.sink()?, retry_state.permit().await?);
        let found = retry_state.watch(writer.stall_timeout(), sink.look(path)).await?;
        let condition = match (&found, tag) {
            (None, None) => Condition::Absent,
            (Some(found), Some(tag)) if found.tag().is_some_and(|t| sink.same_version(tag, t)) => {
                Condition::Holds(found)
            }
            _ => return Ok(CommitAttempt::Unexpected(found)),
        };
        match (&self.state, sink.object_store()) {
            (SendState::Parts { draft, receipts }, _) => {
                let commit = draft.commit(path, receipts, condition, Some(metadata));
                match retry_state.watch(writer.server_work_timeout(size), commit).await {
                    Err(lost @ Error::NotFound(_)) => Ok(CommitAttempt::Lost(lost)),
                    other => other.map(CommitAttempt::Committed),
                }
            }
            (SendState::Whole, Some(store)) => {
                let body = WriteSource::Bytes(self.streamer.body(0..size, &retry_state.progress));
                let labels = ObjectMetadata::of_file(metadata.attributes);
                let put = store.put(path, size, body, condition, Some(&labels));
                retry_state.watch(writer.stall_timeout(), put).await.map(CommitAttempt::Committed)
            }
            (&SendState::InPlace(from), None) if let Condition::Holds(found) = condition => {
                let body = self.streamer.body(from..size, &retry_state.progress);
                let write = sink.write_in_place(path, found, from..size, body, metadata);
                retry_state.watch(writer.stall_timeout(), write).await.map(CommitAttempt::Committed)
            }
            _ => Ok(CommitAttempt::Unsent),
        }
    }

    async fn author(&self, found: &Observed, expected: &Expected) -> Result<Author> {
        let (writer, upload_body) = (&self.writer, &self.streamer.upload_body);
        let Some(file) = found.file(&self.path) else { return Ok(Author::Other) };
        let mut ours = expected.earlier.clone();
        let own = (upload_body.size(), upload_body.digest().await?);
        let earlier_size = expected
            .tag
            .as_deref()
            .and_then(|tag| writer.link.sink().ok()?.size_if_same_file(tag, &file.version.tag));
        if expected.may_be_torn && earlier_size.is_some() {
            return Ok(Author::Earlier);
        }
        // An append that was cut short has left a prefix of our file.
        if file.size < own.0 && earlier_size.is_some_and(|size| size < file.size) {
            ours.push((file.size, digest_of_start(&**upload_body, file.size).await?));
        }
        ours.push(own);
        Ok(match writer.which_of(file, &ours).await? {
            Some(held) if held == own => Author::This,
            Some(_) => Author::Earlier,
            None => Author::Other,
        })
    }
}

/// Who wrote the file that a path holds.
enum Author {
    This,
    Earlier,
    Other,
}

async fn digest_of_start(upload_body: &dyn UploadBody, size: u64) -> Result<u64> {
    let mut sums = Vec::new();
    for index in blocks_of(0..size) {
        let range = block_range(index, size);
        sums.push(checksum(&[
            &upload_body.block(index).await?[..to_usize(range.end - range.start)]
        ]));
    }
    Ok(digest(size, &sums))
}

impl OriginWriter {
    /// Whether removing or replacing `found` would destroy nothing of anyone else's.
    pub(super) async fn is_expected(
        &self,
        path: &Path,
        found: &Observed,
        expected: &Expected,
    ) -> Result<bool> {
        let Some(file) = found.file(path) else { return Ok(false) };
        let is_expected = |tag: &str| self.link.same_version(tag, &file.version.tag);
        Ok(expected.tag.as_deref().is_some_and(is_expected)
            || self.which_of(file, &expected.earlier).await?.is_some())
    }

    /// Returns which of the `known` sizes and digests the file has. An unreadable file has none.
    async fn which_of(&self, file: FileAt<'_>, known: &[(u64, u64)]) -> Result<Option<(u64, u64)>> {
        if known.iter().all(|(size, _)| *size != file.size) {
            return Ok(None);
        }
        match self.digest_of(file).await {
            Ok(digest) => Ok(Some((file.size, digest)).filter(|held| known.contains(held))),
            Err(Error::Denied(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
