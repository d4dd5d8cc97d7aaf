//! Shared memory, as the node or a client maps it.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;

use rustix::mm::{Advice, MapFlags, ProtFlags};

use super::{HUGE_PAGE_BYTES, PAGE_BYTES};

pub struct Mapping {
    reserved: *mut u8,
    /// The start is aligned to a huge page, or the kernel would map the file's huge pages as small
    /// ones.
    base: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and every way into its bytes is itself unsafe.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// `memfd` must be sealed against shrinking below `len`.
    pub fn new(memfd: impl AsFd, len: usize) -> io::Result<Self> {
        let mapping = Self::inheritable(memfd, len)?;
        // A child that inherited it would keep all of it alive after the node has gone.
        // SAFETY: the hint does not change the mapping's contents, and a forked child makes its own.
        let _ = unsafe { rustix::mm::madvise(mapping.base.cast(), len, Advice::LinuxDontFork) };
        Ok(mapping)
    }

    /// As [`Self::new`], but a forked child has it too.
    pub fn inheritable(memfd: impl AsFd, len: usize) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let reserved: *mut u8 = unsafe {
            let (anywhere, room) = (std::ptr::null_mut(), len + HUGE_PAGE_BYTES);
            rustix::mm::mmap_anonymous(anywhere, room, ProtFlags::empty(), MapFlags::PRIVATE)?
        }
        .cast();
        let base = reserved.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        let mapping = Self { reserved, base, len };
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces only part of the reservation above.
        unsafe { rustix::mm::mmap(base.cast(), len, access, flags, memfd, 0)? };
        for hint in [Advice::LinuxHugepage, Advice::LinuxDontDump] {
            // SAFETY: no hint changes the mapping's contents.
            let _ = unsafe { rustix::mm::madvise(base.cast(), len, hint) };
        }
        Ok(mapping)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn pointer(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len, "a range outside the mapping");
        std::ptr::slice_from_raw_parts_mut(self.base.wrapping_add(range.start), range.len())
    }

    /// Gives the range memory: one huge page if the kernel can, and small ones if not.
    pub fn back(&self, range: Range<usize>) {
        /// Works on shared memory even where huge pages for it are set to `never`.
        const MADV_COLLAPSE: i32 = 25;
        let (start, len) = (self.pointer(range.clone()).cast(), range.len());
        // SAFETY: none of these hints changes the mapping's contents.
        unsafe {
            // The kernel collapses only a range that has a page already.
            let _ = rustix::mm::madvise(start, PAGE_BYTES, Advice::LinuxPopulateWrite);
            if libc::madvise(start, len, MADV_COLLAPSE) != 0 {
                let _ = rustix::mm::madvise(start, len, Advice::LinuxPopulateWrite);
            }
        }
    }

    /// It does nothing where the kernel has no NUMA, or a container forbids these calls.
    pub fn interleave(&self) {
        const MPOL_F_MEMS_ALLOWED: libc::c_long = 4;
        const NO_FLAGS: libc::c_long = 0;
        let (mut mode, mut nodes) = (-1 as libc::c_int, [0u64; 16]);
        let (bits, nowhere) = (8 * size_of_val(&nodes), std::ptr::null_mut::<u8>());
        // SAFETY: `mode` and `nodes` have the sizes that are given, and no contents change.
        unsafe {
            use libc::{SYS_get_mempolicy, SYS_mbind, syscall};
            syscall(SYS_get_mempolicy, &raw mut mode, nowhere, 0usize, nowhere, NO_FLAGS);
            syscall(SYS_get_mempolicy, nowhere, &raw mut nodes, bits, nowhere, MPOL_F_MEMS_ALLOWED);
            if mode == libc::MPOL_DEFAULT {
                let policy = libc::c_long::from(libc::MPOL_INTERLEAVE);
                syscall(SYS_mbind, self.base, self.len, policy, &raw const nodes, bits, NO_FLAGS);
            }
        }
    }

    /// Fills this process's page tables in one call, which costs far less than a fault a page.
    pub fn populate(&self, range: Range<usize>) {
        let (start, len) = (self.pointer(range.clone()).cast(), range.len());
        // SAFETY: the hint does not change the mapping's contents.
        let _ = unsafe { rustix::mm::madvise(start, len, Advice::LinuxPopulateRead) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps it alive.
        let _ = unsafe { rustix::mm::munmap(self.reserved.cast(), self.len + HUGE_PAGE_BYTES) };
    }
}
