//! Pins on values that other nodes keep.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use futures::future::join_all;
use tierio_kv::{Now, OwnPins};
use tierio_local::wire::kv::Batch;
use tierio_net::{ConnectionPool, Lane};

use super::messages::{KeyBytes, KvCall, per_call};
use super::{Replica, Resolution};
use crate::messages::ask;

/// Other nodes' pins here, by connection pool and then by client.
#[derive(Default)]
pub struct Guests(HashMap<u64, HashMap<u64, OwnPins>>);

/// One client's pins on other nodes. They end when this is dropped.
pub struct RemotePins {
    client: u64,
    holders: HashMap<u64, Arc<ConnectionPool>>,
}

impl Default for RemotePins {
    fn default() -> Self {
        Self { client: fastrand::u64(..), holders: HashMap::new() }
    }
}

impl RemotePins {
    /// Sets the flag of each key that some holder has pinned.
    pub async fn pin(&mut self, batch: &Batch, resolutions: &[Resolution], flags: &mut [bool]) {
        let mut asked = HashMap::<u64, Vec<usize>>::new();
        for (position, resolution) in resolutions.iter().enumerate() {
            for holder in resolution.remote.iter().flat_map(|remote| &remote.holders) {
                self.holders.entry(holder.id).or_insert_with(|| holder.clone());
                asked.entry(holder.id).or_default().push(position);
            }
        }
        self.apply(batch, &asked, true, flags).await;
    }

    /// Members may have changed since the pin, so all that have any are asked.
    pub async fn unpin(&self, batch: &Batch, flags: &mut [bool]) {
        let asked = self.holders.keys().map(|&id| (id, (0..batch.count()).collect())).collect();
        self.apply(batch, &asked, false, flags).await;
    }

    async fn apply(
        &self,
        batch: &Batch,
        asked: &HashMap<u64, Vec<usize>>,
        is_pin: bool,
        flags: &mut [bool],
    ) {
        let mut calls = Vec::new();
        for (id, positions) in asked {
            for positions in per_call(positions, |&position| batch.key(position)) {
                let keys =
                    positions.iter().map(|&position| batch.key(position).to_vec().into()).collect();
                let call = KvCall::Pin {
                    namespace: batch.namespace.clone(),
                    keys,
                    client: self.client,
                    is_pin,
                };
                let asking = ask::<Vec<bool>>(&self.holders[id], Lane::Demand, call);
                calls.push(async move { (positions, asking.await) });
            }
        }
        for (positions, answer) in join_all(calls).await {
            let answers = positions.iter().zip(answer.unwrap_or_default());
            answers.for_each(|(&position, has_applied)| flags[position] |= has_applied);
        }
    }
}

impl Drop for RemotePins {
    fn drop(&mut self) {
        let client = self.client;
        for (_, holder) in self.holders.drain() {
            tokio::spawn(async move {
                ask::<()>(&holder, Lane::Demand, KvCall::EndPins { client }).await
            });
        }
    }
}

impl Replica {
    pub(super) fn pin_for_peer(
        self: &Arc<Self>,
        from: &Arc<ConnectionPool>,
        client: u64,
        namespace: &str,
        keys: &[KeyBytes],
        is_pin: bool,
    ) -> Vec<bool> {
        let mut guests = self.guests.lock();
        let clients = match guests.0.entry(from.id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                tokio::spawn(self.clone().end_pins_with(from.clone()));
                new.insert(HashMap::new())
            }
        };
        let (own, mut index, now) =
            (clients.entry(client).or_default(), self.kv.local.index(), Now::read());
        let apply = |key: &KeyBytes| match index.find_named(namespace, key, now) {
            Some(slot) if is_pin => index.pin(slot, own),
            Some(slot) => index.unpin(slot, own),
            None => false,
        };
        keys.iter().map(apply).collect()
    }

    pub(super) fn end_pins_for_peer(&self, from: &ConnectionPool, client: u64) {
        let own = self.guests.lock().0.get_mut(&from.id).and_then(|all| all.remove(&client));
        self.kv.local.index().unpin_all(own.unwrap_or_default());
    }

    async fn end_pins_with(self: Arc<Self>, peer: Arc<ConnectionPool>) {
        peer.until_down().await;
        let clients = self.guests.lock().0.remove(&peer.id).unwrap_or_default();
        clients.into_values().for_each(|own| self.kv.local.index().unpin_all(own));
    }
}
