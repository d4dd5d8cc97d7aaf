//! The node as the replication protocol sees it: its index (`store`), its connections (`network`),
//! the file of its journal, and the clock.

mod journal_file;
mod network;
mod store;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tierio_io::stash::{StashCell, Stashed};
use tierio_kv::Kv;
use tierio_replication::{
    Handover, Host, Journal, Limits, MAX_CHANGE_BYTES, MAX_WRITER_BYTES, ReplicationSettings,
    Replicator,
};
use tierio_types::clock::Instant;

use super::ReplicatedKv;
use super::messages::ITEMS_BYTES;
use crate::Pool;
use journal_file::JournalFile;

/// A generation of the journal has one change for so many bytes of the node's memory, within these
/// bounds. A change takes about 60 bytes.
const MEMORY_BYTES_PER_CHANGE: usize = 16 << 10;
const CHANGES_PER_GENERATION: (usize, usize) = (1 << 17, 1 << 21);
/// So many changes fit the head of one message, and so do the heads of so many writers.
const CHANGES_PER_PAGE: usize = ITEMS_BYTES / MAX_CHANGE_BYTES;
const MAX_WRITERS: usize = ITEMS_BYTES / MAX_WRITER_BYTES;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What the next process needs, beside the node's values, for its flushes to cover earlier puts.
#[derive(Default, Serialize, Deserialize)]
pub struct PoolHandover {
    pub protocol: Handover,
    /// The node's count of losses when the pool was last told.
    told_losses: u64,
}

impl Stashed for PoolHandover {
    const KIND: [u8; 8] = *b"pool-kv ";
}

pub struct NodeHost {
    local: Arc<Kv>,
    /// The pool, if the node has members to use.
    pub pool: Option<Arc<Pool>>,
    owner: Weak<ReplicatedKv>,
    announcing: Mutex<()>,
    journal_file: JournalFile,
    handover: Arc<StashCell<PoolHandover>>,
    started: Instant,
    was_read: AtomicBool,
}

impl NodeHost {
    /// Has repair give way to reads for a while.
    pub fn note_read(&self) {
        // Readers on many cores would otherwise keep taking the cache line from one another.
        if !self.was_read.load(Ordering::Relaxed) {
            self.was_read.store(true, Ordering::Relaxed);
        }
    }
}

#[async_trait]
impl Host for NodeHost {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    fn has_been_read(&self) -> bool {
        self.was_read.swap(false, Ordering::Relaxed)
    }

    fn leave_to_successor(&self, change: impl FnOnce(&mut Handover)) {
        self.handover.change(|handover| change(&mut handover.protocol));
    }
}

/// Blocks while it reads the journal, and starts the protocol's background work.
pub fn start(
    kv: &Arc<ReplicatedKv>,
    directory: &Path,
    pool: Option<&Arc<Pool>>,
) -> io::Result<Arc<Replicator<NodeHost>>> {
    let (journal_file, saved) = JournalFile::open(directory)?;
    if saved.is_none() {
        store::drop_spares(&kv.local);
    }
    kv.local.index().versions_mut().start_writing();
    let (fewest, most) = CHANGES_PER_GENERATION;
    let generation = (kv.local.memory_bytes() / MEMORY_BYTES_PER_CHANGE).clamp(fewest, most);
    let limits = Limits { generation, page: CHANGES_PER_PAGE, writers: MAX_WRITERS };
    let settings = ReplicationSettings {
        instance: pool.map_or_else(|| fastrand::u64(..), |pool| pool.instance()),
        replicas: pool.map_or(1, |pool| pool.settings.replicas),
        // Without a pool, nobody waits for this node.
        timeout: pool.map_or(Duration::from_secs(3600), |pool| pool.timeout()),
        repair_after: pool.map_or(Duration::ZERO, |pool| pool.settings.repair_after),
    };
    let journal = Journal::recover(limits, settings.instance, saved.unwrap_or_default());
    let host = Arc::new(NodeHost {
        local: kv.local.clone(),
        pool: pool.filter(|pool| pool.has_members()).cloned(),
        owner: Arc::downgrade(kv),
        announcing: Mutex::default(),
        handover: kv.flushes.handover.clone(),
        journal_file,
        started: Instant::now(),
        was_read: AtomicBool::new(false),
    });
    let inherited = host.handover.read(|handover| handover.protocol.clone());
    let replicator = Arc::new(Replicator::new(host, &settings, journal, inherited));
    announce_losses(&replicator);
    for (namespace, write) in store::latest_owed(&kv.local) {
        replicator.note_interrupted(&namespace, &write.key, write.version);
    }
    let this = replicator.clone();
    tokio::spawn(async move { this.run().await });
    tokio::spawn(follow_devices(replicator.clone()));
    if let Some(pool) = replicator.host().pool.clone() {
        tokio::spawn(follow_members(replicator.clone(), pool));
        tokio::spawn(follow_majority(replicator.clone()));
    }
    Ok(replicator)
}

async fn follow_members(replicator: Arc<Replicator<NodeHost>>, pool: Arc<Pool>) {
    let mut membership = pool.members.subscribe();
    while membership.changed().await.is_ok() {
        // A task for each change, since a member that has frozen would hold up the next.
        let replicator = replicator.clone();
        tokio::spawn(async move { replicator.follow_members().await });
    }
}

async fn follow_majority(replicator: Arc<Replicator<NodeHost>>) {
    let mut had_majority = true;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        match (had_majority, replicator.check_majority()) {
            (true, Err(cause)) => {
                tracing::warn!("KV that is not immutable may miss, and cannot be changed: {cause}");
            }
            (false, Ok(())) => tracing::info!("this node reaches a majority of the members again"),
            _ => continue,
        }
        had_majority = !had_majority;
    }
}

/// No caller returns before the pool has been told of all losses so far.
pub fn announce_losses(replicator: &Replicator<NodeHost>) {
    let NodeHost { announcing, handover, local, .. } = &**replicator.host();
    let (_turn, count) = (announcing.lock(), local.disk_tier.losses());
    if count > handover.read(|handover| handover.told_losses) {
        replicator.note_loss();
        handover.change(|handover| handover.told_losses = count);
    }
}

async fn follow_devices(replicator: Arc<Replicator<NodeHost>>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        announce_losses(&replicator);
    }
}
