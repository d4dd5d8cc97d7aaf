//! A batch of gets. Values are lent a few at a time, while the next are read from the disk or
//! the pool.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use futures::FutureExt;
use tierio_index::{KEYS_PER_STEP, KeyIndex, Lack, Loaded, Loading, Need, Now, OWNER};
use tierio_io::arena::{Heap, Lease};
use tierio_local::wire::kv::{Batch, KvResponse, Refusal};
use tierio_types::usage::Tier;

use crate::load::{Loader, ReadRoom};
use crate::memory::RoomWait;
use crate::{Kv, window_bytes};

/// A value that keeps being replaced under its read is a miss in the end.
const MAX_LOOKS: usize = 8;
/// How far a get reads ahead from the pool: enough to keep the connections busy, and little enough
/// to stay in the processor's cache.
const PULL_AHEAD_BYTES: usize = 8 << 20;

/// Where a get finds the values that this node lacks. A key is known by its position in the batch.
#[async_trait]
pub trait Elsewhere: Send + Sync {
    fn len_of(&self, position: usize) -> Option<usize>;

    /// The read may wait for [`Self::start_reads`], so that several share a call.
    fn read(&mut self, position: usize, key: &[u8], room: ReadRoom) -> Loading;

    fn start_reads(&mut self);

    /// Asks again where a value is, after it was replaced or lost during its read.
    async fn look_again(&mut self, position: usize, key: &[u8]);

    fn note_hits(&self, count: usize);
}

enum Fetch {
    Miss,
    InMemory(Arc<Lease>),
    From(Tier, Loading),
}

pub struct Getting {
    kv: Arc<Kv>,
    batch: Batch,
    /// The values are lent in this heap, which is the one that the client has mapped.
    heap: Arc<Heap>,
    capacities: Vec<usize>,
    elsewhere: Option<Box<dyn Elsewhere>>,
    /// How many keys have been answered. `ahead` are the next, each with its length.
    done: usize,
    ahead: VecDeque<(Fetch, usize)>,
    ahead_bytes: usize,
    /// The first key of the last step, and the values that it has lent.
    step_start: usize,
    lent: Vec<Arc<Lease>>,
    room_wait: RoomWait,
    /// Whether the get counts, in the statistics and for eviction.
    is_use: bool,
}

impl Getting {
    fn new(kv: Arc<Kv>, batch: Batch) -> Self {
        let (capacities, elsewhere, ahead, lent, room_wait) = Default::default();
        let heap = kv.index().heap_for(&batch.namespace).clone();
        Self {
            kv,
            batch,
            heap,
            capacities,
            elsewhere,
            done: 0,
            ahead,
            ahead_bytes: 0,
            step_start: 0,
            lent,
            room_wait,
            is_use: true,
        }
    }

    /// The batch has been checked. Without `capacities`, values of any length are wanted.
    pub fn begin(
        kv: Arc<Kv>,
        batch: Batch,
        capacities: Vec<usize>,
        elsewhere: Option<Box<dyn Elsewhere>>,
    ) -> Result<Self, Refusal> {
        let getting = Self { capacities, elsewhere, ..Self::new(kv, batch) };
        if getting.capacities.is_empty() {
            return Ok(getting);
        }
        getting.batch.check_one_each(getting.capacities.len(), "buffers")?;
        // All sizes are checked first, so that a refusal leaves every buffer as it was.
        getting.kv.for_each_key(&getting.batch, |index, position, slot, _| {
            let remote_len = || getting.len_elsewhere(position);
            let len = slot.map(|slot| index[slot].len()).or_else(remote_len);
            getting.check_size(position, len.unwrap_or(0))
        })?;
        Ok(getting)
    }

    fn len_elsewhere(&self, position: usize) -> Option<usize> {
        self.elsewhere.as_ref()?.len_of(position)
    }

    fn start_reads_elsewhere(&mut self) {
        self.elsewhere.iter_mut().for_each(|elsewhere| elsewhere.start_reads());
    }

    fn check_size(&self, position: usize, len: usize) -> Result<(), Refusal> {
        match self.capacities.get(position) {
            Some(&capacity) if capacity < len => {
                Err(Refusal::buffer_too_small(position, len, capacity))
            }
            _ => Ok(()),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.done == self.batch.count()
    }

    /// The values of the last step, in order and without its misses.
    pub fn lent(&mut self) -> &mut Vec<Arc<Lease>> {
        &mut self.lent
    }

    /// Gives up the values that have been made ready for the next step. That will get them again.
    pub fn drop_read_ahead(&mut self) {
        self.ahead.clear();
        self.ahead_bytes = 0;
    }

    /// Undoes the last step, whose values the client has not been given.
    pub fn take_step_back(&mut self) {
        self.drop_read_ahead();
        self.lent.clear();
        self.done = self.step_start;
    }

    pub async fn step(&mut self) -> Result<KvResponse, Refusal> {
        let (asked, window_bytes) = (Instant::now(), window_bytes(&self.heap));
        self.lent.clear();
        self.step_start = self.done;
        self.fetch_ahead();
        let (mut values, mut lent_bytes) = (Vec::new(), 0);
        let mut hits = [0; 3];
        while !self.is_finished() && lent_bytes < window_bytes {
            let is_ready = match self.ahead.front() {
                Some((Fetch::From(_, loading), _)) => {
                    matches!(
                        loading.clone().now_or_never(),
                        Some(Ok(Loaded::Value(_) | Loaded::Miss))
                    )
                }
                other => other.is_some(),
            };
            if !is_ready && !values.is_empty() {
                break;
            }
            let (value, tier) = self.next_value().await;
            // A read may have begun before the tenant got its heap.
            let value = value.filter(|value| Arc::ptr_eq(value.heap(), &self.heap));
            if let Some(value) = &value {
                self.check_size(self.done, value.bytes())?;
                lent_bytes += value.bytes();
                hits[tier as usize] += 1;
            }
            values.push(value.as_ref().map(|value| value.runs()));
            self.lent.extend(value);
            self.done += 1;
        }
        if self.is_use {
            let events = &self.kv.events;
            events.misses.add(values.len() - hits.iter().sum::<usize>());
            events.memory_hits.add(hits[Tier::Memory as usize]);
            events.disk_hits.add(hits[Tier::Disk as usize]);
        }
        self.elsewhere.iter().for_each(|elsewhere| elsewhere.note_hits(hits[Tier::Pool as usize]));
        if hits[Tier::Memory as usize] == values.len() {
            self.kv.usage.note_answer(Tier::Memory, asked);
        }
        // The disk works on while the client copies.
        if lent_bytes > 0 {
            self.kv.usage.note_bytes(Tier::Memory, lent_bytes);
            self.fetch_ahead();
        }
        Ok(KvResponse::Values(values))
    }

    /// Gives one value from this node's memory or disk. If its device has gone, the key has left
    /// the index by the time this returns, so that the caller can tell a miss from a fault.
    pub async fn own_value(kv: &Arc<Kv>, namespace: &str, key: &[u8]) -> Option<Arc<Lease>> {
        Self::new(kv.clone(), Batch::new(namespace, &[key])).only_value().await
    }

    /// As [`Self::own_value`], for a copy that says nothing of how much the value is wanted.
    pub async fn own_value_unnoticed(
        kv: &Arc<Kv>,
        namespace: &str,
        key: &[u8],
    ) -> Option<Arc<Lease>> {
        let getting = Self::new(kv.clone(), Batch::new(namespace, &[key]));
        Self { is_use: false, ..getting }.only_value().await
    }

    async fn only_value(mut self) -> Option<Arc<Lease>> {
        self.step().await.ok()?;
        let value = self.lent.pop();
        if let (None, Some(disk)) = (&value, self.kv.disk()) {
            disk.take_leaving_offline().await;
        }
        value
    }

    async fn next_value(&mut self) -> (Option<Arc<Lease>>, Tier) {
        let mut fetched = self.ahead.pop_front().map(|(fetch, len)| {
            self.ahead_bytes -= len;
            fetch
        });
        for _ in 0..MAX_LOOKS {
            let fetch = match fetched.take() {
                Some(fetch) => fetch,
                None => self.fetch_or_wait().await,
            };
            match fetch {
                Fetch::Miss => break,
                Fetch::InMemory(value) => return (Some(value), Tier::Memory),
                Fetch::From(tier, loading) => {
                    self.fetch_ahead_of(self.done + 1);
                    match loading.await.unwrap_or(Loaded::Miss) {
                        Loaded::Value(value) => return (Some(value), tier),
                        Loaded::Miss => break,
                        Loaded::LookAgain => {
                            if let (Tier::Pool, Some(elsewhere)) = (tier, &mut self.elsewhere) {
                                elsewhere.look_again(self.done, self.batch.key(self.done)).await;
                            }
                        }
                    }
                }
            }
        }
        (None, Tier::Memory)
    }

    async fn fetch_or_wait(&mut self) -> Fetch {
        loop {
            let fetched = {
                let (kv, loader) = (self.kv.clone(), &mut Loader::new(self.kv.clone()));
                self.fetch(&mut kv.index(), loader, self.done, Now::read())
            };
            self.start_reads_elsewhere();
            match fetched {
                Ok((fetch, _)) => {
                    self.room_wait = RoomWait::default();
                    return fetch;
                }
                Err(lack) if self.kv.wait_for_room(&self.heap, lack, &mut self.room_wait).await => {
                }
                Err(_) => return Fetch::Miss,
            }
        }
    }

    fn fetch_ahead(&mut self) {
        self.fetch_ahead_of(self.done);
    }

    /// `first` is the key that the front of `ahead` stands for.
    fn fetch_ahead_of(&mut self, first: usize) {
        let positions = first + self.ahead.len()..self.batch.count().min(first + KEYS_PER_STEP);
        if positions.is_empty() {
            return;
        }
        let (kv, now) = (self.kv.clone(), Now::read());
        let mut loader = Loader::new(kv.clone());
        let mut window_bytes = window_bytes(&self.heap);
        // A tenant's reads pass through the node's own heap, and must leave most of that to others.
        if self.heap.is_untrusted() && kv.heap().lent_bytes() > kv.memory_bytes() / 4 {
            window_bytes = window_bytes.min(kv.memory_bytes() / 64);
        }
        let mut index = kv.index();
        for position in positions {
            let is_remote = self.len_elsewhere(position).is_some();
            if self.ahead_bytes >= window_bytes
                || (is_remote && self.ahead_bytes >= PULL_AHEAD_BYTES)
            {
                break;
            }
            let Ok((fetch, len)) = self.fetch(&mut index, &mut loader, position, now) else {
                break;
            };
            self.ahead_bytes += len;
            self.ahead.push_back((fetch, len));
        }
        drop(index);
        self.start_reads_elsewhere();
    }

    fn fetch(
        &mut self,
        index: &mut KeyIndex,
        loader: &mut Loader,
        position: usize,
        now: Now,
    ) -> Result<(Fetch, usize), Lack> {
        let (namespace, key) = (index.namespace(&self.batch.namespace), self.batch.key(position));
        let limit_bytes = self.kv.memory_bytes().min(self.heap.limit_bytes());
        let room_for = |index: &mut KeyIndex, len, need| {
            let home = Some(index.home_of(&self.batch.namespace)).filter(|&home| home != OWNER);
            let tenant_room = home.map(|home| index.try_allocate(home, len, need)).transpose()?;
            Ok(ReadRoom { into: index.try_allocate(OWNER, len, need)?, tenant_room })
        };
        let Some(slot) = index.find(namespace, key, now) else {
            let len = self.len_elsewhere(position).filter(|&len| len <= limit_bytes);
            let Some((len, elsewhere)) = len.zip(self.elsewhere.as_mut()) else {
                return Ok((Fetch::Miss, 0));
            };
            let room = room_for(index, len, Need::plain(now))?;
            return Ok((Fetch::From(Tier::Pool, elsewhere.read(position, key, room)), len));
        };
        let len = index[slot].len();
        let fetch = if let Some(lease) = index.lend(slot) {
            Fetch::InMemory(lease.into())
        } else if let Some(loading) = index.pending_load(slot) {
            Fetch::From(Tier::Disk, loading)
        } else if len > limit_bytes {
            // The tenant's memory has been made smaller. The key goes, or lookups would promise it.
            index.evict(slot);
            return Ok((Fetch::Miss, 0));
        } else {
            let room =
                room_for(index, len, Need { spared: [Some(slot), None], ..Need::plain(now) })?;
            Fetch::From(Tier::Disk, loader.add(index, slot, room))
        };
        if self.is_use {
            index.note_get(slot, now);
        }
        Ok((fetch, len))
    }
}
