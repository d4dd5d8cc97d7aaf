//! A node's NICs on a one-sided fabric.
//!
//! Opening NICs pins the whole arena, which is slow and may fail. So it happens once, and in the
//! background if a peer is what first asks for it. Until then, or if it fails, payloads take TCP.

use std::io;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock};

use tierio_io::arena::{Arena, ClientMemory};
use tierio_io::nic::DeviceStats;
use tierio_io::on_thread;

use super::bounce::BouncePool;
use super::fabric::{Channel, MemoryRegistration, Nic, NicReport};
use super::{Fabric, Marks, Settings, urma, verbs};

pub(super) const STILL_OPENING: &str = "the devices are still being opened";

type Nics = io::Result<Vec<Arc<dyn Nic>>>;
type Opener = Box<dyn Fn(Fabric, Range<usize>) -> Nics + Send + Sync>;

pub struct NicSet {
    /// A node uses only one fabric, since each would pin the arena again.
    fabric: OnceLock<Fabric>,
    pub(super) arena: Arc<Arena>,
    pub(super) bounce: Arc<BouncePool>,
    opener: Opener,
    ports: OnceLock<Result<Vec<Arc<NicPort>>, String>>,
    opening: Once,
}

pub(super) struct NicPort {
    nic: Arc<dyn Nic>,
    pub sent_bytes: AtomicU64,
    pub received_bytes: AtomicU64,
}

/// A channel with the port that it leaves by, which counts its bytes.
pub(super) struct PortChannel {
    inner: Box<dyn Channel>,
    pub port: Arc<NicPort>,
}

impl NicSet {
    /// Takes the bounce region from the arena, which must be unused so far. Without a `fabric`, the
    /// node uses the first that a peer offers.
    pub fn new(fabric: Option<Fabric>, arena: &Arc<Arena>, settings: &Settings) -> Arc<Self> {
        let (own, verbs, urma) = (arena.clone(), settings.verbs.clone(), settings.urma.clone());
        let open = move |fabric, bounce_region| match fabric {
            Fabric::Tcp => Err(io::ErrorKind::Unsupported.into()),
            Fabric::Rdma => verbs::open(&verbs, &own, bounce_region),
            Fabric::Ub => urma::open(&urma, &own, bounce_region),
        };
        Self::with_opener(fabric, arena, Box::new(open))
    }

    pub(super) fn with_opener(
        fabric: Option<Fabric>,
        arena: &Arc<Arena>,
        opener: Opener,
    ) -> Arc<Self> {
        Arc::new(Self {
            fabric: fabric.map_or_else(OnceLock::new, OnceLock::from),
            arena: arena.clone(),
            bounce: BouncePool::reserve(arena),
            opener,
            ports: OnceLock::new(),
            opening: Once::new(),
        })
    }

    pub(super) fn fabric(&self) -> Option<Fabric> {
        self.fabric.get().copied()
    }

    /// Chooses `fabric` if none has been chosen yet, and returns whether it is the node's fabric.
    pub(super) fn settle_on(&self, fabric: Fabric) -> bool {
        *self.fabric.get_or_init(|| fabric) == fabric
    }

    /// Opens the NICs and registers the arena, which blocks the first time. It does nothing while
    /// no fabric has been chosen.
    pub fn open(&self) {
        let Some(fabric) = self.fabric() else { return };
        self.ports.get_or_init(|| match (self.opener)(fabric, self.bounce.range.clone()) {
            Ok(nics) => {
                nics.iter().for_each(|nic| tracing::info!("using {}", nic.device()));
                let (sent, received) = (AtomicU64::default, AtomicU64::default);
                let port = |nic| NicPort { nic, sent_bytes: sent(), received_bytes: received() };
                Ok(nics.into_iter().map(port).map(Arc::new).collect())
            }
            Err(error) => {
                tracing::warn!("falling back to TCP, since {fabric} cannot be used: {error}");
                Err(error.to_string())
            }
        });
    }

    /// Lists the devices, or says why there are none. It starts opening them if nothing else has.
    pub(super) fn devices(self: &Arc<Self>) -> Result<Vec<NicReport>, String> {
        let Some(ports) = self.ports.get() else {
            let this = self.clone();
            self.opening.call_once(|| drop(tokio::task::spawn_blocking(move || this.open())));
            return Err(STILL_OPENING.into());
        };
        Ok(ports.as_ref()?.iter().map(|port| port.nic.device()).collect())
    }

    pub(super) fn ports(&self) -> &[Arc<NicPort>] {
        self.ports.get().and_then(|ports| ports.as_deref().ok()).unwrap_or_default()
    }

    pub(super) async fn open_channel(&self, index: usize, marks: Marks) -> io::Result<PortChannel> {
        let port = self.ports().get(index).cloned();
        let port = port.ok_or_else(|| io::Error::other("there is no such device"))?;
        on_thread(move || Ok(PortChannel { inner: port.nic.open(marks)?, port })).await
    }

    pub(super) fn stats(&self) -> Vec<DeviceStats> {
        let stats = |port: &Arc<NicPort>| DeviceStats {
            device: port.nic.device(),
            sent_bytes: Some(port.sent_bytes.load(Ordering::Relaxed)),
            received_bytes: Some(port.received_bytes.load(Ordering::Relaxed)),
        };
        self.ports().iter().map(stats).collect()
    }
}

impl NicPort {
    pub fn register(&self, memory: &Arc<ClientMemory>) -> io::Result<Box<dyn MemoryRegistration>> {
        self.nic.register(memory)
    }
}

impl Deref for PortChannel {
    type Target = dyn Channel;

    fn deref(&self) -> &Self::Target {
        &*self.inner
    }
}

impl PortChannel {
    pub async fn connect(mut self, info: Vec<u8>) -> io::Result<Self> {
        on_thread(move || self.inner.connect(&info).map(|()| self)).await
    }
}
