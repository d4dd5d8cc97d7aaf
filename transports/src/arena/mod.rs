//! The node's memory: one memfd of fixed size, lent out as page-aligned buffers.
#![allow(unsafe_code)]

mod buddy;

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use tokio::sync::Notify;

use buddy::Buddy;
pub use buddy::footprint;

/// The alignment of every buffer, which satisfies `O_DIRECT` on 512-byte and 4096-byte sectors.
pub const PAGE_BYTES: usize = 4096;
pub const MAX_BUFFER_BYTES: usize = 1 << 20;

pub struct Arena {
    base: *mut u8,
    capacity_bytes: usize,
    space: Mutex<Buddy>,
    released: Notify,
}

// SAFETY: `base` is only dereferenced through buffers, whose ranges never overlap.
unsafe impl Send for Arena {}
// SAFETY: as for `Send`.
unsafe impl Sync for Arena {}

impl Arena {
    /// Rounds `capacity_bytes` down to whole buffers of the largest size.
    pub fn new(capacity_bytes: usize) -> io::Result<Arc<Self>> {
        let capacity_bytes = capacity_bytes - capacity_bytes % MAX_BUFFER_BYTES;
        let memfd = rustix::fs::memfd_create(
            "tierio-arena",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        rustix::fs::ftruncate(&memfd, capacity_bytes as u64)?;
        rustix::fs::fcntl_add_seals(&memfd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        // SAFETY: a new mapping at an address of the kernel's choice, of a file that cannot shrink.
        let base = unsafe {
            rustix::mm::mmap(
                std::ptr::null_mut(),
                capacity_bytes,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                &memfd,
                0,
            )?
        };
        for hint in [Advice::LinuxHugepage, Advice::LinuxDontDump] {
            // SAFETY: neither hint changes the mapping's contents. A kernel may lack either.
            let _ = unsafe { rustix::mm::madvise(base, capacity_bytes, hint) };
        }
        Ok(Arc::new(Self {
            base: base.cast(),
            capacity_bytes,
            space: Mutex::new(Buddy::new(capacity_bytes)),
            released: Notify::new(),
        }))
    }

    /// A buffer of `len` bytes, at most [`MAX_BUFFER_BYTES`], holding whatever was there before.
    pub fn try_allocate(self: &Arc<Self>, len: usize) -> Option<Buffer> {
        let offset = self.space.lock().take(len)?;
        Some(Buffer { arena: self.clone(), offset, len })
    }

    pub fn capacity_bytes(&self) -> usize {
        self.capacity_bytes
    }

    pub fn used_bytes(&self) -> usize {
        self.space.lock().used_bytes
    }

    /// Wakes all its waiters whenever a buffer comes back.
    pub fn released(&self) -> &Notify {
        &self.released
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: every buffer holds the arena, so none is left.
        let _ = unsafe { rustix::mm::munmap(self.base.cast(), self.capacity_bytes) };
    }
}

/// Sole ownership of a range of the arena.
pub struct Buffer {
    arena: Arc<Arena>,
    offset: usize,
    len: usize,
}

impl Buffer {
    /// The length rounded up to whole pages, as direct I/O moves it.
    pub fn padded_len(&self) -> usize {
        self.len.next_multiple_of(PAGE_BYTES)
    }

    /// Keeps the bytes of the range's last user from reaching a disk as padding.
    pub fn clear_padding(&mut self) {
        let len = self.len;
        self.padded_mut()[len..].fill(0);
    }

    pub(crate) fn padded(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and this buffer alone owns its footprint,
        // which is a whole number of pages.
        unsafe { std::slice::from_raw_parts(self.arena.base.add(self.offset), self.padded_len()) }
    }

    pub(crate) fn padded_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `padded`, and the owner is borrowed exclusively.
        unsafe {
            std::slice::from_raw_parts_mut(self.arena.base.add(self.offset), self.padded_len())
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.padded()[..self.len]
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
        self.arena.space.lock().give_back(self.offset, self.len);
        self.arena.released.notify_waiters();
    }
}
