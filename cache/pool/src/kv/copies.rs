//! Keeping a copy of another node's value.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tierio_index::{KeyIndex, Need, Now, Parent, VersionedValue};
use tierio_io::arena::{Draft, Lease};
use tierio_policy::Slot;
use tierio_types::fingerprint::fingerprint_in;
use tierio_types::version::{Role, Tag};

use super::{RemoteValue, ReplicatedKv};

/// A value is kept where it is read once it has been fetched so often. Keeping it sooner would
/// spend the pool's room on second copies of what one conversation reads.
const READS_TO_KEEP: u32 = 3;
const COUNTED_KEYS: usize = 1 << 16;

/// How often the latest keys have been fetched from other nodes. A key takes over the count of any
/// other that hashes to its place.
pub struct ReadCounts(Box<[AtomicU32]>);

impl Default for ReadCounts {
    fn default() -> Self {
        Self((0..COUNTED_KEYS).map(|_| AtomicU32::new(0)).collect())
    }
}

impl ReadCounts {
    /// Counts a read, and returns whether the value is now worth keeping.
    pub fn note(&self, namespace: &str, key: &[u8]) -> bool {
        let [a, b, _, _, c, d, e, _] = fingerprint_in(namespace, key).to_le_bytes();
        let (place, tag) =
            (usize::from(u16::from_le_bytes([a, b])), u32::from_le_bytes([0, c, d, e]));
        let before = self.0[place].load(Ordering::Relaxed);
        let count = if before & !0xff == tag { before % 256 + 1 } else { 1 };
        self.0[place].store(tag | (count % READS_TO_KEEP), Ordering::Relaxed);
        count == READS_TO_KEEP
    }
}

pub fn set_role(index: &mut KeyIndex, slot: Slot, role: Role) {
    let tag = index.versions().tag(slot);
    if tag.role != role {
        index.versions_mut().set(slot, Tag { role, ..tag });
        index.relabel(slot);
    }
}

/// Takes in another node's value. It is given back if this node's is as new, or there is no room.
pub fn adopt(
    index: &mut KeyIndex,
    namespace: &str,
    key: &[u8],
    found: &VersionedValue,
    mut value: Draft,
    role: Role,
    parent: Parent,
) -> Result<Slot, Draft> {
    if !Arc::ptr_eq(value.heap(), index.heap_for(namespace)) {
        return Err(value);
    }
    let now = Now::read();
    let existing = index.find_to_replace(namespace, key, now);
    if existing.is_some_and(|slot| index.versions().tag(slot).version >= found.version) {
        return Err(value);
    }
    let need = Need { now, spared: [existing, parent.slot()], chained_keys: 0 };
    let Some(slot) = index.admit(namespace, key, value.bytes(), parent, need) else {
        return Err(value);
    };
    // A file that was synced must survive a crash in its replacement.
    let formers = if found.value.file.is_some() { index.take_formers(slot) } else { Vec::new() };
    value.clear_padding();
    index.set_value(slot, value, found.value.expires_at_ms);
    index.keep_formers(slot, formers);
    index.versions_mut().set(slot, Tag { version: found.version, role });
    index.stamp_as(slot, found);
    Ok(slot)
}

impl ReplicatedKv {
    /// Keeps a value that has been fetched as a spare copy, if it is still current and `has_room`
    /// agrees. Gives the value, and whether it was kept.
    pub async fn keep_spare(
        &self,
        namespace: &str,
        key: &[u8],
        remote: &RemoteValue,
        value: Draft,
        has_room: impl FnOnce(&KeyIndex) -> bool,
    ) -> (Arc<Lease>, bool) {
        let replicator = self.replicator.get().expect("only a replicated node fetches values");
        let screen = replicator.screen(namespace).await;
        let mut index = self.local.index();
        let kept = match screen.allows(remote.ticket, key, remote.found.version) && has_room(&index)
        {
            true => {
                adopt(&mut index, namespace, key, &remote.found, value, Role::Spare, Parent::None)
            }
            false => Err(value),
        };
        let is_kept = kept.is_ok();
        let lease = kept.map_or_else(Draft::into_lease, |slot| {
            index.note_get(slot, Now::read());
            index.lend(slot).expect("it has just been put in memory")
        });
        drop(index);
        self.local.wake_writer_for_file();
        (lease.into(), is_kept)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_third_read_of_a_key_earns_it_a_copy() {
        let counts = ReadCounts::default();
        let reads = ["a", "b", "a", "b", "a", "a", "a", "a", "b"];
        let kept = reads.map(|key| u8::from(counts.note("n", key.as_bytes())));
        assert_eq!(kept, [0, 0, 0, 0, 1, 0, 0, 1, 1]);
    }
}
