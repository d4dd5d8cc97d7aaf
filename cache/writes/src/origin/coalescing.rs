//! Sparing the origin changes that later ones undo, where that breaks no order.
//!
//! A version that another change waits for cannot be skipped. If a checkpoint were, the removal of
//! the one before it would go ahead, and leave the origin with none.

use std::sync::Arc;

use tierio_types::error::Error;

use super::pending::{PendingAction, PendingChange, Serial, UploadOrder};
use super::queue::UploadQueue;

/// Takes out what the change `serial` makes needless, which may be that change too, and gives
/// those.
pub fn drop_superseded(queue: &mut UploadQueue, mut serial: Serial) -> Vec<PendingChange> {
    let mut dropped = Vec::new();
    while let Some(earlier) = superseded_by(queue, serial) {
        let only_one_between = {
            let mut between = queue.after(earlier).map(|one| one.0).take_while(|one| *one < serial);
            between.next().filter(|_| between.next().is_none())
        };
        // A database's journal comes and goes around one change, which is atomic without it.
        let leaves_no_trace = leaves_no_trace(queue, earlier, serial);
        let is_spared =
            (leaves_no_trace && only_one_between.is_some()) || is_given_up(queue, earlier, serial);
        if queue.is_awaited(earlier, serial) && !is_spared {
            break;
        }
        dropped.extend(absorb(queue, earlier, serial));
        if leaves_no_trace {
            dropped.extend(queue.remove(serial));
            let Some(next) = only_one_between else { break };
            serial = next;
        }
    }
    dropped
}

/// For an origin that refuses everything: once all files with pending uploads have been removed
/// again, nothing is left to keep in order.
pub fn drop_all_if_removed(queue: &mut UploadQueue) -> Vec<PendingChange> {
    let is_removed =
        |change: &PendingChange| change.inode.paths.first().is_none() && change.target().is_none();
    let mut dropped = Vec::new();
    if queue.failures().next().is_some() && queue.iter().all(|(_, change)| is_removed(change)) {
        for serial in queue.iter().map(|one| one.0).collect::<Vec<_>>() {
            while let Some(earlier) = superseded_by(queue, serial) {
                dropped.extend(absorb(queue, earlier, serial));
            }
        }
    }
    dropped
}

/// The upload just before it to the same path, if the origin has not seen that and need not.
fn superseded_by(queue: &UploadQueue, serial: Serial) -> Option<Serial> {
    let later = queue.get(serial).filter(|later| later.is_idle() && later.target().is_none())?;
    let found = queue.at(&later.path).rfind(|other| *other < serial)?;
    let earlier = queue.get(found)?;
    let is_own_version = Arc::ptr_eq(&earlier.inode, &later.inode);
    let is_replaced = later.replaces.as_ref().is_some_and(|it| Arc::ptr_eq(it, &earlier.inode));
    let is_needless = match (&earlier.action, &later.action) {
        // A begun upload goes on, or a file replaced faster than it is sent would never arrive.
        (PendingAction::Upload(_), PendingAction::Upload(_)) | (PendingAction::Mark { .. }, _) => {
            earlier.is_idle()
        }
        (PendingAction::Upload(_), PendingAction::Remove) => earlier.is_unseen(),
        _ => false,
    };
    (is_needless && (is_own_version || is_replaced)).then_some(found)
}

/// The origin will not take the file, and it has been removed, so it holds up others for nothing.
/// A denial may be of every write for a while, and a later checkpoint must then keep its place.
fn is_given_up(queue: &UploadQueue, earlier: Serial, later: Serial) -> bool {
    let mut between = queue.after(earlier).take_while(|one| one.0 < later);
    let failure = queue.get(earlier).and_then(|upload| upload.failure.as_ref());
    queue.get(later).is_some_and(PendingChange::is_removal)
        && match failure.map(|failure| &failure.error) {
            Some(Error::Refused { .. }) => true,
            Some(Error::Denied(_)) => !between.any(|(_, it)| it.is_heavy && it.upload().is_some()),
            _ => false,
        }
}

fn leaves_no_trace(queue: &UploadQueue, earlier: Serial, later: Serial) -> bool {
    let Some((upload, removal)) = queue.get(earlier).zip(queue.get(later)) else { return false };
    // The file that it replaces may be on its way under the name that its directory had then.
    let is_on_its_way = queue.of_inode(upload.predecessor()).any(|other| other < earlier);
    removal.is_removal()
        && upload.upload().is_some()
        && !is_on_its_way
        && queue.at(&upload.path).next() == Some(earlier)
        && upload.after.is_none_or(|before| queue.get(before).is_none())
        && !upload.predecessor().state.lock().remote.expected.may_be_a_file()
}

fn absorb(queue: &mut UploadQueue, earlier: Serial, later: Serial) -> Option<PendingChange> {
    let mut old = queue.remove(earlier)?;
    old.cancel.cancel();
    queue.update(later, |new| {
        let is_own_version = Arc::ptr_eq(&old.inode, &new.inode);
        if new.is_removal() {
            new.inode = old.predecessor().clone();
        } else if old.replaces.is_some() || is_own_version {
            new.replaces = old.replaces.clone();
        }
        if let (PendingAction::Upload(new), Some(old)) = (&mut new.action, old.upload()) {
            new.changed_from = new.changed_from.min(old.changed_from);
        }
        if new.upload().is_some() && new.order == UploadOrder::Free {
            new.order = old.order;
        }
        new.is_promised |= old.is_promised;
        new.is_heavy |= old.is_heavy;
        (new.since, new.after, new.queued_at) = (old.since, old.after, old.queued_at);
        new.failure = old.failure.take().filter(|_| !new.is_removal());
    });
    Some(old)
}
