//! The pool's connections, as the protocol's network.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use tierio_index::ValueInfo;
use tierio_io::arena::Draft;
use tierio_net::{ConnectionPool, Lane, MAX_PAYLOAD_BYTES};
use tierio_replication::{
    CallingNode, Fetched, Intact, Listed, MemberListing, Network, Pull, Pulled, Push, Pushed,
    RETURNS_WITHIN, Reports, Taken,
};
use tierio_types::clock::Instant;

use super::NodeHost;
use crate::kv::messages::{Chain, KeyOffer, KvCall, QueryPurpose, per_call};
use crate::kv::pull::{Incoming, pull, room_for};
use crate::messages::ask;
use crate::ring::Member;

const PACKS_AT_ONCE: usize = 8;
const FLUSH_AGAIN_AFTER: Duration = Duration::from_millis(50);

type Route = Arc<ConnectionPool>;

/// Packs the places of an offer's values into calls.
fn packs_of(offer: &KeyOffer, places: Vec<usize>) -> Vec<Vec<usize>> {
    let (mut packs, mut pack_bytes) = (Vec::<Vec<usize>>::new(), 0);
    for place in places {
        let len = offer.writes[place].value.map_or(0, |value| value.len);
        pack_bytes = len.saturating_add(pack_bytes);
        match packs.last_mut().filter(|_| pack_bytes <= MAX_PAYLOAD_BYTES) {
            Some(pack) => pack.push(place),
            None => {
                packs.push(vec![place]);
                pack_bytes = len;
            }
        }
    }
    packs
}

impl NodeHost {
    /// Allocates memory for the pack's values, up to the first that there is no room for.
    async fn make_room(&self, offer: &KeyOffer, pack: Vec<usize>) -> (Vec<usize>, Vec<Incoming>) {
        let mut values = Vec::with_capacity(pack.len());
        for write in pack.iter().map(|&place| &offer.writes[place]) {
            let Some(room) = room_for(&self.local, write.value.map_or(0, |value| value.len)).await
            else {
                break;
            };
            values.push(Incoming::new(write.key.clone(), write.version, room));
        }
        (pack, values)
    }
}

#[async_trait]
impl Network for NodeHost {
    type Route = Route;

    async fn until_listed(&self) {
        if let Some(pool) = &self.pool {
            pool.members.membership().await;
        }
    }

    fn listing(&self) -> Option<MemberListing<Route>> {
        let membership = self.pool.as_ref()?.members.latest()?;
        let list = |member: &Arc<Member>| Listed {
            weight: member.member_weight,
            instance: member.instance,
            session: member.connection_pool().map_or(0, |route| route.session()),
            route: member.connection_pool().cloned(),
            is_up: member.is_up(),
        };
        let members = membership.members.iter().map(list).collect();
        Some(MemberListing {
            members,
            has_strangers: membership.has_strangers,
            count: membership.count,
        })
    }

    fn is_up(&self, route: &Route) -> bool {
        route.is_up()
    }

    fn is_inbound(route: &Route) -> bool {
        route.is_inbound()
    }

    async fn pull(&self, route: &Route, pull: Pull) -> Option<Pulled> {
        ask(route, Lane::Demand, KvCall::Pull(pull)).await.ok()
    }

    /// Changes take the demand lane, since a delete must not wait behind values under a rate limit.
    async fn push(&self, route: &Route, push: Push) -> Option<Pushed> {
        ask(route, Lane::Demand, KvCall::Push(push)).await.ok()?
    }

    async fn query(
        &self,
        route: &Route,
        caller: CallingNode,
        namespace: &str,
        keys: &[&[u8]],
        purpose: QueryPurpose,
    ) -> Option<Reports<ValueInfo>> {
        let mut calls = Vec::new();
        for some in per_call(keys, |key| key) {
            let keys = some.iter().map(|key| key.to_vec().into()).collect();
            let query = KvCall::Query { caller, namespace: namespace.into(), keys, purpose };
            calls.push(async move {
                let reports: Option<Reports<_>> =
                    ask(route, Lane::Demand, query).await.map_err(drop)?;
                reports.filter(|reports| reports.keys.len() == some.len()).ok_or(())
            });
        }
        try_join_all(calls).await.ok()?.into_iter().reduce(|mut all, more| {
            (all.clock, all.epoch) = (all.clock.max(more.clock), all.epoch.max(more.epoch));
            all.keys.extend(more.keys);
            all
        })
    }

    async fn offer(&self, route: &Route, offer: KeyOffer) -> Vec<Taken> {
        let KeyOffer { namespace, writes, mut chain, view } = offer;
        let (mut taken, all) = (Vec::with_capacity(writes.len()), Vec::from_iter(&writes));
        for some in per_call(&all, |write| &write.key) {
            let next = chain.as_ref().map(|_| Chain(some.last().map(|write| write.key.clone())));
            let (namespace, chain) = (namespace.clone(), std::mem::replace(&mut chain, next));
            let writes = some.iter().map(|&write| write.clone()).collect();
            let call = KvCall::Offer(KeyOffer { namespace, writes, chain, view });
            match ask::<Vec<Taken>>(route, Lane::Background, call).await {
                Ok(answers) if answers.len() == some.len() => taken.extend(answers),
                _ => break,
            }
        }
        taken
    }

    fn fetch<'a>(
        &'a self,
        route: &'a Route,
        caller: CallingNode,
        offer: &'a KeyOffer,
        places: Vec<usize>,
    ) -> BoxStream<'a, Fetched<Draft>> {
        // Memory is taken in order, or later values could take what an earlier one waits for.
        let packs = futures::stream::iter(packs_of(offer, places));
        let rooms = packs.then(move |pack| self.make_room(offer, pack)).boxed();
        let fill = move |(pack, mut values): (Vec<usize>, Vec<Incoming>)| async move {
            pull(std::slice::from_ref(route), Some(caller), &offer.namespace, &mut values).await;
            let (mut values, mut fetched) = (values.into_iter(), Vec::with_capacity(pack.len()));
            let mut is_home_full = false;
            for place in pack {
                let value = match values.next().map(Incoming::into_value) {
                    // The pack holds the node's memory, so a tenant's is waited for only once.
                    Some(Some(_)) if is_home_full => Err(Taken::NoRoom),
                    Some(Some(value)) => {
                        let value = self.local.bring_home(&offer.namespace, value).await;
                        is_home_full = value.is_none();
                        value.ok_or(Taken::NoRoom)
                    }
                    Some(None) => Err(Taken::NotNow),
                    None => Err(Taken::NoRoom),
                };
                fetched.push((place, value));
            }
            fetched
        };
        rooms.map(fill).buffered(PACKS_AT_ONCE).boxed()
    }

    async fn flush(&self, route: &Route, since: Intact) -> Result<(), String> {
        let mut answer = ask(route, Lane::Background, KvCall::Flush(since)).await;
        // The member may be in an upgrade, and then its successor has the values.
        let until = Instant::now() + RETURNS_WITHIN;
        while answer.is_err() && Instant::now() < until {
            tokio::time::sleep(FLUSH_AGAIN_AFTER).await;
            answer = ask(route, Lane::Background, KvCall::Flush(since)).await;
        }
        answer.unwrap_or_else(|error| Err(error.to_string()))
    }
}
