//! A client's pins, on this node and on the others that keep its values.
//!
//! Repair gives a value to a new replica without its pins. So the client's node keeps asking who has
//! the pinned values, and pins them there too.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tierio_index::{KeyIndex, Now, OwnPins};
use tierio_local::wire::kv::{Batch, Refusal};
use tierio_net::{ConnectionPool, Lane};
use tierio_policy::Slot;
use tierio_types::version::KvVersion;

use super::messages::{KeyBytes, KvCall, PinAction, QueryPurpose, per_call};
use super::querying::is_cut_off;
use super::{Replica, ReplicatedKv, Resolution};
use crate::messages::ask;

const FOLLOW_EVERY: Duration = Duration::from_secs(1);
const KEYS_FOLLOWED_AT_ONCE: usize = 4096;

/// A namespace and a key.
type Name = (String, Vec<u8>);

/// Other nodes' pins here, by connection pool and then by client.
#[derive(Default)]
pub struct Guests(HashMap<u64, HashMap<u64, OwnPins>>);

/// One client's pins. They end when this is dropped.
pub struct ClientPins {
    pins: Arc<SessionPins>,
    is_followed: bool,
}

struct SessionPins {
    kv: Arc<ReplicatedKv>,
    client: u64,
    own: Mutex<OwnPins>,
    /// This is held during calls, so that no unpin is overtaken by a pin that follows its value.
    pooled: tokio::sync::Mutex<PooledPins>,
}

#[derive(Default)]
struct PooledPins {
    holders: HashMap<u64, Arc<ConnectionPool>>,
    /// The version that is pinned, and how often.
    values: BTreeMap<Name, (KvVersion, usize)>,
}

fn apply(index: &mut KeyIndex, slot: Slot, pins: &mut OwnPins, action: PinAction) -> bool {
    match action {
        PinAction::Pin => index.pin(slot, pins),
        PinAction::Unpin => index.unpin(slot, pins),
        PinAction::Keep => {
            // A second pin holds the value meanwhile, since a first one can be refused.
            let mut meanwhile = OwnPins::default();
            index.pin(slot, &mut meanwhile);
            index.unpin(slot, pins);
            let is_pinned = index.pin(slot, pins);
            index.unpin_all(meanwhile);
            is_pinned
        }
    }
}

fn name_at(batch: &Batch, position: usize) -> Name {
    (batch.namespace.clone(), batch.key(position).to_vec())
}

impl ClientPins {
    pub fn new(kv: Arc<ReplicatedKv>) -> Self {
        let (own, pooled) = Default::default();
        Self {
            pins: Arc::new(SessionPins { kv, client: fastrand::u64(..), own, pooled }),
            is_followed: false,
        }
    }

    /// Gives whether some node has pinned each key.
    pub async fn pin(&mut self, batch: &Batch) -> Result<Vec<bool>, Refusal> {
        batch.check()?;
        let (pins, mut pooled) = (&self.pins, self.pins.pooled.lock().await);
        let resolutions = pins.kv.query_batch_versions(batch, QueryPurpose::Look).await;
        if is_cut_off(&resolutions) {
            return Ok(vec![false; batch.count()]);
        }
        let flags = pins.apply(&mut pooled, batch, &resolutions, PinAction::Pin).await;
        if pins.kv.pool().is_none() {
            return Ok(flags);
        }
        for position in (0..batch.count()).filter(|&position| flags[position]) {
            let name = name_at(batch, position);
            let Some(version) = pins.version_of(&name, resolutions.get(position)) else { continue };
            let pinned = pooled.values.entry(name).or_default();
            *pinned = (version, if pinned.0 == version { pinned.1 + 1 } else { 1 });
        }
        if !std::mem::replace(&mut self.is_followed, true) {
            tokio::spawn(follow(Arc::downgrade(pins)));
        }
        Ok(flags)
    }

    pub async fn unpin(&self, batch: &Batch) -> Result<Vec<bool>, Refusal> {
        batch.check()?;
        let mut pooled = self.pins.pooled.lock().await;
        for name in (0..batch.count()).map(|position| name_at(batch, position)) {
            if let Some((version, count @ 2..)) = pooled.values.remove(&name) {
                pooled.values.insert(name, (version, count - 1));
            }
        }
        Ok(self.pins.apply(&mut pooled, batch, &[], PinAction::Unpin).await)
    }
}

async fn follow(pins: Weak<SessionPins>) {
    let mut last = None;
    loop {
        tokio::time::sleep(FOLLOW_EVERY).await;
        let Some(pins) = pins.upgrade() else { return };
        last = pins.follow_some(last).await;
    }
}

impl SessionPins {
    fn version_of(
        &self,
        (namespace, key): &Name,
        resolution: Option<&Resolution>,
    ) -> Option<KvVersion> {
        let index = self.kv.local.index();
        let own = index
            .find_named(namespace, key, Now::read())
            .map(|slot| index.versions().tag(slot).version);
        own.or_else(|| Some(resolution?.remote.as_ref()?.found.version))
    }

    /// Pins all copies of the next few values after `last`. Gives the last, unless that was the end.
    async fn follow_some(&self, last: Option<Name>) -> Option<Name> {
        let mut pooled = self.pooled.lock().await;
        let rest =
            pooled.values.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        let names = Vec::from_iter(rest.take(KEYS_FOLLOWED_AT_ONCE).map(|(name, _)| name.clone()));
        for names in names.chunk_by(|one, next| one.0 == next.0) {
            let (namespace, keys) =
                (&names[0].0, Vec::from_iter(names.iter().map(|(_, key)| &key[..])));
            let resolutions = self.kv.query(namespace, &keys, QueryPurpose::Look, true).await;
            let (mut keys, mut found) = (Vec::new(), Vec::new());
            for (name, resolution) in names.iter().zip(resolutions) {
                match self.version_of(name, Some(&resolution)) {
                    Some(version) if version == pooled.values[name].0 => {
                        keys.push(&name.1[..]);
                        found.push(resolution);
                    }
                    // A pin ends with its value, and must not pass to a later one.
                    _ => _ = pooled.values.remove(name),
                }
            }
            self.apply(&mut pooled, &Batch::new(namespace, &keys), &found, PinAction::Keep).await;
        }
        names.get(KEYS_FOLLOWED_AT_ONCE - 1).cloned()
    }

    /// Gives whether the action has applied to each key, on any node.
    async fn apply(
        &self,
        PooledPins { holders, .. }: &mut PooledPins,
        batch: &Batch,
        resolutions: &[Resolution],
        action: PinAction,
    ) -> Vec<bool> {
        let mut flags = self
            .kv
            .local
            .flag_each(batch, |index, slot| apply(index, slot, &mut self.own.lock(), action));
        let mut asked = HashMap::<u64, Vec<usize>>::new();
        for (position, resolution) in resolutions.iter().enumerate() {
            for holder in resolution.remote.iter().flat_map(|remote| &remote.holders) {
                holders.entry(holder.id).or_insert_with(|| holder.clone());
                asked.entry(holder.id).or_default().push(position);
            }
        }
        // Members may have changed since the pin, so all that have any are asked.
        if action == PinAction::Unpin {
            asked.extend(holders.keys().map(|&id| (id, (0..batch.count()).collect())));
        }
        let (mut calls, client) = (Vec::new(), self.client);
        for (id, positions) in &asked {
            for positions in per_call(positions, |&position| batch.key(position)) {
                let keys =
                    positions.iter().map(|&position| batch.key(position).to_vec().into()).collect();
                let call = KvCall::Pin { namespace: batch.namespace.clone(), keys, client, action };
                let asking = ask::<Vec<bool>>(&holders[id], Lane::Demand, call);
                calls.push(async move { (positions, asking.await) });
            }
        }
        for (positions, answer) in join_all(calls).await {
            let answers = positions.iter().zip(answer.unwrap_or_default());
            answers.for_each(|(&position, has_applied)| flags[position] |= has_applied);
        }
        flags
    }
}

impl Drop for SessionPins {
    fn drop(&mut self) {
        self.kv.local.index().unpin_all(std::mem::take(self.own.get_mut()));
        let client = self.client;
        for (_, holder) in self.pooled.get_mut().holders.drain() {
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
        action: PinAction,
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
        let apply = |key: &KeyBytes| {
            let slot = index.find_named(namespace, key, now);
            slot.is_some_and(|slot| apply(&mut index, slot, own, action))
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
