//! Waiting for memory for a value, having the kernel back it with pages, and copying a value to or
//! from a tenant's.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tierio_index::{Lack, Need, Now};
use tierio_io::arena::{Draft, HUGE_PAGE_BYTES, Heap, Lease, MAX_BUFFER_BYTES, Run};
use tierio_types::clock::Instant;

use crate::Kv;

/// How long memory that other clients are using is waited for. They may have stalled.
const WAIT_FOR_CLIENTS: Duration = Duration::from_secs(5);
/// Waiters also poll this often, since not everything that frees memory wakes them.
const LOOK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// Smaller values gain nothing from huge pages, and a few of them should cost little memory.
const MIN_BACKED_BYTES: usize = 16 << 10;
/// A longer copy would hold up the other tasks of its thread.
const MAX_INLINE_COPY_BYTES: usize = 4 << 20;

/// A batch's wait for memory since it last got any.
#[derive(Default)]
pub struct RoomWait {
    for_clients_since: Option<Instant>,
}

/// Fills `room` with the value's bytes from `start` on.
pub fn copy(value: &Lease, start: usize, mut room: Draft) -> Draft {
    match room.bytes() <= MAX_INLINE_COPY_BYTES {
        true => room.copy_from(value, start),
        false => tokio::task::block_in_place(|| room.copy_from(value, start)),
    }
    room
}

impl Kv {
    /// Allocates in the node's own heap, waiting for room as a put does.
    pub async fn allocate(self: &Arc<Self>, len: usize) -> Option<Draft> {
        self.allocate_for("", len).await
    }

    /// As [`Self::allocate`], in the heap where the namespace's values belong.
    pub async fn allocate_for(self: &Arc<Self>, namespace: &str, len: usize) -> Option<Draft> {
        let mut room_wait = RoomWait::default();
        loop {
            let (allocated, heap) = {
                let mut index = self.index();
                let home = index.home_of(namespace);
                let heap =
                    Some(index.heap_at(home).clone()).filter(|it| len <= it.limit_bytes())?;
                match index.is_behind(home, len) {
                    true => (Err(Lack::Disk), heap),
                    false => (index.try_allocate(home, len, Need::plain(Now::read())), heap),
                }
            };
            match allocated {
                Ok(draft) => {
                    self.back(&heap, draft.runs().into_iter()).await;
                    return Some(draft);
                }
                Err(lack) if self.wait_for_room(&heap, lack, &mut room_wait).await => {}
                Err(_) => return None,
            }
        }
    }

    /// Gives a value that has arrived from another node in the heap where it belongs.
    pub async fn bring_home(self: &Arc<Self>, namespace: &str, value: Draft) -> Option<Draft> {
        if Arc::ptr_eq(value.heap(), self.index().heap_for(namespace)) {
            return Some(value);
        }
        let room = self.allocate_for(namespace, value.bytes()).await?;
        Some(copy(&value.into_lease(), 0, room))
    }

    /// Gives a part of a value in memory that no tenant can change, and where it lies in that.
    pub async fn out_of_reach(
        self: &Arc<Self>,
        value: Arc<Lease>,
        part: Range<usize>,
    ) -> Option<(Arc<Lease>, Range<usize>)> {
        if !value.heap().is_untrusted() {
            return Some((value, part));
        }
        let room = self.allocate(part.len()).await?;
        Some((copy(&value, part.start, room).into_lease().into(), 0..part.len()))
    }

    /// Copies a value that has been read into the room that it was given in its tenant's heap.
    pub async fn move_into(self: &Arc<Self>, value: Draft, room: Option<Draft>) -> Draft {
        let Some(room) = room else { return value };
        self.back(room.heap(), room.runs().into_iter()).await;
        copy(&value.into_lease(), 0, room)
    }

    /// The node's own heap.
    pub fn heap(&self) -> &Arc<Heap> {
        &self.memory.values
    }

    /// The node's own heap and those of its tenants.
    pub fn heaps(&self) -> Vec<Arc<Heap>> {
        let index = self.index();
        let of_tenants = index.table().namespaces.accounts.served().map(|(.., it)| &it.heap);
        of_tenants.chain([self.heap()]).cloned().collect()
    }

    /// What values can have of the arena.
    pub fn memory_bytes(&self) -> usize {
        self.memory.values.limit_bytes()
    }

    /// Returns whether another try is worth making.
    pub(crate) async fn wait_for_room(
        &self,
        heap: &Heap,
        lack: Lack,
        room_wait: &mut RoomWait,
    ) -> bool {
        match lack {
            Lack::Victims => return false,
            Lack::Disk => {
                room_wait.for_clients_since = None;
                self.disk().iter().for_each(|disk| disk.hurry.notify_one());
            }
            Lack::Arena | Lack::Loans => {
                let since = room_wait.for_clients_since.get_or_insert_with(Instant::now);
                if since.elapsed() > WAIT_FOR_CLIENTS {
                    return false;
                }
            }
        }
        if lack == Lack::Arena {
            let slab =
                tokio::time::timeout(WAIT_FOR_CLIENTS, self.memory.allocate(MAX_BUFFER_BYTES));
            return slab.await.map(|slab| self.heap().adopt(slab)).is_ok();
        }
        let _ = tokio::time::timeout(LOOK_AGAIN_AFTER, heap.returned().notified()).await;
        true
    }

    /// Has the kernel find memory for runs that are used for the first time. In one call and in
    /// huge pages that is several times faster than the faults of whoever fills them.
    pub async fn back(self: &Arc<Self>, heap: &Arc<Heap>, runs: impl Iterator<Item = Run>) {
        let arena = heap.arena();
        let is_new = |run: &Run| run.len >= MIN_BACKED_BYTES && !arena.is_backed(run.range());
        let new: Vec<Run> = runs.filter(is_new).collect();
        if new.is_empty() {
            return;
        }
        self.back_ahead(heap.clone());
        let arena = arena.clone();
        let back = move || new.iter().for_each(|run| arena.back(run.range()));
        let _ = tokio::task::spawn_blocking(back).await;
    }

    /// A cache that is filling will go on filling, so twice what it holds is made ready.
    fn back_ahead(self: &Arc<Self>, heap: Arc<Heap>) {
        if self.is_backing.swap(true, Ordering::Relaxed) {
            return;
        }
        let this = self.clone();
        tokio::task::spawn_blocking(move || {
            let held_bytes = this.index().value_bytes_in(&heap).max(heap.slab_bytes());
            let end = heap.limit_bytes().min(2 * held_bytes);
            // From the far end, so as not to work on the very pages that a client is waiting for.
            for start in (0..end).step_by(HUGE_PAGE_BYTES).rev() {
                heap.arena().back(start..start + 1);
            }
            this.is_backing.store(false, Ordering::Relaxed);
        });
    }
}
