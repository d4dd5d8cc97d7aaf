//! What the tiers have done for readers, and which files are busy. Nothing here steers the cache.

mod arrivals;
mod pace;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::object::{BlockKey, Object, ObjectId};
use crate::timer::Timer;
use lru::LruCache;
use parking_lot::Mutex;
use tierio_io::shared_lock::{LockName, SharedLock};
use tierio_io::to_usize;
use tierio_local::report::{BusyFile, FileStats, TierStats, Tiers};

use arrivals::Arrivals;
use pace::Pace;

const FILES_WATCHED: NonZeroUsize = NonZeroUsize::new(1024).unwrap();
const FILES_REPORTED: usize = 32;
/// Opens by passthrough within this time are one read, as those of a job's ranks are.
const SAME_READ_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Memory,
    Disk,
    Pool,
    Origin,
}

/// The bytes served to readers, indexed by [`Tier`].
pub type Served = [u64; 4];

struct WatchedFile {
    object: Arc<Object>,
    served: Pace,
    fetched: Pace,
    handed_over_at: Option<Instant>,
    /// The bytes credited at the passthrough open, so that later reads do not count them twice.
    counted_bytes: usize,
}

impl WatchedFile {
    fn was_just_handed_over(&self) -> bool {
        self.handed_over_at.is_some_and(|at| at.elapsed() < SAME_READ_WITHIN)
    }
}

struct FileUsage {
    arrivals: Arrivals,
    watched: LruCache<ObjectId, WatchedFile>,
    served_bytes: Served,
    passthrough_bytes: u64,
}

impl FileUsage {
    fn watch(&mut self, object: &Arc<Object>) -> &mut WatchedFile {
        self.watched.get_or_insert_mut(object.id, || {
            let (served, fetched, handed_over_at, counted_bytes) = Default::default();
            WatchedFile { object: object.clone(), served, fetched, handed_over_at, counted_bytes }
        })
    }

    /// Of `len` bytes, those that were not `brought` go to the credit of the tier that has them.
    fn credit(
        &mut self,
        len: usize,
        at: Tier,
        brought: impl IntoIterator<Item = (Tier, usize)>,
    ) -> Served {
        let (mut rest, mut served) = (len, Served::default());
        for (tier, bytes) in brought {
            served[tier as usize] += bytes.min(rest) as u64;
            rest = rest.saturating_sub(bytes);
        }
        served[at as usize] += rest as u64;
        self.served_bytes.iter_mut().zip(served).for_each(|(all, more)| *all += more);
        served
    }
}

pub struct Usage {
    began: Instant,
    /// The read rates and the timers are both indexed by [`Tier`].
    reads: [Mutex<Pace>; 4],
    timers: [Timer; 4],
    files: SharedLock<FileUsage>,
}

impl Default for Usage {
    fn default() -> Self {
        let (arrivals, served_bytes, passthrough_bytes, reads, timers) = Default::default();
        let watched = LruCache::new(FILES_WATCHED);
        let files = FileUsage { arrivals, watched, served_bytes, passthrough_bytes };
        let files = SharedLock::new(LockName::Usage, files);
        Self { began: Instant::now(), reads, timers, files }
    }
}

impl Usage {
    /// Bytes have come out of a tier, for a reader or ahead of one.
    pub fn note_bytes(&self, tier: Tier, bytes: usize) {
        self.reads[tier as usize].lock().add(bytes, self.began.elapsed());
    }

    /// Records the latency of a request that the tier was sent at `asked` and has just answered.
    pub fn note_answer(&self, tier: Tier, asked: Instant) {
        self.timers[tier as usize].note(asked.elapsed());
    }

    pub fn note_read(&self, tier: Tier, bytes: usize, asked: Instant) {
        self.note_bytes(tier, bytes);
        self.note_answer(tier, asked);
    }

    /// Records that a block has been brought into memory. Reads from the disk cost little, so they
    /// never count as prefetch (`is_ahead`).
    pub fn note_arrival(&self, object: &Arc<Object>, index: usize, from: Tier, is_ahead: bool) {
        let len = object.block_len(index);
        self.files.lock().arrivals.add((object.id, index), len, from, is_ahead);
    }

    pub fn note_fetched(&self, object: &Arc<Object>, len: usize) {
        self.files.lock().watch(object).fetched.add(len, self.began.elapsed());
    }

    /// A reader has been given `len` bytes of a block, straight from the tier `at`.
    pub fn note_served(&self, object: &Arc<Object>, index: usize, len: usize, at: Tier) -> Served {
        self.note_bytes(at, len);
        let mut files = self.files.lock();
        let watched = files.watch(object);
        let counted =
            if watched.was_just_handed_over() { len.min(watched.counted_bytes) } else { 0 };
        watched.counted_bytes -= counted;
        watched.served.add(len - counted, self.began.elapsed());
        let brought = files.arrivals.take((object.id, index), len);
        files.credit(len - counted, at, brought)
    }

    /// The tier that has brought a block which readers have yet to take.
    pub fn tier_of(&self, key: BlockKey) -> Option<Tier> {
        self.files.lock().arrivals.tier_of(key)
    }

    /// Records a passthrough open. The node sees no reads, so the whole file counts as read.
    pub fn note_passthrough(&self, object: &Arc<Object>) -> Served {
        let (len, mut files) = (to_usize(object.size), self.files.lock());
        let watched = files.watch(object);
        if watched.was_just_handed_over() {
            return Served::default();
        }
        (watched.handed_over_at, watched.counted_bytes) = (Some(Instant::now()), len);
        watched.served.add(len, self.began.elapsed());
        files.passthrough_bytes += object.size;
        let brought = files.arrivals.take_all(object.id);
        files.credit(len, Tier::Disk, brought)
    }

    /// Finds the prefetch that has been evicted unread. The disk evicts only whole objects.
    pub fn write_off(
        &self,
        is_on_disk: impl Fn(ObjectId) -> bool,
        is_in_memory: impl Fn(BlockKey) -> bool,
    ) {
        let objects = self.files.lock().arrivals.objects();
        for id in objects.into_iter().filter(|&id| !is_on_disk(id)) {
            let mut files = self.files.lock();
            // The disk is asked again, since a block may have moved there meanwhile.
            files.arrivals.keep_only(id, |index| is_in_memory((id, index)) || is_on_disk(id));
        }
    }

    pub fn tier_stats(&self) -> Tiers {
        let served_bytes = self.files.lock().served_bytes;
        let [memory, disk, pool, origin] = std::array::from_fn(|tier| {
            let (latency, mut reads) = (self.timers[tier].latency(), self.reads[tier].lock());
            TierStats {
                served_file_bytes: served_bytes[tier],
                read_bytes: reads.total_bytes,
                read_bytes_per_second: reads.bytes_per_second(self.began.elapsed()),
                latency,
            }
        });
        Tiers { memory, disk, pool, origin }
    }

    pub fn file_stats(&self) -> FileStats {
        let (now, mut files) = (self.began.elapsed(), self.files.lock());
        let mut paces = Vec::from_iter(files.watched.iter_mut().map(|(_, file)| {
            (file.served.bytes_per_second(now).max(file.fetched.bytes_per_second(now)), &*file)
        }));
        paces.sort_by_key(|(pace, file)| std::cmp::Reverse((*pace, file.served.total_bytes)));
        let busiest = paces.iter().take(FILES_REPORTED).map(|&(bytes_per_second, file)| BusyFile {
            name: file.object.name.clone(),
            served_bytes: file.served.total_bytes,
            fetched_bytes: file.fetched.total_bytes,
            bytes_per_second,
        });
        FileStats {
            busiest: busiest.collect(),
            spared_bytes: files.served_bytes[..Tier::Origin as usize].iter().sum(),
            passthrough_bytes: files.passthrough_bytes,
            prefetch_fetched_bytes: files.arrivals.prefetched_bytes,
            prefetch_used_bytes: files.arrivals.used_bytes,
            prefetch_wasted_bytes: files.arrivals.wasted_bytes,
        }
    }
}
