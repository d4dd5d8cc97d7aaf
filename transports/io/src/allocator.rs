//! How much freed memory glibc keeps.
#![allow(unsafe_code)]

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
