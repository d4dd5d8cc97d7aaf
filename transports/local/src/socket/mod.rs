//! The Unix sockets of a node: the one in its cache directory, and one for each tenant.
//!
//! On the first, each side checks that the other runs as the same user. A tenant's socket is guarded
//! by its owner and mode. Each side opens with a magic number and its
//! protocol version. Any other version is refused. After that a message is a little-endian 32-bit
//! length and that many bytes.
//!
//! [`Client`] blocks, so that programs which use the SDK need no async runtime. The node's end is
//! [`Listener`] or [`TenantListener`], and [`Connection`].

mod client;
pub mod descriptors;
pub mod handle_token;
mod peer;
mod server;
mod tenant;

use std::io;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tierio_io::anchor::Anchor;

use crate::wire::PROTOCOL_VERSION;
pub use client::{Client, Waiting, connect_to_supervisor};
pub use peer::PeerProcess;
pub use server::{ClientGreeting, ClientProcess, Connection, Listener};
pub use tenant::{NewSocket, TenantListener};

const SOCKET_NAME: &str = "node.sock";
const MAGIC: &[u8; 4] = b"TIOL";
/// The greeting of `tierio upgrade`, which every version passes on to its supervisor.
const UPGRADE_GREETING: &[u8; 8] = b"TIOU\0\0\0\0";
const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// A socket's address holds only 107 bytes, so it goes through the directory's descriptor.
fn address(directory: &Anchor) -> PathBuf {
    directory.path().join(SOCKET_NAME)
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message)
}

fn greeting() -> Vec<u8> {
    [*MAGIC, PROTOCOL_VERSION.to_le_bytes()].concat()
}

fn version_in(greeting: [u8; 8]) -> io::Result<u32> {
    match greeting {
        [m, a, g, i, version @ ..] if [m, a, g, i] == *MAGIC => Ok(u32::from_le_bytes(version)),
        _ => Err(invalid("the peer does not speak tierio's protocol".into())),
    }
}

fn checked_length(length: usize) -> io::Result<u32> {
    u32::try_from(length).ok().filter(|_| length <= MAX_MESSAGE_BYTES).ok_or_else(|| {
        invalid(format!("a message of {length} bytes exceeds the limit of {MAX_MESSAGE_BYTES}"))
    })
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = checked_length(frame.len() - 4)?;
    frame[..4].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

fn length_in(header: [u8; 4]) -> io::Result<usize> {
    Ok(checked_length(u32::from_le_bytes(header) as usize)? as usize)
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| invalid(format!("unreadable message: {error}")))
}

/// Whether `error` means that the other end is not there.
pub fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        error.kind(),
        NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
    )
}
