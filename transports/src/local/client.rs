//! The client's end of the socket, which blocks.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::net::SendFlags;
use rustix::process::PidfdFlags;

use super::{address, body_for, decode, descriptors, encode, greeting, invalid, is_absent};
use super::{require_same_user, version_in};
use crate::anchor::Anchor;
use crate::wire::{Message, PROTOCOL_VERSION};

pub struct Client {
    socket: BufReader<UnixStream>,
}

impl Client {
    /// Gives `None` if no node is there, or it ended before it answered. After `timeout` without
    /// a byte, this and every later call gives `WouldBlock`.
    pub fn connect(cache_dir: &Path, timeout: Option<Duration>) -> io::Result<Option<Self>> {
        match Self::greet(cache_dir, timeout) {
            Err(error) if is_absent(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    fn greet(cache_dir: &Path, timeout: Option<Duration>) -> io::Result<Self> {
        let socket = UnixStream::connect(address(&Anchor::open(cache_dir)?))?;
        require_same_user(&socket)?;
        socket.set_read_timeout(timeout)?;
        socket.set_write_timeout(timeout)?;
        let mut client = Self { socket: BufReader::new(socket) };
        client.write_all(&greeting())?;
        let mut answer = [0; 8];
        client.socket.read_exact(&mut answer)?;
        match version_in(answer)? {
            PROTOCOL_VERSION.. => Ok(client),
            older => Err(invalid(format!(
                "it speaks protocol {older} and this program needs {PROTOCOL_VERSION}; restart it"
            ))),
        }
    }

    pub fn send(&mut self, request: &impl Message) -> io::Result<()> {
        self.write_all(&encode(request)?)
    }

    pub fn receive<T: Message>(&mut self) -> io::Result<T> {
        let mut header = [0; 4];
        self.socket.read_exact(&mut header)?;
        let mut body = body_for(header)?;
        self.socket.read_exact(&mut body)?;
        decode(&body)
    }

    /// Follows `Response::KvSession`. The node gets a way to see this process end, since a forked
    /// child may keep the socket open.
    pub fn receive_arena(&mut self) -> io::Result<OwnedFd> {
        let process = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
        descriptors::send(self.socket.get_ref(), process.as_ref().ok().map(AsFd::as_fd))?;
        descriptors::receive(self.socket.get_ref())?
            .ok_or_else(|| io::Error::other("its memory did not arrive; are too many files open?"))
    }

    /// Ends the connection even if a forked child has a copy of it.
    pub fn hang_up(&self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
    }

    /// Without `SIGPIPE`, which would end a C program whose node has gone.
    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = || rustix::net::send(self.socket.get_ref(), bytes, SendFlags::NOSIGNAL);
            bytes = &bytes[rustix::io::retry_on_intr(send)?..];
        }
        Ok(())
    }
}
