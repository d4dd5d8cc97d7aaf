//! Bringing the claimed blocks of one span: from the pool where it has them or soon will, and from
//! the origin otherwise.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::join_all;
use tierio_files::{BlockSharing, BlockSource, Claim, ClaimedBlocks, FileCache, PoolTier, Span};
use tierio_io::arena::Buffer;
use tierio_link::RequestSlot;
use tierio_net::{ConnectionPool, Lane};
use tierio_types::error::Result;
use tierio_types::object::Object;
use tierio_types::usage::Tier;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::leases::Filler;
use super::serving::read_block;
use super::{BlockCall, Fill, SPAN_BLOCKS, Whereabouts, item_of};
use crate::messages::ask;
use crate::ring::Member;
use crate::{FleetOrder, Pool};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);
/// Failures of the pool for one block, after which the origin is read without a lease.
const MAX_FAILURES: usize = 3;
/// A prefetch that a reader has waited on for this long is asked for again as a demand.
const DEMAND_AFTER: Duration = Duration::from_millis(200);

struct WantedBlock {
    claim: Claim,
    buffer: Option<Buffer>,
    failures: usize,
}

#[derive(Clone)]
struct Gathering {
    pool: Arc<Pool>,
    cache: Arc<FileCache>,
    source: Arc<BlockSource>,
    lane: Lane,
}

/// The fetches under way. Each returns its block if that has to be looked for again.
type Tasks = JoinSet<Result<Option<WantedBlock>>>;

#[async_trait]
impl PoolTier for Pool {
    fn span_blocks(&self) -> usize {
        SPAN_BLOCKS
    }

    async fn gather(
        self: Arc<Self>,
        cache: &Arc<FileCache>,
        source: Arc<BlockSource>,
        blocks: ClaimedBlocks,
        slot: RequestSlot,
    ) -> Result<()> {
        let lane = if slot.is_prefetch() { Lane::Background } else { Lane::Demand };
        let wanted = blocks
            .into_iter()
            .map(|(claim, buffer)| WantedBlock { claim, buffer, failures: 0 })
            .collect();
        Gathering { pool: self, cache: cache.clone(), source, lane }.run(wanted, slot).await
    }

    async fn evict_from_members(&self, objects: Vec<Arc<Object>>) {
        // A block that is on its way to a replica would arrive after the order.
        let ids = HashSet::<_>::from_iter(objects.iter().map(|object| object.id));
        while self.blocks.offered.lock().keys().any(|(id, _)| ids.contains(id)) {
            sleep(LONGEST_PAUSE).await;
        }
        let order = FleetOrder::evicting(objects);
        join_all(self.other_members().iter().map(|member| member.carry_out(self, &order))).await;
    }
}

impl Gathering {
    async fn run(self, mut waiting: Vec<WantedBlock>, slot: RequestSlot) -> Result<()> {
        let (mut tasks, mut slot, mut outcome) = (Tasks::new(), Some(slot), Ok(()));
        let (mut look_at, mut pause) = (Instant::now(), FIRST_PAUSE);
        loop {
            if !waiting.is_empty() && look_at <= Instant::now() {
                // The slot is not kept through a wait, so that prefetch goes on to other spans.
                waiting = self.dispatch(waiting, slot.take(), &mut tasks).await;
                (look_at, pause) = (Instant::now() + pause, LONGEST_PAUSE.min(pause * 2));
            }
            tokio::select! {
                Some(ended) = tasks.join_next() => match ended {
                    Ok(Ok(again)) => waiting.extend(again),
                    Ok(Err(error)) => outcome = Err(error),
                    Err(_) => {}
                },
                () = sleep_until(look_at), if !waiting.is_empty() => {}
                else => return outcome,
            }
        }
    }

    /// Starts fetching every block that can be had now, and returns those that must wait.
    async fn dispatch(
        &self,
        mut blocks: Vec<WantedBlock>,
        mut slot: Option<RequestSlot>,
        tasks: &mut Tasks,
    ) -> Vec<WantedBlock> {
        blocks.sort_by_key(|block| block.claim.key.1);
        let ring = self.pool.ring().await;
        let replica_set = ring.first(item_of(blocks[0].claim.key), ring.replicas + 1);
        let (mut waiting, mut missing) = (Vec::new(), Vec::new());
        missing.extend(blocks.extract_if(.., |block| block.failures >= MAX_FAILURES));
        // The owner is not the only one asked. If it has restarted, the other replicas may have the
        // block, and if a member has joined, so may the one ranked after them.
        for (rank, &place) in replica_set.iter().enumerate() {
            let replica = &ring.members[place];
            let Some(found) = self.find(replica, &blocks, rank == 0).await else {
                if rank == 0 {
                    blocks.iter_mut().for_each(|block| block.failures += 1);
                    waiting.append(&mut blocks);
                }
                continue;
            };
            for (block, whereabouts) in std::mem::take(&mut blocks).into_iter().zip(found) {
                match (whereabouts, replica.connection_pool()) {
                    (Whereabouts::Here, Some(replica)) => {
                        let fill = (rank > 0).then(|| self.begin_fill(&[block.claim.key.1]));
                        tasks.spawn(self.clone().read(replica.clone(), block, fill));
                    }
                    (Whereabouts::Here, None) => drop(tasks.spawn(self.clone().read_own(block))),
                    (Whereabouts::BeingFilled, _) => waiting.push(block),
                    (Whereabouts::Missing, _) => blocks.push(block),
                }
            }
        }
        missing.append(&mut blocks);
        missing.sort_by_key(|block| block.claim.key.1);
        while let Some(first) = missing.first().map(|block| block.claim.key.1) {
            let indexes = missing.iter().map(|block| block.claim.key.1);
            let run: Vec<_> =
                indexes.zip(first..).take_while(|(a, b)| a == b).map(|(a, _)| a).collect();
            let blocks = missing.drain(..run.len()).map(|block| (block.claim, block.buffer));
            let span = Span::for_pool(self.source.clone(), blocks.collect(), self.begin_fill(&run));
            self.pool.blocks.filled.add(run.len());
            tasks.spawn(self.clone().fill(span, slot.take()));
        }
        waiting
    }

    async fn find(
        &self,
        replica: &Member,
        blocks: &[WantedBlock],
        is_owner: bool,
    ) -> Option<Vec<Whereabouts>> {
        let (object, count) = (self.source.object.id, blocks.len());
        let blocks: Vec<_> = blocks.iter().map(|block| block.claim.key.1).collect();
        let filler = is_owner.then(|| self.pool.instance());
        let Some(replica) = replica.connection_pool().filter(|_| count > 0) else {
            let filler = filler.map(Filler::here);
            return Some(self.pool.find_here(&self.cache, object, &blocks, filler.as_ref()));
        };
        let found = ask(replica, Lane::Demand, BlockCall::Find { object, blocks, filler }).await;
        found.ok().filter(|found: &Vec<_>| found.len() == count)
    }

    fn begin_fill(&self, blocks: &[usize]) -> Arc<Fill> {
        Fill::begin(&self.pool, self.source.object.id, blocks, self.lane)
    }

    async fn fill(self, span: Span, slot: Option<RequestSlot>) -> Result<Option<WantedBlock>> {
        // Blocks that have waited for another filler must not wait for all of prefetch too.
        let slot = match slot {
            Some(slot) => slot,
            None => self.source.link.slots.for_demand(self.source.load.id).await,
        };
        span.fetch_from_origin(&self.cache, slot).await.map(|()| None)
    }

    /// Reads a block that another node has shared with this one, from local memory or disk.
    async fn read_own(
        self,
        WantedBlock { claim, failures, .. }: WantedBlock,
    ) -> Result<Option<WantedBlock>> {
        let Self { pool, cache, source, lane } = &self;
        if let Some(block) = cache.memory.get(claim.key) {
            cache.memory.note_awaited(claim.key);
            claim.deliver(block);
        } else if (*lane == Lane::Demand || !cache.is_on_disk(claim.key))
            && let Err(claim) = cache.bring_from_disk(source, claim).await
        {
            return Ok(Some(WantedBlock { claim, buffer: None, failures: failures + 1 }));
        }
        pool.blocks.hits.add(1);
        Ok(None)
    }

    async fn read(
        self,
        replica: Arc<ConnectionPool>,
        WantedBlock { claim, mut buffer, failures }: WantedBlock,
        fill: Option<Arc<Fill>>,
    ) -> Result<Option<WantedBlock>> {
        let (key, this, replica) = (claim.key, &self, &replica);
        let read_on = |lane, buffer: Option<Buffer>| async move {
            let buffer = match buffer {
                Some(buffer) => buffer,
                None => this.cache.memory.allocate(this.source.object.block_len(key.1)).await,
            };
            this.cache.memory.back(&buffer).await;
            let asked = Instant::now().into_std();
            let block = read_block(replica, lane, key, buffer).await;
            block.inspect(|block| this.cache.usage.note_read(Tier::Pool, block.len(), asked))
        };
        let overdue = async {
            claim.until_awaited().await;
            if self.pool.settings.net.lanes.background_rate.is_none() {
                sleep(DEMAND_AFTER).await;
            }
        };
        let in_time = tokio::select! {
            block = read_on(self.lane, buffer.take()) => Some(block),
            () = overdue, if self.lane == Lane::Background => None,
        };
        let block = match in_time {
            Some(block) => block,
            None => read_on(Lane::Demand, None).await,
        };
        let Some(block) = block else {
            return Ok(Some(WantedBlock { claim, buffer: None, failures: failures + 1 }));
        };
        self.pool.blocks.hits.add(1);
        let is_ahead = self.lane == Lane::Background;
        self.cache.deliver(&self.source, claim, block.clone(), Tier::Pool, is_ahead);
        fill.into_iter().for_each(|fill| fill.share(&self.source, key.1, &block));
        Ok(None)
    }
}
