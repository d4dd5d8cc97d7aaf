//! Blocks on their way into memory. All who miss a block share one fetch.

use std::collections::HashMap;
use std::sync::Arc;

use tierio_io::shared_lock::{LockName, SharedLock};
use tierio_types::error::Error;
use tierio_types::object::{Block, BlockKey};
use tokio::sync::{Notify, watch};

#[derive(Clone)]
enum FetchOutcome {
    Arrived(Block),
    /// `link` is who tried. A mount with other credentials may still succeed.
    Failed {
        error: Error,
        link: u64,
    },
}

type ByBlock = HashMap<BlockKey, (watch::Receiver<Option<FetchOutcome>>, Arc<Notify>)>;

pub struct InFlightFetches(Arc<SharedLock<ByBlock>>);

pub enum BlockStatus {
    InMemory(Block),
    InFlight(Waiter),
    /// Nobody was bringing it, so now the caller must.
    Claimed(Claim),
}

impl Default for InFlightFetches {
    fn default() -> Self {
        Self(SharedLock::new(LockName::Fetches, ByBlock::new()).into())
    }
}

impl InFlightFetches {
    pub fn has(&self, key: BlockKey) -> bool {
        self.0.lock().contains_key(&key)
    }

    /// `in_memory` is asked under the lock, since a block enters memory before its fetch ends.
    pub fn join_or_claim(
        &self,
        key: BlockKey,
        in_memory: impl FnOnce() -> Option<Block>,
    ) -> BlockStatus {
        let mut table = self.0.lock();
        if let Some(block) = in_memory() {
            return BlockStatus::InMemory(block);
        }
        if let Some((outcomes, awaited)) = table.get(&key) {
            return BlockStatus::InFlight(Waiter(outcomes.clone(), awaited.clone()));
        }
        let (outcomes, waiter) = watch::channel(None);
        let awaited = Arc::new(Notify::new());
        table.insert(key, (waiter, awaited.clone()));
        BlockStatus::Claimed(Claim { key, outcomes, awaited, outcome: None, table: self.0.clone() })
    }
}

/// The duty to bring a block. If it is dropped, the waiters look again.
pub struct Claim {
    pub key: BlockKey,
    outcomes: watch::Sender<Option<FetchOutcome>>,
    awaited: Arc<Notify>,
    outcome: Option<FetchOutcome>,
    table: Arc<SharedLock<ByBlock>>,
}

impl Claim {
    pub fn waiter(&self) -> Waiter {
        Waiter(self.outcomes.subscribe(), self.awaited.clone())
    }

    /// Returns once a reader has begun to wait for the block.
    pub async fn until_awaited(&self) {
        self.awaited.notified().await;
        self.awaited.notify_one();
    }

    pub fn deliver(mut self, block: Block) {
        self.outcome = Some(FetchOutcome::Arrived(block));
    }

    pub fn fail(mut self, error: Error, link: u64) {
        self.outcome = Some(FetchOutcome::Failed { error, link });
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.table.lock().remove(&self.key);
        self.outcomes.send_replace(self.outcome.take());
    }
}

pub struct Waiter(watch::Receiver<Option<FetchOutcome>>, Arc<Notify>);

impl Waiter {
    /// `None` means that the caller, who reads through `link`, should look again.
    pub async fn wait(mut self, link: u64) -> Option<Result<Block, Error>> {
        self.1.notify_one();
        match self.0.wait_for(Option::is_some).await.ok()?.clone()? {
            FetchOutcome::Arrived(block) => Some(Ok(block)),
            FetchOutcome::Failed { error, link: tried } => (tried == link).then_some(Err(error)),
        }
    }
}
