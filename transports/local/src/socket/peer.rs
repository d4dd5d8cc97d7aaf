//! Who is at the other end of the socket.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::PidfdFlags;

const EXIT_WITHIN: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
/// A process that cannot be watched is assumed to have exited after this long.
const EXIT_TAKES: Duration = Duration::from_secs(1);

/// Reads `SO_PEERCRED`. rustix's call misreads the pid of 0 that a peer outside our PID namespace
/// has.
fn credentials(socket: impl AsFd) -> io::Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut len = size_of_val(&peer).try_into().map_err(io::Error::other)?;
    let (socket, into) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the socket is open, and the kernel writes no more than `len` bytes of `peer`.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len) } {
        0 => Ok(peer),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Credentials and cached bytes cross the socket, so both ends must be the same user.
pub fn require_same_user(socket: impl AsFd) -> io::Result<()> {
    let user = credentials(socket)?.uid;
    if user == rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let message = format!("it belongs to user {user}; run the command as that user");
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}

/// A descriptor by which the peer can see this process end. The socket's credentials cannot say who
/// serves, since the listening socket outlives the process that made it.
pub fn own_pidfd() -> Option<OwnedFd> {
    rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty()).ok()
}

/// Waits for the exit of a peer whose end has closed because it is exiting.
pub fn await_exit(process: Option<&OwnedFd>) {
    let Some(process) = process else { return std::thread::sleep(EXIT_TAKES) };
    let exit =
        || rustix::event::poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&EXIT_WITHIN));
    let _ = rustix::io::retry_on_intr(exit);
}
