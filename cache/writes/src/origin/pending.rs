//! One change that an origin has yet to get.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tierio_link::UploadBody;
use tierio_staging::{Snapshot, WorkingCopy};
use tierio_types::attributes::Attributes;
use tierio_types::error::Error;
use tierio_types::xattrs::Xattrs;
use tokio_util::sync::CancellationToken;

use super::inode::Inode;

/// How long an upload waits. A rename or change of attributes just after the close is then free.
const LINGER: Duration = Duration::from_millis(250);
/// A file that is still being written is sent again no faster than this on average.
const RESEND_BYTES_PER_SECOND: u64 = 4 << 20;
/// New files wait for an earlier one of this size, as they do for one that was synced.
pub const LARGE_BYTES: u64 = 8 << 20;

/// Orders all changes of a node, also across restarts.
pub type Serial = u64;

/// What a change waits for, beside earlier changes to its own path.
#[derive(Clone, Copy, PartialEq)]
pub enum UploadOrder {
    /// The change waits for nothing else, as for an append.
    Free,
    /// A new file waits for those that were synced or are large, and were closed before it began.
    AfterHeavy { began: Serial },
    /// A removal, a rename or a replacement waits for all that was closed or synced before it.
    AfterAll,
}

#[derive(Clone)]
pub enum PendingAction {
    Upload(PendingUpload),
    Remove,
    Rename {
        to: PathBuf,
    },
    /// Writes the key that keeps a bucket's directory and its attributes.
    Mark {
        /// The key is only to keep the directory, so any other key under it will do.
        is_only_if_empty: bool,
    },
}

#[derive(Clone)]
pub struct PendingUpload {
    pub snapshot: Arc<Snapshot>,
    pub attributes: Attributes,
    /// The extended attributes to set. `None` keeps those that the origin has.
    pub xattrs: Option<Arc<Xattrs>>,
    /// The bytes before this are as in the file's last upload.
    pub changed_from: u64,
    /// What sending it costs, while more versions are likely to follow. Otherwise zero.
    pub resend_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum UploadProgress {
    /// The change may not go until the journal has been brought up to date.
    Held,
    Waiting,
    /// The upload's bytes are on their way, and do not show at the origin yet.
    Sending,
    /// The change may show at the origin at any moment.
    Committing,
    /// The origin has it, and the journal is about to learn so.
    Done,
}

pub struct Failure {
    pub at: Instant,
    pub error: Error,
    pub pause: Duration,
    pub retry_at: Instant,
}

pub struct PendingChange {
    /// The path when the change was made, and so the path at the origin when its turn comes.
    pub path: PathBuf,
    pub action: PendingAction,
    pub inode: Arc<Inode>,
    /// The inode that has lost its name to this change's.
    pub replaces: Option<Arc<Inode>>,
    /// The directories of its path, and of a rename's target.
    pub parents: Vec<Arc<Inode>>,
    pub order: UploadOrder,
    /// The earliest of the changes that it has taken the place of, or else its own serial.
    pub since: Serial,
    /// The change before it to the same inode, which may be under another of its names.
    pub after: Option<Serial>,
    /// A program has been told that it is kept, so the journal has it and later changes wait for
    /// it.
    pub is_promised: bool,
    /// The file was synced or is large, or this is a rename. New files wait for such a change.
    pub is_heavy: bool,
    /// The origin has all that is renamed under its new name, and perhaps less under the old.
    pub is_copied: bool,
    pub queued_at: Instant,
    pub progress: UploadProgress,
    pub failure: Option<Failure>,
    /// Ends an attempt that has not begun to commit.
    pub cancel: CancellationToken,
    /// The id of the change's record in the journal. An upload uses its working copy's instead.
    pub id: u64,
}

pub fn resend_time(bytes: u64) -> Duration {
    Duration::from_millis(bytes / (RESEND_BYTES_PER_SECOND / 1000))
}

impl PendingChange {
    /// A change that is promised and, unless it is a `Mark`, waits for all changes before it.
    pub fn new(path: PathBuf, action: PendingAction, inode: Arc<Inode>) -> Self {
        Self {
            is_heavy: matches!(action, PendingAction::Rename { .. }),
            order: if let PendingAction::Mark { .. } = action {
                UploadOrder::Free
            } else {
                UploadOrder::AfterAll
            },
            path,
            action,
            inode,
            replaces: None,
            parents: Vec::new(),
            since: Serial::MAX,
            after: None,
            is_promised: true,
            is_copied: false,
            queued_at: Instant::now(),
            progress: UploadProgress::Held,
            failure: None,
            cancel: CancellationToken::new(),
            id: fastrand::u64(..),
        }
    }

    pub fn upload(&self) -> Option<&PendingUpload> {
        if let PendingAction::Upload(upload) = &self.action { Some(upload) } else { None }
    }

    pub fn copy(&self) -> Option<&Arc<WorkingCopy>> {
        self.upload().map(|upload| &upload.snapshot.copy)
    }

    pub fn size(&self) -> u64 {
        self.upload().map_or(0, |upload| upload.snapshot.size())
    }

    pub fn target(&self) -> Option<&Path> {
        if let PendingAction::Rename { to } = &self.action { Some(to) } else { None }
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        std::iter::once(&*self.path).chain(self.target())
    }

    pub fn is_removal(&self) -> bool {
        matches!(self.action, PendingAction::Remove)
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.progress, UploadProgress::Held | UploadProgress::Waiting)
    }

    /// Whether the change can still be altered or dropped without the origin ever knowing.
    pub fn is_unseen(&self) -> bool {
        self.is_idle() || self.progress == UploadProgress::Sending
    }

    pub fn due_at(&self, is_hurried: bool) -> Instant {
        match (&self.failure, self.upload()) {
            (Some(failure), _) => failure.retry_at,
            (None, Some(upload)) if !is_hurried => {
                self.queued_at + LINGER.max(resend_time(upload.resend_bytes))
            }
            (None, _) => self.queued_at,
        }
    }

    /// The inode that says what the origin may have under its path before it.
    pub fn predecessor(&self) -> &Arc<Inode> {
        self.replaces.as_ref().filter(|_| self.upload().is_some()).unwrap_or(&self.inode)
    }
}
