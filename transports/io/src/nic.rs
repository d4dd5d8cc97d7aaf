//! Fabrics and their NICs as reports show them, so that a client can read those without the network's code.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// What carries payloads. Calls themselves always go over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fabric {
    Tcp,
    Rdma,
    Ub,
}

impl Fabric {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Rdma, Self::Ub];

    /// The fabric's name in capitals, for use in a sentence.
    pub fn title(self) -> String {
        self.to_string().to_uppercase()
    }
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::Ub => "ub",
        })
    }
}

/// One port of a NIC, on any fabric. These names are public through `--json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NicReport {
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
    /// Whether the NIC is on the same NUMA node as the arena, or the machine has only one.
    pub near: bool,
    pub up: bool,
}

impl fmt::Display for NicReport {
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

#[derive(Debug, Serialize, Deserialize)]
pub struct TrafficStats {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub background_sent_bytes: u64,
    pub background_received_bytes: u64,
    pub refused_connections: u64,
    pub damage_found: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DeviceStats {
    #[serde(flatten)]
    pub device: NicReport,
    /// The kernel routes TCP, so its bytes are not known by device.
    pub sent_bytes: Option<u64>,
    pub received_bytes: Option<u64>,
}
