//! One port of a device, and the channels that start from it.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::BoxFuture;
use tierio_io::arena::ClientMemory;

use super::VerbsSettings;
use super::context::VerbsContext;
use super::endpoint_info::{MAX_24_BITS, VerbsEndpointInfo};
use super::memory::{MemoryRegion, VerbsMemory};
use super::port::VerbsPort;
use super::queue_pair::QueuePair;
use super::transitions::{self, LocalPath};
use crate::driver::endpoint_info::{EndpointInfo as _, MemorySpan};
use crate::driver::errors::{explain, explain_pinning, invalid};
use crate::driver::numa;
use crate::driver::poller::{CachedPort, PolledQueue, Poller};
use crate::driver::selection::PinningPlan;
use crate::fabric::{Channel, MemoryRegistration, Nic, NicReport, ZeroCopyTarget};
use crate::{Fabric, Marks, Payload};

const MAX_SERVICE_LEVEL: u8 = 15;

pub struct VerbsNic {
    context: Arc<VerbsContext>,
    poller: Arc<Poller<VerbsContext>>,
    memory: Arc<VerbsMemory>,
    settings: VerbsSettings,
    port: CachedPort<VerbsPort>,
    numa_node: Option<u32>,
    near: bool,
    next_id: AtomicUsize,
}

impl VerbsNic {
    pub fn new(
        context: Arc<VerbsContext>,
        port: VerbsPort,
        settings: &VerbsSettings,
        PinningPlan { arena, bounce_region, placement, locked_bytes }: &PinningPlan,
    ) -> io::Result<Self> {
        let memory =
            VerbsMemory::register(&context, arena, bounce_region.clone()).map_err(|error| {
                explain_pinning(Fabric::Rdma, "cannot pin memory", &error, Some(*locked_bytes))
            })?;
        let numa_node = numa::node_of(&context.sysfs());
        Ok(Self {
            poller: Poller::start(context.clone())?,
            memory: Arc::new(memory),
            context,
            settings: settings.clone(),
            port: CachedPort::new(port),
            numa_node,
            near: placement.is_near(numa_node),
            next_id: AtomicUsize::new(0),
        })
    }

    fn port(&self) -> VerbsPort {
        self.port.get(&self.poller, |port| {
            match VerbsPort::query(&self.context, port.number, self.settings.gid_index) {
                Ok(fresh) if !self.poller.is_device_lost() => *port = fresh,
                _ => port.gid = None,
            }
        })
    }

    fn open_channel(&self, marks: Marks) -> io::Result<VerbsChannel> {
        if let Some(level) = marks.service_level.filter(|&level| level > MAX_SERVICE_LEVEL) {
            return Err(invalid(format!("--ib-sl is 0 to {MAX_SERVICE_LEVEL}, not {level}")));
        }
        let port = self.port();
        let Some(gid) = port.gid.filter(|_| port.is_active()) else {
            let why = format!("port {} of {} is down", port.number, self.context.name);
            return Err(io::Error::new(ErrorKind::NetworkDown, why));
        };
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let mut pair = initialised_pair(&self.context, id, &port, &self.settings)?;
        let info = VerbsEndpointInfo {
            link: port.link(marks.traffic_class),
            gid: gid.address,
            mtu_bytes: port.mtu_bytes(&self.settings),
            queue_pair: pair.number,
            // The number is random, so that late packets for an earlier queue pair are not
            // accepted.
            first_packet: (RandomState::new().hash_one(id) >> 40) as u32 & MAX_24_BITS,
            bounce_region: self.memory.bounce_region(),
        };
        pair.keys.local = self.memory.local_key();
        let polled = self.poller.watch(id, pair)?;
        let source = LocalPath { port: port.number, gid_index: gid.index, marks };
        Ok(VerbsChannel {
            polled,
            source,
            info,
            peer_bounce_region: None,
            _memory: self.memory.clone(),
        })
    }
}

pub fn initialised_pair(
    context: &Arc<VerbsContext>,
    id: usize,
    port: &VerbsPort,
    settings: &VerbsSettings,
) -> io::Result<QueuePair> {
    let pkey_index = settings.pkey_index.unwrap_or(0);
    let mut pair = QueuePair::new(context, id, port.attributes.max_msg_sz)?;
    pair.modify(transitions::to_init(port.number, pkey_index)).map_err(|error| {
        explain(
            format!("cannot use port {} with --ib-pkey-index {pkey_index}", port.number),
            &error,
        )
    })?;
    Ok(pair)
}

impl Nic for VerbsNic {
    fn device(&self) -> NicReport {
        let port = self.port();
        NicReport {
            name: self.context.name.clone(),
            fabric: Fabric::Rdma,
            port: port.number,
            address: port.gid.map_or(Ipv6Addr::UNSPECIFIED, |gid| gid.address),
            address_index: port.gid.map(|gid| gid.index.into()),
            mode: None,
            mtu_bytes: port.mtu_bytes(&self.settings),
            numa_node: self.numa_node,
            near: self.near,
            up: port.is_active() && port.gid.is_some(),
        }
    }

    fn open(&self, marks: Marks) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(self.open_channel(marks)?))
    }

    fn register(&self, memory: &Arc<ClientMemory>) -> io::Result<Box<dyn MemoryRegistration>> {
        match MemoryRegion::of_client(&self.context, memory) {
            Ok(region) => Ok(Box::new(region)),
            Err(error) => Err(explain_pinning(Fabric::Rdma, "cannot pin it", &error, None)),
        }
    }
}

struct VerbsChannel {
    polled: PolledQueue<VerbsContext>,
    source: LocalPath,
    info: VerbsEndpointInfo,
    peer_bounce_region: Option<MemorySpan>,
    /// The channel keeps the memory registered, since it may outlive its NIC.
    _memory: Arc<VerbsMemory>,
}

impl Channel for VerbsChannel {
    fn endpoint_info(&self) -> Vec<u8> {
        self.info.encode()
    }

    fn connect(&mut self, info: &[u8]) -> io::Result<()> {
        let peer = VerbsEndpointInfo::decode(info)?;
        self.info.check_reaches(&peer)?;
        let mut pair = self.polled.queue.send_queue();
        // On RoCE the kernel looks for the peer's MAC address here, which is what can take time.
        pair.modify(transitions::to_receiving(self.source, &self.info, &peer))
            .and_then(|()| pair.modify(transitions::to_sending(&self.info)))
            .map_err(|error| {
                explain(format!("cannot connect GID {} to {}", self.info.gid, peer.gid), &error)
            })?;
        (pair.keys.remote, self.peer_bounce_region) =
            (peer.bounce_region.key, Some(peer.bounce_region.span));
        Ok(())
    }

    fn write(&self, from: Payload, offset: usize) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let bounce_region = self.peer_bounce_region.ok_or(ErrorKind::NotConnected)?;
            self.polled.queue.write(from, bounce_region, offset).await
        })
    }

    fn write_zero_copy<'a>(
        &'a self,
        from: Payload,
        target: &'a ZeroCopyTarget,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(self.polled.queue.write_zero_copy(from, target))
    }

    fn close(&self) -> io::Result<()> {
        self.polled.queue.close()
    }
}
