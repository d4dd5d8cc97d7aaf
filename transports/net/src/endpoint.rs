//! A node's end of the network: its identity, the service that answers its calls, and the limits
//! and counters that its connections share.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tierio_io::nic::{DeviceStats, TrafficStats};
use tokio::sync::{Notify, Semaphore, watch};

use super::auth::{self, HandshakeRole};
use super::socket::{self, PeerStream};
use super::throttle::Throttle;
use super::tls::Tls;
use super::{ConnectionPool, Lane, NicSet, Payload, PeerAddress, Settings};

/// The memory that the calls being answered may take, for all peers together.
const SERVING_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// This id outlives a restart, whereas `instance` changes with each.
    pub node: u64,
    pub instance: u64,
    pub capacity_bytes: u64,
}

pub struct Call {
    pub head: Vec<u8>,
    pub lane: Lane,
    pub room_bytes: usize,
    /// The caller, for calling back. Use the same lane, since it may have no connection in the
    /// other.
    pub from: Arc<ConnectionPool>,
}

/// A service's answer to a call. The payload fills the call's room exactly, or is empty.
pub struct Reply {
    pub head: Vec<u8>,
    pub payload: Payload,
}

pub trait Service: Send + Sync {
    /// A call may come again if its connection breaks. An error ends the connection.
    fn answer(self: Arc<Self>, call: Call) -> BoxFuture<'static, io::Result<Reply>>;
}

#[derive(Default)]
pub(super) struct TrafficCounters {
    /// Both byte counters are indexed by lane.
    pub sent_bytes: [AtomicU64; 2],
    pub received_bytes: [AtomicU64; 2],
    pub refused_connections: AtomicU64,
    pub damage_found: AtomicU64,
    pub relayed_bytes: AtomicU64,
    pub unregistered_buffers: AtomicU64,
}

pub struct Endpoint {
    pub settings: Settings,
    pub identity: Identity,
    /// Changes whenever a peer comes up or goes down.
    pub peers_changed: watch::Sender<()>,
    pub(super) service: Weak<dyn Service>,
    pub(super) nic_set: Option<Arc<NicSet>>,
    pub(super) listening_at: OnceLock<SocketAddr>,
    pub(super) serving_bytes: Arc<Semaphore>,
    pub(super) background_out: Throttle,
    pub(super) background_in: Throttle,
    pub(super) counters: TrafficCounters,
    /// This is notified when a new node dials us, since it may be one that we could not reach.
    pub(super) new_caller: Notify,
    tls: OnceLock<Tls>,
}

impl Endpoint {
    pub fn new(
        settings: Settings,
        identity: Identity,
        nic_set: Option<Arc<NicSet>>,
        service: Weak<dyn Service>,
    ) -> Arc<Self> {
        Arc::new(Self {
            identity,
            peers_changed: watch::Sender::default(),
            service,
            nic_set,
            listening_at: OnceLock::new(),
            serving_bytes: Arc::new(Semaphore::new(SERVING_BYTES)),
            background_out: Throttle::new(settings.lanes.background_rate),
            background_in: Throttle::new(settings.lanes.background_rate),
            counters: TrafficCounters::default(),
            new_caller: Notify::new(),
            tls: OnceLock::new(),
            settings,
        })
    }

    /// The address that the node listens on, with the real port if the kernel chose it.
    pub fn address(&self) -> Option<PeerAddress> {
        Some(PeerAddress::of(self.settings.listen.as_ref()?.fabric, *self.listening_at.get()?))
    }

    pub(super) async fn admit(
        &self,
        socket: tokio::net::TcpStream,
        role: HandshakeRole,
    ) -> io::Result<PeerStream> {
        socket::fit_to_path(&socket)?;
        if self.settings.tls && self.tls.get().is_none() {
            let _ = self.tls.set(Tls::new().map_err(io::Error::other)?);
        }
        auth::admit(socket, role, self.settings.key.as_ref(), self.tls.get()).await
    }

    pub fn devices(&self) -> Vec<DeviceStats> {
        let interfaces =
            self.listening_at.get().into_iter().flat_map(|at| socket::devices(at.ip()));
        let uncounted = |device| DeviceStats { device, sent_bytes: None, received_bytes: None };
        self.nic_set
            .iter()
            .flat_map(|nic_set| nic_set.stats())
            .chain(interfaces.map(uncounted))
            .collect()
    }

    pub fn traffic(&self) -> TrafficStats {
        let TrafficCounters {
            sent_bytes, received_bytes, refused_connections, damage_found, ..
        } = &self.counters;
        let read = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        TrafficStats {
            sent_bytes: sent_bytes.iter().map(read).sum(),
            received_bytes: received_bytes.iter().map(read).sum(),
            background_sent_bytes: read(&sent_bytes[Lane::Background as usize]),
            background_received_bytes: read(&received_bytes[Lane::Background as usize]),
            refused_connections: read(refused_connections),
            damage_found: read(damage_found),
        }
    }
}
