//! A batch of gets. Values are lent a few at a time, while the next are read from the disk.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use tierio_transports::arena::Lease;
use tierio_transports::wire::kv::{Batch, KvResponse, Refusal};

use super::entry::Now;
use super::load::{Loaded, Loader, Loading};
use super::retention::Need;
use super::room::{Lack, Patience};
use super::state::State;
use super::{KEYS_PER_STEP, Kv};

/// A value that keeps being replaced under its read is a miss in the end.
const MAX_LOOKS: usize = 8;

enum Fetch {
    Miss,
    InMemory(Arc<Lease>),
    FromDisk(Loading),
}

pub struct Getting {
    kv: Arc<Kv>,
    batch: Batch,
    capacities: Vec<usize>,
    /// How many keys have been answered. `ahead` are the next, each with its length.
    done: usize,
    ahead: VecDeque<(Fetch, usize)>,
    ahead_bytes: usize,
    lent: Vec<Arc<Lease>>,
    patience: Patience,
}

impl Getting {
    pub fn begin(kv: Arc<Kv>, batch: Batch, capacities: Vec<usize>) -> Result<Self, Refusal> {
        batch.check()?;
        let (ahead, lent, patience) = Default::default();
        let getting =
            Self { kv, batch, capacities, done: 0, ahead, ahead_bytes: 0, lent, patience };
        if getting.capacities.is_empty() {
            return Ok(getting);
        }
        getting.batch.check_one_each(getting.capacities.len(), "buffers")?;
        // All sizes are checked first, so that a refusal leaves every buffer as it was.
        getting.kv.for_each_key(&getting.batch, |state, index, slot, _| {
            slot.map_or(Ok(()), |slot| getting.check_size(index, state.table[slot].len()))
        })?;
        Ok(getting)
    }

    fn check_size(&self, index: usize, len: usize) -> Result<(), Refusal> {
        match self.capacities.get(index) {
            Some(&capacity) if capacity < len => {
                Err(Refusal::buffer_too_small(index, len, capacity))
            }
            _ => Ok(()),
        }
    }

    pub async fn step(&mut self) -> Result<KvResponse, Refusal> {
        self.lent.clear();
        self.fetch_ahead();
        let (mut values, mut lent_bytes) = (Vec::new(), 0);
        let (mut memory_hits, mut disk_hits) = (0, 0);
        while self.done < self.batch.count() {
            let is_ready = match self.ahead.front() {
                Some((Fetch::FromDisk(loading), _)) => {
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
            let (value, is_from_disk) = self.next_value().await;
            if let Some(value) = &value {
                self.check_size(self.done, value.bytes())?;
                lent_bytes += value.bytes();
                *(if is_from_disk { &mut disk_hits } else { &mut memory_hits }) += 1;
            }
            values.push(value.as_ref().map(|value| value.runs()));
            self.lent.extend(value);
            self.done += 1;
        }
        {
            let events = &mut self.kv.state.lock().events;
            events.misses += values.len() as u64 - memory_hits - disk_hits;
            events.memory_hits += memory_hits;
            events.disk_hits += disk_hits;
        }
        // The disk works on while the client copies.
        if lent_bytes > 0 {
            self.fetch_ahead();
        }
        Ok(KvResponse::Values(values))
    }

    /// For a batch of one key.
    pub async fn value(mut self) -> Option<Arc<Lease>> {
        self.step().await.ok()?;
        self.lent.pop()
    }

    /// Also says whether it came from the disk.
    async fn next_value(&mut self) -> (Option<Arc<Lease>>, bool) {
        let mut fetched = self.ahead.pop_front().map(|(fetch, len)| {
            self.ahead_bytes -= len;
            fetch
        });
        for _ in 0..MAX_LOOKS {
            let fetch = match fetched.take() {
                Some(fetch) => fetch,
                None => self.fetch_patiently().await,
            };
            match fetch {
                Fetch::Miss => break,
                Fetch::InMemory(value) => return (Some(value), false),
                Fetch::FromDisk(loading) => {
                    self.fetch_ahead_of(self.done + 1);
                    match loading.await.unwrap_or(Loaded::Miss) {
                        Loaded::Value(value) => return (Some(value), true),
                        Loaded::Miss => break,
                        Loaded::LookAgain => {}
                    }
                }
            }
        }
        (None, false)
    }

    async fn fetch_patiently(&mut self) -> Fetch {
        loop {
            let fetched = {
                let loader = &mut Loader::new(self.kv.clone());
                self.fetch(&mut self.kv.state.lock(), loader, self.done, Now::read())
            };
            match fetched {
                Ok((fetch, _)) => {
                    self.patience = Patience::default();
                    return fetch;
                }
                Err(lack) if self.kv.wait_for_room(lack, &mut self.patience).await => {}
                Err(_) => return Fetch::Miss,
            }
        }
    }

    fn fetch_ahead(&mut self) {
        self.fetch_ahead_of(self.done);
    }

    /// `first` is the key that the front of `ahead` stands for.
    fn fetch_ahead_of(&mut self, first: usize) {
        let (kv, now) = (self.kv.clone(), Now::read());
        let mut loader = Loader::new(kv.clone());
        let mut state = kv.state.lock();
        for index in first + self.ahead.len()..self.batch.count().min(first + KEYS_PER_STEP) {
            if self.ahead_bytes >= kv.window_bytes() {
                return;
            }
            let Ok((fetch, len)) = self.fetch(&mut state, &mut loader, index, now) else { return };
            self.ahead_bytes += len;
            self.ahead.push_back((fetch, len));
        }
    }

    fn fetch(
        &self,
        state: &mut State,
        loader: &mut Loader,
        index: usize,
        now: Now,
    ) -> Result<(Fetch, usize), Lack> {
        let namespace = state.namespace(&self.batch.namespace);
        let Some(slot) = state.find(namespace, self.batch.key(index), now) else {
            return Ok((Fetch::Miss, 0));
        };
        let len = state.table[slot].len();
        let fetch = if let Some(lease) = state.lend(slot) {
            Fetch::InMemory(lease.into())
        } else if let Some(load) = state.loads.get(&slot) {
            Fetch::FromDisk(load.outcome.clone())
        } else {
            let into =
                state.try_allocate(len, Need { spared: [Some(slot), None], ..Need::plain(now) })?;
            Fetch::FromDisk(loader.add(state, slot, into))
        };
        state.note_get(slot, now);
        Ok((fetch, len))
    }
}
