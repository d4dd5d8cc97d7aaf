//! Calls between nodes, over TCP, RDMA or Unified Bus.
//!
//! A *call* is a request and its answer. Each has a small *head*, which this crate does not look
//! into. The answer may also bring a [`Payload`] of up to 1 MiB, for which the caller has set a
//! [`Room`] aside. Payloads thus go only to a node that has memory ready for them. Either end of a
//! connection may call, so to store something a node offers it and is called back.
//!
//! Every connection is TCP, which carries the handshake and the heads. It may also have a *channel*
//! of a one-sided [`fabric`], and then large payloads take that. They arrive in a *bounce buffer*
//! and are copied to their room, or go straight to a client's [`Registered`] memory. When a NIC
//! fails, its calls move to another, and in the end to plain TCP. Every frame and payload has a
//! checksum.
//!
//! Start with [`Endpoint`], which is a node's end of the network, and [`ConnectionPool::call`].
//! `peer.rs` keeps the connections up, `connection.rs` follows one call, and `frame.rs` has the
//! wire format. The drivers are in `tierio-nic`.

mod address;
mod auth;
mod bounce;
mod connection;
mod connection_pool;
mod dialing;
mod endpoint;
mod frame;
mod handshake;
mod lanes;
mod listening;
mod nic_set;
mod pairing;
mod payload;
mod peer;
mod receiving;
mod rendezvous;
mod routing;
mod sending;
mod settings;
mod socket;
mod socket_owner;
#[cfg(test)]
mod tests;
mod throttle;
mod tls;
mod watchdog;
mod zero_copy;

use std::sync::atomic::{AtomicU64, Ordering};

pub use address::PeerAddress;
pub use connection::Answer;
pub use connection_pool::ConnectionPool;
pub use endpoint::{Call, Endpoint, Identity, Reply, Service};
pub use frame::MAX_HEAD_BYTES;
pub use lanes::{Lane, Lanes};
pub use nic_set::NicSet;
pub use payload::{Filling, MAX_PAYLOAD_BYTES, Room};
pub use peer::Peer;
pub use settings::{Key, Settings};
pub use tierio_nic::{Fabric, Marks, Payload, fabric, urma, verbs};
pub use zero_copy::Registered;

fn malformed(cause: impl Into<String>) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, cause.into())
}

/// Counts an event. Returns the count at each power of two, so that its warning gets ever rarer.
fn count_for_warning(counter: &AtomicU64) -> Option<u64> {
    Some(counter.fetch_add(1, Ordering::Relaxed) + 1).filter(|count| count.is_power_of_two())
}
