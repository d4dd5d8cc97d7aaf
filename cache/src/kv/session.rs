//! One client's connection. Whatever it has borrowed or pinned goes back when this is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tierio_transports::to_usize;
use tierio_transports::wire::kv::{
    Batch, KvRequest, KvResponse, ListedKey, Refusal, check_namespace,
};

use super::Kv;
use super::entry::Now;
use super::get::Getting;
use super::pins::OwnPins;
use super::policy::Slot;
use super::put::Putting;
use super::state::State;

/// Bounds both the time under the lock and the size of the answer.
const SLOTS_PER_LISTING: Slot = 8192;

enum Underway {
    Put(Putting),
    Get(Getting),
}

pub struct KvSession {
    kv: Arc<Kv>,
    underway: Option<Underway>,
    pins: OwnPins,
}

impl KvSession {
    pub fn new(kv: Arc<Kv>) -> Self {
        kv.sessions.fetch_add(1, Ordering::Relaxed);
        Self { kv, underway: None, pins: OwnPins::default() }
    }

    /// Gives `None` for a request that has no answer.
    pub async fn answer(&mut self, request: KvRequest) -> Option<KvResponse> {
        let underway = self.underway.take().filter(|_| matches!(request, KvRequest::Next));
        let kv = self.kv.clone();
        let answer = match request {
            KvRequest::Release => return None,
            KvRequest::Next => match underway {
                Some(underway) => self.step(underway).await,
                None => Err(Refusal::Invalid("no put or get is under way".into())),
            },
            KvRequest::Put(request) => match Putting::begin(kv, request) {
                Ok(putting) => self.step(Underway::Put(putting)).await,
                Err(refusal) => Err(refusal),
            },
            KvRequest::Get { batch, capacities } => match Getting::begin(kv, batch, capacities) {
                Ok(getting) => self.step(Underway::Get(getting)).await,
                Err(refusal) => Err(refusal),
            },
            KvRequest::Lookup { batch, until_miss } => kv.lookup(&batch, until_miss),
            KvRequest::Delete(batch) => kv.delete(&batch).await,
            KvRequest::Pin(batch) => {
                kv.flag_each(&batch, |state, slot| state.pin(slot, &mut self.pins))
            }
            KvRequest::Unpin(batch) => {
                kv.flag_each(&batch, |state, slot| state.unpin(slot, &mut self.pins))
            }
            KvRequest::List { namespace, prefix, cursor } => kv.list(&namespace, &prefix, cursor),
            KvRequest::Flush => kv.flush().await.map(|()| KvResponse::Done),
            KvRequest::SetQuota { namespace, quota_bytes } => {
                kv.set_quota(namespace, quota_bytes.map(to_usize)).await.map(|()| KvResponse::Done)
            }
        };
        Some(answer.unwrap_or_else(KvResponse::Failed))
    }

    async fn step(&mut self, mut underway: Underway) -> Result<KvResponse, Refusal> {
        let response = match &mut underway {
            Underway::Put(putting) => putting.step().await?,
            Underway::Get(getting) => getting.step().await?,
        };
        if !matches!(&underway, Underway::Put(putting) if putting.is_finished()) {
            self.underway = Some(underway);
        }
        Ok(response)
    }
}

impl Drop for KvSession {
    fn drop(&mut self) {
        self.kv.state.lock().unpin_all(std::mem::take(&mut self.pins));
        self.kv.sessions.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Kv {
    fn lookup(&self, batch: &Batch, until_miss: bool) -> Result<KvResponse, Refusal> {
        batch.check()?;
        let mut lengths = Vec::with_capacity(batch.count());
        let _stopped_at_a_miss = self.for_each_key(batch, |state, _, slot, now| {
            match slot {
                Some(slot) => {
                    state.events.lookup_hits += 1;
                    state.note_lookup(slot, now);
                }
                None if until_miss => {
                    state.events.lookup_misses += (batch.count() - lengths.len()) as u64;
                    return Err(());
                }
                None => state.events.lookup_misses += 1,
            }
            lengths.push(slot.map(|slot| state.table[slot].len()));
            Ok(())
        });
        Ok(KvResponse::Lengths(lengths))
    }

    async fn delete(&self, batch: &Batch) -> Result<KvResponse, Refusal> {
        let flags = self.flag_each(batch, |state, slot| {
            state.remove(slot);
            true
        })?;
        self.make_changes_last().await?;
        Ok(flags)
    }

    /// A key that is not there gets `false`.
    fn flag_each(
        &self,
        batch: &Batch,
        mut act: impl FnMut(&mut State, Slot) -> bool,
    ) -> Result<KvResponse, Refusal> {
        batch.check()?;
        let mut flags = Vec::with_capacity(batch.count());
        self.for_each_key(batch, |state, _, slot, _| {
            flags.push(slot.is_some_and(|slot| act(state, slot)));
            Ok(())
        })?;
        Ok(KvResponse::Flags(flags))
    }

    /// A key keeps its slot, so one that is there throughout a listing is in it.
    fn list(&self, namespace: &str, prefix: &[u8], cursor: u64) -> Result<KvResponse, Refusal> {
        check_namespace(namespace)?;
        let (state, now) = (self.state.lock(), Now::read());
        let Some(namespace) = state.namespace(namespace) else {
            return Ok(KvResponse::Listed { keys: Vec::new(), next_cursor: None });
        };
        let start = Slot::try_from(cursor).unwrap_or(Slot::MAX);
        let end = start.saturating_add(SLOTS_PER_LISTING).min(state.table.end());
        let table = &state.table;
        let slots = (start..end).filter(|&slot| {
            table[slot].namespace == namespace
                && !table[slot].is_free()
                && !table[slot].has_expired(now)
                && table.key(slot).starts_with(prefix)
        });
        let keys =
            slots.map(|slot| ListedKey { key: table.key(slot).into(), len: table[slot].len() });
        let next_cursor = (end < state.table.end()).then_some(end.into());
        Ok(KvResponse::Listed { keys: keys.collect(), next_cursor })
    }
}
