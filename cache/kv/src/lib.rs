//! One node's KV: values under keys, in memory and on the disk, within the node's budgets.
//!
//! A put copies a value into the arena and enters its key in the [index](tierio_index). From there
//! a writer takes it to the log on the disk, and after that memory may drop it. A get lends the
//! client the value in the arena, once it has been read back if need be. The larger of the two
//! tiers holds every key, and a [policy](tierio_policy) that learns from reuse says which key goes
//! when that is full.
//!
//! A value is whole or absent, and one that was replaced or deleted never comes back. The first
//! holds because every read from the disk is checked. The second holds because a change is answered
//! only once the old record has stopped counting there (see [`Kv::make_changes_last`]).
//!
//! A [tenant's](TenantKv) values lie in a heap of its own, which its programs map. The node only
//! copies to and from that, so all that it checks, writes or sends is out of their reach.
//!
//! Nothing here talks to another node. The crate `tierio-pool` wraps a [`Kv`] for that, and keeps
//! its versions in the index. Start with [`Putting`] and [`Getting`], then the module `disk`. The
//! index is in the crate `tierio-index`.

mod batches;
mod blocks;
mod changes;
mod closed_keys;
mod devices;
mod disk;
mod disk_tier;
mod get;
pub mod handover;
mod lending;
mod listing;
mod load;
mod memory;
mod put;
mod quotas;
mod recovery;
mod stats;
mod tenants;
#[cfg(test)]
mod tests;

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tierio_index::{IndexGuard, Now, SharedIndex};
use tierio_io::arena::Heap;
use tierio_local::wire::kv::Refusal;
use tierio_store::memory::Memory;
use tierio_types::usage::Usage;

pub use blocks::DeviceBlocks;
pub use changes::{ChangeMark, may_be_undone};
pub use closed_keys::ClosedKeys;
use devices::save_devices;
pub use devices::{DeviceSettings, Drain};
use disk::Disk;
pub use disk_tier::DiskTier;
pub use get::{Elsewhere, Getting};
pub use lending::{Located, wanted_range};
pub use listing::SLOTS_PER_LISTING;
pub use load::ReadRoom;
pub use put::{Putting, StoredKey};
pub use quotas::Quotas;
pub use recovery::RecoveredKv;
pub use stats::Events;
pub use tenants::TenantKv;

const WINDOW_BYTES: (usize, usize) = (1 << 20, 64 << 20);
/// Sweeps can be this far apart since they only free room: an expired key is a miss at once.
const SWEEPS_APART: Duration = Duration::from_millis(200);
/// The sweeper wakes at least this often, since the calendar may jump.
const SWEEPS_AT_MOST_APART: Duration = Duration::from_secs(600);

/// How much one step of a batch borrows, so that a client which stalls holds little. Steps get
/// smaller as more is lent, so that many clients can share a small heap.
fn window_bytes(heap: &Heap) -> usize {
    (heap.limit_bytes() / 8).min(heap.loanable_bytes() / 2).clamp(WINDOW_BYTES.0, WINDOW_BYTES.1)
}

pub struct Kv {
    pub closed_keys: ClosedKeys,
    pub usage: Arc<Usage>,
    pub events: Events,
    pub disk_tier: Arc<DiskTier>,
    pub quotas: Quotas,
    pub index: Arc<SharedIndex>,
    memory: Arc<Memory>,
    is_backing: AtomicBool,
    is_handed_over: AtomicBool,
}

impl Kv {
    /// No I/O may happen while the guard is held.
    pub fn index(&self) -> IndexGuard<'_> {
        self.index.lock()
    }

    /// The folder in the cache directory that has KV's files.
    pub fn folder(&self) -> &Path {
        self.disk_tier.folder()
    }

    pub fn has_disk(&self) -> bool {
        self.disk().is_some()
    }

    fn disk(&self) -> Option<&Arc<Disk>> {
        self.disk_tier.disk()
    }

    /// Brings `KeyIndex::capacity_bytes` up to date, since files share the disk's budget.
    pub fn measure_disk(&self) {
        self.disk().iter().for_each(|disk| _ = disk.measure());
    }

    /// Wakes the writer after values have been put.
    pub fn wake_writer(&self) {
        self.disk_tier.writer().iter().for_each(|writer| writer.wake());
    }

    /// Wakes the writer after a file is published. It may linger longer, since a rename is likely.
    pub fn wake_writer_for_file(&self) {
        self.disk_tier.writer().iter().for_each(|writer| writer.wake_for_file());
    }

    /// Wakes the writer after `KeyIndex::relabel` or `KeyIndex::rename`. The index may be
    /// locked.
    pub fn wake_writer_for_labels(&self) {
        self.disk().iter().for_each(|disk| disk.queued.notify_one());
    }

    /// The arena, for a client to map.
    pub fn memfd(&self) -> BorrowedFd<'_> {
        self.memory.values.arena().memfd()
    }

    /// Returns once the disk has all that was put, or says what it lacks.
    pub async fn flush(&self) -> Result<(), Refusal> {
        let outcome = self.flush_remaining().await;
        self.disk_tier.take_loss().map_or(outcome, Err)
    }

    /// As [`Self::flush`], for the values that the node still has. It uses up no report of a loss.
    pub async fn flush_remaining(&self) -> Result<(), Refusal> {
        let outcome = self.disk_tier.flush().await;
        self.stall_if_handed_over().await;
        outcome
    }

    /// As [`Self::flush`], but leaves it to the next flush to report what has gone wrong.
    pub async fn write_and_sync(&self) {
        if let Some(disk) = self.disk() {
            let _ = disk.write_and_sync().await;
        }
        self.stall_if_handed_over().await;
    }

    /// The next process knows of no change after the handover, so none may be confirmed. Whoever
    /// waits sees the node go, as in a crash.
    pub async fn stall_if_handed_over(&self) {
        if self.is_handed_over.load(Ordering::SeqCst) {
            std::future::pending().await
        }
    }

    async fn keep_expiring(self: Arc<Self>) {
        let changed = self.index().expiry_mut().changed.clone();
        loop {
            let now = Now::read();
            let due = self.index().expiry_mut().take_due(now.epoch_ms);
            for slots in due {
                self.index().expire_among(slots, now);
                tokio::task::yield_now().await;
            }
            tokio::time::sleep(SWEEPS_APART).await;
            let Some(next_ms) = self.index().expiry_mut().next_ms() else {
                changed.notified().await;
                continue;
            };
            let wait = Duration::from_millis(next_ms.saturating_sub(Now::read().epoch_ms));
            let _ = tokio::time::timeout(wait.min(SWEEPS_AT_MOST_APART), changed.notified()).await;
        }
    }

    /// Lets the disk take what it can before the node ends.
    pub async fn settle(&self) {
        let Some(disk) = self.disk() else { return };
        let has_changed =
            self.index().backlog().last_serial() > 0 || disk.store.ledger.bitmap().epoch > 1;
        if has_changed && let Err(Refusal::Disk(problem)) = disk.flush().await {
            tracing::warn!("{problem}");
        }
        save_devices(disk).await;
    }
}
