//! Keeping a file's pages in the page cache, so that none is read from the disk a second time.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::FsWord;
use rustix::mm::{Advice, MapFlags, MlockFlags, ProtFlags};

use crate::checksum::Running;

/// These are ext4, XFS, Btrfs, F2FS and tmpfs. Others may read around the page cache, or count
/// opens elsewhere.
const FILE_SYSTEMS: [FsWord; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x0102_1994];
const SYS_CACHESTAT: libc::c_long = 451;
const F_SETSIG: libc::c_int = 10;
/// This much stays in the processor's cache between its copy and its checksum.
const CHECKED_AT_ONCE_BYTES: usize = 64 << 10;

/// Locks each page that is read through it, until it is dropped.
///
/// The mapping is never dereferenced, so a disk that fails gives an error and no `SIGBUS`.
pub struct PageLock {
    file: File,
    start: *mut c_void,
    len: usize,
}

// SAFETY: the pointer is only ever given to the kernel.
unsafe impl Send for PageLock {}
// SAFETY: as for `Send`.
unsafe impl Sync for PageLock {}

impl PageLock {
    /// Reads nothing yet. Beyond `RLIMIT_MEMLOCK` it needs `CAP_IPC_LOCK`.
    pub fn new(file: File, len: usize) -> io::Result<Self> {
        if !FILE_SYSTEMS.contains(&rustix::fs::fstatfs(&file)?.f_type) {
            let cause = "the file system is not ext4, XFS, Btrfs, F2FS or tmpfs";
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0)
        }?;
        let lock = Self { file, start, len };
        // SAFETY: the range is the mapping, whose contents this does not change.
        unsafe { rustix::mm::mlock_with(start, len, MlockFlags::ONFAULT) }?;
        // Whoever maps the file next gets the huge pages too.
        let _ = lock.advise(0..len, Advice::LinuxHugepage);
        lock.advise(0..len, Advice::LinuxDontFork)?;
        lock.is_open_elsewhere()?;
        Ok(lock)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Fills `buffer`, and locks the pages that it was read from. `offset` must be page-aligned.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: usize) -> io::Result<()> {
        self.advise(offset..offset + buffer.len(), Advice::LinuxPopulateRead)?;
        self.file.read_exact_at(buffer, offset as u64)
    }

    /// As [`Self::read_exact_at`], but gives only the checksum of the bytes.
    pub fn checksum(&self, range: Range<usize>) -> io::Result<u64> {
        self.advise(range.clone(), Advice::LinuxPopulateRead)?;
        let (mut piece, mut running) = ([0; CHECKED_AT_ONCE_BYTES], Running::default());
        for start in range.clone().step_by(piece.len()) {
            let piece = &mut piece[..CHECKED_AT_ONCE_BYTES.min(range.end - start)];
            self.file.read_exact_at(piece, start as u64)?;
            running.add(piece);
        }
        Ok(running.sum())
    }

    /// Locks the whole file if it is in the page cache. Returns whether no page had to be read.
    pub fn lock_if_cached(&self) -> io::Result<bool> {
        if self.cached_pages()? < self.len.div_ceil(rustix::param::page_size()) {
            return Ok(false);
        }
        // A page that has left since is a major fault, provided that nothing is read ahead.
        let (all, faults) = (0..self.len, major_faults());
        let locking = [Advice::Random, Advice::LinuxPopulateRead, Advice::Normal]
            .map(|advice| self.advise(all.clone(), advice));
        Ok(locking.iter().all(Result::is_ok) && major_faults() == faults)
    }

    /// Whether any other descriptor or mapping has the file, in this process or another. The kernel
    /// grants a write lease only if none does.
    pub fn is_open_elsewhere(&self) -> io::Result<bool> {
        // SAFETY: these commands take only numbers, and the descriptor is open.
        let fcntl = |command, value: libc::c_int| unsafe {
            libc::fcntl(self.file.as_raw_fd(), command, value) == 0
        };
        // An open during the lease sends us a signal. `SIGURG` is ignored by default, unlike
        // `SIGIO`.
        let is_granted = fcntl(F_SETSIG, libc::SIGURG) && fcntl(libc::F_SETLEASE, libc::F_WRLCK);
        let refusal = (!is_granted).then(io::Error::last_os_error);
        // This also ends the lease of a process that shared the descriptor and was killed here.
        fcntl(libc::F_SETLEASE, libc::F_UNLCK);
        match refusal {
            None => Ok(false),
            Some(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
            Some(error) => Err(error),
        }
    }

    fn cached_pages(&self) -> io::Result<usize> {
        // The kernel's `cachestat_range` for a whole file, and its `cachestat`.
        let (range, mut counts) = ([0u64; 2], [0u64; 5]);
        let descriptor = self.file.as_raw_fd();
        // SAFETY: both arrays have the size of the kernel's structures.
        match unsafe {
            libc::syscall(SYS_CACHESTAT, descriptor, &raw const range, &raw mut counts, 0)
        } {
            0 => Ok(crate::to_usize(counts[0])),
            _ => Err(io::Error::other(format!("cachestat fails: {}", io::Error::last_os_error()))),
        }
    }

    fn advise(&self, range: Range<usize>, advice: Advice) -> io::Result<()> {
        assert!(range.end <= self.len, "a range outside the mapping");
        let start = self.start.wrapping_byte_add(range.start);
        // SAFETY: the range is in the mapping, and no advice used here changes its contents.
        Ok(unsafe { rustix::mm::madvise(start, range.len(), advice) }?)
    }
}

impl Drop for PageLock {
    fn drop(&mut self) {
        // SAFETY: nothing points into the mapping.
        let _ = unsafe { rustix::mm::munmap(self.start, self.len) };
    }
}

fn major_faults() -> libc::c_long {
    // SAFETY: all zeros is a valid `rusage`, which the call fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_majflt
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const LEN: usize = 6 << 20;

    #[test]
    fn only_pages_that_never_left_are_locked_as_they_are() {
        let mut file = tempfile::tempfile_in("/var/tmp").unwrap();
        file.write_all(&vec![7; LEN]).and_then(|()| file.sync_data()).unwrap();
        let evict_last_part =
            || rustix::fs::fadvise(&file, 4 << 20, None, rustix::fs::Advice::DontNeed);
        let new_lock = || PageLock::new(file.try_clone().unwrap(), LEN).unwrap();

        let lock = new_lock();
        assert!(lock.lock_if_cached().unwrap());
        evict_last_part().unwrap();
        assert_eq!(lock.cached_pages().unwrap() * rustix::param::page_size(), LEN);
        drop(lock);
        evict_last_part().unwrap();
        assert!(!new_lock().lock_if_cached().unwrap());
    }
}
