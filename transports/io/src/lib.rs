//! Memory and disks: where bytes are kept within one machine, and how they move between the two.
//!
//! A node's memory is one [`arena::Arena`], which it shares with its clients and registers with its
//! NICs, so that a value is read where it lies. [`disk`] moves the arena's buffers to and from files,
//! through io_uring where the kernel allows that. Whatever crosses a disk or a network has a
//! [`checksum`]. Start with the arena, since every other crate holds its buffers.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("tierio runs on 64-bit Linux only");

pub mod allocator;
pub mod anchor;
pub mod arena;
pub mod checksum;
pub mod copy;
pub mod disk;
pub mod dynamic;
pub mod fuse;
pub mod mounts;
pub mod nic;
pub mod shared_lock;
pub mod stash;
pub mod timeout;

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> usize {
    to_usize(
        rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX),
    )
}

/// How many cores this process may use. Counts of threads and of operations at once follow it.
pub fn cores() -> usize {
    static CORES: LazyLock<usize> =
        LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *CORES
}

/// The conversion is lossless, since only 64-bit targets compile.
#[expect(clippy::cast_possible_truncation)]
pub const fn to_usize(value: u64) -> usize {
    value as usize
}

/// Locks a standard mutex and ignores poisoning. Code that runs in a client uses these, since the
/// client may fork: they keep no state outside themselves, so a new one is sound in the child.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a call that blocks on a thread of its own. It goes on if the future is dropped.
pub async fn on_thread<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(call).await?
}

/// Duplicates a descriptor that C or Python gives by its number. One that is not open gives
/// `InvalidInput`.
#[allow(unsafe_code)]
pub fn duplicate(descriptor: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: any number may be given, and a new descriptor is ours.
    match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) } {
        -1 => Err(io::Error::new(io::ErrorKind::InvalidInput, io::Error::last_os_error())),
        // SAFETY: as above.
        copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
    }
}

/// Whether a twentieth of the file's disk is free. What no setting bounds must leave that much.
pub fn has_spare_room(file: &std::fs::File) -> io::Result<bool> {
    let disk = rustix::fs::fstatvfs(file)?;
    Ok(disk.f_bavail >= disk.f_blocks / 20)
}
