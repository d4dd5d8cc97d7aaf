//! The disk that files take while they are written and until their origin has them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use tierio_store::mirror::Mirrors;
use tierio_types::error::{Error, Result};
use tokio::sync::Notify;

/// A writer that has asked for nothing in this time keeps no other waiting.
const TURN_LAPSES: Duration = Duration::from_millis(500);
/// Waiters also poll this often, since not everything that frees room wakes them.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(100);
/// Uploads that stand still for this long, though they have been hurried, wait for something that
/// fails.
const STUCK_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// The file's writer has it open.
    Growing,
    /// The file is on its way to the origin, so writers may wait for its room.
    Leaving,
    /// Nothing is known that would free the file's room.
    Staying,
}

#[derive(Default)]
struct Totals {
    /// The bytes charged, indexed by [`Phase`].
    bytes: [u64; 3],
    /// The charge that may grow while room is scarce, and when it last asked to.
    turn: Option<(u64, Instant)>,
    /// The requests to origins that are under way for queued changes, and when the last ended.
    uploads: usize,
    last_upload: Option<Instant>,
}

pub struct StagingBudget {
    pub disk: Arc<Mirrors>,
    totals: Mutex<Totals>,
    changed: Notify,
    /// Fires when a writer begins to wait for uploads.
    pub is_wanted: Notify,
}

/// Says that an upload is moving, until it is dropped.
pub struct Moving(Arc<StagingBudget>);

impl Drop for Moving {
    fn drop(&mut self) {
        let mut totals = self.0.totals.lock();
        (totals.uploads, totals.last_upload) = (totals.uploads - 1, Some(Instant::now()));
    }
}

/// One file's part of the budget, until it is dropped.
pub struct Charge {
    budget: Arc<StagingBudget>,
    id: u64,
    held: Mutex<(u64, Phase)>,
}

impl StagingBudget {
    pub fn new(disk: Arc<Mirrors>) -> Arc<Self> {
        Arc::new(Self {
            disk,
            totals: Mutex::default(),
            changed: Notify::new(),
            is_wanted: Notify::new(),
        })
    }

    pub fn charge(self: &Arc<Self>) -> Charge {
        Charge { budget: self.clone(), id: fastrand::u64(..), held: (0, Phase::Growing).into() }
    }

    /// Charges for a file that an earlier node left, even beyond the budget.
    pub fn charge_found(self: &Arc<Self>, bytes: u64) -> Charge {
        let charge = self.charge();
        self.disk.stage_regardless(bytes);
        charge.set(|held| *held = (bytes, Phase::Staying));
        charge
    }

    /// Writers that shared the last of the room evenly could each be left short of finishing. So
    /// once open files have half of it, they grow one at a time.
    fn take_turn(&self, id: u64) -> bool {
        let is_scarce = |growing_bytes| growing_bytes > self.disk.staging_bytes().0 / 2;
        let mut totals = self.totals.lock();
        let is_taken =
            totals.turn.is_some_and(|(other, at)| other != id && at.elapsed() < TURN_LAPSES);
        if !is_taken {
            totals.turn = Some((id, Instant::now()));
        }
        !is_taken || !is_scarce(totals.bytes[Phase::Growing as usize])
    }

    pub fn note_moving(self: &Arc<Self>) -> Moving {
        self.totals.lock().uploads += 1;
        Moving(self.clone())
    }

    /// Whether uploads may yet free room for one who has waited since then.
    fn is_leaving(&self, since: Instant) -> bool {
        let totals = self.totals.lock();
        let still_since = totals.last_upload.map_or(since, |last| last.max(since));
        totals.bytes[Phase::Leaving as usize] > 0
            && (totals.uploads > 0 || still_since.elapsed() < STUCK_AFTER)
    }

    async fn wait(&self) {
        let _ = tokio::time::timeout(LOOK_AGAIN_AFTER, self.changed.notified()).await;
    }

    /// Frees room if the file system is full before the budget is. Returns whether to try again.
    pub async fn relieve(&self, since: Instant) -> bool {
        let is_leaving = self.is_leaving(since);
        if self.disk.evict_some().await {
            return true;
        }
        if is_leaving {
            self.wait().await;
        }
        is_leaving
    }
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.held.lock().0
    }

    /// Waits for as long as uploads may free the room. After that, `may_overdraw` goes beyond the
    /// budget.
    pub async fn raise_to(&self, total_bytes: u64, may_overdraw: bool) -> Result<()> {
        let (budget, bytes) = (&self.budget, total_bytes.saturating_sub(self.bytes()));
        let (since, mut has_waited) = (Instant::now(), false);
        while self.bytes() < total_bytes {
            let limit_bytes = budget.disk.staging_bytes().0;
            // Read first: an upload that ends after this has left its room for the tries below.
            let is_leaving = budget.is_leaving(since);
            if !budget.take_turn(self.id) {
                budget.wait().await;
            } else if budget.disk.try_stage(bytes) {
                self.set(|held| held.0 += bytes);
            } else if budget.disk.clear_for_staging(bytes).await {
                tokio::task::coop::consume_budget().await;
            } else if is_leaving && total_bytes <= limit_bytes {
                if !std::mem::replace(&mut has_waited, true) {
                    budget.is_wanted.notify_waiters();
                }
                budget.wait().await;
            } else if may_overdraw {
                budget.disk.stage_regardless(bytes);
                self.set(|held| held.0 += bytes);
            } else {
                let limit = bytesize::ByteSize(limit_bytes);
                let cause = format!(
                    "files that are open or owed fill the {limit} that they can have; raise --disk"
                );
                return Err(Error::refused(Errno::NOSPC, cause));
            }
        }
        Ok(())
    }

    pub fn lower_to(&self, total_bytes: u64) {
        self.set(|held| {
            self.budget.disk.unstage(held.0.saturating_sub(total_bytes));
            held.0 = held.0.min(total_bytes);
        });
    }

    pub fn enter(&self, phase: Phase) {
        self.set(|held| held.1 = phase);
    }

    fn set(&self, change: impl FnOnce(&mut (u64, Phase))) {
        let mut held = self.held.lock();
        let (old_bytes, old_phase) = *held;
        change(&mut held);
        let mut totals = self.budget.totals.lock();
        totals.bytes[old_phase as usize] -= old_bytes;
        totals.bytes[held.1 as usize] += held.0;
        if held.0 < old_bytes || held.1 != old_phase {
            totals.turn.take_if(|(id, _)| *id == self.id);
            self.budget.changed.notify_waiters();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.lower_to(0);
    }
}
