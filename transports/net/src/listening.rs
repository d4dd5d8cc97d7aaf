//! Taking connections from other nodes.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tierio_io::timeout::timeout_ignoring_pauses;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::auth::HandshakeRole;
use super::connection::PeerConnection;
use super::handshake::{ChannelReply, ChannelRequest, Greeting, Probed, Welcome};
use super::nic_set::PortChannel;
use super::socket::{self, PeerStream};
use super::{
    ConnectionPool, Endpoint, Fabric, Marks, NicSet, PeerAddress, count_for_warning, malformed,
};

/// Beyond this many handshakes the oldest is dropped, so that strangers who stall cannot keep
/// members out.
pub(super) const MAX_HANDSHAKES: usize = 1024;
const MAX_CONNECTIONS: usize = 16384;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

struct PeerListener {
    endpoint: Arc<Endpoint>,
    fabric: Fabric,
    connections: Arc<Semaphore>,
    callers: Mutex<HashMap<u64, Weak<ConnectionPool>>>,
}

impl Endpoint {
    /// Starts accepting connections if the settings have an address. It blocks while that is
    /// resolved.
    pub fn listen(self: &Arc<Self>) -> io::Result<()> {
        let Some(address) = &self.settings.listen else { return Ok(()) };
        let socket = self.bind(address).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        })?;
        let _ = self.listening_at.set(socket.local_addr()?);
        let listener = PeerListener {
            endpoint: self.clone(),
            fabric: address.fabric.unwrap_or(Fabric::Tcp),
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            callers: Mutex::default(),
        };
        tokio::spawn(Arc::new(listener).keep_accepting(socket));
        Ok(())
    }

    fn bind(&self, address: &PeerAddress) -> io::Result<TcpListener> {
        let resolved = (&*address.host, address.port).to_socket_addrs()?.next();
        let resolved = resolved.ok_or_else(|| io::Error::other("the name has no address"))?;
        if self.settings.key.is_none() && needs_key(resolved.ip()) {
            return Err(io::Error::other("beyond loopback that needs --pool-key-file"));
        }
        socket::listen(resolved, self.settings.lanes.demand)
    }
}

pub(super) fn needs_key(listening_on: IpAddr) -> bool {
    !listening_on.to_canonical().is_loopback()
}

impl PeerListener {
    async fn keep_accepting(self: Arc<Self>, listener: TcpListener) {
        let mut handshakes: VecDeque<AbortHandle> = VecDeque::new();
        loop {
            let Ok((socket, from)) = listener.accept().await else {
                handshakes.pop_front().inspect(|oldest| oldest.abort());
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                continue;
            };
            handshakes.retain(|handshake| !handshake.is_finished());
            if handshakes.len() == MAX_HANDSHAKES {
                handshakes.pop_front().inspect(|oldest| oldest.abort());
            }
            handshakes.push_back(tokio::spawn(self.clone().receive(socket, from)).abort_handle());
        }
    }

    async fn receive(self: Arc<Self>, socket: TcpStream, from: SocketAddr) {
        let limit = self.endpoint.settings.step_limit();
        let outcome = timeout_ignoring_pauses(limit, self.welcome(socket)).await;
        let too_slow = |_| Err(io::Error::other("its handshake took too long"));
        if let Err(error) = outcome.unwrap_or_else(too_slow)
            && let Some(count) = count_for_warning(&self.endpoint.counters.refused_connections)
        {
            tracing::warn!(%from, count, "refused a connection: {error}");
        }
    }

    async fn welcome(&self, socket: TcpStream) -> io::Result<()> {
        let (endpoint, descriptor) = (&self.endpoint, socket.as_fd().try_clone_to_owned()?);
        let mut stream = endpoint.admit(socket, HandshakeRole::Listener).await?;
        let place = self.connections.clone().try_acquire_owned().map_err(|_| {
            io::Error::other(format!("the node has {MAX_CONNECTIONS} connections, its limit"))
        })?;
        let Greeting { connection_pool, lane, marks } = stream.receive().await?;
        // Answers stay in their lane even if only the dialer was told of it.
        let marks = endpoint.settings.lanes[lane].or(marks);
        socket::mark(descriptor, marks)?;
        stream.send(&self.describe(marks)).await?;
        let channel = match stream.receive().await? {
            Some(request) => match self.accept_channel(&mut stream, request, marks).await? {
                None => return Ok(()),
                channel => channel,
            },
            None => None,
        };
        let connection =
            PeerConnection::start(&self.connection_pool_of(connection_pool), stream, lane, channel);
        tokio::spawn(async move {
            connection.closed().await;
            drop(place);
        });
        Ok(())
    }

    fn nic_set(&self) -> Option<&Arc<NicSet>> {
        self.endpoint.nic_set.as_ref().filter(|nic_set| nic_set.fabric() == Some(self.fabric))
    }

    fn describe(&self, marks: Marks) -> Welcome {
        let without_nics = || Err(format!("it listens on {}://", self.fabric));
        Welcome {
            identity: self.endpoint.identity,
            fabric: self.fabric,
            marks,
            devices: self.nic_set().map_or_else(without_nics, NicSet::devices),
            probe_offset: self.nic_set().map_or(0, |nic_set| nic_set.bounce.probe_offset()),
        }
    }

    /// Sets up our end of a channel. Returns `None` if it does not work, which the dialer reports.
    async fn accept_channel(
        &self,
        stream: &mut PeerStream,
        ChannelRequest { device, info }: ChannelRequest,
        marks: Marks,
    ) -> io::Result<Option<PortChannel>> {
        let nic_set = self
            .nic_set()
            .ok_or_else(|| malformed("it asked for a channel that was not offered"))?;
        let channel =
            async { nic_set.open_channel(device, marks).await?.connect(info).await }.await;
        let reply: ChannelReply =
            channel.as_ref().map(|channel| channel.endpoint_info()).map_err(ToString::to_string);
        stream.send(&reply).await?;
        let Ok(channel) = channel else { return Ok(None) };
        Ok(stream.receive().await.ok().map(|Probed| channel))
    }

    fn connection_pool_of(&self, id: u64) -> Arc<ConnectionPool> {
        let mut callers = self.callers.lock();
        if let Some(connection_pool) =
            callers.get(&id).and_then(Weak::upgrade).filter(|one| one.is_up())
        {
            return connection_pool;
        }
        callers.retain(|_, connection_pool| connection_pool.strong_count() > 0);
        let connection_pool = ConnectionPool::new(self.endpoint.clone(), None);
        callers.insert(id, Arc::downgrade(&connection_pool));
        self.endpoint.new_caller.notify_waiters();
        connection_pool
    }
}
