//! Unified Bus on liburma, which is loaded at run time.
//!
//! In URMA's terms, a *jetty* is a queue pair, a *segment* is registered memory, and an *EID* is a
//! device's address. Each channel is one jetty, which imports the peer's jetty and segment.
//!
//! Unlike RDMA, UB has modes in which closing our end does not stop a peer's late write. In those
//! the receiver reads the payload instead, as [`Mode::delivery`] explains. Start with [`open`], and
//! then `nic.rs`.

mod completions;
mod context;
mod device;
mod endpoint_info;
mod jetty;
mod library;
mod memory;
mod mode;
mod nic;
mod sys;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tierio_io::arena::Arena;

use crate::Fabric;
use crate::driver::selection::DeviceSelector;
use crate::fabric::Nic;
use context::UrmaContext;
use device::DeviceConfig;
use library::UrmaDeviceList;
pub use mode::Mode;
use nic::UrmaNic;

/// The `--ub-*` settings. Whatever is `None` or empty is chosen for each device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UrmaSettings {
    pub devices: Vec<String>,
    pub port: Option<u8>,
    pub eid_index: Option<u16>,
    pub mode: Option<Mode>,
}

/// Opens the usable devices, counting those whose port is down, and blocks while it pins the arena.
/// Where channels write, peers can write `bounce_region` and nothing else. Where they read, peers
/// can read the arena and write nothing.
pub fn open(
    settings: &UrmaSettings,
    arena: &Arc<Arena>,
    bounce_region: Range<usize>,
) -> io::Result<Vec<Arc<dyn Nic>>> {
    let list = UrmaDeviceList::new()?;
    let selector = DeviceSelector {
        fabric: Fabric::Ub,
        wanted: &settings.devices,
        flag: "--ub-devices",
        advice: "check `urma_admin show`, that the uburma and udma modules are loaded, and that a \
                 container has /dev/uburma",
    };
    let open = |name: &str| {
        let device = list.device(name)?;
        let device_config = DeviceConfig::choose(&device.state()?, settings)?;
        Ok((UrmaContext::open(device, &device_config)?, device_config))
    };
    selector.open(
        list.names(),
        (arena, bounce_region),
        open,
        |(context, device_config), pinning| {
            Ok(Arc::new(UrmaNic::new(Arc::new(context), device_config, settings, pinning)?))
        },
    )
}
