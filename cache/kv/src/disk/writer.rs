//! Writing values to the disk behind their puts.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tierio_index::WrittenKeys;
use tierio_io::arena::MAX_SMALL_BYTES;
use tierio_policy::Slot;
use tierio_store::extents::{Commit, RecordAt, SEGMENT_BYTES};
use tokio::task::JoinSet;

use super::cleaner::CleanerWatch;
use super::commit::{PendingCommit, Placed};
use super::records::{OutgoingValue, Relabel, Setback};
use super::snapshots::Snapshots;
use super::{Cleaner, Disk, ReclaimFor, WriteClass};

const MAX_COMMIT_BYTES: usize = SEGMENT_BYTES;
/// How long the writer waits for more values to write together. Each commit pads its data and its
/// summary to pages, and a file that is renamed before its turn needs only one record.
const LINGER: Duration = Duration::from_millis(50);
const SMALL_COMMIT_BYTES: usize = 256 << 10;
/// Each commit is checksummed and written by a task of its own, so a device has work while the next
/// is laid out and the last one settled.
const COMMITS_PER_DEVICE: usize = 3;

/// Values and new records on their way to the disk.
struct WriteBatch {
    /// The lowest serial in the batch.
    from: u64,
    values: Vec<OutgoingValue>,
    relabels: Vec<Relabel>,
    /// How many devices were up before the batch, to tell afterwards whether one has left.
    devices_up: usize,
    commit: io::Result<PendingCommit>,
}

pub struct Writer {
    disk: Arc<Disk>,
    /// The backlog at which the writer stops lingering. It is more than one commit takes, so that
    /// the newest value is left for the next.
    batch_bytes: usize,
    was_failing: AtomicBool,
    snapshots: Snapshots,
}

impl Writer {
    /// `window_bytes` is how much one step of a put may bring.
    pub fn start(disk: Arc<Disk>, window_bytes: usize) -> Arc<Self> {
        let batch_bytes = (2 * MAX_COMMIT_BYTES).min(window_bytes);
        let (was_failing, snapshots) = Default::default();
        let writer = Arc::new(Self { disk, batch_bytes, was_failing, snapshots });
        tokio::spawn(writer.clone().keep_writing());
        writer
    }

    /// Wakes the writer after a put. No rename will follow, so a small backlog ends its wait.
    pub fn wake(&self) {
        self.wake_at(SMALL_COMMIT_BYTES);
    }

    pub fn wake_for_file(&self) {
        self.wake_at(self.batch_bytes);
    }

    fn wake_at(&self, enough_bytes: usize) {
        self.disk.queued.notify_one();
        if self.disk.index().backlog().bytes() >= enough_bytes {
            self.disk.hurry.notify_one();
        }
    }

    async fn keep_writing(self: Arc<Self>) {
        let disk = &self.disk;
        let mut commits = JoinSet::new();
        loop {
            let (has_values, relabels, bytes) = {
                let index = disk.index();
                (
                    index.oldest_queued().is_some(),
                    index.backlog().due_relabels().len(),
                    index.backlog().bytes(),
                )
            };
            while commits.try_join_next().is_some() {}
            if !has_values && relabels == 0 {
                disk.settled.notify_waiters();
                disk.queued.notified().await;
                continue;
            }
            // A key's records must count in the order of its names, so those go one commit at a
            // time.
            let at_once =
                if relabels > 0 { 0 } else { COMMITS_PER_DEVICE * disk.classes().all().len() };
            if commits.len() >= at_once.max(1) {
                commits.join_next().await;
                continue;
            }
            if bytes < self.batch_bytes && disk.flushes.receiver_count() == 0 {
                let _ = tokio::time::timeout(LINGER, disk.hurry.notified()).await;
            }
            let Some(batch) = self.begin_batch(commits.is_empty()).await else { continue };
            match batch.relabels.is_empty() {
                true => drop(commits.spawn(self.clone().finish_batch(batch))),
                false => self.clone().finish_batch(batch).await,
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn begin_batch(&self, with_relabels: bool) -> Option<WriteBatch> {
        let disk = &self.disk;
        let mut allocator = Cleaner::allocator_with_room(disk, ReclaimFor::Values).await;
        let devices_up = disk.classes().all().len();
        // A small disk would have to be emptied for a large commit.
        let limit_bytes = MAX_COMMIT_BYTES.min(disk.measure() / 16);
        let (from, (mut values, bytes), (slots, label_bytes)) = {
            let mut index = disk.index();
            let from = index.first_waiting()?;
            index.backlog_mut().begin_batch(from);
            let taken = OutgoingValue::take(&mut index, limit_bytes);
            (from, taken, if with_relabels { Relabel::due(&index) } else { Default::default() })
        };
        if values.iter().any(|one| one.value.heap().is_untrusted()) {
            // The log is not held up by the copying.
            drop(allocator);
            let of_tenants = values.iter_mut().filter(|one| one.value.heap().is_untrusted());
            tokio::task::block_in_place(|| {
                of_tenants.for_each(|one| one.snapshot = Some(self.snapshots.of(&one.value)));
            });
            allocator = Cleaner::allocator_with_room(disk, ReclaimFor::Values).await;
        }
        // Sorted so that small values share pages, and adjacent records share a namespace's name.
        values
            .sort_by_key(|one| (one.value.bytes() > MAX_SMALL_BYTES, one.label.namespace.clone()));
        let bytes = bytes + label_bytes;
        let group = loop {
            let cleaners = CleanerWatch::new(&allocator);
            let group = allocator.allot(bytes, WriteClass::Values, ReclaimFor::Values).await;
            if !cleaners.may_mend(&group) {
                break group;
            }
            allocator = cleaners.wait(allocator).await;
        };
        // Relabels are taken only now, since making room may move their values.
        let relabels = Relabel::take(&mut disk.index(), &slots);
        let fill = |commit: &mut Commit<'_>| {
            let mut placed: Vec<Placed> = values.iter().map(|value| value.add_to(commit)).collect();
            placed.extend(relabels.iter().map(|relabel| relabel.add_to(commit)));
            placed
        };
        let commit = group.map(|group| allocator.lay_out(&group, WriteClass::Values, fill));
        Some(WriteBatch { from, values, relabels, devices_up, commit })
    }

    async fn finish_batch(
        self: Arc<Self>,
        WriteBatch { from, values, relabels, devices_up, commit }: WriteBatch,
    ) {
        let disk = &self.disk;
        let written = match commit {
            Ok(underway) => Ok(underway.write(disk).await),
            Err(error) => Err(error),
        };
        let mut counting = Vec::new();
        let keys = {
            let mut index = disk.index();
            let placed = written.and_then(|written| written.settle(&mut index, disk));
            let setback = match &placed {
                Err(_) if disk.mirrors.is_none() && !disk.store.has_raw_devices() => {
                    Setback::NoDisk
                }
                Err(_) if disk.classes().all().len() < devices_up => Setback::DeviceLeft,
                _ => Setback::Refusal,
            };
            let place_of = |at: usize| placed.as_ref().ok()?[at].as_ref().ok();
            for (at, outgoing) in values.iter().enumerate() {
                counting.extend(outgoing.settle(&mut index, place_of(at), setback));
            }
            for (at, relabel) in (values.len()..).zip(&relabels) {
                counting.extend(relabel.settle(&mut index, place_of(at), setback));
            }
            counting.retain(|&(slot, _)| index.has_formers(slot));
            let whole = placed
                .and_then(|all| all.iter().all(Result::is_ok).then_some(()).ok_or_else(no_room));
            let is_failing = disk.store.health.is_failing();
            match (whole, self.was_failing.swap(is_failing, Ordering::Relaxed)) {
                (Ok(()), true) if !is_failing => index.queue_refused(),
                (Ok(()), _) => {}
                (Err(error), _) => {
                    tracing::debug!("some KV values stay in memory alone: {error}");
                    *disk.last_refusal.lock() = error.to_string();
                }
            }
            index.ahead_mut().end_commit()
        };
        disk.store.ledger.write_soon();
        drop(values);
        self.retire_formers(&counting).await;
        tokio::spawn(confirm(disk.clone(), keys));
        disk.index().backlog_mut().end_batch(from);
        disk.queued.notify_one();
        disk.settled.notify_waiters();
    }

    /// `counting` are keys with former records, each with the record that has just begun to count.
    async fn retire_formers(&self, counting: &[(Slot, RecordAt)]) {
        if counting.is_empty() {
            return;
        }
        // If the sync fails the old values must still not come back, and a flush reports it.
        let _ = self.disk.store.sync().await;
        let mut index = self.disk.index();
        for &(slot, record) in counting {
            let is_final = !index.backlog().is_relabel_due(slot);
            if is_final && index.placements()[slot].record() == Some(record) {
                index.placements_mut().release_formers(slot);
            }
        }
        drop(index);
        self.disk.store.ledger.write_soon();
    }
}

/// Takes the keys out of the stash once a successor would find their records, and no former ones
/// with names that are gone. The next commit does not wait for that.
async fn confirm(disk: Arc<Disk>, keys: WrittenKeys) {
    let store = &disk.store;
    let is_written = store.health.require_not_hung().is_ok() && store.ledger.write().await.is_ok();
    keys.confirm(disk.index(), !is_written);
}

pub fn no_room() -> io::Error {
    let cause = "the disk has no room for them; raise --disk, or unpin something";
    io::Error::new(io::ErrorKind::StorageFull, cause)
}
