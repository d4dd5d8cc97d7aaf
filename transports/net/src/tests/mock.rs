//! A one-sided fabric within the process, which moves bytes between arenas and fails on demand.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::io;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::{Mutex, MutexGuard};
use tierio_io::arena::{Arena, ClientMemory};

use super::{Cabled, Side, Transport};
use crate::fabric::{Channel, Delivery, MemoryRegistration, Nic, NicReport, ZeroCopyTarget};
use crate::{Fabric, Marks, NicSet, Payload};

const LATENCY: Duration = Duration::from_millis(1);

type MockPort = (Side, usize);

/// What a write reports when its bytes are kept in the network instead of arriving.
#[derive(Clone, Copy)]
pub enum Stray {
    TimesOut,
    ClaimsSuccess,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Closing {
    #[default]
    Works,
    Hangs,
    Fails,
}

pub struct End {
    pub port: MockPort,
    pub marks: Marks,
    pub is_open: bool,
    other: Option<usize>,
    arena: Arc<Arena>,
    bounce_region: Range<usize>,
}

pub struct Write {
    pub to: usize,
    pub offset: usize,
    /// A zero-copy write goes here instead of to `offset`.
    target: Option<ZeroCopyTarget>,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Network {
    delivery: Delivery,
    pub ends: Vec<End>,
    pub next_write_strays: Option<Stray>,
    pub strays: Vec<Write>,
    /// What happens when the dialer closes a channel.
    pub closing: Closing,
    /// Where payloads have landed, in order.
    pub offsets: Vec<usize>,
    /// Every port stays up, and nothing gets from one to another.
    pub is_black_hole: bool,
    pulled: HashSet<MockPort>,
    registrations: Vec<Arc<ClientMemory>>,
}

impl Network {
    /// Applies a write if its channel is still open, and returns whether it was.
    pub fn deliver(&self, Write { to, offset, target, bytes }: &Write) -> bool {
        let End { is_open, arena, bounce_region, .. } = &self.ends[*to];
        if let Some(ZeroCopyTarget { key, extents }) = target {
            let (memory, mut rest) = (&self.registrations[tierio_io::to_usize(*key)], &bytes[..]);
            for extent in extents.iter().filter(|_| *is_open) {
                let start = extent.start - memory.start().addr();
                // SAFETY: the range is mapped, and registered memory is there to be written like this.
                let into = unsafe { &mut *memory.pointer(start..start + extent.len()) };
                into.copy_from_slice(rest.split_off(..extent.len()).unwrap());
            }
            return *is_open;
        }
        assert!(
            offset + bytes.len() <= bounce_region.len(),
            "a write is outside the bounce region"
        );
        if *is_open {
            let start = bounce_region.start + offset;
            // SAFETY: the range is mapped, and the bounce region is there to be written like this.
            unsafe { &mut *arena.pointer(start..start + bytes.len()) }.copy_from_slice(bytes);
        }
        *is_open
    }

    fn other_end(&self, end: usize) -> io::Result<usize> {
        self.ends[end].other.ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// A read is a write that the other end makes unasked.
    fn read(
        &mut self,
        to: usize,
        extents: &[Range<usize>],
        offset: usize,
        target: Option<&ZeroCopyTarget>,
    ) -> io::Result<()> {
        let from = self.other_end(to)?;
        // SAFETY: the range is mapped, and is lent to be read.
        let bytes =
            |extent: &Range<usize>| unsafe { &*self.ends[from].arena.pointer(extent.clone()) };
        self.write(from, extents.iter().flat_map(bytes).copied().collect(), offset, target)
    }

    fn write(
        &mut self,
        from: usize,
        bytes: Vec<u8>,
        offset: usize,
        target: Option<&ZeroCopyTarget>,
    ) -> io::Result<()> {
        let to = self.other_end(from)?;
        let is_cut = [from, to].iter().any(|&end| self.pulled.contains(&self.ends[end].port));
        let is_joined = self.ends[from].is_open && self.ends[to].other == Some(from);
        let write = Write { to, offset, target: target.cloned(), bytes };
        if let Some(stray) = self.next_write_strays.take() {
            self.strays.push(write);
            return match stray {
                Stray::TimesOut => Err(io::ErrorKind::TimedOut.into()),
                Stray::ClaimsSuccess => Ok(()),
            };
        }
        if is_cut || self.is_black_hole || !is_joined || !self.deliver(&write) {
            return Err(io::Error::other("nothing acknowledged the write"));
        }
        self.offsets.push(offset);
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Switch(Arc<Mutex<Network>>);

impl Switch {
    pub fn reading() -> Self {
        Self(Arc::new(Mutex::new(Network { delivery: Delivery::Read, ..Network::default() })))
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.0.lock()
    }

    pub fn nics(
        &self,
        side: Side,
        count: usize,
        arena: &Arc<Arena>,
        bounce_region: Range<usize>,
    ) -> Vec<Arc<dyn Nic>> {
        let nic = |index| -> Arc<dyn Nic> {
            let (switch, arena, bounce_region) =
                (self.clone(), arena.clone(), bounce_region.clone());
            Arc::new(MockNic { switch, port: (side, index), arena, bounce_region })
        };
        (0..count).map(nic).collect()
    }
}

impl Transport for Switch {
    fn fabric(&self) -> Fabric {
        Fabric::Rdma
    }

    fn nic_set(&self, side: Side, nics: usize, arena: &Arc<Arena>) -> Option<Arc<NicSet>> {
        let (switch, own) = (self.clone(), arena.clone());
        let open = move |_, bounce_region| Ok(switch.nics(side, nics, &own, bounce_region));
        Some(NicSet::with_opener(Some(Fabric::Rdma), arena, Box::new(open)))
    }
}

struct Pulled(Switch, MockPort);

impl Drop for Pulled {
    fn drop(&mut self) {
        self.0.network().pulled.remove(&self.1);
    }
}

impl Cabled for Switch {
    fn pull_cable(&self, side: Side, nic: usize) -> impl Sized {
        self.network().pulled.insert((side, nic));
        Pulled(self.clone(), (side, nic))
    }
}

struct MockNic {
    switch: Switch,
    port: MockPort,
    arena: Arc<Arena>,
    bounce_region: Range<usize>,
}

impl Nic for MockNic {
    fn device(&self) -> NicReport {
        NicReport {
            name: format!("{:?}{}", self.port.0, self.port.1),
            fabric: Fabric::Rdma,
            port: 1,
            address: Ipv4Addr::LOCALHOST.to_ipv6_mapped(),
            address_index: None,
            mode: None,
            mtu_bytes: 4096,
            numa_node: None,
            near: true,
            up: !self.switch.network().pulled.contains(&self.port),
        }
    }

    fn open(&self, marks: Marks) -> io::Result<Box<dyn Channel>> {
        let (arena, bounce_region) = (self.arena.clone(), self.bounce_region.clone());
        let ends = &mut self.switch.network().ends;
        ends.push(End { port: self.port, marks, is_open: true, other: None, arena, bounce_region });
        Ok(Box::new(MockChannel {
            switch: self.switch.clone(),
            end: ends.len() - 1,
            side: self.port.0,
        }))
    }

    fn register(&self, memory: &Arc<ClientMemory>) -> io::Result<Box<dyn MemoryRegistration>> {
        let registrations = &mut self.switch.network().registrations;
        registrations.push(memory.clone());
        Ok(Box::new(MockRegistration(registrations.len() - 1)))
    }
}

struct MockRegistration(usize);

impl MemoryRegistration for MockRegistration {
    fn key(&self) -> u64 {
        self.0 as u64
    }
}

struct MockChannel {
    switch: Switch,
    end: usize,
    side: Side,
}

impl MockChannel {
    fn closing(&self) -> Closing {
        if self.side == Side::Dialer { self.switch.network().closing } else { Closing::Works }
    }
}

impl Channel for MockChannel {
    fn endpoint_info(&self) -> Vec<u8> {
        self.end.to_le_bytes().into()
    }

    fn connect(&mut self, info: &[u8]) -> io::Result<()> {
        let ends = &mut self.switch.network().ends;
        let other = info.try_into().map(usize::from_le_bytes).ok().filter(|&end| end < ends.len());
        ends[self.end].other = Some(other.ok_or(io::ErrorKind::InvalidData)?);
        Ok(())
    }

    fn delivery(&self) -> Delivery {
        self.switch.network().delivery
    }

    fn read<'a>(
        &'a self,
        from: &'a [Range<usize>],
        offset: usize,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move {
            tokio::time::sleep(LATENCY).await;
            self.switch.network().read(self.end, from, offset, None)
        })
    }

    fn write(&self, from: Payload, offset: usize) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            tokio::time::sleep(LATENCY).await;
            self.switch.network().write(
                self.end,
                from.chunks().collect::<Vec<_>>().concat(),
                offset,
                None,
            )
        })
    }

    fn read_zero_copy<'a>(
        &'a self,
        from: &'a [Range<usize>],
        target: &'a ZeroCopyTarget,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async move { self.switch.network().read(self.end, from, 0, Some(target)) })
    }

    fn write_zero_copy<'a>(
        &'a self,
        from: Payload,
        target: &'a ZeroCopyTarget,
    ) -> BoxFuture<'a, io::Result<()>> {
        let bytes = from.chunks().collect::<Vec<_>>().concat();
        Box::pin(async move { self.switch.network().write(self.end, bytes, 0, Some(target)) })
    }

    fn close(&self) -> io::Result<()> {
        while self.closing() == Closing::Hangs {
            std::thread::sleep(LATENCY);
        }
        if self.closing() == Closing::Fails {
            return Err(io::Error::other("the NIC does not answer"));
        }
        self.switch.network().ends[self.end].is_open = false;
        Ok(())
    }
}

impl Drop for MockChannel {
    fn drop(&mut self) {
        if self.closing() == Closing::Works {
            self.switch.network().ends[self.end].is_open = false;
        }
    }
}
