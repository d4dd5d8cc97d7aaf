//! One EID of a device, and the channels that start from it.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use futures::future::BoxFuture;
use tierio_io::arena::ClientMemory;

use super::context::UrmaContext;
use super::device::{DeviceConfig, DeviceSnapshot, UrmaPort};
use super::endpoint_info::UrmaEndpointInfo;
use super::jetty::Jetty;
use super::memory::{Segment, UrmaMemory};
use super::{Mode, UrmaSettings};
use crate::driver::endpoint_info::{EndpointInfo as _, MemorySpan};
use crate::driver::errors::{explain_pinning, invalid};
use crate::driver::numa;
use crate::driver::poller::{CachedPort, PolledQueue, Poller};
use crate::driver::selection::PinningPlan;
use crate::fabric::{Channel, Delivery, MemoryRegistration, Nic, NicReport, ZeroCopyTarget};
use crate::{Fabric, Marks, Payload};

pub struct UrmaNic {
    context: Arc<UrmaContext>,
    poller: Arc<Poller<UrmaContext>>,
    memory: Arc<UrmaMemory>,
    device_config: DeviceConfig,
    settings: UrmaSettings,
    port: CachedPort<UrmaPort>,
    numa_node: Option<u32>,
    near: bool,
}

impl UrmaNic {
    pub fn new(
        context: Arc<UrmaContext>,
        device_config: DeviceConfig,
        settings: &UrmaSettings,
        PinningPlan { arena, bounce_region, placement, locked_bytes }: &PinningPlan,
    ) -> io::Result<Self> {
        let memory = UrmaMemory::register(
            &context,
            arena,
            bounce_region.clone(),
            device_config.mode.delivery(),
        )
        .map_err(|error| {
            explain_pinning(Fabric::Ub, "cannot pin memory", &error, Some(*locked_bytes))
        })?;
        let numa_node = numa::node_of(&context.device.sysfs());
        let state = context.device.state()?;
        let nic = Self {
            poller: Poller::start(context.clone())?,
            memory: Arc::new(memory),
            port: CachedPort::new(state.port(settings)),
            context,
            device_config,
            settings: settings.clone(),
            numa_node,
            near: placement.is_near(numa_node),
        };
        // A device that makes no jetties should fail now, and not at every peer.
        nic.jetty(&state, Marks::default())?;
        Ok(nic)
    }

    fn port(&self) -> UrmaPort {
        self.port.get(&self.poller, |port| match self.context.device.state() {
            // A context cannot follow its EID to another address.
            Ok(state)
                if state.eids.contains(&self.device_config.eid)
                    && !self.poller.is_device_lost() =>
            {
                *port = state.port(&self.settings);
            }
            _ => port.is_active = false,
        })
    }

    fn jetty(&self, state: &DeviceSnapshot, marks: Marks) -> io::Result<Jetty> {
        let priority = state.priority(self.device_config.mode, marks.service_level)?;
        Jetty::new(&self.context, &self.memory, self.device_config, priority)
            .map_err(|error| explain_pinning(Fabric::Ub, "cannot create a jetty", &error, None))
    }
}

impl Nic for UrmaNic {
    fn device(&self) -> NicReport {
        let port = self.port();
        NicReport {
            name: self.context.device.name.clone(),
            fabric: Fabric::Ub,
            port: port.number,
            address: self.device_config.eid.address,
            address_index: Some(self.device_config.eid.index),
            mode: Some(self.device_config.mode.to_string()),
            mtu_bytes: port.mtu_bytes,
            numa_node: self.numa_node,
            near: self.near,
            up: port.is_active,
        }
    }

    fn open(&self, marks: Marks) -> io::Result<Box<dyn Channel>> {
        if !self.port().is_active {
            let why = format!("{} is down", self.context.device.name);
            return Err(io::Error::new(ErrorKind::NetworkDown, why));
        }
        // The state is queried afresh, since `urma_admin` can map a service level while the node
        // runs.
        let jetty = self.jetty(&self.context.device.state()?, marks)?;
        Ok(Box::new(UrmaChannel {
            info: jetty.endpoint_info()?.encode(),
            polled: self.poller.watch(jetty.id(), jetty)?,
            mode: self.device_config.mode,
            own: self.memory.local.span,
            peers: None,
        }))
    }

    /// Only modes that read are supported. To write to a client's memory, every peer would have to
    /// import each buffer on each of its channels.
    fn register(&self, memory: &Arc<ClientMemory>) -> io::Result<Box<dyn MemoryRegistration>> {
        if self.device_config.mode.delivery() == Delivery::Written {
            return Err(ErrorKind::Unsupported.into());
        }
        match Segment::of_client(&self.context, memory) {
            Ok(segment) => Ok(Box::new(segment)),
            Err(error) => Err(explain_pinning(Fabric::Ub, "cannot pin it", &error, None)),
        }
    }
}

struct UrmaChannel {
    polled: PolledQueue<UrmaContext>,
    info: Vec<u8>,
    mode: Mode,
    own: MemorySpan,
    peers: Option<MemorySpan>,
}

impl UrmaChannel {
    fn peers_for(&self, delivery: Delivery) -> io::Result<MemorySpan> {
        match self.delivery() == delivery {
            true => self.peers.ok_or_else(|| ErrorKind::NotConnected.into()),
            false => Err(ErrorKind::Unsupported.into()),
        }
    }
}

impl Channel for UrmaChannel {
    fn endpoint_info(&self) -> Vec<u8> {
        self.info.clone()
    }

    fn connect(&mut self, info: &[u8]) -> io::Result<()> {
        let peer = UrmaEndpointInfo::decode(info)?;
        if peer.mode != self.mode {
            let (ours, theirs) = (self.mode, peer.mode);
            return Err(invalid(format!("one end uses {ours} and one {theirs}: set --ub-mode")));
        }
        let span = peer.span();
        self.polled.queue.send_queue().connect(peer)?;
        self.peers = span;
        Ok(())
    }

    fn delivery(&self) -> Delivery {
        self.mode.delivery()
    }

    fn write(&self, from: Payload, offset: usize) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            self.polled.queue.write(from, self.peers_for(Delivery::Written)?, offset).await
        })
    }

    fn read<'a>(
        &'a self,
        from: &'a [Range<usize>],
        offset: usize,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            self.polled.queue.read(self.peers_for(Delivery::Read)?, from, self.own, offset).await
        })
    }

    fn read_zero_copy<'a>(
        &'a self,
        from: &'a [Range<usize>],
        target: &'a ZeroCopyTarget,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            self.polled.queue.read_zero_copy(self.peers_for(Delivery::Read)?, from, target).await
        })
    }

    fn close(&self) -> io::Result<()> {
        self.polled.queue.close()
    }
}

impl Drop for UrmaChannel {
    fn drop(&mut self) {
        // Draining may take seconds, which no task should wait for.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let queue = self.polled.queue.clone();
            runtime.spawn_blocking(move || drop(queue.close()));
        }
    }
}
