//! Listing a namespace's keys a page at a time. A key keeps its slot, so one that is there
//! throughout a listing is in it.

use tierio_index::Now;
use tierio_local::wire::kv::ListedKey;
use tierio_policy::Slot;

use crate::Kv;

/// Bounds both the time under the lock and the size of the answer.
pub const SLOTS_PER_LISTING: Slot = 8192;

impl Kv {
    /// Lists one page of keys, and returns the slot at which the next page starts, if any.
    pub fn list(
        &self,
        namespace: &str,
        prefix: &[u8],
        from: Slot,
    ) -> (Vec<ListedKey>, Option<Slot>) {
        let index = self.index();
        let table = index.table();
        let end = from.saturating_add(SLOTS_PER_LISTING).min(table.end());
        let slots = index.keys_among(namespace, from..end, Now::read());
        let slots = slots.filter(|&slot| table.key(slot).starts_with(prefix));
        let keys =
            slots.map(|slot| ListedKey { key: table.key(slot).into(), len: table[slot].len() });
        (keys.collect(), (end < table.end() && index.namespace(namespace).is_some()).then_some(end))
    }
}
