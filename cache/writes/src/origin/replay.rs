//! Taking up the pending changes that an earlier mount left.

use std::sync::Arc;

use tierio_link::{Expected, UploadBody};
use tierio_staging::Phase;

use super::inode::{Inode, Presence};
use super::journal::StoredChange;
use super::pending::{PendingAction, PendingChange, PendingUpload, UploadOrder, UploadProgress};
use super::record::{JournalRecord, Recorded};
use super::tree::Tree;
use crate::store::Shape;

/// Makes each change to the mount's names again, and queues it.
pub async fn replay(
    tree: &parking_lot::Mutex<Tree>,
    mut stored: Vec<StoredChange>,
    is_bucket: bool,
) {
    stored.sort_by_key(|one| one.record.serial);
    for StoredChange { id, record, copy } in stored {
        let mut upload = None;
        if let Some(copy) = copy {
            let stage = copy.stage.read().await;
            stage.enter(Phase::Leaving);
            let (snapshot, xattrs) = (copy.snapshot(&stage), record.xattrs.clone());
            upload = Some(PendingUpload {
                snapshot,
                attributes: record.attributes,
                xattrs,
                changed_from: 0,
                resend_bytes: 0,
            });
        }
        // The upload may have arrived just before the crash. An open record has that digest in it
        // already.
        let own = match &upload {
            Some(upload) if !record.is_open => {
                upload.snapshot.digest().await.ok().map(|it| (record.size, it))
            }
            _ => None,
        };
        let mut tree = tree.lock();
        let target = if let Recorded::Rename { to, .. } = &record.action { Some(to) } else { None };
        for path in target.into_iter().chain([&record.destination.path]).filter(|_| is_bucket) {
            path.ancestors()
                .skip(1)
                .for_each(|level| drop(tree.keep_directory(level, Presence::Kept)));
        }
        let mut change = make_again(&mut tree, &record, upload);
        change.predecessor().state.lock().remote.expected.earlier.extend(own);
        (change.id, change.progress, change.is_heavy) =
            (id, UploadProgress::Waiting, record.is_heavy);
        change.is_copied = record.is_copied;
        if !record.is_ordered {
            change.order = UploadOrder::AfterHeavy { began: record.serial };
        }
        tree.enqueue(record.serial, change);
    }
}

fn make_again(
    tree: &mut Tree,
    record: &JournalRecord,
    upload: Option<PendingUpload>,
) -> PendingChange {
    let path = &record.destination.path;
    let stand_in = |shape: &Shape, expected: &Expected| {
        let inode = Inode::new(shape.clone(), record.attributes);
        let mut state = inode.state.lock();
        (state.remote.expected, state.remote.is_same_file) =
            (expected.clone(), record.is_same_file);
        drop(state);
        inode
    };
    let other_name = record.links.and_then(|(identity, _)| tree.linked_as(identity));
    if let Some(inode) = other_name.filter(|_| tree.names.get(path).is_none()) {
        tree.names.insert(path.clone(), &inode);
    }
    let live = tree.names.get(path).filter(|live| live.shape == record.shape);
    let is_other_file = upload.is_some() && !record.is_same_file;
    let inode = live.clone().filter(|_| !is_other_file).unwrap_or_else(|| {
        let inode = stand_in(&record.shape, &record.expected);
        tree.names.insert(path.clone(), &inode);
        inode
    });
    if let Some((identity, links)) = record.links {
        let mut state = inode.state.lock();
        (state.remote.linked_as, state.links) = (Some(identity), links);
        drop(state);
        tree.note_links(&inode);
    }
    let mut replaces = live.filter(|live| !Arc::ptr_eq(live, &inode));
    let action = match (upload, &record.action) {
        (Some(upload), _) => {
            let mut state = inode.state.lock();
            (state.size, state.attributes) = (upload.snapshot.size(), record.attributes);
            (state.bytes.copy, state.bytes.saved_size) =
                (Some(upload.snapshot.copy.clone()), state.size);
            state.xattrs = record.xattrs.clone();
            tree.written.insert(&inode);
            PendingAction::Upload(upload)
        }
        (None, Recorded::Rename { to, replaces: target }) => {
            replaces = tree.names.get(to).or(target.as_ref().map(|it| stand_in(&it.0, &it.1)));
            tree.names.rename(path, to);
            PendingAction::Rename { to: to.clone() }
        }
        (None, mark @ (Recorded::Mark | Recorded::MarkIfEmpty)) => {
            tree.keep_directory(path, Presence::Made).state.lock().attributes = record.attributes;
            PendingAction::Mark { is_only_if_empty: *mark == Recorded::MarkIfEmpty }
        }
        (None, Recorded::Remove | Recorded::Upload) => {
            tree.kept_directories.remove(&inode);
            tree.names.remove(path);
            PendingAction::Remove
        }
    };
    PendingChange { replaces, ..PendingChange::new(path.clone(), action, inode) }
}
