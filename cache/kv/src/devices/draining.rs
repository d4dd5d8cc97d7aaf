//! Taking a device out of service, with what fits elsewhere.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tierio_index::{Flag, KeyIndex};
use tierio_io::on_thread;
use tierio_local::wire::devices::Class;
use tierio_policy::Slot;
use tierio_store::extents::{DIRECTORY, Device, DeviceId, SegmentId};
use tierio_types::counter::Counter;
use tierio_types::version::Role;
use tokio::task::JoinHandle;

use crate::disk::{Disk, Move, ReclaimFor, WriteClass};

/// How many passes a drain makes. A value that changes during its move is retried in the next.
const ROUNDS: usize = 3;
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(10);

/// A drain that is under way. It runs to its end even if the command that began it has gone.
pub struct Drain {
    pub total_bytes: u64,
    pub moved_bytes: Arc<Counter>,
    /// Gives the bytes that did not fit.
    pub outcome: JoinHandle<io::Result<u64>>,
}

/// Whether someone counts on the value, or the pool has yet to get it.
fn must_be_kept(index: &KeyIndex, slot: Slot) -> bool {
    index[slot].is(Flag::Pinned)
        || (index[slot].is_block() && index.blocks().is_of_pinned_file(index.table().key(slot)))
        || matches!(index.versions().tag(slot).role, Role::Owed | Role::Private)
}

pub struct Drainer {
    disk: Arc<Disk>,
    device: Arc<Device>,
    moved_bytes: Arc<Counter>,
}

impl Drainer {
    pub fn start(disk: Arc<Disk>, device: Arc<Device>) -> io::Result<Drain> {
        if device.is_draining.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other("it is being drained already"));
        }
        let total_bytes = disk.index().placements().segments().live_bytes(&[device.number]) as u64;
        let moved_bytes = Arc::new(Counter::default());
        let drainer = Self { disk, device, moved_bytes: moved_bytes.clone() };
        let outcome = tokio::spawn(async move {
            let (outcome, Self { disk, device, .. }) = (drainer.drain().await, &drainer);
            device.is_draining.store(false, Ordering::Relaxed);
            disk.measure();
            disk.upkeep.notify_one();
            if outcome.is_err() {
                disk.retry_refused();
            }
            outcome
        });
        Ok(Drain { total_bytes, moved_bytes, outcome })
    }

    async fn drain(&self) -> io::Result<u64> {
        let Self { disk, device, .. } = self;
        let (_turn, number, was_up) = (device.turn.lock().await, device.number, device.is_up());
        // Values striped over an absent device are out of the index, and would be dropped unseen.
        if was_up && let Some(away) = disk.store.raw_devices().iter().find(|other| !other.is_up()) {
            return Err(io::Error::other(format!(
                "{} is away, and values may be striped over both; bring that back or drain it first",
                away.path().display()
            )));
        }
        disk.take_offline_unless_up(device).await;
        // Once the device's open segments are sealed, no later commit writes to it.
        disk.allocator().await.log().seal(&[number]);
        if was_up {
            // Values that are being replaced count there until their successors are safe.
            let _ = disk.write_and_sync().await;
            for purpose in [ReclaimFor::Values, ReclaimFor::Pack] {
                self.move_all(purpose).await?;
            }
        }
        let (mut allocator, dropped_bytes) = loop {
            let allocator = disk.allocator().await;
            if was_up {
                device.attachment()?;
            }
            if let Some(dropped_bytes) = self.drop_the_rest()? {
                break (allocator, dropped_bytes);
            }
            drop(allocator);
            tokio::time::sleep(LOOK_AGAIN_AFTER).await;
        };
        allocator.log().add(device.clone(), true, |_| false);
        drop(allocator);
        let (store, owned) = (disk.store.clone(), device.clone());
        on_thread(move || store.dismiss(&owned)).await?;
        disk.allocator().await.log().remove(device);
        Ok(dropped_bytes as u64)
    }

    /// With `ReclaimFor::Values` it moves what must be kept, and evicts for that. With `Pack` it
    /// moves the rest while there is room, newest first.
    async fn move_all(&self, purpose: ReclaimFor) -> io::Result<()> {
        let (disk, from, mut groups) = (&self.disk, &self.device, self.refuges());
        for _ in 0..ROUNDS {
            let segments = disk.index().placements().segments().newest_first(from.number);
            for segment in segments {
                while let Some(group) = groups.first() {
                    from.attachment()?;
                    match self.move_one(segment, group, purpose).await {
                        Ok(bytes) => {
                            self.moved_bytes.add(bytes);
                            break;
                        }
                        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                            groups.remove(0)
                        }
                        Err(error) => return Err(error),
                    };
                }
            }
        }
        Ok(())
    }

    async fn move_one(
        &self,
        segment: SegmentId,
        to: &[DeviceId],
        purpose: ReclaimFor,
    ) -> io::Result<usize> {
        let plan = {
            let index = self.disk.index();
            Move::out_of(&index, segment, |slot| {
                (purpose == ReclaimFor::Pack || must_be_kept(&index, slot))
                    && !(to == [DIRECTORY] && index[slot].is_block())
            })
        };
        plan.relocate(&self.disk, to, WriteClass::Migrants, purpose).await
    }

    /// The groups of other devices, in the order in which they are filled. The daily budget does
    /// not hold up a drain.
    fn refuges(&self) -> Vec<Vec<DeviceId>> {
        let classes = self.disk.classes();
        let mut groups = vec![classes.fast, classes.capacity, classes.resting];
        if self.device.class() == Class::Capacity {
            groups.swap(0, 1);
        }
        groups.extend(self.disk.mirrors.is_some().then(|| vec![DIRECTORY]));
        groups.retain(|group| !group.is_empty());
        groups
    }

    /// Gives the bytes dropped, or `None` while a commit or a move still holds a segment.
    fn drop_the_rest(&self) -> io::Result<Option<usize>> {
        let (device, mut index) = (self.device.number, self.disk.index());
        if index.placements().segments().is_any_held(device) {
            return Ok(None);
        }
        let segments = index.placements().segments().newest_first(device);
        let mut rest: Vec<_> = segments
            .iter()
            .flat_map(|&one| index.placements().members(one))
            .map(|one| one.0)
            .collect();
        rest.sort_unstable();
        rest.dedup();
        if rest.iter().any(|&slot| must_be_kept(&index, slot)) {
            return Err(io::Error::other(
                "there is no room elsewhere for what is pinned on it or still owed to the pool, so it \
                 stays in service; add a device, or unpin something",
            ));
        }
        let dropped_bytes = rest.iter().map(|&slot| index[slot].len()).sum();
        rest.into_iter().for_each(|slot| index.drop_from_disk(slot));
        for segment in segments {
            index.placements_mut().release_formers_in(segment);
            index.placements_mut().erase(segment);
        }
        index.placements_mut().end_absence(device);
        Ok(Some(dropped_bytes))
    }
}
