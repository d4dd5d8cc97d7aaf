//! The node's end of the socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tierio_io::anchor::Anchor;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::peer::{PeerProcess, own_pidfd, peer_pidfd, require_same_user};
use super::{UPGRADE_GREETING, version_in};
use super::{address, decode, descriptors, encode, greeting, invalid, length_in};
use crate::wire::tenant::MAX_TENANT_REQUEST_BYTES;
use crate::wire::{Message, PROTOCOL_VERSION, Response};

pub struct Listener {
    socket: tokio::net::UnixListener,
    directory: Anchor,
}

impl Listener {
    /// Replaces any socket that is there, so the caller must hold the directory's lock.
    pub fn bind(cache_dir: &Path) -> io::Result<Self> {
        let directory = Anchor::open(cache_dir)?;
        let address = address(&directory);
        let _ = std::fs::remove_file(&address);
        let socket = tokio::net::UnixListener::bind(&address)?;
        std::fs::set_permissions(&address, PermissionsExt::from_mode(0o600))?;
        Ok(Self { socket, directory })
    }

    /// Takes over the socket of an earlier process, with the clients that have connected since.
    pub fn inherit(cache_dir: &Path, socket: OwnedFd) -> io::Result<Self> {
        let socket = tokio::net::UnixListener::from_std(socket.into())?;
        Ok(Self { socket, directory: Anchor::open(cache_dir)? })
    }

    pub async fn accept(&self) -> io::Result<Connection> {
        Ok(Connection::new(self.socket.accept().await?.0, None))
    }

    /// Removes the socket, for a node that has no successor.
    pub fn remove(self) {
        let _ = std::fs::remove_file(address(&self.directory));
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[derive(Debug, PartialEq)]
pub enum ClientGreeting {
    Client,
    /// The connection is for the supervisor. Nothing more has been read from it.
    Upgrade,
}

const REFUSAL_READ_WITHIN: Duration = Duration::from_secs(2);
/// A tenant's request of up to this size is not counted, so large ones cannot keep it out.
const SMALL_REQUEST_BYTES: usize = 256 << 10;
const ROOM_FOR_REQUEST_WITHIN: Duration = Duration::from_secs(5);

/// The node's end of a client's connection.
pub struct Connection {
    socket: BufReader<UnixStream>,
    /// What is left for the large requests of the connection's tenant, if it has one.
    tenant_request_bytes: Option<Arc<Semaphore>>,
    /// The room of the large requests that may still be kept, each with its number.
    request_rooms: Vec<(u64, OwnedSemaphorePermit)>,
    requests: u64,
}

impl Connection {
    pub(super) fn new(socket: UnixStream, tenant_request_bytes: Option<Arc<Semaphore>>) -> Self {
        Self {
            socket: BufReader::new(socket),
            tenant_request_bytes,
            request_rooms: Vec::new(),
            requests: 0,
        }
    }

    fn is_tenants(&self) -> bool {
        self.tenant_request_bytes.is_some()
    }

    pub fn peer(&self) -> io::Result<PeerProcess> {
        PeerProcess::of(self)
    }

    pub async fn greet(&mut self) -> io::Result<ClientGreeting> {
        if !self.is_tenants() {
            require_same_user(&*self)?;
        }
        let mut theirs = [0; 8];
        self.socket.read_exact(&mut theirs).await?;
        if theirs == *UPGRADE_GREETING && !self.is_tenants() {
            return Ok(ClientGreeting::Upgrade);
        }
        self.socket.write_all(&greeting()).await?;
        match version_in(theirs)? {
            PROTOCOL_VERSION => Ok(ClientGreeting::Client),
            other => {
                let age = if other > PROTOCOL_VERSION { "newer" } else { "older" };
                let cause = format!("the client speaks the {age} protocol {other}");
                // A client that takes any newer greeting would mistake a hang-up for a node that
                // has ended. Every version has a failure in this form.
                let cure =
                    format!("and the node {PROTOCOL_VERSION}; install the same release of both");
                let _ = self.send(&Response::Failed(format!("{cause} {cure}"))).await;
                let _ = tokio::time::timeout(REFUSAL_READ_WITHIN, self.closed()).await;
                Err(invalid(cause))
            }
        }
    }

    /// A request that a tenant has no room for is skipped, and gives `QuotaExceeded`.
    pub async fn receive<T: Message>(&mut self) -> io::Result<T> {
        let mut header = [0; 4];
        self.socket.read_exact(&mut header).await?;
        let len = length_in(header)?;
        self.requests += 1;
        if let Err(cause) = self.take_room_for(len).await {
            let mut body = (&mut self.socket).take(len as u64);
            tokio::io::copy(&mut body, &mut tokio::io::sink()).await?;
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, cause));
        }
        let mut body = vec![0; len];
        self.socket.read_exact(&mut body).await?;
        decode(&body)
    }

    async fn take_room_for(&mut self, len: usize) -> Result<(), String> {
        let left = self.tenant_request_bytes.clone().filter(|_| len > SMALL_REQUEST_BYTES);
        let Some(left) = left else { return Ok(()) };
        let permits = u32::try_from(len).ok().filter(|_| len <= MAX_TENANT_REQUEST_BYTES);
        let limit = MAX_TENANT_REQUEST_BYTES;
        let permits = permits
            .ok_or_else(|| format!("the call has {len} bytes, and a tenant's limit is {limit}"))?;
        let room = tokio::time::timeout(ROOM_FOR_REQUEST_WITHIN, left.acquire_many_owned(permits));
        let cause = "the tenant has too many large calls under way; use smaller batches";
        let room = room.await.ok().and_then(Result::ok).ok_or(cause)?;
        self.request_rooms.push((self.requests, room));
        Ok(())
    }

    /// Says that nothing is kept of any request. A batch needs its own for all its steps.
    pub fn forget_requests(&mut self) {
        self.request_rooms.clear();
    }

    pub fn forget_earlier_requests(&mut self) {
        self.request_rooms.retain(|(number, _)| *number == self.requests);
    }

    pub async fn send(&mut self, response: &impl Message) -> io::Result<()> {
        self.socket.write_all(&encode(response)?).await
    }

    /// Returns when the client hangs up. Use it only while serving a request, when no byte is due.
    pub async fn hung_up(&mut self) {
        let _ = self.socket.read_u8().await;
    }

    /// Returns once the client has closed its end, whatever it sends before that.
    pub async fn closed(&mut self) {
        let _ = tokio::io::copy(&mut self.socket, &mut tokio::io::sink()).await;
    }

    /// The other half of [`super::Client::receive_arena`].
    pub async fn send_arena(&mut self, memfd: BorrowedFd<'_>) -> io::Result<ClientProcess> {
        // No descriptor is taken from a tenant, and it gets none but its memory's.
        let (process, own_process) = match self.is_tenants() {
            true => (self.socket.read_u8().await.map(|_| peer_pidfd(&*self))?, None),
            false => (self.receive_descriptor().await?, own_pidfd()),
        };
        self.send_descriptor(Some(memfd)).await?;
        self.send_descriptor(own_process.as_ref().map(AsFd::as_fd)).await?;
        Ok(ClientProcess::watch(process))
    }

    pub async fn receive_descriptor(&mut self) -> io::Result<Option<OwnedFd>> {
        let socket = self.socket.get_ref();
        socket.async_io(Interest::READABLE, || descriptors::receive(socket)).await
    }

    pub async fn send_descriptor(&mut self, descriptor: Option<BorrowedFd<'_>>) -> io::Result<()> {
        let socket = self.socket.get_ref();
        socket.async_io(Interest::WRITABLE, || descriptors::send(socket, descriptor)).await
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}

/// A client's process.
pub struct ClientProcess(Option<AsyncFd<OwnedFd>>);

impl ClientProcess {
    #[allow(unsafe_code)]
    fn watch(pidfd: Option<OwnedFd>) -> Self {
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is held.
        let register =
            |pidfd| unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) };
        Self(pidfd.and_then(|pidfd| register(pidfd).ok()))
    }

    pub fn pidfd(&self) -> Option<BorrowedFd<'_>> {
        self.0.as_ref().map(|pidfd| pidfd.get_ref().as_fd())
    }

    /// Waits for the process to exit. It never returns for a client that could not send its pidfd.
    pub async fn exited(&self) {
        match &self.0 {
            Some(pidfd) if pidfd.readable().await.is_ok() => {}
            _ => std::future::pending().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::wire::Request;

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
    async fn another_protocol_is_refused_by_name() {
        for (greeting, name) in
            [(b"TIOL\x09\0\0\0", "newer protocol 9"), (b"TIOL\0\0\0\0", "older protocol 0")]
        {
            let (mut connection, mut client) = connection_after(greeting).await;
            client.shutdown(Shutdown::Write).unwrap();
            let error = connection.greet().await.unwrap_err();
            assert_eq!(error.to_string(), format!("the client speaks the {name}"));
            drop(connection);
            let mut told = Vec::new();
            client.read_to_end(&mut told).unwrap();
            // After the greeting and the message's length, 1 is a failure in protocol 1 too.
            assert!(told[12] == 1 && String::from_utf8_lossy(&told).contains(name));
        }
    }

    #[tokio::test]
    async fn an_oversized_message_is_refused_unread() {
        let (mut connection, _client) =
            connection_after(&[crate::socket::greeting(), vec![0xff; 4]].concat()).await;
        connection.greet().await.unwrap();
        let error = connection.receive::<Request>().await.err().unwrap();
        assert!(error.to_string().contains("exceeds the limit"), "{error}");
    }
}
