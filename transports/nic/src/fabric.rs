//! What a fabric with one-sided transfers has to provide. Choosing among its NICs, failing over and
//! keeping buffers out of use are the same for all fabrics, so `tierio-net` does those.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tierio_io::arena::ClientMemory;
pub use tierio_io::nic::NicReport;

use crate::Payload;

/// The quality-of-service fields of a lane's packets. A field that is `None` takes the other end's
/// value, or else zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Marks {
    pub service_level: Option<u8>,
    /// The whole traffic class byte, which is DSCP times four.
    pub traffic_class: Option<u8>,
}

impl Marks {
    pub fn or(self, other: Self) -> Self {
        Self {
            service_level: self.service_level.or(other.service_level),
            traffic_class: self.traffic_class.or(other.traffic_class),
        }
    }
}

/// How a payload gets from anywhere in one node's arena to the bounce region of another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Delivery {
    /// The node that has the payload writes it.
    #[default]
    Written,
    /// The node that wants the payload reads it. This is for modes in which nothing could stop a
    /// late write.
    Read,
}

/// A port that has registered the arena and its bounce region.
pub trait Nic: Send + Sync {
    /// Describes the port as it is now.
    fn device(&self) -> NicReport;

    /// Blocks while it opens an unconnected channel, whose packets will carry `marks`.
    fn open(&self, marks: Marks) -> io::Result<Box<dyn Channel>>;

    /// Blocks while it registers a client's memory. A NIC that returns `Unsupported` is never given
    /// a [`ZeroCopyTarget`].
    fn register(&self, _: &Arc<ClientMemory>) -> io::Result<Box<dyn MemoryRegistration>> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A client's memory that one NIC has registered, under the addresses that the node has for it.
pub trait MemoryRegistration: Send + Sync {
    /// The key for the NIC that makes the transfer: the peer's on a channel that writes, or else
    /// ours.
    fn key(&self) -> u64;
}

/// The ranges of a client's registered memory that a payload is to fill.
#[derive(Clone, Serialize, Deserialize)]
pub struct ZeroCopyTarget {
    pub key: u64,
    pub extents: Vec<Range<usize>>,
}

/// One end of a reliable connection between two NICs. Dropping it closes it.
pub trait Channel: Send + Sync {
    /// What the other end needs for [`Self::connect`].
    fn endpoint_info(&self) -> Vec<u8>;

    /// Blocks while it connects to the other end. `info` came over the network, and may be
    /// anything.
    fn connect(&mut self, info: &[u8]) -> io::Result<()>;

    /// Which of [`Self::write`] and [`Self::read`] works. It is the same at both ends.
    fn delivery(&self) -> Delivery {
        Delivery::Written
    }

    /// Writes the payload at `offset` in the other end's bounce region. It waits while the queue is
    /// full, and keeps `from` for as long as the NIC may read it, even if the future is dropped.
    /// After an error the channel is of no more use.
    fn write(&self, from: Payload, offset: usize) -> BoxFuture<'_, io::Result<()>>;

    /// Reads ranges of the other end's arena to `offset` in our bounce region. If the future fails
    /// or is dropped, the bytes may still arrive until the channel is closed.
    fn read<'a>(&'a self, _: &'a [Range<usize>], _offset: usize) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

    /// As [`Self::write`], into a client's memory. The target came over the network, and may be
    /// anything.
    fn write_zero_copy<'a>(
        &'a self,
        _: Payload,
        _: &'a ZeroCopyTarget,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

    /// As [`Self::read`], into a client's memory. That must be registered with this channel's NIC
    /// until the bytes have arrived or the channel is closed.
    fn read_zero_copy<'a>(
        &'a self,
        _: &'a [Range<usize>],
        _: &'a ZeroCopyTarget,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async { Err(io::ErrorKind::Unsupported.into()) })
    }

    /// Blocks, and fails all transfers. Once it has succeeded, nothing more arrives on this
    /// channel.
    fn close(&self) -> io::Result<()>;
}
