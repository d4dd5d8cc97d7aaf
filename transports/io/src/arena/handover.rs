//! Passing the arena to another process, with its bytes where they are.
//!
//! The old process [freezes](Heap::freeze) it, after which nothing is allocated, so no room gets
//! new bytes. The new one maps the same memfd and [restores](Heap::restore) the owners of what is
//! to be kept. Its arena is frozen too until [`Heap::thaw`], so that it can still be given back.
//!
//! Others may go on using parts of the arena after the old process has gone: a client that is
//! copying, or the kernel with a read. Such a part is in a [`Quarantine`], and whatever is freed
//! there is not reused until that ends.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::Poll;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Buffer, Heap, MAX_BUFFER_BYTES, PAGE_BYTES, RangeSet, Run, Runs, Stored, footprint};

/// Room that someone outside this process may still read or write.
pub struct Quarantine {
    pub room: RangeSet,
    /// The quarantine ends once any of these is readable. Without one it never does.
    pub until: Vec<OwnedFd>,
    /// A client has the room, so it counts against what clients may hold.
    pub is_loan: bool,
}

impl Quarantine {
    fn loaned_bytes(&self) -> usize {
        if self.is_loan { self.room.bytes() } else { 0 }
    }
}

fn invalid(cause: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}

impl Heap {
    /// Ends all allocation, in the arena too. Returns what is in use, and the quarantines that have
    /// yet to end.
    pub fn freeze(&self) -> (RangeSet, Vec<Arc<Quarantine>>) {
        let (arena, quarantines) = (self.arena(), self.quarantines.lock());
        arena.is_frozen.store(true, Ordering::SeqCst);
        let space = self.space.lock();
        let arena_space = arena.space.lock();
        let free = space.free.unused().chain(arena_space.unused()).collect();
        let all = RangeSet::from_iter(Some(self.reserved_bytes..arena.capacity_bytes()));
        (all.without(&free), quarantines.clone())
    }

    /// Lets a restored arena be allocated from.
    pub fn thaw(&self) {
        self.arena().is_frozen.store(false, Ordering::SeqCst);
        self.arena().released.notify_waiters();
    }

    /// What the arena had lent for good when the heap was made. That is the NICs' bounce region,
    /// which lies at its front.
    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes
    }

    /// Makes owners for values, each given by its length and [room](Self::room_of), and for
    /// buffers. The heap must be unused, and is frozen afterwards. Needs a tokio runtime.
    pub fn restore(
        self: &Arc<Self>,
        values: &[(usize, &Runs)],
        buffers: &[Run],
        quarantines: Vec<Quarantine>,
    ) -> io::Result<(Vec<Stored>, Vec<Buffer>)> {
        let arena = self.arena();
        let is_aligned = |run: &Run, unit: usize| {
            run.offset.is_multiple_of(unit) && run.offset.max(run.len) <= arena.capacity_bytes()
        };
        let is_room = |&(len, room): &(usize, &Runs)| {
            let (bytes, unit) = (Self::room_for(len), Self::room_for(len).min(PAGE_BYTES));
            room.iter().all(|run| is_aligned(run, unit) && run.len > 0 && run.len % unit == 0)
                && room.iter().map(|run| run.len).sum::<usize>() == bytes
        };
        let is_buffer =
            |run: &Run| run.len <= MAX_BUFFER_BYTES && is_aligned(run, footprint(run.len));
        if !values.iter().all(is_room) || !buffers.iter().all(is_buffer) {
            return Err(invalid("some of its room has a shape that this program does not use"));
        }

        let rooms = RangeSet::from_iter(values.iter().flat_map(|one| one.1).map(|run| run.range()));
        let slabs = RangeSet::from_iter(rooms.iter().map(|room| {
            room.start - room.start % MAX_BUFFER_BYTES..room.end.next_multiple_of(MAX_BUFFER_BYTES)
        }));
        if slabs.bytes() > self.limit_bytes() {
            return Err(invalid("its values take more than KV may have of --memory"));
        }
        let footprints = || buffers.iter().map(|run| run.offset..run.offset + footprint(run.len));
        let value_bytes = values.iter().map(|one| Self::room_for(one.0)).sum();
        let taken_bytes = slabs.bytes() + footprints().map(|range| range.len()).sum::<usize>();
        let in_quarantine = Arc::new(room_of_all(&quarantines));
        let mut space = self.space.lock();
        {
            let mut arena_space = arena.space.lock();
            let free = RangeSet::from_iter(arena_space.unused());
            let left = free.without(&slabs.iter().chain(footprints()).collect());
            // This is what keeps any byte from having two owners.
            if rooms.bytes() != value_bytes || left.bytes() + taken_bytes != free.bytes() {
                return Err(invalid("some of its room is taken twice"));
            }
            arena.is_frozen.store(true, Ordering::SeqCst);
            arena.used_bytes.fetch_add(taken_bytes, Ordering::Relaxed);
            *arena_space = Default::default();
            arena_space.withhold(in_quarantine.clone());
            left.iter().for_each(|range| arena_space.give(range));
        }
        let buffer = |offset, len| Buffer { arena: arena.clone(), offset, len };
        space.free.withhold(in_quarantine);
        slabs.without(&rooms).iter().for_each(|range| space.free.give(range));
        for offset in slabs.iter().flat_map(|range| range.step_by(MAX_BUFFER_BYTES)) {
            space.slabs.insert(offset, buffer(offset, MAX_BUFFER_BYTES));
        }
        let stored = values.iter().map(|(_, room)| space.restore(room)).collect();
        drop(space);

        let mut all = self.quarantines.lock();
        all.extend(quarantines.into_iter().map(Arc::new));
        self.loaned_bytes
            .fetch_add(all.iter().map(|one| one.loaned_bytes()).sum(), Ordering::Relaxed);
        all.iter().for_each(|one| drop(tokio::spawn(see_out(Arc::downgrade(self), one.clone()))));
        Ok((stored, buffers.iter().map(|run| buffer(run.offset, run.len)).collect()))
    }

    fn end_quarantine(&self, ended: &Arc<Quarantine>) {
        let mut all = self.quarantines.lock();
        all.retain(|one| !Arc::ptr_eq(one, ended));
        self.loaned_bytes.fetch_sub(ended.loaned_bytes(), Ordering::Relaxed);
        let still = Arc::new(room_of_all(all.iter().map(Arc::as_ref)));
        self.arena().space.lock().withhold(still.clone());
        let mut space = self.space.lock();
        space.free.withhold(still);
        space.return_slabs();
        self.arena().released.notify_waiters();
        self.returned().notify_waiters();
    }
}

fn room_of_all<'a>(quarantines: impl IntoIterator<Item = &'a Quarantine>) -> RangeSet {
    quarantines.into_iter().flat_map(|one| one.room.iter()).collect()
}

/// Ends the quarantine when its time has come. Nothing is read, so that another process can still
/// be given the same descriptors.
async fn see_out(heap: Weak<Heap>, quarantine: Arc<Quarantine>) {
    // SAFETY: the quarantine keeps its descriptors open, and the same, for as long as it is held.
    let register = |one| unsafe { AsyncFd::register_with_interest(one, Interest::READABLE) }.ok();
    let watched = Vec::from_iter(quarantine.until.iter().map(AsFd::as_fd).filter_map(register));
    let is_over = std::future::poll_fn(|context| {
        let mut all = watched.iter().map(|one| one.poll_read_ready(context).map(|it| it.is_ok()));
        all.find(Poll::is_ready).unwrap_or(Poll::Pending)
    });
    if let (true, Some(heap)) = (is_over.await, heap.upgrade()) {
        heap.end_quarantine(&quarantine);
    }
}

#[cfg(test)]
mod tests {
    use super::super::Arena;
    use super::*;

    const MIB: usize = MAX_BUFFER_BYTES;

    /// Restores values and buffers, given by offset and length, behind a bounce region of 1 MiB.
    fn restore(values: &[(usize, usize)], buffers: &[(usize, usize)]) -> io::Result<usize> {
        let arena = Arena::new(8 * MIB).unwrap();
        let (_bounce, heap) = (arena.try_allocate(MIB), Heap::new(arena.clone(), 2 * MIB));
        let run = |&(offset, len): &(usize, usize)| Run { offset, len };
        let rooms = Vec::from_iter(values.iter().map(|value| Runs::from([run(value)])));
        let values = Vec::from_iter(rooms.iter().map(|room| (room[0].len, room)));
        let owners = heap.restore(&values, &Vec::from_iter(buffers.iter().map(run)), Vec::new());
        owners.map(|_| arena.used_bytes())
    }

    #[test]
    fn no_byte_is_restored_to_two_owners_or_outside_the_arena() {
        let (value, buffer) = ((MIB, 8192), (2 * MIB, 5000));
        assert_eq!(restore(&[value, (MIB + 8192, 16)], &[buffer]).unwrap(), 2 * MIB + 8192);
        let in_bounce_region = (4096, 4096);
        for other in [(MIB + 4096, 16), (2 * MIB + 8192, 16), in_bounce_region, (8 * MIB, 4096)] {
            assert!(restore(&[value, other], &[buffer]).is_err(), "a value at {other:?}");
        }
        for other in [(2 * MIB + 4096, 1), (MIB + 8192, 1), in_bounce_region, (3 * MIB + 16, 1)] {
            assert!(restore(&[value], &[buffer, other]).is_err(), "a buffer at {other:?}");
        }
        assert!(restore(&[(MIB, 3 * MIB)], &[]).is_err());
    }
}
