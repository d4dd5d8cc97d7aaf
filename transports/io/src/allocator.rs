//! The node's heap: how much freed memory glibc keeps, and which memory is resident from the start.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;

use crate::arena::PAGE_BYTES;

/// The sizes of the buffers into which the FUSE library reads requests.
const FUSE_BUFFER_BYTES: Range<usize> = 16 << 20..17 << 20;
/// The largest write that the kernel may send a mount. It limits reads to the same size.
pub const FUSE_WRITE_BYTES: u32 = 1 << 20;
/// The largest request, with its headers.
pub const FUSE_REQUEST_BYTES: usize = FUSE_WRITE_BYTES as usize + PAGE_BYTES;

/// The system's allocator, except that the used part of a FUSE buffer is resident from the start.
///
/// If a process is killed while the kernel faults in the buffer for a request, the kernel fails that
/// request with `EIO`, and it cannot be sent again. The library's buffers cannot be reached otherwise.
pub struct NodeAllocator;

// SAFETY: every call is passed on, and only zeros are written over zeros.
unsafe impl GlobalAlloc for NodeAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises hold for this call too.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as for `alloc`.
        unsafe { System.dealloc(memory, layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as for `alloc`.
        unsafe { System.realloc(memory, layout, size) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as for `alloc`.
        let memory = unsafe { System.alloc_zeroed(layout) };
        if FUSE_BUFFER_BYTES.contains(&layout.size()) && !memory.is_null() {
            for offset in (0..=FUSE_REQUEST_BYTES).step_by(PAGE_BYTES) {
                // SAFETY: the offset lies within the new allocation.
                unsafe { memory.add(offset).write_volatile(0) };
            }
        }
        memory
    }
}

/// Has the allocator return to the kernel what a burst of work has left it with.
pub fn release_freed_memory() {
    // SAFETY: it touches only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps the allocator from hoarding. Left alone, glibc takes the largest block that was ever freed
/// as its measure, which here is a FUSE buffer of 16 MiB. The next such buffers are then zeroed by
/// hand and so wholly resident, and each thread's arena keeps up to twice as much that is free.
pub fn limit_idle_memory() {
    #[cfg(target_env = "gnu")]
    {
        // The threshold is above a block's size, since blocks are allocated all the time.
        const THRESHOLD_BYTES: libc::c_int = 4 << 20;
        // glibc's default is eight heaps for each core, and what is free in one is of no use to the
        // others.
        let heaps = crate::cores().try_into().unwrap_or(libc::c_int::MAX);
        for (parameter, value) in [
            (libc::M_MMAP_THRESHOLD, THRESHOLD_BYTES),
            (libc::M_TRIM_THRESHOLD, THRESHOLD_BYTES),
            (libc::M_ARENA_MAX, heaps),
        ] {
            // SAFETY: it only sets a number, under the allocator's lock.
            unsafe { libc::mallopt(parameter, value) };
        }
    }
}
