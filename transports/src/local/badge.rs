//! What a client asks of a mount about a file that it has open, by `ioctl`.
//!
//! So the kernel resolves the path, checks the permissions and fixes the version, whatever the
//! client's mount namespace.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::ioctl::opcode;
use serde::{Deserialize, Serialize};

use crate::wire::PROTOCOL_VERSION;
use crate::wire::direct::OpenFile;

const FUSE_MAGIC: rustix::fs::FsWord = 0x6573_5546;
const MARK: [u8; 6] = *b"tierio";
/// Room for the longest path.
const BADGE_BYTES: usize = 4096 + 128;
const GROUP: u8 = 0xe7;

pub const SHOW_BADGE: u32 = opcode::read::<[u8; BADGE_BYTES]>(GROUP, 1);
/// Keeps what has been written and not synced from being published.
pub const DISCARD: u32 = opcode::none(GROUP, 2);

/// Which node serves a mount.
#[derive(Clone, Serialize, Deserialize)]
pub struct Nameplate {
    pub instance: u64,
    pub cache_dir: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct Badge {
    pub node: Nameplate,
    pub file: OpenFile,
}

impl Badge {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes =
            postcard::to_stdvec(&(MARK, PROTOCOL_VERSION, self)).expect("it is plain data");
        bytes.resize(BADGE_BYTES, 0);
        bytes
    }

    /// `None` for a file outside tierio's mounts.
    pub fn of(file: &File) -> Option<Self> {
        rustix::fs::fstatfs(file).ok().filter(|system| system.f_type == FUSE_MAGIC)?;
        let mut bytes = [0u8; BADGE_BYTES];
        // SAFETY: FUSE writes no more than the size that the request's number holds.
        let status = unsafe { libc::ioctl(file.as_raw_fd(), SHOW_BADGE as _, bytes.as_mut_ptr()) };
        match postcard::from_bytes(&bytes) {
            Ok((MARK, PROTOCOL_VERSION.., badge)) if status == 0 => Some(badge),
            _ => None,
        }
    }
}

/// For a file that has a badge.
pub fn discard(file: &File) -> io::Result<()> {
    // SAFETY: the request takes no argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), DISCARD as _) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
