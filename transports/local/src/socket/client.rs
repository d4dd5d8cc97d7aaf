//! The client's end of the socket, which blocks.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use tierio_io::anchor::{Anchor, path_of};

use super::peer::{await_exit, own_pidfd, require_same_user};
use super::{UPGRADE_GREETING, version_in};
use super::{address, decode, descriptors, encode, greeting, invalid, is_absent, length_in};
use crate::wire::{Message, PROTOCOL_VERSION};

/// A process that dies takes the connections that it has accepted along. Its successor has the rest.
const TRIES_TO_CONNECT: usize = 3;

/// How a client waits for the node. By default it waits for ever.
#[derive(Clone, Copy, Default)]
pub struct Waiting {
    /// After this long without a byte, a call gives `WouldBlock`.
    pub timeout: Option<Duration>,
    /// This is asked after each signal. If it returns true, the call gives `ConnectionAborted`.
    pub should_stop: Option<fn() -> bool>,
}

struct Socket {
    stream: UnixStream,
    waiting: Waiting,
    is_tenants: bool,
}

impl Socket {
    fn connect(cache_dir: &Path, waiting: Waiting) -> io::Result<Self> {
        let socket = Self::connect_to(&address(&Anchor::open(cache_dir)?), waiting, false)?;
        require_same_user(&socket.stream)?;
        Ok(socket)
    }

    /// It goes through a descriptor, since the path may be too long for an address.
    fn connect_as_tenant(path: &Path, waiting: Waiting) -> io::Result<Self> {
        let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        Self::connect_to(&path_of(&file), waiting, true)
    }

    fn connect_to(address: &Path, waiting: Waiting, is_tenants: bool) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::STREAM);
        let stream = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?.into();
        let mut socket = Socket { stream, waiting, is_tenants };
        // The timeout is set first, since connecting to a node that has stopped accepting can wait
        // too.
        socket.set_waiting(waiting)?;
        let address = SocketAddrUnix::new(address)?;
        socket.call(|stream| rustix::net::connect(stream, &address))?;
        Ok(socket)
    }

    fn call<T>(&self, mut call: impl FnMut(&UnixStream) -> rustix::io::Result<T>) -> io::Result<T> {
        loop {
            match call(&self.stream) {
                Err(Errno::INTR) if self.waiting.should_stop.is_some_and(|ask| ask()) => {
                    return Err(io::ErrorKind::ConnectionAborted.into());
                }
                Err(Errno::INTR) => {}
                other => return Ok(other?),
            }
        }
    }

    fn set_waiting(&mut self, waiting: Waiting) -> io::Result<()> {
        self.waiting = waiting;
        self.stream.set_read_timeout(waiting.timeout)?;
        self.stream.set_write_timeout(waiting.timeout)
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.call(|stream| rustix::io::read(stream, &mut *buffer))
    }
}

/// Connects to the node, which passes the connection on. Gives `None` if no node is there.
pub fn connect_to_supervisor(cache_dir: &Path) -> io::Result<Option<UnixStream>> {
    match Socket::connect(cache_dir, Waiting::default()) {
        Ok(Socket { mut stream, .. }) => {
            // If this fails the node has hung up, which the caller sees as it reads.
            let _ = stream.write_all(UPGRADE_GREETING);
            Ok(Some(stream))
        }
        Err(error) if is_absent(&error) => Ok(None),
        Err(error) => Err(error),
    }
}

pub struct Client {
    socket: BufReader<Socket>,
    node_process: Option<OwnedFd>,
}

impl Client {
    /// Gives `None` if no node is there, or it ended before it answered.
    pub fn connect(cache_dir: &Path, waiting: Waiting) -> io::Result<Option<Self>> {
        Self::keep_trying(|| Socket::connect(cache_dir, waiting))
    }

    /// As [`Self::connect`], to a tenant's socket.
    pub fn connect_as_tenant(socket: &Path, waiting: Waiting) -> io::Result<Option<Self>> {
        Self::keep_trying(|| Socket::connect_as_tenant(socket, waiting))
    }

    fn keep_trying(connect: impl Fn() -> io::Result<Socket>) -> io::Result<Option<Self>> {
        let mut tries = (0..TRIES_TO_CONNECT).map(|_| Self::greet(connect()?));
        tries.find(|outcome| !outcome.as_ref().is_err_and(is_absent)).transpose()
    }

    pub fn set_waiting(&mut self, waiting: Waiting) -> io::Result<()> {
        self.socket.get_mut().set_waiting(waiting)
    }

    fn greet(socket: Socket) -> io::Result<Self> {
        let mut client = Self { socket: BufReader::new(socket), node_process: None };
        client.write_all(&greeting())?;
        let mut answer = [0; 8];
        client.socket.read_exact(&mut answer)?;
        match version_in(answer)? {
            PROTOCOL_VERSION => Ok(client),
            other => Err(invalid(format!(
                "it speaks protocol {other} and this program needs {PROTOCOL_VERSION}; restart it"
            ))),
        }
    }

    pub fn send(&mut self, request: &impl Message) -> io::Result<()> {
        self.write_all(&encode(request)?)
    }

    pub fn receive<T: Message>(&mut self) -> io::Result<T> {
        let mut header = [0; 4];
        self.socket.read_exact(&mut header)?;
        let mut body = vec![0; length_in(header)?];
        self.socket.read_exact(&mut body)?;
        decode(&body)
    }

    /// Receives the arena after `Response::KvSession`. It first sends the node a pidfd by which to
    /// see this process end, since a forked child may keep the socket open, and gets one in return.
    pub fn receive_arena(&mut self) -> io::Result<OwnedFd> {
        let process = own_pidfd().filter(|_| !self.socket.get_ref().is_tenants);
        self.send_descriptor(process.as_ref().map(AsFd::as_fd))?;
        let arena = self.receive_descriptor()?;
        self.node_process = self.receive_descriptor()?;
        arena.ok_or_else(|| io::Error::other("its memory did not arrive; are too many files open?"))
    }

    /// Call this only once the node has answered all that was sent, or the node's buffered read
    /// would drop the descriptor.
    pub fn send_descriptor(&mut self, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        descriptors::send(&self.socket.get_ref().stream, descriptor)
    }

    /// The descriptor must be the whole of an answer, or our buffered read would drop it.
    pub fn receive_descriptor(&mut self) -> io::Result<Option<OwnedFd>> {
        descriptors::receive(&self.socket.get_ref().stream)
    }

    /// Whether the node is still connected. No answer may be due, since any byte counts as a
    /// hang-up.
    pub fn is_open(&self) -> bool {
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
        matches!(
            rustix::net::recv(&self.socket.get_ref().stream, &mut [0], flags),
            Err(Errno::AGAIN)
        )
    }

    /// Waits for a node that has hung up to exit, since its socket may close before its NICs have
    /// stopped writing.
    pub fn await_node_exit(&self) {
        await_exit(self.node_process.as_ref());
    }

    /// Ends the connection even if a forked child has a copy of it.
    pub fn hang_up(&self) {
        let _ = self.socket.get_ref().stream.shutdown(Shutdown::Both);
    }

    /// Writes without raising `SIGPIPE`, which would end a C program whose node has gone.
    fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let send = |stream: &UnixStream| rustix::net::send(stream, bytes, SendFlags::NOSIGNAL);
            bytes = &bytes[self.socket.get_ref().call(send)?..];
        }
        Ok(())
    }
}
