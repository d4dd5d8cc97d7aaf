//! The stash's memory: a memfd that grows by chunks, which are cut into slots.
//!
//! A slot's size is a power of two and never changes, so a successor finds every slot by walking
//! the chunks. The process may be killed between any two stores. Each change therefore takes effect
//! with its last store, which is one aligned word.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::arena::PAGE_BYTES;
use crate::to_usize;

const MIN_CHUNK_BYTES: usize = 256 << 10;
const MAX_SHARED_CHUNK_BYTES: usize = 16 << 20;
/// A chunk begins with its length, and the first one also with the last id that was given out.
const CHUNK_HEAD_BYTES: usize = 64;
const MIN_SLOT_BYTES: usize = 128;
/// A free slot of this size gives its pages back.
const RELEASED_FROM_BYTES: usize = 64 << 10;

#[repr(C)]
pub struct SlotHead {
    size: AtomicU64,
    /// The value's offset in the upper half and its length in the lower, plus one. Zero if free.
    place: AtomicU64,
    pub id: AtomicU64,
    pub scope: AtomicU64,
    pub kind: AtomicU64,
    pub words: [AtomicU64; 2],
}

/// The only way to one slot. It must not outlive its [`Slots`].
pub struct Slot(NonNull<SlotHead>);

// SAFETY: the memory belongs to no thread, and the value is written only through `&mut Slot`.
unsafe impl Send for Slot {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slot {}

impl Slot {
    pub fn head(&self) -> &SlotHead {
        // SAFETY: the chunk is mapped, the slot is aligned, and any bytes are a valid head.
        unsafe { self.0.as_ref() }
    }

    fn size(&self) -> usize {
        to_usize(self.head().size.load(Ordering::Relaxed))
    }

    fn body(&self) -> *mut u8 {
        self.0.as_ptr().wrapping_add(1).cast()
    }

    fn room(&self) -> usize {
        self.size() - size_of::<SlotHead>()
    }

    fn place(&self) -> Option<(usize, usize)> {
        let place = to_usize(self.head().place.load(Ordering::Acquire).checked_sub(1)?);
        Some((place >> 32, place & 0xffff_ffff)).filter(|(start, len)| start + len <= self.room())
    }

    pub fn value(&self) -> Option<&[u8]> {
        // SAFETY: the place lies within the slot, and `&self` keeps writers out.
        self.place()
            .map(|(start, len)| unsafe { std::slice::from_raw_parts(self.body().add(start), len) })
    }

    /// Writes `value` beside the present one and then switches to it. Returns whether it had room.
    pub fn try_replace(&mut self, value: &[u8]) -> bool {
        let start = match self.place() {
            Some((start, len)) if start < value.len() => (start + len).max(self.room() / 2),
            _ => 0,
        };
        if start + value.len() > self.room() {
            return false;
        }
        // SAFETY: the range lies within the slot, which is borrowed exclusively.
        unsafe { self.body().add(start).copy_from_nonoverlapping(value.as_ptr(), value.len()) };
        self.head().place.store((start << 32 | value.len()) as u64 + 1, Ordering::Release);
        true
    }
}

struct Chunk {
    base: NonNull<u8>,
    len: usize,
    /// Where the next slot will be cut.
    used: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Chunk {}

impl Chunk {
    fn map(memfd: &File, offset: u64, len: usize) -> io::Result<Self> {
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping at an address of the kernel's choice, and hints that keep its bytes.
        let base = unsafe {
            let base = rustix::mm::mmap(anywhere, len, access, MapFlags::SHARED, memfd, offset)?;
            // It holds credentials, which must not reach the disk in a core dump.
            rustix::mm::madvise(base, len, Advice::LinuxDontDump)?;
            base
        };
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { base, len, used: CHUNK_HEAD_BYTES })
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        // SAFETY: the callers name words of the chunk's head.
        unsafe { self.base.cast::<AtomicU64>().add(index).as_ref() }
    }

    /// Takes the next slot, whose size `size_of` reads or sets.
    fn cut(&mut self, size_of: impl FnOnce(&Slot) -> Option<usize>) -> Option<Slot> {
        let left = Some(self.len - self.used).filter(|left| *left >= MIN_SLOT_BYTES)?;
        // SAFETY: there is room for a head at this aligned offset.
        let slot = Slot(unsafe { self.base.add(self.used) }.cast());
        let size = size_of(&slot).filter(|size| (MIN_SLOT_BYTES..=left).contains(size))?;
        slot.head().size.store(size as u64, Ordering::Release);
        self.used += size;
        Some(slot)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: no slot outlives the chunks.
        let _ = unsafe { rustix::mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

pub struct Slots {
    chunks: Vec<Chunk>,
    /// The free slots, by the logarithm of their size.
    free: [Vec<Slot>; usize::BITS as usize],
}

impl Slots {
    /// Maps what the memfd has, and returns the slots that are in use.
    pub fn open(memfd: &File) -> io::Result<(Self, Vec<Slot>)> {
        let mut slots = Self { chunks: Vec::new(), free: std::array::from_fn(|_| Vec::new()) };
        let (mut in_use, file_bytes) = (Vec::new(), memfd.metadata()?.len());
        while slots.bytes() < file_bytes {
            let head = Chunk::map(memfd, slots.bytes(), PAGE_BYTES)?;
            let len = head.word(0).load(Ordering::Acquire);
            if len == 0 || len > file_bytes - slots.bytes() {
                break;
            }
            let mut chunk = Chunk::map(memfd, slots.bytes(), to_usize(len))?;
            while let Some(slot) = chunk.cut(|slot| Some(slot.size())) {
                if slot.value().is_some() { in_use.push(slot) } else { slots.release(slot) }
            }
            slots.chunks.push(chunk);
        }
        if slots.chunks.is_empty() {
            slots.grow(memfd, 0)?;
        }
        Ok((slots, in_use))
    }

    fn bytes(&self) -> u64 {
        self.chunks.iter().map(|chunk| chunk.len as u64).sum()
    }

    fn grow(&mut self, memfd: &File, slot_bytes: usize) -> io::Result<()> {
        let usual = to_usize(self.bytes()).clamp(MIN_CHUNK_BYTES, MAX_SHARED_CHUNK_BYTES);
        let len = usual.max(slot_bytes + CHUNK_HEAD_BYTES).next_multiple_of(PAGE_BYTES << 4);
        memfd.set_len(self.bytes() + len as u64)?;
        let chunk = Chunk::map(memfd, self.bytes(), len)?;
        chunk.word(0).store(len as u64, Ordering::Release);
        self.chunks.push(chunk);
        Ok(())
    }

    /// An id that no process has had from this memfd. It is never zero.
    pub fn next_id(&self) -> u64 {
        self.chunks[0].word(1).fetch_add(1, Ordering::Relaxed) + 1
    }

    /// A free slot with room for `bytes`.
    pub fn allocate(&mut self, memfd: &File, bytes: usize) -> io::Result<Slot> {
        let size = (bytes + size_of::<SlotHead>()).next_power_of_two().max(MIN_SLOT_BYTES);
        loop {
            let reused = self.free[size.ilog2() as usize].pop();
            match reused.or_else(|| self.chunks.last_mut()?.cut(|_| Some(size))) {
                Some(slot) => return Ok(slot),
                None => self.grow(memfd, size)?,
            }
        }
    }

    pub fn release(&mut self, slot: Slot) {
        slot.head().place.store(0, Ordering::Release);
        if slot.size() >= RELEASED_FROM_BYTES {
            let page = rustix::param::page_size();
            let start = slot.body().map_addr(|address| address.next_multiple_of(page));
            let len = (slot.body().addr() + slot.room() - start.addr()) / page * page;
            // SAFETY: the pages lie within the body of a slot that nobody uses.
            let _ = unsafe { rustix::mm::madvise(start.cast(), len, Advice::LinuxRemove) };
        }
        self.free[slot.size().ilog2() as usize].push(slot);
    }
}
