//! Has every member warm, pin, unpin or evict the same files.
//!
//! The node that was asked, the *leader*, does it first. It then sends each member an *order*, with
//! the versions that it has found, and the members copy what they lack from the pool. The leader asks
//! each how far it has got, and a member gives up an order that nobody asks about any more.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_files::{BlockSupply, Copying, FileCache, LayerNote, Revision, Selection, Tally};
use tierio_io::arena::Buffer;
use tierio_local::wire::{Action, Patterns};
use tierio_net::{ConnectionPool, Lane, MAX_HEAD_BYTES, Reply};
use tierio_types::error::Error;
use tierio_types::object::{Block, BlockKey, MAX_OBJECT_BYTES, Object, ObjectId};

use crate::Pool;
use crate::blocks::{item_of, read_block};
use crate::messages::{ask, malformed, reply};
use crate::ring::Ring;

const ASK_EVERY: Duration = Duration::from_millis(100);
const ABANDONED_AFTER: Duration = Duration::from_secs(10);
/// What an object takes in a message beside its name, at most.
const OBJECT_BYTES: usize = 32;

#[derive(Serialize, Deserialize)]
pub enum OrderCall {
    /// Adds a part of the order's files. It is answered, like the others, with a [`MemberProgress`].
    Add {
        id: u64,
        patterns: Patterns,
        names: Vec<String>,
        objects: Vec<Arc<Object>>,
    },
    AddRevision {
        id: u64,
        revision: Revision,
    },
    /// Adds a part of a [`LayerNote`].
    AddNote {
        id: u64,
        layer: ObjectId,
        bytes: Vec<u8>,
    },
    Start {
        id: u64,
        action: Action,
        leader: u64,
    },
    Ask {
        id: u64,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum MemberProgress {
    Working {
        done_bytes: u64,
    },
    Done(Tally),
    Failed(String),
    /// The member could not be reached.
    Away(String),
}

/// What the leader has every member do.
pub struct FleetOrder {
    pub action: Action,
    pub patterns: Patterns,
    /// For `unpin` and `evict`, the names under which each member looks for versions of its own.
    pub names: Vec<String>,
    pub objects: Vec<Arc<Object>>,
    pub revisions: Vec<Revision>,
    /// Without these, each member would fetch a compressed layer only to list it.
    pub notes: Vec<LayerNote>,
}

/// Another member, as the leader sees it.
pub struct Follower {
    pub address: String,
    route: Arc<ConnectionPool>,
    pub progress: Mutex<MemberProgress>,
}

struct TakenOrder {
    asked: Instant,
    selection: Arc<Selection>,
    notes: HashMap<ObjectId, Vec<u8>>,
    outcome: Option<MemberProgress>,
}

/// The orders that this node has taken from others.
#[derive(Default)]
pub struct Orders(Mutex<HashMap<u64, TakenOrder>>);

/// A block comes from its first replica, which spreads the load, or else from the leader.
struct FromPool {
    ring: Ring,
    leader: Arc<ConnectionPool>,
}

impl Pool {
    /// The other members, each once. It fails unless this node is one, since they copy from it.
    pub async fn followers(&self) -> Result<Vec<Follower>, Error> {
        let is_member =
            self.has_members() && self.ring().await.members.iter().any(|it| it.route.is_none());
        if !is_member {
            return Err(Error::Invalid(
                "the node is no member of a pool; run this on one that is".into(),
            ));
        }
        Ok(self.other_members())
    }

    pub(crate) fn other_members(&self) -> Vec<Follower> {
        let mut peers = Vec::from_iter(self.members.peers.lock().values().cloned());
        peers.sort_by_key(|peer| !peer.connection_pool.is_up());
        let mut seen = std::collections::HashSet::from([self.endpoint.identity.node]);
        peers.retain(|peer| peer.identity().is_none_or(|known| seen.insert(known.node)));
        let describe = |peer: Arc<tierio_net::Peer>| {
            let progress = match peer.connection_pool.is_up() {
                true => MemberProgress::Working { done_bytes: 0 },
                false => MemberProgress::Away(peer.error().unwrap_or("it has not answered".into())),
            };
            Follower {
                address: peer.address.to_string(),
                route: peer.connection_pool.clone(),
                progress: progress.into(),
            }
        };
        peers.into_iter().map(describe).collect()
    }
}

impl Follower {
    /// Returns once the member is done, has failed or has gone. One that has come back is tried too.
    pub async fn carry_out(&self, pool: &Pool, order: &FleetOrder) {
        if self.route.is_up() || matches!(*self.progress.lock(), MemberProgress::Working { .. }) {
            let outcome = self.send(pool, order).await;
            *self.progress.lock() =
                outcome.unwrap_or_else(|error| MemberProgress::Away(error.to_string()));
        }
    }

    async fn send(&self, pool: &Pool, order: &FleetOrder) -> io::Result<MemberProgress> {
        let (id, leader) = (fastrand::u64(..), pool.instance());
        let mut calls = Vec::from_iter(order.parts(id));
        calls.push(OrderCall::Start { id, action: order.action, leader });
        let mut calls = calls.into_iter();
        loop {
            let call = match calls.next() {
                Some(call) => call,
                None => {
                    tokio::time::sleep(ASK_EVERY).await;
                    OrderCall::Ask { id }
                }
            };
            match ask(&self.route, Lane::Demand, call).await? {
                working @ MemberProgress::Working { .. } => *self.progress.lock() = working,
                outcome => return Ok(outcome),
            }
        }
    }
}

impl FleetOrder {
    pub(crate) fn evicting(objects: Vec<Arc<Object>>) -> Self {
        let (patterns, names, revisions, notes) = Default::default();
        Self { action: Action::Evict, patterns, names, objects, revisions, notes }
    }

    /// Splits it into messages that the network takes.
    fn parts(&self, id: u64) -> impl Iterator<Item = OrderCall> {
        let names = self.objects.iter().map(|it| &it.name).chain(&self.names);
        let longest = OBJECT_BYTES + names.map(String::len).max().unwrap_or(0);
        let count = (MAX_HEAD_BYTES / 2 / longest).max(1);
        let add = move |names: &[String], objects: &[Arc<Object>]| OrderCall::Add {
            id,
            patterns: self.patterns.clone(),
            names: names.into(),
            objects: objects.into(),
        };
        let of_names = self.names.chunks(count).map(move |names| add(names, &[]));
        let of_objects = self.objects.chunks(count).map(move |objects| add(&[], objects));
        let of_notes = self.notes.iter().flat_map(move |&LayerNote { layer, ref bytes }| {
            bytes.chunks(MAX_HEAD_BYTES / 2).map(move |it| OrderCall::AddNote {
                id,
                layer,
                bytes: it.into(),
            })
        });
        let of_revisions =
            self.revisions.iter().flat_map(move |Revision { address, top, files }| {
                files.chunks(MAX_HEAD_BYTES / 2 / OBJECT_BYTES).chain([&[][..]]).map(move |files| {
                    let revision = Revision {
                        address: address.clone(),
                        top: top.clone(),
                        files: files.into(),
                    };
                    OrderCall::AddRevision { id, revision }
                })
            });
        // The first part makes the order, even one that has no files.
        [add(&[], &[])]
            .into_iter()
            .chain(of_names)
            .chain(of_objects)
            .chain(of_revisions)
            .chain(of_notes)
    }
}

impl Orders {
    pub async fn answer(
        self: &Arc<Self>,
        pool: &Pool,
        files: &Arc<FileCache>,
        call: OrderCall,
    ) -> io::Result<Reply> {
        let (OrderCall::Add { id, .. }
        | OrderCall::AddRevision { id, .. }
        | OrderCall::AddNote { id, .. }
        | OrderCall::Start { id, .. }
        | OrderCall::Ask { id }) = call;
        match call {
            OrderCall::Add { patterns, names, objects, .. } => {
                let is_sound = |it: &Arc<Object>| {
                    it.size <= MAX_OBJECT_BYTES
                        && files.local.size_of(it.id).is_none_or(|size| size == it.size)
                };
                let new = Selection::new(files.clone(), &patterns).map_err(|_| malformed())?;
                let mut orders = self.0.lock();
                orders.retain(|_, order| order.asked.elapsed() < ABANDONED_AFTER);
                let new = TakenOrder {
                    asked: Instant::now(),
                    selection: new.into(),
                    notes: HashMap::new(),
                    outcome: None,
                };
                let selection = Arc::get_mut(&mut orders.entry(id).or_insert(new).selection);
                let selection =
                    selection.filter(|_| objects.iter().all(is_sound)).ok_or_else(malformed)?;
                names.iter().for_each(|name| _ = selection.add_cached(name));
                selection.add_objects(objects);
            }
            OrderCall::AddRevision { revision, .. } => {
                if let Some(order) = self.0.lock().get_mut(&id) {
                    Arc::get_mut(&mut order.selection)
                        .ok_or_else(malformed)?
                        .revisions
                        .push(revision);
                }
            }
            OrderCall::AddNote { layer, bytes, .. } => {
                let mut orders = self.0.lock();
                let has_room = |order: &&mut TakenOrder| {
                    order.notes.values().map(Vec::len).sum::<usize>() < LayerNote::MAX_BYTES
                };
                if let Some(order) = orders.get_mut(&id).filter(has_room) {
                    order.notes.entry(layer).or_default().extend(bytes);
                }
            }
            OrderCall::Start { action, leader, .. } => {
                let notes = self.0.lock().get_mut(&id).map(|it| std::mem::take(&mut it.notes));
                let notes =
                    notes.into_iter().flatten().map(|(layer, bytes)| LayerNote { layer, bytes });
                files.keep_layer_notes(notes.collect()).await;
                let ring = pool.ring().await;
                let leader = ring.members.iter().find(|it| it.instance == leader);
                let supply =
                    leader.and_then(|it| it.route.clone()).map(|leader| FromPool { ring, leader });
                tokio::spawn(self.clone().carry_out(id, action, supply));
            }
            OrderCall::Ask { .. } => {}
        }
        let mut orders = self.0.lock();
        let Some(order) = orders.get_mut(&id) else {
            return Ok(reply(&MemberProgress::Failed("it has restarted meanwhile".into())));
        };
        let working = MemberProgress::Working { done_bytes: order.selection.warmed_bytes() };
        order.asked = Instant::now();
        let outcome = order.outcome.take().inspect(|_| drop(orders.remove(&id)));
        Ok(reply(&outcome.unwrap_or(working)))
    }

    async fn carry_out(self: Arc<Self>, id: u64, action: Action, supply: Option<FromPool>) {
        let Some(selection) = self.0.lock().get(&id).map(|it| it.selection.clone()) else { return };
        let copying = || {
            let unknown = "its --pool does not lead to the member that was asked";
            let supply = supply.as_ref().ok_or(Error::Invalid(unknown.into()))?;
            Ok::<_, Error>(Copying { selection: &selection, supply })
        };
        let work = async {
            match action {
                Action::Warm => copying()?.warm().await,
                Action::Pin => copying()?.pin().await,
                Action::Unpin => selection.unpin().await,
                Action::Evict => selection.evict().await,
            }
        };
        let abandoned = async {
            while self.0.lock().get(&id).is_some_and(|it| it.asked.elapsed() < ABANDONED_AFTER) {
                tokio::time::sleep(ABANDONED_AFTER / 4).await;
            }
        };
        tokio::select! {
            outcome = work => {
                let outcome = outcome.map_or_else(|it| MemberProgress::Failed(it.to_string()), MemberProgress::Done);
                self.0.lock().entry(id).and_modify(|order| order.outcome = Some(outcome));
            }
            () = abandoned => drop(self.0.lock().remove(&id)),
        }
    }
}

#[async_trait]
impl BlockSupply for FromPool {
    async fn block(&self, key: BlockKey, from_selector: bool, buffer: Buffer) -> Option<Block> {
        let from = match from_selector {
            false => {
                self.ring.members[*self.ring.first(item_of(key), 1).first()?].connection_pool()?
            }
            true => &self.leader,
        };
        read_block(from, Lane::Background, key, buffer).await
    }
}
