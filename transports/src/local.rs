//! The Unix socket in a cache directory, by which its user reaches the node.
//!
//! Each side opens with a magic number and its protocol version. After that a message is a
//! little-endian 32-bit length and that many bytes.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::wire::{PROTOCOL_VERSION, Request, Response};

const SOCKET_NAME: &str = "node.sock";
const MAGIC: &[u8; 4] = b"TIOL";
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// A socket's address holds only 107 bytes, so it goes through the directory's descriptor.
fn address(directory: &File) -> PathBuf {
    format!("/proc/self/fd/{}/{SOCKET_NAME}", directory.as_raw_fd()).into()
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

/// Credentials and cached bytes cross the socket, so both ends must be the same user.
fn require_same_user(socket: impl AsFd) -> io::Result<()> {
    let peer = rustix::net::sockopt::socket_peercred(socket)?.uid;
    if peer == rustix::process::geteuid() {
        return Ok(());
    }
    let message = format!("it belongs to user {}; run the command as that user", peer.as_raw());
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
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

fn body_for(header: [u8; 4]) -> io::Result<Vec<u8>> {
    let length = checked_length(u32::from_le_bytes(header) as usize)?;
    Ok(vec![0; length as usize])
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| invalid(format!("unreadable message: {error}")))
}

pub struct Client {
    socket: UnixStream,
}

impl Client {
    /// Gives `None` if no node is there, or it ended before it answered.
    pub fn connect(cache_dir: &Path) -> io::Result<Option<Self>> {
        match Self::greet(cache_dir) {
            Err(error) if is_absent(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    fn greet(cache_dir: &Path) -> io::Result<Self> {
        let mut socket = UnixStream::connect(address(&File::open(cache_dir)?))?;
        require_same_user(&socket)?;
        socket.write_all(&greeting())?;
        let mut answer = [0; 8];
        socket.read_exact(&mut answer)?;
        match version_in(answer)? {
            PROTOCOL_VERSION.. => Ok(Self { socket }),
            older => Err(invalid(format!(
                "it speaks protocol {older} and this program needs {PROTOCOL_VERSION}; restart it"
            ))),
        }
    }

    pub fn send(&mut self, request: &Request) -> io::Result<()> {
        self.socket.write_all(&encode(request)?)
    }

    pub fn receive(&mut self) -> io::Result<Response> {
        let mut header = [0; 4];
        self.socket.read_exact(&mut header)?;
        let mut body = body_for(header)?;
        self.socket.read_exact(&mut body)?;
        decode(&body)
    }
}

/// Whether `error` means that the other end is not there.
pub fn is_absent(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        error.kind(),
        NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
    )
}

pub struct Listener {
    socket: tokio::net::UnixListener,
    directory: File,
}

impl Listener {
    /// Replaces any socket that is there, so the caller must hold the directory's lock.
    pub fn bind(cache_dir: &Path) -> io::Result<Self> {
        let directory = File::open(cache_dir)?;
        let address = address(&directory);
        let _ = std::fs::remove_file(&address);
        let socket = tokio::net::UnixListener::bind(&address)?;
        std::fs::set_permissions(&address, PermissionsExt::from_mode(0o600))?;
        Ok(Self { socket, directory })
    }

    pub async fn accept(&self) -> io::Result<Connection> {
        Ok(Connection { socket: self.socket.accept().await?.0 })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(address(&self.directory));
    }
}

/// The node's end of a client's connection.
pub struct Connection {
    socket: tokio::net::UnixStream,
}

impl Connection {
    pub async fn greet(&mut self) -> io::Result<()> {
        require_same_user(&self.socket)?;
        let mut theirs = [0; 8];
        self.socket.read_exact(&mut theirs).await?;
        self.socket.write_all(&greeting()).await?;
        match version_in(theirs)? {
            ..=PROTOCOL_VERSION => Ok(()),
            newer => Err(invalid(format!("the client speaks the newer protocol {newer}"))),
        }
    }

    pub async fn receive(&mut self) -> io::Result<Request> {
        let mut header = [0; 4];
        self.socket.read_exact(&mut header).await?;
        let mut body = body_for(header)?;
        self.socket.read_exact(&mut body).await?;
        decode(&body)
    }

    pub async fn send(&mut self, response: &Response) -> io::Result<()> {
        self.socket.write_all(&encode(response)?).await
    }

    /// For use while a request is being served, when a client has nothing to say but goodbye.
    pub async fn hung_up(&mut self) {
        let _ = self.socket.read_u8().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn connection_after(bytes: &[u8]) -> (Connection, UnixStream) {
        let temporary = tempfile::tempdir().unwrap();
        let deep = temporary.path().join("d".repeat(200));
        std::fs::create_dir(&deep).unwrap();
        let listener = Listener::bind(&deep).unwrap();
        let mut client = UnixStream::connect(address(&listener.directory)).unwrap();
        client.write_all(bytes).unwrap();
        (listener.accept().await.unwrap(), client)
    }

    #[tokio::test]
    async fn a_newer_protocol_is_refused_by_name() {
        let (mut connection, _client) = connection_after(b"TIOL\x09\0\0\0").await;
        let error = connection.greet().await.unwrap_err();
        assert_eq!(error.to_string(), "the client speaks the newer protocol 9");
    }

    #[tokio::test]
    async fn an_oversized_message_is_refused_unread() {
        let (mut connection, _client) = connection_after(b"TIOL\x01\0\0\0\xff\xff\xff\xff").await;
        connection.greet().await.unwrap();
        let error = connection.receive().await.err().unwrap();
        assert!(error.to_string().contains("exceeds the limit"), "{error}");
    }
}
