//! Reading values from other nodes into room of our own, or of a client's.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use smallvec::SmallVec;
use tierio_index::{Loaded, Loading};
use tierio_io::arena::Draft;
use tierio_kv::{Elsewhere, Kv, ReadRoom};
use tierio_local::wire::kv::Batch;
use tierio_net::{ConnectionPool, Filling, Lane, MAX_PAYLOAD_BYTES, Room};
use tierio_replication::CallingNode;
use tierio_types::usage::Tier;
use tierio_types::version::KvVersion;
use tokio::sync::oneshot;

use super::messages::{ITEMS_BYTES, KeyBytes, KvCall, QueryPurpose, ValuePart, item_bytes};
use super::querying::remote_len;
use super::{RemoteValue, ReplicatedKv, Resolution};
use crate::messages::ask_into;
use crate::zero_copy::ClientRoom;

/// How many calls may be under way to one holder, as for the parts of one large value.
const CALLS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum PullStage {
    Wanted,
    Lacking,
    Filled,
}

pub struct Incoming {
    key: KeyBytes,
    version: KvVersion,
    /// The part of the value that is wanted.
    range: Range<usize>,
    /// The bytes go either to this node's `room` or to `client_room`.
    room: Option<Draft>,
    client_room: Option<ClientRoom>,
    stage: PullStage,
}

impl Incoming {
    pub fn new(key: KeyBytes, version: KvVersion, room: Draft) -> Self {
        let (range, room) = (0..room.bytes(), Some(room));
        Self { key, version, range, room, client_room: None, stage: PullStage::Wanted }
    }

    pub fn for_client(
        key: KeyBytes,
        version: KvVersion,
        range: Range<usize>,
        into: ClientRoom,
    ) -> Self {
        Self { key, version, range, room: None, client_room: Some(into), stage: PullStage::Wanted }
    }

    pub fn is_filled(&self) -> bool {
        self.stage == PullStage::Filled
    }

    pub fn into_value(self) -> Option<Draft> {
        self.room.filter(|_| self.stage == PullStage::Filled)
    }
}

#[derive(Default)]
struct ReadCall {
    /// For each part, the position of its value among those being pulled.
    places: Vec<usize>,
    parts: Vec<ValuePart>,
    room: Room,
    head_bytes: usize,
    payload_bytes: usize,
}

/// Reads the values, trying each holder in turn. A value always comes whole from one holder. A
/// replica gives its `caller`, and reads in the background lane.
pub async fn pull(
    holders: &[Arc<ConnectionPool>],
    caller: Option<CallingNode>,
    namespace: &str,
    values: &mut [Incoming],
) {
    for holder in holders {
        for value in values.iter_mut().filter(|value| value.stage == PullStage::Lacking) {
            value.stage = PullStage::Wanted;
        }
        // One value that is missing spoils a call for the others, which are then asked for again.
        while values.iter().any(|value| value.stage == PullStage::Wanted) {
            pull_once(holder, caller, namespace, values).await;
        }
    }
}

pub async fn pull_for_reader(
    kv: &Kv,
    holders: &[Arc<ConnectionPool>],
    namespace: &str,
    values: &mut [Incoming],
) {
    let asked = Instant::now();
    pull(holders, None, namespace, values).await;
    let filled = values.iter().filter(|value| value.is_filled());
    kv.usage.note_read(Tier::Pool, filled.map(|value| value.range.len()).sum(), asked);
}

pub async fn room_for(kv: &Arc<Kv>, len: usize) -> Option<Draft> {
    if len > kv.memory_bytes() { None } else { kv.allocate(len).await }
}

impl ReplicatedKv {
    /// Reads the whole value into room of this node's.
    pub async fn pull_value(
        &self,
        namespace: &str,
        key: &[u8],
        remote: &RemoteValue,
    ) -> Option<Draft> {
        let room = room_for(&self.local, remote.found.value.len).await?;
        let mut values = [Incoming::new(key.to_vec().into(), remote.found.version, room)];
        pull_for_reader(&self.local, &remote.holders, namespace, &mut values).await;
        let [value] = values;
        value.into_value()
    }
}

async fn pull_once(
    holder: &ConnectionPool,
    caller: Option<CallingNode>,
    namespace: &str,
    values: &mut [Incoming],
) {
    let (mut reads, mut fillings) = (Vec::<ReadCall>::new(), Vec::new());
    for (place, value) in
        values.iter_mut().enumerate().filter(|(_, one)| one.stage == PullStage::Wanted)
    {
        value.stage = PullStage::Filled;
        let (Range { start, end }, mut filling) =
            (value.range.clone(), value.room.take().map(Filling::of_draft));
        if filling.is_none() && value.client_room.is_none() {
            continue;
        }
        for offset in (start..end).step_by(MAX_PAYLOAD_BYTES) {
            let (len, head_bytes) = (MAX_PAYLOAD_BYTES.min(end - offset), item_bytes(&value.key));
            let has_room = |read: &ReadCall| {
                read.payload_bytes + len <= MAX_PAYLOAD_BYTES
                    && read.head_bytes + head_bytes <= ITEMS_BYTES
            };
            if !reads.last().is_some_and(has_room) {
                reads.push(ReadCall::default());
            }
            let read = reads.last_mut().expect("there is one by now");
            if let Some(filling) = &mut filling {
                filling.lend(len, &mut read.room);
            } else if let Some(client_room) = &value.client_room {
                client_room.lend(offset - start..offset - start + len, &mut read.room);
            }
            read.places.push(place);
            read.parts.push(ValuePart {
                key: value.key.clone(),
                version: value.version,
                offset,
                len,
            });
            read.head_bytes += head_bytes;
            read.payload_bytes += len;
        }
        fillings.extend(filling.map(|filling| (place, filling)));
    }
    let lane = if caller.is_some() { Lane::Background } else { Lane::Demand };
    let call = |ReadCall { places, parts, room, .. }| {
        let read = KvCall::Read { caller, namespace: namespace.into(), parts };
        ask_into::<Vec<bool>>(holder, lane, read, room).map(|answer| (places, answer.ok()))
    };
    let calls: Vec<_> = reads.into_iter().map(call).collect();
    let mut answers = futures::stream::iter(calls).buffer_unordered(CALLS_AT_ONCE);
    while let Some((places, answer)) = answers.next().await {
        let present = match answer {
            Some((_, true)) => continue,
            Some((present, false)) if present.contains(&false) && present.len() == places.len() => {
                present
            }
            _ => vec![false; places.len()],
        };
        for (place, is_present) in places.into_iter().zip(present) {
            let stage = &mut values[place].stage;
            *stage = if is_present && *stage != PullStage::Lacking {
                PullStage::Wanted
            } else {
                PullStage::Lacking
            };
        }
    }
    for (place, filling) in fillings {
        values[place].room = filling.finish();
    }
}

/// Who waits for one value.
struct ValueWaiter {
    outcome: oneshot::Sender<Loaded>,
    tenant_room: Option<Draft>,
    /// What is known of the value, if it is to be kept here.
    kept: Option<RemoteValue>,
}

#[derive(Default)]
struct Pack {
    holders: SmallVec<[Arc<ConnectionPool>; 2]>,
    values: Vec<Incoming>,
    waiters: Vec<ValueWaiter>,
    bytes: usize,
}

/// The pool's side of one get. It gathers the values, so that small ones from one node share a
/// call.
pub struct Puller {
    kv: Arc<ReplicatedKv>,
    namespace: String,
    is_immutable: bool,
    /// There is one for each key of the batch, or none if all are here.
    resolutions: Vec<Resolution>,
    packs: Vec<Pack>,
}

#[async_trait]
impl Elsewhere for Puller {
    fn len_of(&self, position: usize) -> Option<usize> {
        remote_len(self.resolutions.get(position)?)
    }

    fn read(&mut self, position: usize, key: &[u8], room: ReadRoom) -> Loading {
        let ReadRoom { into, tenant_room } = room;
        let remote = self.resolutions[position].remote.as_ref();
        let remote @ RemoteValue { found, holders, .. } =
            remote.expect("only a value with a length is read");
        let is_hot = self.is_immutable && self.kv.remote_reads.note(&self.namespace, key);
        let ids = |holders: &[Arc<ConnectionPool>]| {
            holders.iter().map(|one| one.id).collect::<SmallVec<[_; 2]>>()
        };
        let wanted = ids(holders);
        let place = self.packs.iter().position(|pack| ids(&pack.holders) == wanted);
        let new = || Pack { holders: holders.clone(), ..Pack::default() };
        let mut pack = place.map_or_else(new, |place| self.packs.swap_remove(place));
        let (outcome, loading) = oneshot::channel();
        pack.bytes += into.bytes();
        pack.values.push(Incoming::new(key.to_vec().into(), found.version, into));
        pack.waiters.push(ValueWaiter {
            outcome,
            tenant_room,
            kept: is_hot.then(|| remote.clone()),
        });
        match pack.bytes + found.value.len > MAX_PAYLOAD_BYTES {
            true => self.start(pack),
            false => self.packs.push(pack),
        }
        loading.shared()
    }

    fn start_reads(&mut self) {
        std::mem::take(&mut self.packs).into_iter().for_each(|pack| self.start(pack));
    }

    async fn look_again(&mut self, position: usize, key: &[u8]) {
        let mut found =
            self.kv.query(&self.namespace, &[key], QueryPurpose::Look, self.is_immutable).await;
        self.resolutions[position] = found.pop().unwrap_or_default();
    }

    fn note_hits(&self, count: usize) {
        self.kv.pool().map(|pool| pool.kv_hits.add(count));
    }
}

impl Puller {
    pub fn new(kv: Arc<ReplicatedKv>, batch: &Batch, resolutions: Vec<Resolution>) -> Self {
        let (namespace, is_immutable) = (batch.namespace.clone(), batch.is_immutable);
        Self { kv, namespace, is_immutable, resolutions, packs: Vec::new() }
    }

    fn start(&self, Pack { holders, mut values, waiters, .. }: Pack) {
        let (kv, namespace) = (self.kv.clone(), self.namespace.clone());
        tokio::spawn(async move {
            let runs = values.iter().flat_map(|value| &value.room).flat_map(Draft::runs);
            kv.local.back(kv.local.heap(), runs.collect::<Vec<_>>().into_iter()).await;
            pull_for_reader(&kv.local, &holders, &namespace, &mut values).await;
            for (mut value, ValueWaiter { outcome, tenant_room, kept }) in
                values.into_iter().zip(waiters)
            {
                let key = std::mem::take(&mut value.key);
                let Some(value) = value.into_value() else {
                    let _ = outcome.send(Loaded::LookAgain);
                    continue;
                };
                let value = kv.local.move_into(value, tenant_room).await;
                let _ = outcome.send(Loaded::Value(match kept {
                    Some(remote) => {
                        kv.keep_spare(&namespace, &key, &remote, value, |_| true).await.0
                    }
                    None => value.into_lease().into(),
                }));
            }
        });
    }
}
