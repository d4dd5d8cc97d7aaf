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
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::PROTOCOL_VERSION;
use crate::wire::direct::MountedFile;

const FUSE_MAGIC: rustix::fs::FsWord = 0x6573_5546;
const MARK: [u8; 6] = *b"tierio";
/// An answer of this size has room for the longest path.
const HANDLE_TOKEN_BYTES: usize = 4096 + 128;
const GROUP: u8 = 0xe7;

pub const SHOW_HANDLE_TOKEN: u32 = opcode::read::<[u8; HANDLE_TOKEN_BYTES]>(GROUP, 1);
/// Keeps what has been written and not synced from being published.
pub const DISCARD: u32 = opcode::none(GROUP, 2);
/// Keeps a file from being published before a sync or a close, so that it can still be discarded.
pub const KEEP_WHOLE: u32 = opcode::none(GROUP, 4);
pub const SHOW_VERSION: u32 = opcode::read::<[u8; HANDLE_TOKEN_BYTES]>(GROUP, 3);

/// Which node serves a mount.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeIdentity {
    pub instance: u64,
    pub cache_dir: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct HandleToken {
    pub node: NodeIdentity,
    pub file: MountedFile,
}

impl HandleToken {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Asks the file's mount for its token. Returns `None` for a file outside tierio's mounts.
    pub fn of(file: &File) -> Option<Self> {
        ask(file, SHOW_HANDLE_TOKEN)
    }
}

/// The version of an origin's file that a handle reads.
#[derive(Serialize, Deserialize)]
pub struct NodeVersion {
    pub object: [u8; 16],
    /// Whether `object` stands for the same bytes on every machine.
    pub is_universal: bool,
}

impl NodeVersion {
    pub fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    /// Returns `None` for a file outside tierio's mounts, or whose bytes are not yet an origin's.
    pub fn of(file: &File) -> Option<Self> {
        ask(file, SHOW_VERSION)
    }
}

fn encode(answer: &impl Serialize) -> Vec<u8> {
    let mut bytes =
        postcard::to_stdvec(&(MARK, PROTOCOL_VERSION, answer)).expect("it is plain data");
    bytes.resize(HANDLE_TOKEN_BYTES, 0);
    bytes
}

fn is_fuse(file: &File) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|system| system.f_type == FUSE_MAGIC)
}

fn ask<T: DeserializeOwned>(file: &File, request: u32) -> Option<T> {
    if !is_fuse(file) {
        return None;
    }
    let mut bytes = [0u8; HANDLE_TOKEN_BYTES];
    // SAFETY: FUSE writes no more than the size that the request's number holds.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), request as _, bytes.as_mut_ptr()) };
    match postcard::from_bytes(&bytes) {
        Ok((MARK, PROTOCOL_VERSION, answer)) if status == 0 => Some(answer),
        _ => None,
    }
}

/// Sends [`DISCARD`] for a file that has a handle token.
pub fn discard(file: &File) -> io::Result<()> {
    tell(file, DISCARD)
}

/// Sends [`KEEP_WHOLE`] for a file that has a handle token.
pub fn keep_whole(file: &File) -> io::Result<()> {
    tell(file, KEEP_WHOLE)
}

fn tell(file: &File, request: u32) -> io::Result<()> {
    // SAFETY: neither request takes an argument.
    match unsafe { libc::ioctl(file.as_raw_fd(), request as _) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
