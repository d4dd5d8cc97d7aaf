//! Values that this node has while their changes are not yet journaled.
//!
//! A new value is placed before its change voids the old one, so that no read finds neither. If its
//! writer died in between, nothing would ever void the old one, and a reader could see the new and
//! then the old. So a query waits for the change, and a holder makes it itself if it is overdue.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tierio_types::version::KvVersion;

use crate::journal::{Journal, JournalChange};
use crate::safeguards::Safeguard;

/// A key's fingerprint, and a version of it.
pub type WriteId = (u64, KvVersion);

struct Awaited {
    change: JournalChange,
    overdue_at: Duration,
    /// This node is making the change, so its own journal has that before any other does.
    is_own: bool,
}

#[derive(Default)]
pub struct Uncommitted(Mutex<BTreeMap<WriteId, Awaited>>);

impl Uncommitted {
    pub fn note(&self, change: JournalChange, overdue_at: Duration, is_own: bool) {
        if Safeguard::AwaitCommit.applies() {
            let awaited = Awaited { change, overdue_at, is_own };
            self.0.lock().entry((change.fingerprint, change.version)).or_insert(awaited);
        }
    }

    pub fn of_keys(&self, fingerprints: impl Iterator<Item = u64>) -> Vec<WriteId> {
        let all = self.0.lock();
        if all.is_empty() {
            return Vec::new();
        }
        let of_key =
            |key| all.range((key, KvVersion::default())..).take_while(move |one| one.0.0 == key);
        fingerprints.flat_map(of_key).map(|(&id, _)| id).collect()
    }

    pub fn is_awaited(&self, journal: &Journal, id: WriteId) -> bool {
        self.0.lock().get(&id).is_some_and(|one| one.is_own || !journal.has(&one.change))
    }

    /// Forgets the changes that have come, and gives those that this node has to make.
    pub fn overdue(&self, journal: &Journal, now: Duration) -> Vec<JournalChange> {
        let mut all = self.0.lock();
        all.retain(|_, one| one.is_own || !journal.has(&one.change));
        all.values().filter(|one| one.overdue_at <= now).map(|one| one.change).collect()
    }

    pub fn forget(&self, changes: &[JournalChange]) {
        let mut all = self.0.lock();
        changes.iter().for_each(|change| _ = all.remove(&(change.fingerprint, change.version)));
    }
}
