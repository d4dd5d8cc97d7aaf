//! Finding out what became of a queued rename whose answer was lost to a crash or an outage.
//!
//! Lookups and readers go to the old name until the rename is known to be made. They would find
//! nothing there, for as long as it takes the queue to try again.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tierio_link::OwnCopy;

use super::copies::Copies;
use super::inode::Inode;
use super::pending::{Serial, UploadProgress};
use crate::path_locks::Reach;
use crate::store::Shape;

/// How long programs wait for the origin to say what became of a change.
pub const ANSWER_WITHIN: Duration = Duration::from_secs(10);

pub struct QueuedRename<'a> {
    copies: &'a Copies,
    serial: Serial,
    inode: Arc<Inode>,
    from: PathBuf,
    to: PathBuf,
}

impl<'a> QueuedRename<'a> {
    /// The only rename that may have begun, since each waits for those before it.
    pub fn oldest(copies: &'a Copies) -> Option<Self> {
        let queue = &copies.tree.lock().queue;
        let (serial, rename) = queue.oldest_rename()?;
        let (inode, from, to) =
            (rename.inode.clone(), rename.path.clone(), rename.target()?.into());
        (!queue.awaits_its_path(serial, rename)).then_some(Self { copies, serial, inode, from, to })
    }

    /// Call this when the origin has just said that it lacks what the mount has expected at `place`.
    pub async fn settle(copies: &'a Copies, place: &Path) {
        let is_cause = |rename: &Self| place.starts_with(&rename.from) && rename.may_be_made();
        let Some(rename) = Self::oldest(copies).filter(is_cause) else { return };
        let paths: [&Path; 2] = [&rename.from, &rename.to];
        // An attempt that is under way has this lock, and may yet learn the answer.
        let _turn = copies.at_origin.lock_all(&paths, Reach::Tree).await;
        if rename.may_be_made() {
            let _ = tokio::time::timeout(ANSWER_WITHIN, rename.follow_if_made()).await;
        }
    }

    fn may_be_made(&self) -> bool {
        let queue = &self.copies.tree.lock().queue;
        queue.get(self.serial).is_some_and(|rename| match rename.progress {
            _ if rename.is_copied => false,
            UploadProgress::Committing => true,
            UploadProgress::Done => false,
            _ => rename.failure.is_some(),
        })
    }

    /// Deletes the original if a bucket has got as far as the copy, and follows the file.
    pub async fn complete_if_copied(&self) {
        let Self { copies, inode, from, to, .. } = self;
        let remote = inode.state.lock().remote.clone();
        if let Some((tag, copy @ OwnCopy::Tagged(_))) = remote.expected.tag.zip(remote.own_copy)
            && copies.writer.finish_rename(from, &tag, to, &copy).await.is_ok()
        {
            copies.follow_own_copy(inode, to).await;
        }
        self.follow_if_made().await;
    }

    /// Points lookups and readers at the new name if the origin has only that.
    async fn follow_if_made(&self) {
        let (Self { copies, inode, from, to, .. }, view) = (self, &self.copies.view);
        let Ok((None, Some(_))) = tokio::try_join!(view.link.stat(from), view.link.stat(to)) else {
            return;
        };
        view.learn_of_move(&[from, to], inode.is_directory()).await;
        copies.tree.lock().queue.update(self.serial, |change| change.is_copied = true);
        match inode.shape {
            Shape::File => copies.follow_if_same(inode, to).await,
            _ => copies.follow_tree(inode).await,
        }
    }
}
