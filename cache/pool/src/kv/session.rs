//! One client's connection. Whatever it has borrowed or pinned goes back when this is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tierio_index::LossWatch;
use tierio_io::arena::{Draft, Lease};
use tierio_io::to_usize;
use tierio_kv::{Elsewhere, Getting, Putting, StoredKey};
use tierio_local::wire::kv::{Batch, KvRequest, KvResponse, PutRequest, Refusal};

use super::listing::Lister;
use super::messages::Chain;
use super::pins::ClientPins;
use super::pull::Puller;
use super::querying::{is_cut_off, remote_len};
use super::{QueryPurpose, ReplicatedKv, Resolution};

enum Underway {
    /// In a pool there is a resolution for each key.
    Put(Putting, Vec<Resolution>),
    Get(Getting),
}

pub struct KvSession {
    kv: Arc<ReplicatedKv>,
    /// The caller has given this tenant's requests their stored names.
    tenant: Option<String>,
    underway: Option<Underway>,
    /// When the last request came that began something.
    asked: Instant,
    pins: ClientPins,
    watch: Option<Arc<LossWatch>>,
    has_failed_flush: bool,
}

impl KvSession {
    pub fn new(kv: Arc<ReplicatedKv>, tenant: Option<String>) -> Self {
        kv.sessions.fetch_add(1, Ordering::Relaxed);
        let pins = ClientPins::new(kv.clone());
        let (underway, watch, has_failed_flush) = Default::default();
        Self { kv, tenant, underway, asked: Instant::now(), pins, watch, has_failed_flush }
    }

    pub fn is_in_batch(&self) -> bool {
        self.underway.is_some()
    }

    pub fn end_batch(&mut self) {
        self.underway = None;
    }

    /// Takes the values that the last step of a get has lent.
    pub fn take_lent(&mut self) -> Vec<Arc<Lease>> {
        match &mut self.underway {
            Some(Underway::Get(getting)) => std::mem::take(getting.lent()),
            _ => Vec::new(),
        }
    }

    /// The room that the last step of a put has given.
    pub fn drafts(&mut self) -> Vec<&mut Draft> {
        match &mut self.underway {
            Some(Underway::Put(putting, _)) => putting.drafts().collect(),
            _ => Vec::new(),
        }
    }

    /// Does what need not wait for the client, once that has been given a step or an answer.
    pub fn work_ahead(&mut self) {
        if std::mem::take(&mut self.has_failed_flush) {
            self.kv.flushes.note_told(&self.tenant);
        }
        if let Some(Underway::Put(putting, _)) = &mut self.underway {
            putting.evict_ahead();
        }
    }

    /// Frees what the batch holds beyond its last step.
    pub fn drop_read_ahead(&mut self) {
        if let Some(Underway::Get(getting)) = &mut self.underway {
            getting.drop_read_ahead();
        }
    }

    /// Frees all that the batch holds, if the client has not been told where that is. The next step
    /// is then for the same keys.
    pub fn take_step_back(&mut self) {
        match &mut self.underway {
            Some(Underway::Put(putting, _)) => putting.take_step_back(),
            Some(Underway::Get(getting)) => getting.take_step_back(),
            None => {}
        }
    }

    /// Gives `None` for a request that has no answer.
    pub async fn answer(&mut self, request: KvRequest) -> Option<KvResponse> {
        let underway = self.underway.take().filter(|_| matches!(request, KvRequest::Next));
        if underway.is_none() {
            self.asked = Instant::now();
        }
        let kv = self.kv.clone();
        self.await_closes(&request).await;
        let answer = match request {
            KvRequest::Release | KvRequest::Part(_) => return None,
            KvRequest::Direct(_) => unreachable!("it is for the direct session"),
            KvRequest::Next => match underway {
                Some(underway) => self.step(underway).await,
                None => Err(Refusal::Invalid("no put or get is under way".into())),
            },
            KvRequest::Put(request) => self.put(request).await,
            KvRequest::Get { batch, capacities } => self.get(batch, capacities).await,
            KvRequest::Lookup { batch, until_miss } => self.lookup(&batch, until_miss).await,
            KvRequest::Delete(batch) => self.delete(&batch).await,
            KvRequest::WouldDelete(batch) => kv.would_delete(&batch).await.map(KvResponse::Flags),
            KvRequest::Clear { namespace } => kv.clear(namespace).await.map(|()| KvResponse::Done),
            KvRequest::Namespaces => {
                Ok(KvResponse::Namespaces(Lister(&kv).namespaces(self.tenant.as_deref()).await))
            }
            KvRequest::Pin(batch) => self.pins.pin(&batch).await.map(KvResponse::Flags),
            KvRequest::Unpin(batch) => self.pins.unpin(&batch).await.map(KvResponse::Flags),
            KvRequest::List { namespace, prefix, cursor } => {
                Lister(&kv).list(&namespace, &prefix, cursor).await
            }
            KvRequest::Losses { namespace } => {
                LossWatch::losses(&kv.local.index, &mut self.watch, namespace).await
            }
            KvRequest::Flush => {
                let outcome = kv.flush_for(self.tenant.clone()).await;
                self.has_failed_flush = outcome.is_err();
                outcome.map(|()| KvResponse::Done)
            }
            KvRequest::SetQuota { namespace, quota_bytes } => kv
                .local
                .quotas
                .set(namespace, quota_bytes.map(to_usize))
                .await
                .map(|()| KvResponse::Done),
        };
        Some(answer.unwrap_or_else(KvResponse::Failed))
    }

    async fn await_closes(&self, request: &KvRequest) {
        let closes = &self.kv.local.closed_keys;
        match request {
            KvRequest::Lookup { batch, .. }
            | KvRequest::Get { batch, .. }
            | KvRequest::Put(PutRequest { batch, .. })
            | KvRequest::Delete(batch)
            | KvRequest::WouldDelete(batch)
            | KvRequest::Pin(batch) => closes.wait_for_batch(batch).await,
            KvRequest::List { namespace, .. } | KvRequest::Clear { namespace } => {
                closes.wait_for(|other, _| other == namespace).await
            }
            KvRequest::Flush if self.tenant.is_none() => closes.wait_for(|_, _| true).await,
            _ => {}
        }
    }

    async fn put(&mut self, request: PutRequest) -> Result<KvResponse, Refusal> {
        let mut putting = Putting::begin(self.kv.local.clone(), request)?;
        let batch = &putting.request().batch;
        let resolutions = self.kv.query_batch_versions(batch, QueryPurpose::Put).await;
        if !batch.is_immutable {
            self.kv.check_writable(&resolutions).await?;
        }
        putting.set_present_elsewhere(resolutions.iter().map(|one| one.remote.is_some()).collect());
        self.step(Underway::Put(putting, resolutions)).await
    }

    /// Publishes and shares what the client has copied, and gives it room for more.
    async fn step_put(
        &self,
        putting: &mut Putting,
        resolutions: &[Resolution],
    ) -> Result<KvResponse, Refusal> {
        let (kv, mut outcomes) = (&self.kv, Vec::new());
        loop {
            let (after, mut writes) =
                (putting.preceding_key().map(|key| key.to_vec().into()), Vec::new());
            let (is_immutable, mark) =
                (putting.request().batch.is_immutable, kv.local.change_mark());
            putting.publish(&mut outcomes, |index, StoredKey { position, slot, replaces }| {
                if let Some(resolution) = resolutions.get(position) {
                    index.versions_mut().renew(slot, kv.first_role());
                    writes.push(kv.owe(
                        index,
                        slot,
                        resolution.effect_of_put(is_immutable, replaces),
                    ));
                }
            });
            let PutRequest { batch, chain, .. } = putting.request();
            // Values that other members take need not be written here, so sharing wakes the writer.
            if kv.is_replicated() {
                kv.share_chain(&batch.namespace, writes, chain.then_some(Chain(after))).await?;
            } else if !outcomes.is_empty() {
                kv.local.wake_writer();
                kv.local.make_changes_last(mark).await?;
            }
            if putting.is_finished() {
                return Ok(KvResponse::Room { outcomes, room: Vec::new() });
            }
            let room = putting.plan().await;
            // With nothing to copy there is no need to ask the client.
            if room.iter().any(Option::is_some) {
                return Ok(KvResponse::Room { outcomes, room });
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn get(&mut self, batch: Batch, capacities: Vec<usize>) -> Result<KvResponse, Refusal> {
        batch.check()?;
        let resolutions = self.kv.query_batch_versions(&batch, QueryPurpose::Look).await;
        if is_cut_off(&resolutions) {
            self.kv.local.events.misses.add(batch.count());
            return Ok(KvResponse::Values(vec![None; batch.count()]));
        }
        let pool = self.kv.pool().map(|_| -> Box<dyn Elsewhere> {
            Box::new(Puller::new(self.kv.clone(), &batch, resolutions))
        });
        let getting = Getting::begin(self.kv.local.clone(), batch, capacities, pool)?;
        self.step(Underway::Get(getting)).await
    }

    async fn lookup(&self, batch: &Batch, until_miss: bool) -> Result<KvResponse, Refusal> {
        batch.check()?;
        let resolutions = self.kv.query_batch_versions(batch, QueryPurpose::Lookup).await;
        if is_cut_off(&resolutions) {
            self.kv.local.events.lookup_misses.add(batch.count());
            return Ok(KvResponse::Lengths(vec![None; if until_miss { 0 } else { batch.count() }]));
        }
        let lengths =
            self.kv.local.lookup(batch, until_miss, |at| remote_len(resolutions.get(at)?));
        self.kv.timers.lookup.note(self.asked.elapsed());
        Ok(KvResponse::Lengths(lengths))
    }

    async fn delete(&self, batch: &Batch) -> Result<KvResponse, Refusal> {
        batch.check()?;
        if self.kv.is_replicated() {
            return self
                .kv
                .delete_in_pool(&batch.namespace, &batch.keys())
                .await
                .map(KvResponse::Flags);
        }
        let (mark, flags) = (self.kv.local.change_mark(), self.kv.local.delete(batch));
        self.kv.local.make_changes_last(mark).await.map(|()| KvResponse::Flags(flags))
    }

    async fn step(&mut self, mut underway: Underway) -> Result<KvResponse, Refusal> {
        let response = match &mut underway {
            Underway::Put(putting, resolutions) => self.step_put(putting, resolutions).await?,
            Underway::Get(getting) => getting.step().await?,
        };
        match &underway {
            Underway::Put(putting, _) if putting.is_finished() => {
                self.kv.timers.put.note(self.asked.elapsed());
                return Ok(response);
            }
            // A finished get is kept, since its last values stay lent until the next request.
            Underway::Get(getting) if getting.is_finished() => {
                self.kv.timers.get.note(self.asked.elapsed());
            }
            _ => {}
        }
        self.underway = Some(underway);
        Ok(response)
    }
}

impl Drop for KvSession {
    fn drop(&mut self) {
        self.kv.sessions.fetch_sub(1, Ordering::Relaxed);
    }
}
