//! Bringing values from the disk into memory. All who want one meanwhile share its read.

use std::sync::Arc;
use std::time::Instant;

use futures::FutureExt;
use tierio_index::{KeyIndex, Loaded, Loading};
use tierio_io::arena::Draft;
use tierio_policy::Slot;
use tierio_store::extents::{Extents, Neighbours, ReadError};
use tierio_types::usage::Tier;
use tokio::sync::oneshot;

use crate::Kv;

/// The memory for a value that is read from a disk or a network.
pub struct ReadRoom {
    /// This is always in the node's own heap. A read may bring anybody's bytes, until it is checked.
    pub into: Draft,
    /// Where a tenant's value is [copied](Kv::move_into) after that.
    pub tenant_room: Option<Draft>,
}

struct LoadRequest {
    slot: Slot,
    serial: u64,
    extents: Extents,
    tenant_room: Option<Draft>,
    outcome: oneshot::Sender<Loaded>,
}

/// Gathers loads, so that values which lie together on the disk share a read. Dropping it starts
/// the last of them.
pub struct Loader {
    kv: Arc<Kv>,
    values: Neighbours,
    waiting: Vec<LoadRequest>,
}

impl Loader {
    pub fn new(kv: Arc<Kv>) -> Self {
        Self { kv, values: Neighbours::default(), waiting: Vec::new() }
    }

    pub fn add(&mut self, index: &mut KeyIndex, slot: Slot, room: ReadRoom) -> Loading {
        let ReadRoom { into, tenant_room } = room;
        let extents = index.placements()[slot].extents();
        if !self.values.can_take(&extents, into.bytes()) {
            self.start();
        }
        self.values.push(&extents, into);
        self.kv.disk().iter().for_each(|disk| disk.note_read(index, slot));
        let (outcome, loading) = oneshot::channel();
        let loading = loading.shared();
        let serial = index.begin_load(slot, loading.clone());
        self.waiting.push(LoadRequest { slot, serial, extents, tenant_room, outcome });
        loading
    }

    /// The read is a task of its own, since other clients may outlast the one that asked.
    fn start(&mut self) {
        let (values, waiting) =
            (std::mem::take(&mut self.values), std::mem::take(&mut self.waiting));
        if !waiting.is_empty() {
            tokio::spawn(load(self.kv.clone(), values, waiting));
        }
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.start();
    }
}

async fn load(kv: Arc<Kv>, values: Neighbours, mut waiting: Vec<LoadRequest>) {
    let store = &kv.disk().expect("a value that is not in memory is on disk").store;
    kv.back(kv.heap(), values.runs()).await;
    let asked = Instant::now();
    let reads = store.read_values(values).await;
    kv.usage.note_read(Tier::Disk, reads.iter().flatten().map(Draft::bytes).sum(), asked);
    let mut values = Vec::with_capacity(reads.len());
    for (read, request) in reads.into_iter().zip(&mut waiting) {
        values.push(match read {
            Ok(value) => Ok(kv.move_into(value, request.tenant_room.take()).await),
            failure => failure,
        });
    }

    let mut index = kv.index();
    for (LoadRequest { slot, serial, extents, outcome, .. }, read) in
        waiting.into_iter().zip(values)
    {
        let is_current = index.end_load(slot, serial);
        let _ = outcome.send(match read {
            Ok(value) if is_current => Loaded::Value(index.keep_in_memory(slot, value).into()),
            // The key has changed since, but this was its value when the get began.
            Ok(value) => Loaded::Value(value.into_lease().into()),
            Err(_) if !is_current || index.placements()[slot].extents() != extents => {
                Loaded::LookAgain
            }
            Err(error) => {
                if error == ReadError::Mismatch {
                    store.found_damage(extents[0].segment, "a KV value");
                }
                // The key goes, or lookups would promise it for ever. A hung disk may come back.
                if error != ReadError::Hung {
                    index.remove(slot);
                }
                Loaded::Miss
            }
        });
    }
}
