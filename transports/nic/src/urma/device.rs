//! A device as it is now, and how the settings and its limits have it used.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use super::library::succeeded;
use super::sys::*;
use super::{Mode, UrmaSettings};
use crate::driver::errors::{explain, invalid};
use crate::driver::requests::QueueLimits;
use crate::fabric::Delivery;

/// These two size a jetty, which is locked memory, and a node may have thousands.
const MAX_REQUESTS: u32 = 128;
const MAX_PIECES: u32 = 6;
/// The message size for a device that states no limit. Every known device takes this much.
const LEAST_MESSAGE_BYTES: u32 = 4096;

#[derive(Clone)]
pub struct UrmaDevice {
    pub name: String,
    pub library: &'static Library,
    pub raw: *mut urma_device_t,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Eid {
    pub index: u32,
    pub address: Ipv6Addr,
}

pub struct DeviceSnapshot {
    pub attributes: urma_device_attr_t,
    pub eids: Vec<Eid>,
}

impl UrmaDevice {
    /// # Safety
    /// `raw` is from the library's list of devices.
    pub unsafe fn new(library: &'static Library, raw: *mut urma_device_t) -> Self {
        // SAFETY: it is a device.
        let name = unsafe { (*raw).name }.map(|letter| letter.to_ne_bytes()[0]);
        let name = CStr::from_bytes_until_nul(&name).map_or(&name[..], CStr::to_bytes);
        Self { name: String::from_utf8_lossy(name).into_owned(), library, raw }
    }

    pub fn sysfs(&self) -> PathBuf {
        Path::new("/sys/class/ubcore").join(&self.name)
    }

    /// Whether the device spreads its traffic over others. liburma too tells that by the name
    /// alone.
    pub fn is_bonding(&self) -> bool {
        self.name.starts_with("bonding")
    }

    pub fn state(&self) -> io::Result<DeviceSnapshot> {
        // There is room to spare, since each release of liburma has made the struct longer.
        let mut attributes = [urma_device_attr_t::default(); 8];
        // SAFETY: the device is listed, and there is room.
        succeeded(unsafe { (self.library.urma_query_device)(self.raw, attributes.as_mut_ptr()) })
            .map_err(|error| explain("cannot query it (this user needs /dev/uburma)", &error))?;
        Ok(DeviceSnapshot { attributes: attributes[0], eids: self.eids() })
    }

    fn eids(&self) -> Vec<Eid> {
        let mut count = 0;
        // SAFETY: the list is null or has that many entries, and is freed once they are copied.
        unsafe {
            let list = (self.library.urma_get_eid_list)(self.raw, &raw mut count);
            if list.is_null() {
                return Vec::new();
            }
            let eids = (std::slice::from_raw_parts(list, count as usize).iter())
                .map(|entry| Eid { index: entry.eid_index, address: entry.eid.raw.into() })
                .filter(|eid| !eid.address.is_unspecified())
                .collect();
            (self.library.urma_free_eid_list)(list);
            eids
        }
    }
}

/// The device picks the path of each packet, so a port only says whether it is up, and its MTU.
#[derive(Clone, Copy, Default)]
pub struct UrmaPort {
    pub number: u8,
    pub mtu_bytes: u32,
    pub is_active: bool,
}

impl DeviceSnapshot {
    /// Picks the port that the settings name, or else the first that is active, or else the first.
    pub fn port(&self, settings: &UrmaSettings) -> UrmaPort {
        let ports = (0..self.attributes.port_cnt).zip(self.attributes.port_attr);
        let ports = ports.filter(|(number, _)| settings.port.is_none_or(|port| port == *number));
        let describe = |(number, port): (u8, urma_port_attr_t)| UrmaPort {
            number,
            mtu_bytes: 128 << port.active_mtu.clamp(URMA_MTU_256, URMA_MTU_8192),
            is_active: port.state == URMA_PORT_ACTIVE,
        };
        ports.map(describe).min_by_key(|port| !port.is_active).unwrap_or_default()
    }

    fn offers(&self, mode: Mode) -> bool {
        let caps = &self.attributes.dev_cap;
        let transports =
            if mode.trans_mode() == URMA_TM_RC { caps.rc_tp_cap } else { caps.rm_tp_cap };
        // Drivers that are older than these fields leave them zero, and have the full transport.
        let transports =
            if caps.rc_tp_cap | caps.rm_tp_cap == 0 { 1 << URMA_RTP } else { transports };
        u32::from(caps.trans_mode) & mode.trans_mode() != 0
            && transports & 1 << mode.tp_type() != 0
            && !self.priorities(mode).is_empty()
    }

    /// Lists the priorities that suit the mode's transport, each with its service level.
    pub fn priorities(&self, mode: Mode) -> Vec<(u8, u32)> {
        let table = (0..).zip(self.attributes.dev_cap.priority_info);
        let suits = |(_, entry): &(u8, urma_sl_info)| entry.tp_type & 1 << mode.tp_type() != 0;
        table.filter(suits).map(|(priority, entry)| (priority, entry.sl)).collect()
    }

    /// Picks the first priority that gives `service_level`, or the first of all if none is asked
    /// for.
    pub fn priority(&self, mode: Mode, service_level: Option<u8>) -> io::Result<u8> {
        let priorities = self.priorities(mode);
        let gives =
            |(_, level): &&(u8, u32)| service_level.is_none_or(|it| u32::from(it) == *level);
        priorities.iter().find(gives).map(|&(priority, _)| priority).ok_or_else(|| {
            let levels: Vec<_> = priorities.iter().map(|(_, level)| level.to_string()).collect();
            invalid(format!(
                "no priority for {mode} has service level {}: choose from {}, or map one with \
                 `urma_admin dev set DEVICE sl`",
                service_level.unwrap_or(0),
                levels.join(", ")
            ))
        })
    }
}

/// The choices that are made when a device is opened, and then stay the same.
#[derive(Clone, Copy)]
pub struct DeviceConfig {
    pub eid: Eid,
    pub mode: Mode,
    pub limits: QueueLimits,
}

impl DeviceConfig {
    pub fn choose(state: &DeviceSnapshot, settings: &UrmaSettings) -> io::Result<Self> {
        let count = state.attributes.port_cnt;
        if let Some(port) = settings.port.filter(|&port| port >= count) {
            return Err(invalid(format!("it has no port {port}: --ub-port must be below {count}")));
        }
        let mode = choose_mode(state, settings.mode)?;
        let eid = choose_eid(&state.eids, settings.eid_index)?;
        Ok(Self { eid, mode, limits: limits(&state.attributes.dev_cap, mode.delivery()) })
    }
}

fn choose_eid(eids: &[Eid], wanted: Option<u16>) -> io::Result<Eid> {
    let is_wanted = |eid: &&Eid| wanted.is_none_or(|index| u32::from(index) == eid.index);
    eids.iter().filter(is_wanted).min_by_key(|eid| eid.index).copied().ok_or_else(|| {
        let indexes: Vec<_> = eids.iter().map(|eid| eid.index.to_string()).collect();
        invalid(match wanted.filter(|_| !eids.is_empty()) {
            Some(index) => {
                format!(
                    "it has no EID at index {index}: --ub-eid-index can be {}",
                    indexes.join(", ")
                )
            }
            None => "it has no EID: see `urma_admin show`".into(),
        })
    })
}

fn choose_mode(state: &DeviceSnapshot, wanted: Option<Mode>) -> io::Result<Mode> {
    let offered: Vec<_> = Mode::ALL.into_iter().filter(|&mode| state.offers(mode)).collect();
    offered.iter().copied().find(|&mode| wanted.is_none_or(|it| it == mode)).ok_or_else(|| {
        let names: Vec<_> = offered.iter().map(Mode::to_string).collect();
        invalid(match wanted.filter(|_| !offered.is_empty()) {
            Some(mode) => {
                format!("it does not offer {mode}: --ub-mode can be {}", names.join(", "))
            }
            None => "it has no reliable mode with a priority: see `urma_admin show --whole`".into(),
        })
    })
}

fn limits(caps: &urma_device_cap_t, delivery: Delivery) -> QueueLimits {
    // The completion queue also takes the marker that ends a drain.
    let requests = caps.max_jfs_depth.min(caps.max_jfc_depth.saturating_sub(1));
    let (pieces, stated_bytes) = match delivery {
        Delivery::Written => (caps.max_jfs_sge, caps.max_write_size),
        Delivery::Read => (1, caps.max_read_size),
    };
    QueueLimits {
        requests: requests.clamp(1, MAX_REQUESTS) as usize,
        pieces: pieces.clamp(1, MAX_PIECES) as usize,
        message_bytes: if stated_bytes == 0 { LEAST_MESSAGE_BYTES } else { stated_bytes },
    }
}
