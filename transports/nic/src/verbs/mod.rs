//! RDMA on libibverbs, which is loaded at run time.
//!
//! Each channel is a reliable-connection queue pair, and each transfer is an RDMA write by the node
//! that has the payload. The two ends exchange their endpoint info over the pool's TCP connection,
//! which has proved the pool's key, so there is no need for `rdma_cm`.
//!
//! A device registers the arena twice: all of it for its own reading, and the bounce region for
//! peers to write. Destroying a queue pair is what stops a late write. Start with [`open`], and
//! then `nic.rs`.

mod context;
mod declare;
mod endpoint_info;
mod library;
mod memory;
mod nic;
mod port;
mod queue_pair;
mod sys;
#[cfg(test)]
mod tests;
mod transitions;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::arena::Arena;

use crate::Fabric;
use crate::driver::errors::invalid;
use crate::driver::selection::DeviceSelector;
use crate::fabric::Nic;
use context::VerbsContext;
use library::VerbsDeviceList;
use nic::VerbsNic;
use port::VerbsPort;

/// The `--ib-*` settings. Whatever is `None` or empty is chosen for each device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VerbsSettings {
    pub devices: Vec<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    pub pkey_index: Option<u16>,
    /// The path MTU, which is 512, 1024, 2048 or 4096.
    pub mtu_bytes: Option<u16>,
}

/// Opens the usable devices, counting those whose port is down, and blocks while it pins the arena.
/// Peers can write `bounce_region` and no other part of it.
pub fn open(
    settings: &VerbsSettings,
    arena: &Arc<Arena>,
    bounce_region: Range<usize>,
) -> io::Result<Vec<Arc<dyn Nic>>> {
    if let Some(mtu) = settings.mtu_bytes.filter(|mtu| !matches!(mtu, 512 | 1024 | 2048 | 4096)) {
        return Err(invalid(format!("--ib-mtu is 512, 1024, 2048 or 4096, not {mtu}")));
    }
    let list = VerbsDeviceList::new()?;
    let selector = DeviceSelector {
        fabric: Fabric::Rdma,
        wanted: &settings.devices,
        flag: "--ib-devices",
        advice: "check `rdma link`, that the NIC's driver and ibverbs-providers are installed, and \
                 that a container has /dev/infiniband",
    };
    selector.open(
        list.iter().map(|(name, _)| name).collect(),
        (arena, bounce_region),
        |name| open_port(&list, name, settings),
        |(context, port), pinning| Ok(Arc::new(VerbsNic::new(context, port, settings, pinning)?)),
    )
}

fn open_port(
    list: &VerbsDeviceList,
    name: &str,
    settings: &VerbsSettings,
) -> io::Result<(Arc<VerbsContext>, VerbsPort)> {
    let context = Arc::new(VerbsContext::open(list, name)?);
    let port = VerbsPort::choose(&context, settings)?;
    // A device without reliable connections should fail now, and not at every peer.
    nic::initialised_pair(&context, 0, &port, settings)?;
    Ok((context, port))
}
