//! Nodes that each have a thread of their own, so that they can be frozen and killed.

use std::io;
use std::os::fd::AsFd;
use std::sync::{Arc, Weak, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use tierio_io::arena::{Arena, ClientMemory};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::service::{self, Request, Values};
use super::{MIB, Side, Transport, until};
use crate::{
    Endpoint, Fabric, Identity, Key, Lane, Lanes, NicSet, Peer, PeerAddress, Registered, Room,
    Settings, urma, verbs,
};

/// An arena of this size has two bounce slots.
const ARENA_BYTES: usize = 12 * MIB;
/// Nobody is taken for dead merely because the machine is busy.
const LONG_TIMEOUT: Duration = Duration::from_secs(20);
/// This timeout is for tests that wait for it to pass.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(1);

/// A node that has not started, and can still be changed.
pub struct NodeBuilder {
    pub settings: Settings,
    pub arena: Arc<Arena>,
    pub nic_set: Option<Arc<NicSet>>,
}

impl NodeBuilder {
    pub fn new(transport: &impl Transport, side: Side, nics: usize) -> Self {
        let arena = Arena::new(ARENA_BYTES).unwrap();
        let address =
            PeerAddress { fabric: Some(transport.fabric()), host: "127.0.0.1".into(), port: 0 };
        let settings = Settings {
            listen: Some(address).filter(|_| side == Side::Listener),
            key: Some(Key::derive(b"the pool's key")),
            tls: transport.has_tls(),
            timeout: LONG_TIMEOUT,
            lanes: Lanes::default(),
            verbs: verbs::VerbsSettings::default(),
            urma: urma::UrmaSettings::default(),
        };
        Self { settings, nic_set: transport.nic_set(side, nics, &arena), arena }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    pub fn start(self) -> Node {
        self.nic_set.iter().for_each(|nic_set| nic_set.open());
        self.start_unopened().unwrap()
    }

    pub fn start_unopened(self) -> io::Result<Node> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<()>());
        let thread = std::thread::spawn(move || {
            drop(runtime.block_on(stopped));
            runtime.shutdown_background();
        });
        let values = Values::new(&self.arena);
        let identity = Identity { node: 7, instance: fastrand::u64(..), capacity_bytes: 1 << 30 };
        let service: Weak<Values> = Arc::downgrade(&values);
        let endpoint = Endpoint::new(self.settings, identity, self.nic_set, service);
        let node =
            Node { endpoint, values, arena: self.arena, handle, running: Some((stop, thread)) };
        let listening = {
            let _entered = node.handle.enter();
            node.endpoint.listen()
        };
        listening.map(|()| node)
    }
}

pub struct Node {
    pub endpoint: Arc<Endpoint>,
    pub values: Arc<Values>,
    pub arena: Arc<Arena>,
    handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Node {
    pub fn address(&self) -> PeerAddress {
        self.endpoint.address().unwrap()
    }

    /// A client's own mapping of its memory, and the node's.
    pub fn register(&self, len: usize) -> (ClientMemory, Arc<Registered>) {
        let own = ClientMemory::allocate(len).unwrap();
        let copy = own.handle().as_fd().try_clone_to_owned().unwrap();
        (own, self.endpoint.register(ClientMemory::map(copy).unwrap()))
    }

    pub fn dial(&self, address: PeerAddress, width: usize) -> Arc<Peer> {
        let _entered = self.handle.enter();
        self.endpoint.peer(address, width)
    }

    /// Stops the node until the result is dropped. Its kernel and NICs go on, as under `SIGSTOP`.
    pub async fn freeze(&self) -> impl Sized + use<> {
        let ((thaw, thawed), (frozen, is_frozen)) = (mpsc::channel::<()>(), oneshot::channel());
        self.handle.spawn(async move {
            frozen.send(()).unwrap();
            thawed.recv().unwrap_err();
        });
        is_frozen.await.unwrap();
        thaw
    }

    /// Ends the node abruptly, closing its sockets and channels in whatever state they are.
    pub fn kill(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().unwrap();
        }
    }

    /// The bytes that each NIC has sent and received, added together.
    pub fn channel_bytes(&self) -> Vec<u64> {
        let devices = self.endpoint.devices().into_iter();
        devices.filter_map(|device| Some(device.sent_bytes? + device.received_bytes?)).collect()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

/// One node that has dialed another.
pub struct Link {
    pub dialer: Node,
    pub listener: Node,
    pub peer: Arc<Peer>,
}

impl Link {
    pub fn on(transport: &impl Transport) -> Self {
        Self::with(transport, 1, |_, _| {})
    }

    pub fn with(
        transport: &impl Transport,
        nics: usize,
        change: impl Fn(Side, &mut Settings),
    ) -> Self {
        let builder =
            |side| NodeBuilder::new(transport, side, nics).with(|settings| change(side, settings));
        Self::between(builder(Side::Dialer).start(), builder(Side::Listener).start())
    }

    /// Dials with one connection for each lane and NIC.
    pub fn between(dialer: Node, listener: Node) -> Self {
        Self { peer: dialer.dial(listener.address(), 1), dialer, listener }
    }

    pub async fn echo(&self) -> io::Result<()> {
        self.peer
            .connection_pool
            .call(Lane::Demand, &Request::Echo.head(), Room::default())
            .await
            .map(drop)
    }

    pub async fn read(&self, lane: Lane, start: usize, len: usize) -> io::Result<()> {
        service::read(&self.peer.connection_pool, &self.dialer.arena, lane, start, len).await
    }

    pub async fn store(&self, lane: Lane, start: usize, len: usize) -> io::Result<()> {
        let head = Request::Store { start, len }.head();
        self.peer.connection_pool.call(lane, &head, Room::default()).await.map(drop)
    }

    pub async fn until_on(&self, fabric: Fabric) {
        let is_on = || self.peer.connection_pool.is_up() && self.peer.fabric().0 == fabric;
        until(&format!("the peer is up on {fabric}"), is_on).await;
    }

    /// Waits until the peer is served over TCP, and returns the cause.
    pub async fn until_fallen_back(&self) -> String {
        let mut cause = None;
        until("it falls back to TCP", || {
            cause = self.peer.fabric().1;
            cause.is_some()
        })
        .await;
        cause.unwrap()
    }
}
