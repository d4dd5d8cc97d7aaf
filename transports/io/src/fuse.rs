//! Calls on a FUSE device that the FUSE library does not offer.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::ioctl::{Opcode, Setter, opcode};

/// This and the next three are from the kernel's `include/uapi/linux/fuse.h`.
const IOCTL_GROUP: u8 = 229;
const CLONE: Opcode = opcode::read::<u32>(IOCTL_GROUP, 0);
const BACKING_CLOSE: Opcode = opcode::write::<u32>(IOCTL_GROUP, 2);
const NOTIFY_RESEND: u32 = 7;

/// Has the kernel queue again all requests that were read and not answered. Their callers can then
/// be killed, too. It fails before Linux 6.9.
pub fn resend(device: impl AsFd) -> io::Result<()> {
    let header = [16u32.to_ne_bytes(), NOTIFY_RESEND.to_ne_bytes(), [0; 4], [0; 4]];
    rustix::io::write(device, header.as_flattened())?;
    Ok(())
}

/// Opens another descriptor for the same mount. When that one is closed, the requests that were
/// read from it fail, and the mount goes on.
pub fn clone_device(device: impl AsFd) -> io::Result<OwnedFd> {
    let clone = File::options().read(true).write(true).open("/dev/fuse")?;
    let original = device.as_fd().as_raw_fd().cast_unsigned();
    // SAFETY: the call reads one 32-bit number, although its opcode says that it writes one.
    unsafe { rustix::ioctl::ioctl(&clone, Setter::<CLONE, u32>::new(original))? };
    Ok(clone.into())
}

/// Unregisters a backing file for passthrough. Handles that use it keep it.
pub fn close_backing(device: impl AsFd, id: u32) -> io::Result<()> {
    // SAFETY: the call reads one 32-bit number.
    unsafe { rustix::ioctl::ioctl(device, Setter::<BACKING_CLOSE, u32>::new(id)) }
        .map_err(Into::into)
}

/// Makes a descriptor that a library owns refer to `device` instead.
pub fn redirect(descriptor: BorrowedFd<'_>, device: impl AsFd) -> io::Result<()> {
    let (from, to) = (device.as_fd().as_raw_fd(), descriptor.as_raw_fd());
    // SAFETY: both are open, and `descriptor` stays open throughout.
    match unsafe { libc::dup3(from, to, libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
