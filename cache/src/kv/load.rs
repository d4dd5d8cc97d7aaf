//! Bringing a value from the disk into memory. All who want it meanwhile share the one read.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tierio_transports::arena::{Draft, Lease};
use tokio::task::Id;

use super::Kv;
use super::policy::Slot;
use super::state::State;
use crate::extents::{Extents, ReadError};

#[derive(Clone)]
pub enum Loaded {
    Value(Arc<Lease>),
    Miss,
    /// The value was moved or replaced under the read.
    LookAgain,
}

pub type Loading = Shared<BoxFuture<'static, Loaded>>;

pub struct Load {
    task: Id,
    pub outcome: Loading,
}

impl Kv {
    /// A task of its own, since other clients may outlast the one that asked.
    pub(super) fn start_load(
        self: &Arc<Self>,
        state: &mut State,
        slot: Slot,
        into: Draft,
    ) -> Loading {
        let task = tokio::spawn(self.clone().load(slot, state.table[slot].extents(), into));
        let id = task.id();
        let outcome = task.map(|outcome| outcome.unwrap_or(Loaded::Miss)).boxed().shared();
        state.loads.insert(slot, Load { task: id, outcome: outcome.clone() });
        outcome
    }

    async fn load(self: Arc<Self>, slot: Slot, extents: Extents, into: Draft) -> Loaded {
        let store = &self.disk.as_ref().expect("a value that is not in memory is on disk").store;
        self.back(into.runs().into_iter()).await;
        let read = store.read_value(extents.clone(), into).await;

        let mut state = self.state.lock();
        let is_current = state.loads.get(&slot).is_some_and(|load| load.task == tokio::task::id());
        if is_current {
            state.loads.remove(&slot);
        }
        match read {
            Ok(value) if is_current => Loaded::Value(state.keep_in_memory(slot, value).into()),
            // It was the key's value when the get began.
            Ok(value) => Loaded::Value(value.into_lease().into()),
            Err(_) if !is_current || state.table[slot].extents() != extents => Loaded::LookAgain,
            Err(error) => {
                if error == ReadError::Mismatch {
                    store.health.found_damage("a KV value");
                }
                // Or lookups would promise it for ever. A disk that only hangs may come back.
                if error != ReadError::Hung {
                    state.remove(slot);
                }
                Loaded::Miss
            }
        }
    }
}
