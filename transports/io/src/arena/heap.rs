//! Room for values of any size, in slabs borrowed from the arena.
//!
//! A value above [`MAX_SMALL_BYTES`] takes whole pages, wherever they are free, so scattered free
//! space is as good as any. The arena gets back whole slabs, and so is never fragmented by values.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::buddy::{Buddy, MIN_BLOCK_BYTES};
use super::{
    Arena, Buffer, Draft, Lease, MAX_BUFFER_BYTES, PAGE_BYTES, Quarantine, Run, Runs, slice_runs,
};
use crate::shared_lock::{LockName, SharedLock};
use crate::to_usize;

/// Values up to this size share pages.
pub const MAX_SMALL_BYTES: usize = PAGE_BYTES / 2;
const SLAB_BYTES: usize = MAX_BUFFER_BYTES;
/// This many low bits of a [`Stored`] hold the size. The rest can address 16 TiB.
const SIZE_BITS: u32 = 24;

/// A value that is kept: its first offset and the size of its room, in one word.
pub struct Stored(NonZeroU64);

impl Stored {
    fn new(offset: usize, room_bytes: usize) -> Self {
        let size = match room_bytes {
            ..=MAX_SMALL_BYTES => room_bytes,
            _ => MAX_SMALL_BYTES + room_bytes / PAGE_BYTES,
        };
        let word = ((offset / MIN_BLOCK_BYTES) << SIZE_BITS) | size;
        Self(NonZeroU64::new(word as u64).expect("room is never empty"))
    }

    pub(super) fn offset(&self) -> usize {
        to_usize(self.0.get() >> SIZE_BITS) * MIN_BLOCK_BYTES
    }

    fn room_bytes(&self) -> usize {
        match to_usize(self.0.get()) % (1 << SIZE_BITS) {
            small @ ..=MAX_SMALL_BYTES => small,
            large => (large - MAX_SMALL_BYTES) * PAGE_BYTES,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Shortage {
    /// The heap is at its limit, so values have to be evicted.
    AtLimit,
    /// The heap may grow, but the arena's other users have to give way. See [`Heap::adopt`].
    ArenaFull,
}

struct LeaseCount {
    leases: usize,
    is_kept: bool,
}

#[derive(Default)]
pub(super) struct HeapSpace {
    pub free: Buddy,
    pub slabs: HashMap<usize, Buffer>,
    /// This map and the next are keyed by a value's first offset. Only values of several runs are
    /// here.
    scattered: HashMap<usize, Runs>,
    leased: HashMap<usize, LeaseCount>,
    used_bytes: usize,
    lent_bytes: usize,
}

fn total_bytes(room: &[Run]) -> usize {
    room.iter().map(|run| run.len).sum()
}

fn add_run(room: &mut Runs, run: Run) {
    match room.last_mut() {
        Some(last) if last.range().end == run.offset => last.len += run.len,
        _ => room.push(run),
    }
}

impl HeapSpace {
    fn add_slab(&mut self, slab: Buffer) {
        self.free.give(slab.offset..slab.offset + SLAB_BYTES);
        self.slabs.insert(slab.offset, slab);
    }

    /// Takes room for a value. The caller must have checked that enough is free.
    fn take(&mut self, mut missing_bytes: usize) -> Runs {
        self.used_bytes += missing_bytes;
        let mut room = Runs::new();
        while missing_bytes > 0 {
            let block_bytes = missing_bytes.next_power_of_two().min(self.free.largest_free_bytes());
            let offset = self.free.take(block_bytes).expect("a block of this size is free");
            let len = block_bytes.min(missing_bytes);
            self.free.give(offset + len..offset + block_bytes);
            missing_bytes -= len;
            add_run(&mut room, Run { offset, len });
        }
        self.note_runs(&room);
        room
    }

    /// Keeps a value whose room is within the slabs, and not free.
    pub fn restore(&mut self, room: &Runs) -> Stored {
        self.used_bytes += total_bytes(room);
        self.note_runs(room);
        Stored::new(room[0].offset, total_bytes(room))
    }

    fn note_runs(&mut self, room: &Runs) {
        match room.len() {
            1 => self.scattered.remove(&room[0].offset),
            _ => self.scattered.insert(room[0].offset, room.clone()),
        };
    }

    fn room_of(&self, stored: &Stored) -> Runs {
        let (offset, len) = (stored.offset(), stored.room_bytes());
        self.scattered.get(&offset).cloned().unwrap_or_else(|| [Run { offset, len }].into())
    }

    fn give_back(&mut self, room: &[Run]) {
        if room.len() > 1 {
            self.scattered.remove(&room[0].offset);
        }
        self.used_bytes -= total_bytes(room);
        room.iter().for_each(|run| self.free.give(run.range()));
        self.return_slabs();
    }

    pub fn return_slabs(&mut self) {
        while let Some(offset) = self.free.take(SLAB_BYTES) {
            self.slabs.remove(&offset);
        }
    }
}

pub struct Heap {
    arena: Arc<Arena>,
    max_slabs: usize,
    pub(super) reserved_bytes: usize,
    /// This is locked before `space`.
    pub(super) quarantines: Mutex<Vec<Arc<Quarantine>>>,
    pub(super) space: SharedLock<HeapSpace>,
    pub(super) loaned_bytes: AtomicUsize,
    is_untrusted: bool,
    returned: Notify,
    /// Those who wait for room can take their turns here.
    pub line: tokio::sync::Mutex<()>,
}

impl Heap {
    pub fn new(arena: Arc<Arena>, limit_bytes: usize) -> Arc<Self> {
        Self::with_trust(arena, limit_bytes, false)
    }

    /// A heap of a whole arena that is mapped by programs which may change any byte at any time.
    /// Nothing may be done with its bytes but to copy them: no checksum, and no I/O.
    pub fn untrusted(arena: Arc<Arena>) -> Arc<Self> {
        let limit_bytes = arena.capacity_bytes();
        Self::with_trust(arena, limit_bytes, true)
    }

    fn with_trust(arena: Arc<Arena>, limit_bytes: usize, is_untrusted: bool) -> Arc<Self> {
        Arc::new(Self {
            max_slabs: limit_bytes / SLAB_BYTES,
            reserved_bytes: arena.used_bytes(),
            quarantines: Mutex::default(),
            space: SharedLock::new(LockName::Heap, HeapSpace::default()),
            loaned_bytes: AtomicUsize::new(0),
            is_untrusted,
            returned: Notify::new(),
            line: Default::default(),
            arena,
        })
    }

    /// What a value of `len` takes from the heap.
    pub fn room_for(len: usize) -> usize {
        match len {
            ..=MAX_SMALL_BYTES => len.max(MIN_BLOCK_BYTES).next_power_of_two(),
            _ => len.next_multiple_of(PAGE_BYTES),
        }
    }

    pub fn try_allocate(self: &Arc<Self>, len: usize) -> Result<Draft, Shortage> {
        let room_bytes = Self::room_for(len);
        let mut space = self.space.lock();
        if self.arena.is_frozen() {
            return Err(Shortage::ArenaFull);
        }
        let free_bytes = space.free.free_bytes(room_bytes.min(PAGE_BYTES));
        let missing_slabs = room_bytes.saturating_sub(free_bytes).div_ceil(SLAB_BYTES);
        if space.slabs.len() + missing_slabs > self.max_slabs {
            return Err(Shortage::AtLimit);
        }
        for _ in 0..missing_slabs {
            space.add_slab(self.arena.try_allocate(SLAB_BYTES).ok_or(Shortage::ArenaFull)?);
        }
        let room = space.take(room_bytes);
        space.leased.insert(room[0].offset, LeaseCount { leases: 1, is_kept: false });
        space.lent_bytes += room_bytes;
        Ok(Draft(Lease { heap: self.clone(), room, len }))
    }

    /// Takes a buffer of the largest size as a slab, unless the heap is at its limit.
    pub fn adopt(&self, slab: Buffer) {
        assert!(slab.len == SLAB_BYTES && slab.is_in(&self.arena));
        let mut space = self.space.lock();
        if space.slabs.len() < self.max_slabs {
            space.add_slab(slab);
        }
    }

    /// Leases a stored value for reading. `len` is that of the draft that `stored` came from.
    pub fn lend(self: &Arc<Self>, stored: &Stored, len: usize) -> Lease {
        let space = &mut *self.space.lock();
        let count = space.leased.entry(stored.offset()).or_insert_with(|| {
            space.lent_bytes += stored.room_bytes();
            LeaseCount { leases: 0, is_kept: true }
        });
        count.leases += 1;
        Lease { heap: self.clone(), room: space.room_of(stored), len }
    }

    /// Where a stored value lies, with the padding after its last byte.
    pub fn room_of(&self, stored: &Stored) -> Runs {
        self.space.lock().room_of(stored)
    }

    /// The room is reused once the value's last lease has ended.
    pub fn free(&self, stored: Stored) {
        let mut space = self.space.lock();
        if let Some(count) = space.leased.get_mut(&stored.offset()) {
            count.is_kept = false;
        } else {
            let room = space.room_of(&stored);
            space.give_back(&room);
        }
    }

    pub(super) fn keep(&self, room: &[Run]) -> Stored {
        self.space.lock().leased.get_mut(&room[0].offset).expect("a draft is lent").is_kept = true;
        Stored::new(room[0].offset, total_bytes(room))
    }

    /// Makes one draft's room of two. Both are whole pages.
    pub(super) fn join(&self, room: &mut Runs, more: Runs) {
        let mut space = self.space.lock();
        space.leased.remove(&more[0].offset);
        space.scattered.remove(&more[0].offset);
        more.into_iter().for_each(|run| add_run(room, run));
        space.note_runs(room);
    }

    /// Frees what a draft's room has beyond that for `len`, which is not small.
    pub(super) fn trim(&self, room: &mut Runs, len: usize) {
        let kept_bytes = Self::room_for(len);
        let cut: Runs = slice_runs(room, kept_bytes..usize::MAX).collect();
        if !cut.is_empty() {
            *room = slice_runs(room, 0..kept_bytes).collect();
            let mut space = self.space.lock();
            space.note_runs(room);
            space.lent_bytes -= total_bytes(&cut);
            space.give_back(&cut);
        }
    }

    pub(super) fn end_lease(&self, room: &[Run]) {
        let mut space = self.space.lock();
        let count = space.leased.get_mut(&room[0].offset).expect("a lease is lent");
        count.leases -= 1;
        if count.leases == 0 {
            if !count.is_kept {
                space.give_back(room);
            }
            space.leased.remove(&room[0].offset);
            space.lent_bytes -= total_bytes(room);
            drop(space);
            self.returned.notify_waiters();
        }
    }

    pub fn arena(&self) -> &Arc<Arena> {
        &self.arena
    }

    pub fn is_untrusted(&self) -> bool {
        self.is_untrusted
    }

    pub fn limit_bytes(&self) -> usize {
        self.max_slabs * SLAB_BYTES
    }

    pub fn slab_bytes(&self) -> usize {
        self.space.lock().slabs.len() * SLAB_BYTES
    }

    pub fn used_bytes(&self) -> usize {
        self.space.lock().used_bytes
    }

    /// The room of drafts, of values under lease and in quarantine, which freeing cannot win back.
    pub fn lent_bytes(&self) -> usize {
        let space = self.space.lock();
        space.lent_bytes + space.free.withheld_bytes()
    }

    /// This wakes all its waiters whenever a value's last lease ends.
    pub fn returned(&self) -> &Notify {
        &self.returned
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn holds(lease: &Lease, byte: u8) -> bool {
        lease.chunks(0..lease.bytes()).all(|chunk| chunk.iter().all(|&other| other == byte))
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 48, ..Config::default() })]

        #[test]
        fn values_keep_their_bytes_while_kept_or_lent_and_all_room_comes_back(
            steps in prop::collection::vec((0..6u8, 0..=21u32, any::<usize>(), any::<u8>()), 0..200),
        ) {
            let arena = Arena::new(6 * SLAB_BYTES).unwrap();
            let heap = Heap::new(arena.clone(), 4 * SLAB_BYTES);
            let (mut kept, mut leases) = (Vec::new(), Vec::new());
            for (action, bits, pick, byte) in steps {
                let len = pick % (1 << bits);
                match action {
                    0 if !kept.is_empty() => {
                        let (stored, len, byte) = kept.swap_remove(pick % kept.len());
                        leases.push((heap.lend(&stored, len), byte));
                        heap.free(stored);
                    }
                    1 | 2 if !leases.is_empty() => {
                        let (lease, byte) = leases.swap_remove(pick % leases.len());
                        prop_assert!(holds(&lease, byte));
                    }
                    _ => if let Ok(mut draft) = heap.try_allocate(len) {
                        draft.write_at(0, &vec![byte; len]);
                        draft.clear_padding();
                        kept.push((draft.keep().0, len, byte));
                    },
                }
                prop_assert!(arena.used_bytes() <= heap.limit_bytes());
            }
            prop_assert!(leases.drain(..).all(|(lease, byte)| holds(&lease, byte)));
            for (stored, len, byte) in kept {
                prop_assert!(holds(&heap.lend(&stored, len), byte));
                heap.free(stored);
            }
            prop_assert_eq!((heap.used_bytes(), heap.lent_bytes(), arena.used_bytes()), (0, 0, 0));
        }
    }

    #[test]
    fn a_draft_keeps_its_bytes_as_it_grows_and_shrinks() {
        let arena = Arena::new(2 * SLAB_BYTES).unwrap();
        let heap = Heap::new(arena.clone(), 2 * SLAB_BYTES);
        let mut draft = heap.try_allocate(PAGE_BYTES).unwrap();
        let between = heap.try_allocate(PAGE_BYTES).unwrap();
        draft.append(heap.try_allocate(SLAB_BYTES).unwrap());
        draft.write_at(0, &vec![7; PAGE_BYTES + SLAB_BYTES]);
        draft.truncate(5000);
        assert_eq!(heap.used_bytes(), 3 * PAGE_BYTES);
        let (stored, _) = draft.keep();
        assert!(holds(&heap.lend(&stored, 5000), 7));
        heap.free(stored);
        drop(between);
        assert_eq!((heap.used_bytes(), heap.lent_bytes(), arena.used_bytes()), (0, 0, 0));
    }

    #[test]
    fn scattered_pages_serve_a_large_value() {
        let heap = Heap::new(Arena::new(SLAB_BYTES).unwrap(), SLAB_BYTES);
        let mut pages: Vec<_> = (0..256).map(|_| heap.try_allocate(PAGE_BYTES).ok()).collect();
        assert_eq!(heap.try_allocate(1).err(), Some(Shortage::AtLimit));
        pages.iter_mut().step_by(2).for_each(|page| *page = None);
        assert_eq!(heap.try_allocate(SLAB_BYTES / 2).unwrap().runs().len(), 128);
    }
}
