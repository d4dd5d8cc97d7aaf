//! What a fabric with one-sided transfers has to provide. Choosing among its NICs, failing over
//! and keeping buffers out of use are the same for all, and are not its concern.

use std::net::Ipv6Addr;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::{Fabric, Marks, Payload};
use crate::arena::ClientMemory;

/// One port of a NIC, on any fabric. These names are public through `--json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub fabric: Fabric,
    pub port: u8,
    /// A GID, an EID or an IP address. IPv4 is mapped into IPv6.
    pub address: Ipv6Addr,
    /// The place of `address` in the port's table, if it has one.
    pub address_index: Option<u32>,
    /// On UB, as `--ub-mode` spells it.
    pub mode: Option<String>,
    pub mtu_bytes: u32,
    pub numa_node: Option<u32>,
    /// It is on the NUMA node of the node's memory, or the machine has only one.
    pub near: bool,
    pub up: bool,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, fabric, port, mtu_bytes, .. } = self;
        write!(f, "{name} ({fabric}), port {port}, {}", self.address.to_canonical())?;
        self.address_index.iter().try_for_each(|index| write!(f, " at index {index}"))?;
        self.mode.iter().try_for_each(|mode| write!(f, ", mode {mode}"))?;
        write!(f, ", MTU {mtu_bytes}")?;
        self.numa_node.iter().try_for_each(|node| write!(f, ", NUMA node {node}"))?;
        f.write_str(if self.up { "" } else { ", DOWN" })
    }
}

/// How a payload gets from anywhere in one node's arena to the landing region of another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Delivery {
    /// By the node that has it.
    #[default]
    Written,
    /// By the node that wants it, where nothing could stop a late write.
    Read,
}

/// A port that has registered the arena and its landing region.
pub trait Nic: Send + Sync {
    /// As it is now.
    fn device(&self) -> Device;

    /// Blocks. What the rail sends has `marks`.
    fn open(&self, marks: Marks) -> io::Result<Box<dyn Rail>>;

    /// Blocks. A NIC that gives `Unsupported` is never sent an [`Aim`].
    fn register(&self, _: &Arc<ClientMemory>) -> io::Result<Box<dyn Window>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A client's memory, as one NIC has registered it by our own addresses.
pub trait Window: Send + Sync {
    /// For the NIC that makes the transfer: the other end's on a rail that writes, or this one.
    fn key(&self) -> u64;
}

/// Where in a window a payload is to land.
#[derive(Clone, Serialize, Deserialize)]
pub struct Aim {
    pub key: u64,
    pub extents: Vec<Range<usize>>,
}

/// One end of a reliable connection between two NICs. Dropping it closes it.
pub trait Rail: Send + Sync {
    /// What the other end needs for [`Self::connect`].
    fn card(&self) -> Vec<u8>;

    /// Blocks. `card` came over the network, and may be anything.
    fn connect(&mut self, card: &[u8]) -> io::Result<()>;

    /// Which of [`Self::write`] and [`Self::read`] works. It is the same at both ends.
    fn delivery(&self) -> Delivery {
        Delivery::Written
    }

    /// Ends when the bytes are at `offset` in the other end's landing region. It waits while the
    /// queue is full, and keeps `from` for as long as the NIC may read it, even if it is dropped.
    /// After an error the rail is of no more use.
    fn write(&self, from: Payload, offset: usize) -> BoxFuture<'_, io::Result<()>>;

    /// Ends when the bytes of those ranges of the other end's arena are at `offset` in our landing
    /// region. If it fails or is dropped, they may still arrive until the rail is closed.
    fn read<'a>(&'a self, _: &'a [Range<usize>], _offset: usize) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

    /// As [`Self::write`]. The aim came over the network, and may be anything.
    fn write_aimed<'a>(&'a self, _: Payload, _: &'a Aim) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

    /// As [`Self::read`]. The aim's window is of this rail's NIC, and lasts until the bytes have
    /// arrived or the rail is closed.
    fn read_aimed<'a>(
        &'a self,
        _: &'a [Range<usize>],
        _: &'a Aim,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

    /// Blocks, and fails all transfers. Once it has succeeded, nothing lands through this rail.
    fn close(&self) -> io::Result<()>;
}
