//! Voiding many keys at once, and making sure that a replace or a delete lasts.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;

use tierio_local::wire::kv::Refusal;
use tierio_types::fingerprint::fingerprint_of_namespace;
use tierio_types::version::KvVersion;

use crate::{Kv, SLOTS_PER_LISTING};

/// How far the changes had got before a request made its own.
#[derive(Clone, Copy, PartialEq)]
pub struct ChangeMark(Option<u64>);

pub fn may_be_undone(cause: impl Display) -> Refusal {
    Refusal::Disk(format!("the change is made, but a restart could undo it: {cause}"))
}

impl Kv {
    pub fn change_mark(&self) -> ChangeMark {
        ChangeMark(self.disk().map(|disk| disk.store.ledger.bitmap().last_change_epoch))
    }

    /// Returns once no value that has been replaced or deleted since `mark` can come back. A disk
    /// that has failed thus fails only the requests that change what is on it.
    pub async fn make_changes_last(&self, mark: ChangeMark) -> Result<(), Refusal> {
        let has_changed = mark.0.is_none() || mark != self.change_mark();
        match self.make_all_changes_last().await {
            Err(error) if has_changed => Err(may_be_undone(error)),
            _ => Ok(()),
        }
    }

    pub async fn make_all_changes_last(&self) -> io::Result<()> {
        self.stall_if_handed_over().await;
        self.disk_tier.make_changes_last().await
    }

    /// Removes the values that are older than their namespace's version, and gives how many. The
    /// `fingerprints` of those namespaces void what devices that are away have of them.
    pub async fn void_older(
        &self,
        fingerprints: &[u64],
        version_for: impl Fn(&str) -> KvVersion,
    ) -> usize {
        fingerprints.iter().for_each(|&one| self.index().placements().note_change_of_many(one));
        let (mut from, mut count) = (0, 0);
        while from < self.index().table().end() {
            {
                let (mut index, mut versions) = (self.index(), HashMap::new());
                for slot in (from..index.table().end()).take(SLOTS_PER_LISTING as usize) {
                    if index[slot].is_free() || index[slot].is_block() {
                        continue;
                    }
                    let of_namespace = || version_for(index.table().namespace_name(slot));
                    let version =
                        *versions.entry(index[slot].namespace).or_insert_with(of_namespace);
                    if index.versions().tag(slot).version < version {
                        index.remove(slot);
                        count += 1;
                    }
                }
            }
            from = from.saturating_add(SLOTS_PER_LISTING);
            tokio::task::yield_now().await;
        }
        count
    }

    /// Deletes every key of the namespace, on a node that is in no pool.
    pub async fn clear(&self, namespace: &str) -> Result<(), Refusal> {
        self.clear_all(namespace, |name| name == namespace).await
    }

    /// Deletes this node's keys of the namespaces that pass the test, for which `name` stands.
    pub(crate) async fn clear_all(
        &self,
        name: &str,
        is_cleared: impl Fn(&str) -> bool,
    ) -> Result<(), Refusal> {
        let (mark, last) = (self.change_mark(), KvVersion { time_us: u64::MAX, writer: u32::MAX });
        let version_for = |name: &str| if is_cleared(name) { last } else { KvVersion::default() };
        self.void_older(&[fingerprint_of_namespace(name)], version_for).await;
        self.make_changes_last(mark).await
    }
}
