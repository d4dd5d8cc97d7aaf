//! Who is at the other end of the socket.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::PidfdFlags;

const EXIT_WITHIN: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
/// A process that cannot be watched is assumed to have exited after this long.
const EXIT_TAKES: Duration = Duration::from_secs(1);

const SO_PEERPIDFD: libc::c_int = 77;
const SO_PASSRIGHTS: libc::c_int = 83;

/// The process that has connected, as this process's namespaces show it.
#[derive(Clone, Copy)]
pub struct PeerProcess {
    /// This is zero for a process outside our PID namespace.
    pub pid: i32,
    pub user: u32,
}

/// `value` is made of integers alone, and is of the type that the option has.
fn read_option<T>(socket: impl AsFd, option: libc::c_int, mut value: T) -> io::Result<T> {
    let mut len = size_of_val(&value).try_into().map_err(io::Error::other)?;
    let (socket, into) = (socket.as_fd().as_raw_fd(), (&raw mut value).cast());
    // SAFETY: the socket is open, and the kernel writes no more than `len` bytes of `value`.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, option, into, &mut len) } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

impl PeerProcess {
    /// rustix's call for `SO_PEERCRED` misreads a pid of 0.
    pub(super) fn of(socket: impl AsFd) -> io::Result<Self> {
        let nobody = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
        let peer = read_option(socket, libc::SO_PEERCRED, nobody)?;
        Ok(Self { pid: peer.pid, user: peer.uid })
    }
}

/// The kernel's own pidfd for the process that has connected, which it gives from Linux 6.5 on.
pub fn peer_pidfd(socket: impl AsFd) -> Option<OwnedFd> {
    // SAFETY: the kernel has made the descriptor for this call.
    read_option(socket, SO_PEERPIDFD, -1).ok().map(|pidfd| unsafe { OwnedFd::from_raw_fd(pidfd) })
}

/// Keeps peers from sending descriptors, from Linux 6.16 on. Even closing one can block.
pub fn refuse_descriptors(socket: impl AsFd) {
    let (socket, off): (_, libc::c_int) = (socket.as_fd().as_raw_fd(), 0);
    // SAFETY: the socket is open, and the kernel reads the four bytes of `off`.
    unsafe {
        libc::setsockopt(socket, libc::SOL_SOCKET, SO_PASSRIGHTS, (&raw const off).cast(), 4)
    };
}

/// Credentials and cached bytes cross the socket, so both ends must be the same user.
pub fn require_same_user(socket: impl AsFd) -> io::Result<()> {
    let user = PeerProcess::of(socket)?.user;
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
