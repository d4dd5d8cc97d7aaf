//! One run of a simulated node: its end of the network, and what its clients do.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tierio_types::version::{KvVersion, Role};

use super::network::{Dial, Route, World};
use super::store::{Copy, Disk, Values, is_immutable, namespace_of, slot_of};
use crate::placement::{MemberWeight, mix};
use crate::{
    CallingNode, Effect, Fetched, Host, Intact, Listed, MemberListing, Network, Offer, Pull,
    Pulled, Push, Pushed, ReplicaStore, Replicator, Reports, Slot, Taken, Write,
};

/// Each node sends values at this rate, one call's after another's.
pub const LINK_BYTES_PER_SECOND: u32 = 1_250_000_000;

pub type Node = Arc<Replicator<SimulatedHost>>;

pub struct SimulatedHost {
    pub world: Arc<World>,
    pub number: usize,
    pub instance: u64,
    /// The node has been started without its pool.
    pub is_apart: bool,
    pub clock_skew: Duration,
    pub value_bytes: usize,
    pub values: Mutex<Values>,
    pub disk: Arc<Mutex<Disk>>,
    pub link_free_at: Mutex<Duration>,
}

pub fn weight_of(number: usize) -> MemberWeight {
    MemberWeight { id: mix(number as u64 + 1), weight: 1 << 40 }
}

impl SimulatedHost {
    fn version_of(&self, slot: Slot) -> Option<KvVersion> {
        self.values.lock().copies.get(&slot).map(|copy| copy.version)
    }

    /// Gives whether the node has each value, once those that it has are sent.
    async fn send(&self, values: &[(Slot, KvVersion)]) -> Vec<bool> {
        let has = |&(slot, version): &(Slot, KvVersion)| self.version_of(slot) == Some(version);
        let present = Vec::from_iter(values.iter().map(has));
        let bytes =
            (present.iter().filter(|&&is_there| is_there).count() * self.value_bytes) as u64;
        self.world.wires.lock().value_bytes += bytes;
        let now = self.now();
        let sent_at = {
            let mut free_at = self.link_free_at.lock();
            *free_at = now.max(*free_at) + Duration::from_secs(bytes) / LINK_BYTES_PER_SECOND;
            *free_at
        };
        self.sleep(sent_at - now).await;
        present
    }
}

#[async_trait]
impl Network for SimulatedHost {
    type Route = Route;

    async fn until_listed(&self) {}

    fn listing(&self) -> Option<MemberListing<Route>> {
        let wires = self.world.wires.lock();
        let (from, dials) = (self.number, wires.dials.get(&self.number)?);
        let list = |(&to, &Dial { is_up, session, instance }): (&usize, &Dial)| {
            let route = (to != from).then_some(Route { from, to, is_back: false, session });
            (instance != 0).then(|| Listed {
                weight: weight_of(to),
                instance,
                session,
                route,
                is_up,
            })
        };
        let members = Vec::from_iter(dials.iter().filter_map(list));
        Some(MemberListing {
            has_strangers: members.len() < dials.len(),
            count: dials.len(),
            members,
        })
    }

    fn is_up(&self, route: &Route) -> bool {
        self.world.is_up(*route)
    }

    fn is_inbound(route: &Route) -> bool {
        route.is_back
    }

    async fn pull(&self, route: &Route, pull: Pull) -> Option<Pulled> {
        self.world.count(&pull);
        let answer = |node: Node, from| async move { node.answer_pull(&from, pull).await };
        self.world.call(*route, answer).await.inspect(|pulled| self.world.count(pulled))
    }

    async fn push(&self, route: &Route, push: Push) -> Option<Pushed> {
        self.world.count(&push);
        let (instance, head) = (push.run.writer, push.head);
        let answer = |node: Node, from| async move { node.answer_push(&from, push).await };
        let pushed = self.world.call(*route, answer).await.flatten()?;
        self.world.count(&pushed);
        if pushed.is_saved {
            self.world.promises.lock().note_saved_by(route.to, instance, head);
        }
        Some(pushed)
    }

    async fn query(
        &self,
        route: &Route,
        caller: CallingNode,
        namespace: &str,
        keys: &[&[u8]],
        (): (),
    ) -> Option<Reports<usize>> {
        let (namespace, keys) =
            (namespace.to_owned(), Vec::from_iter(keys.iter().map(|key| key.to_vec())));
        let answer = move |node: Node, from| async move {
            node.catch_up_with(&from, caller).await.then_some(())?;
            let keys = Vec::from_iter(keys.iter().map(Vec::as_slice));
            Some(node.answer_query(&namespace, &keys, ()).await)
        };
        self.world.call(*route, answer).await.flatten()
    }

    async fn offer(&self, route: &Route, offer: Offer<usize, ()>) -> Vec<Taken> {
        self.world.count(&offer);
        let answer = |node: Node, from| async move { node.answer_offer(&from, &offer).await };
        self.world.call(*route, answer).await.unwrap_or_default()
    }

    fn fetch<'a>(
        &'a self,
        route: &'a Route,
        caller: CallingNode,
        offer: &'a Offer<usize, ()>,
        places: Vec<usize>,
    ) -> BoxStream<'a, Fetched<()>> {
        if places.is_empty() {
            return futures::stream::empty().boxed();
        }
        let value_at =
            |&place: &usize| (slot_of(&offer.writes[place].key), offer.writes[place].version);
        let wanted = Vec::from_iter(places.iter().map(value_at));
        let answer = move |node: Node, from| async move {
            node.catch_up_with(&from, caller).await.then_some(())?;
            Some(node.host().send(&wanted).await)
        };
        let fetching = async move {
            let mut present = self.world.call(*route, answer).await.flatten().into_iter().flatten();
            let mut next =
                || present.next().filter(|&is_there| is_there).map(drop).ok_or(Taken::NotNow);
            places.into_iter().map(|place| (place, next())).collect()
        };
        futures::stream::once(fetching).boxed()
    }

    async fn flush(&self, route: &Route, since: Intact) -> Result<(), String> {
        let answer = move |node: Node, _| async move {
            node.host().flush_values().await;
            node.check_nothing_lost(since).is_ok()
        };
        let is_flushed = self.world.call(*route, answer).await == Some(true);
        is_flushed.then_some(()).ok_or_else(|| "it has not flushed".into())
    }
}

#[async_trait]
impl Host for SimulatedHost {
    fn now(&self) -> Duration {
        self.world.executor.now()
    }

    async fn sleep(&self, time: Duration) {
        self.world.executor.sleep(time).await;
    }

    fn has_been_read(&self) -> bool {
        false
    }

    /// A simulated node that ends loses its memory, and so has no successor.
    fn leave_to_successor(&self, _: impl FnOnce(&mut crate::Handover)) {}
}

/// What a client's requests come to, as in `tierio-pool`.
pub struct Client(pub Node);

impl Client {
    /// Gives the version that was read. With `keeps`, a value from another node is kept here.
    pub async fn get(&self, slot: Slot, keeps: bool) -> Option<KvVersion> {
        let (node, host, namespace, key) =
            (&self.0, self.0.host(), namespace_of(slot), slot.to_le_bytes());
        if is_immutable(slot) {
            node.until_own_copies_are_current(namespace).await;
            if let Some(version) = host.version_of(slot) {
                return Some(version);
            }
        }
        let resolution = node.query(namespace, &[&key], (), is_immutable(slot)).await.pop();
        let remote = resolution.filter(|one| !one.is_cut_off)?.remote;
        if let Some(version) = host.version_of(slot) {
            return Some(version);
        }
        let remote = remote?;
        let version = remote.found.version;
        for holder in remote.holders {
            let read =
                move |node: Node, _| async move { node.host().send(&[(slot, version)]).await };
            if host.world.call(holder, read).await != Some(vec![true]) {
                continue;
            }
            let screen = node.screen(namespace).await;
            if keeps
                && screen.allows(remote.ticket, &key, version)
                && host.version_of(slot).is_none()
            {
                host.values.lock().set(slot, Some(Copy { version, role: Role::Spare }));
            }
            return Some(version);
        }
        None
    }

    /// Puts or deletes the keys, which are of one namespace. Gives the writes if they succeed.
    pub async fn write(&self, slots: &[Slot], is_put: bool) -> Option<Vec<Write<usize>>> {
        let (node, host, namespace) = (&self.0, self.0.host(), namespace_of(slots[0]));
        let keys = Vec::from_iter(slots.iter().map(|slot| slot.to_le_bytes()));
        let (keys, only_adds) =
            (Vec::from_iter(keys.iter().map(|key| &key[..])), is_put && is_immutable(slots[0]));
        let resolutions = node.query(namespace, &keys, (), only_adds).await;
        if !only_adds {
            node.check_writable(&resolutions).await.ok()?;
        }
        let mut writes = Vec::new();
        for (&slot, resolution) in slots.iter().zip(resolutions) {
            let effect =
                resolution.effect_of_put(is_immutable(slot), host.version_of(slot).is_some());
            let (key, version) = (slot.to_le_bytes().to_vec().into(), host.next_version());
            host.values.lock().set(slot, is_put.then_some(Copy { version, role: Role::Owed }));
            let effect = if is_put { effect } else { Effect::Replaces };
            let write = Write { key, version, value: is_put.then_some(host.value_bytes), effect };
            if is_put {
                node.note_written(namespace, &write);
            }
            writes.push(write);
        }
        node.share(namespace, &writes, None).await.ok().map(|()| writes)
    }

    pub async fn flush(&self) -> bool {
        self.0.offer_due(Some(Duration::from_secs(1))).await;
        self.0.host().flush_values().await;
        self.0.sync_journal().await.is_ok() && self.0.flush_members().await.is_ok()
    }
}
