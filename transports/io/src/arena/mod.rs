//! The node's memory: one memfd of fixed size, lent out as page-aligned buffers.
//!
//! All cached bytes live in this one mapping. Clients map it too ([`SharedArena`]) and NICs
//! register it once, so a value is passed by its offset instead of being copied. The fixed size is
//! also what bounds the node's memory.
//!
//! There are two ways to allocate. A [`Buffer`] is a contiguous range of up to 1 MiB, for file
//! blocks and I/O. The [`Heap`] holds KV values of any size in slabs that it borrows from the
//! arena: a [`Draft`] writes a value, and a [`Lease`] reads it. Start with [`Arena::try_allocate`].
#![allow(unsafe_code)]

mod buddy;
mod client_memory;
mod handover;
mod heap;
mod lease;
mod loan;
mod mapping;
mod range_set;
mod regions;
mod run;
mod shared;

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::fs::{MemfdFlags, SealFlags};
use tokio::sync::Notify;

use crate::shared_lock::{LockName, SharedLock};
use buddy::Buddy;
pub use client_memory::{ClientMemory, CpuAccess, MemoryHandle};
pub use handover::Quarantine;
pub use heap::{Heap, MAX_SMALL_BYTES, Shortage, Stored};
pub use lease::{Draft, Lease};
pub use loan::Loan;
use mapping::Mapping;
pub use range_set::RangeSet;
use regions::Regions;
pub use run::{Run, Runs, slice_runs};
pub use shared::SharedArena;

/// The alignment of every buffer, which satisfies `O_DIRECT` on 512-byte and 4096-byte sectors.
pub const PAGE_BYTES: usize = 4096;
pub const MAX_BUFFER_BYTES: usize = 1 << 20;
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// The bytes that a buffer of `len` takes from the arena.
pub fn footprint(len: usize) -> usize {
    len.max(PAGE_BYTES).next_power_of_two()
}

fn sealed_memfd(name: &str, len: usize) -> io::Result<OwnedFd> {
    let memfd = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::fs::ftruncate(&memfd, len as u64)?;
    rustix::fs::fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(memfd)
}

pub struct Arena {
    id: u64,
    memfd: Option<OwnedFd>,
    mapping: Mapping,
    backed: Regions,
    space: SharedLock<Buddy>,
    used_bytes: AtomicUsize,
    released: Notify,
    /// Nothing is allocated while the arena passes between processes.
    is_frozen: AtomicBool,
}

impl Arena {
    /// Rounds `capacity_bytes` down to whole buffers of the largest size.
    pub fn new(capacity_bytes: usize) -> io::Result<Arc<Self>> {
        Self::create("tierio-arena", capacity_bytes).map(Arc::new)
    }

    /// Maps another process's arena, which must be of the size that [`Self::new`] would make. All
    /// of it counts as free until [`Heap::restore`].
    pub fn inherit(memfd: OwnedFd, capacity_bytes: usize) -> io::Result<Arc<Self>> {
        let capacity_bytes = capacity_bytes - capacity_bytes % MAX_BUFFER_BYTES;
        let is_sealed = rustix::fs::fcntl_get_seals(&memfd)?.contains(SealFlags::SHRINK);
        match rustix::fs::fstat(&memfd)?.st_size.cast_unsigned() {
            size if is_sealed && size == capacity_bytes as u64 => {
                Self::map(memfd, capacity_bytes).map(Arc::new)
            }
            size => Err(io::Error::other(format!(
                "it has {size} bytes, and --memory is now {capacity_bytes}"
            ))),
        }
    }

    /// As [`Self::new`], but for this process alone, so the arena holds no descriptor.
    pub(crate) fn private(capacity_bytes: usize) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { memfd: None, ..Self::create("tierio-scratch", capacity_bytes)? }))
    }

    fn create(name: &str, capacity_bytes: usize) -> io::Result<Self> {
        let capacity_bytes = capacity_bytes - capacity_bytes % MAX_BUFFER_BYTES;
        Self::map(sealed_memfd(name, capacity_bytes)?, capacity_bytes)
    }

    fn map(memfd: OwnedFd, capacity_bytes: usize) -> io::Result<Self> {
        let mut space = Buddy::default();
        space.give(0..capacity_bytes);
        Ok(Self {
            id: rustix::fs::fstat(&memfd)?.st_ino,
            mapping: Mapping::new(&memfd, capacity_bytes)?,
            memfd: Some(memfd),
            backed: Regions::new(capacity_bytes),
            space: SharedLock::new(LockName::Arena, space),
            used_bytes: AtomicUsize::new(0),
            released: Notify::new(),
            is_frozen: AtomicBool::new(false),
        })
    }

    /// A buffer of `len` bytes, at most [`MAX_BUFFER_BYTES`], holding whatever was there before.
    pub fn try_allocate(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let offset = Some(self.space.lock()).filter(|_| !self.is_frozen())?.take(footprint(len))?;
        self.used_bytes.fetch_add(footprint(len), Ordering::Relaxed);
        Some(Buffer { arena: self.clone(), offset, len })
    }

    /// An allocator asks this under its lock, so that [`Heap::freeze`] misses no allocation.
    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Ordering::SeqCst)
    }

    /// The inode number of its memfd, which is the same in every process.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The descriptor that a client maps as a [`SharedArena`].
    pub fn memfd(&self) -> BorrowedFd<'_> {
        self.memfd.as_ref().expect("it is not private").as_fd()
    }

    /// Blocks while the kernel finds memory for the range, so that its first user need not.
    pub fn back(&self, range: Range<usize>) {
        self.backed.prepare(range, |region| self.mapping.back(region));
    }

    /// Spreads the pages over the machine's NUMA nodes, so that every socket's cores and NICs are
    /// equally near. A memory policy that the process was started with is left to stand.
    pub fn interleave(&self) {
        self.mapping.interleave();
    }

    pub fn is_backed(&self, range: Range<usize>) -> bool {
        self.backed.are_ready(range)
    }

    /// Returns a range's address, as a NIC needs it. Panics if the range is not in the arena.
    pub fn pointer(&self, range: Range<usize>) -> *mut [u8] {
        self.mapping.pointer(range)
    }

    /// Finds the offset and length of a slice that lies in the arena.
    pub fn run_of(&self, bytes: &[u8]) -> Run {
        Run { offset: bytes.as_ptr().addr() - self.pointer(0..0).addr(), len: bytes.len() }
    }

    pub fn capacity_bytes(&self) -> usize {
        self.mapping.len()
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// Wakes all its waiters whenever a buffer comes back.
    pub fn released(&self) -> &Notify {
        &self.released
    }
}

/// Sole ownership of a range of the arena.
pub struct Buffer {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

impl Buffer {
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn is_in(&self, arena: &Arc<Arena>) -> bool {
        Arc::ptr_eq(&self.arena, arena)
    }

    /// The part of its arena that has yet to be [backed](Arena::back), if any.
    pub fn unbacked(&self) -> Option<Range<usize>> {
        Some(self.offset..self.offset + self.len).filter(|run| !self.arena.is_backed(run.clone()))
    }

    /// The length rounded up to whole pages, as direct I/O moves it.
    pub fn padded_len(&self) -> usize {
        self.len.next_multiple_of(PAGE_BYTES)
    }

    /// Keeps the bytes of the range's last user from reaching a disk as padding.
    pub fn clear_padding(&mut self) {
        let len = self.len;
        self.padded_mut()[len..].fill(0);
    }

    pub fn pages(&self) -> *mut [u8] {
        self.arena.mapping.pointer(self.offset..self.offset + self.padded_len())
    }

    fn padded_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the owner is borrowed exclusively.
        unsafe { &mut *self.pages() }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and this buffer alone owns its footprint,
        // which is a whole number of pages.
        let padded = unsafe { &*self.pages() };
        &padded[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let len = self.len;
        &mut self.padded_mut()[..len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.arena.used_bytes.fetch_sub(footprint(self.len), Ordering::Relaxed);
        self.arena.space.lock().give(self.offset..self.offset + footprint(self.len));
        self.arena.released.notify_waiters();
    }
}
