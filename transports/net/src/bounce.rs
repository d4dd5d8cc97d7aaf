//! The bounce region, which is the only part of the arena that NICs write to.
//!
//! A one-sided write can arrive after its call has been given up. If it went straight to a cache
//! buffer, it could overwrite whatever used that memory next. So each call borrows a *slot* of this
//! region, and its payload is copied out and checked. A slot whose call failed is reused only once
//! its channel has been closed.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tierio_io::arena::{Arena, Buffer, PAGE_BYTES};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Lane, MAX_PAYLOAD_BYTES, Payload};

/// The fewest and the most slots. Within those, the region is a thirty-second of the arena. A call
/// holds its slot for up to a few milliseconds, in which eight NICs of 400 Gb/s fill the most.
const SLOTS: (usize, usize) = (2, 1024);

pub struct BouncePool {
    pub range: Range<usize>,
    free: Mutex<Vec<Buffer>>,
    slots: Arc<Semaphore>,
    /// The background lane may hold only half of the slots, so that it never starves demand.
    background: Arc<Semaphore>,
    /// The page that a new channel's test transfer moves. Its contents mean nothing.
    probe: Arc<Buffer>,
    /// Each channel that holds slots and cannot be closed has a clone of this, which counts them.
    stuck: Arc<()>,
}

/// A bounce buffer for one payload. It must not be dropped while a channel could still write to it.
pub struct BounceSlot {
    pool: Arc<BouncePool>,
    buffer: Option<Buffer>,
    _permits: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl BouncePool {
    /// The arena must be unused so far, since only then is the region in one piece.
    pub fn reserve(arena: &Arc<Arena>) -> Arc<Self> {
        let count = (arena.capacity_bytes() / 32 / MAX_PAYLOAD_BYTES).clamp(SLOTS.0, SLOTS.1);
        let take = |len| arena.try_allocate(len).expect("the arena is unused");
        let free: Vec<_> = (0..count).map(|_| take(MAX_PAYLOAD_BYTES)).collect();
        let probe = take(PAGE_BYTES);
        assert!(free[0].offset() == 0 && probe.offset() == count * MAX_PAYLOAD_BYTES);
        Arc::new(Self {
            range: 0..probe.offset() + PAGE_BYTES,
            free: Mutex::new(free),
            slots: Arc::new(Semaphore::new(count)),
            background: Arc::new(Semaphore::new(count / 2)),
            probe: Arc::new(probe),
            stuck: Arc::default(),
        })
    }

    pub async fn take(self: &Arc<Self>, lane: Lane) -> BounceSlot {
        let acquire = async |semaphore: &Arc<Semaphore>| {
            semaphore.clone().acquire_owned().await.expect("it is never closed")
        };
        let share = match lane {
            Lane::Background => Some(acquire(&self.background).await),
            Lane::Demand => None,
        };
        let permit = acquire(&self.slots).await;
        BounceSlot { pool: self.clone(), buffer: self.free.lock().pop(), _permits: (permit, share) }
    }

    /// Records that a channel holds slots and cannot be closed, until the result is dropped.
    pub fn note_stuck(&self) -> Arc<()> {
        self.stuck.clone()
    }

    /// Whether some channel holds slots and cannot be closed, so that a wait for one may never end.
    pub fn has_stuck_slots(&self) -> bool {
        Arc::strong_count(&self.stuck) > 1
    }

    pub fn probe(&self) -> Payload {
        Payload::of_buffer(self.probe.clone())
    }

    pub fn probe_offset(&self) -> usize {
        self.probe.offset()
    }
}

impl BounceSlot {
    pub fn buffer(&self) -> &Buffer {
        self.buffer.as_ref().expect("each permit has a buffer")
    }
}

impl Drop for BounceSlot {
    fn drop(&mut self) {
        self.pool.free.lock().extend(self.buffer.take());
    }
}
