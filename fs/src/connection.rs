//! A mount's connection to the kernel: making one, or taking over that of an earlier process.
//!
//! All threads read one descriptor. With one each, the kernel would fail the requests that they had
//! read as soon as the process died, unless the supervisor held them all.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use fuser::{Config, Filesystem, InitFlags, KernelConfig, Session};
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
use tierio_io::fuse;
use tierio_io::mounts::DeviceNumber;

const OPCODE_INIT: u32 = 26;
/// A `fuse_in_header` and a `fuse_init_in`.
const INIT_BYTES: u32 = 104;
/// The answer goes nowhere, so any size will do.
const READ_AHEAD_BYTES: u32 = 128 << 10;

/// What the kernel offered when the mount was made. A successor is offered the same, and must ask
/// for the same as its predecessor, since the kernel does not ask again.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KernelTerms {
    version: (u32, u32),
    capabilities: u64,
}

/// What a successor needs to know of a mount, beside its device.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KernelAttachment {
    pub(crate) terms: KernelTerms,
    /// The mount's device number, which tells it from a later mount at the same path.
    pub(crate) number: Option<DeviceNumber>,
}

impl KernelTerms {
    pub(crate) fn of(config: &KernelConfig) -> Self {
        let version = config.kernel_abi();
        Self { version: (version.0, version.1), capabilities: config.capabilities().bits() }
    }

    /// Whether the kernel can send a dead process's requests again, as Linux can from 6.9.
    pub fn can_resend(self) -> bool {
        InitFlags::from_bits_retain(self.capabilities).contains(InitFlags::FUSE_HAS_RESEND)
    }

    fn init_request(self) -> Vec<u8> {
        let capabilities = self.capabilities | InitFlags::FUSE_INIT_EXT.bits();
        let [low, high] = [0, 32].map(|shift| ((capabilities >> shift) & 0xffff_ffff) as u32);
        let header = [INIT_BYTES, OPCODE_INIT, 1, 0, 0, 0, 0, 0, 0, 0];
        let body = [self.version.0, self.version.1, READ_AHEAD_BYTES, low, high];
        let mut bytes: Vec<_> = header.into_iter().chain(body).flat_map(u32::to_ne_bytes).collect();
        bytes.resize(INIT_BYTES as usize, 0);
        bytes
    }
}

/// Mounts, and blocks until the kernel's `FUSE_INIT` has been answered. Returns the device too.
pub fn mount<F: Filesystem>(
    filesystem: F,
    mountpoint: &Path,
    config: &Config,
) -> io::Result<(Session<F>, OwnedFd)> {
    let session = Session::new(filesystem, mountpoint, config).map_err(explain)?;
    let device = session.as_fd().try_clone_to_owned()?;
    Ok((session, device))
}

/// Makes a session for a mount that exists. fuser insists on a handshake, so it gets one from a
/// socket, whose descriptor then becomes the device's.
pub fn take_over<F: Filesystem>(
    filesystem: F,
    device: &OwnedFd,
    terms: KernelTerms,
    config: &Config,
) -> io::Result<Session<F>> {
    let (kernel, own) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?;
    rustix::io::write(&kernel, &terms.init_request())?;
    let session = Session::from_fd(filesystem, own, config.acl, config.clone())?;
    // A process may have been killed while it was standing in.
    rustix::io::ioctl_fionbio(device, false)?;
    fuse::redirect(session.as_fd(), device)?;
    Ok(session)
}

/// For a kernel that cannot resend: makes the requests that this process has read fail when it dies.
/// They would otherwise wait for ever, and their programs could not be killed.
pub fn tie_requests_to_process<F: Filesystem>(session: &Session<F>) -> io::Result<()> {
    fuse::redirect(session.as_fd(), fuse::clone_device(session.as_fd())?)
}

pub fn explain(error: io::Error) -> io::Error {
    let cause = error.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
    let device = std::fs::OpenOptions::new().read(true).write(true).open("/dev/fuse");
    io::Error::other(match device {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => format!(
            "cannot open /dev/fuse: {error}; let this user open it (its usual mode is 666), or give the container that device"
        ),
        Err(error) => format!(
            "cannot open /dev/fuse: {error}; load the fuse module, or give the container that device"
        ),
        Ok(_) if cause.contains("no FUSE mount helper") => {
            "fusermount3 is missing; install the fuse3 package, or run as root with CAP_SYS_ADMIN"
                .into()
        }
        Ok(_) => cause,
    })
}
