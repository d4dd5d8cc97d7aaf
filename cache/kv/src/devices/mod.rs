//! Raw devices under the log: adding and draining them, and carrying on when one fails.
//!
//! Each device has a [`DeviceWatcher`], which takes its keys [offline] when it leaves and brings
//! them back when it returns. One [`Upkeep`] task does the background work of all: it moves values
//! between the fast and the capacity class ([`tiering`]), and discards free segments. A [`Drainer`]
//! empties a device for good. This file has the operator's commands, and is where to start.

#[cfg(test)]
mod cleaning;
mod draining;
mod offline;
mod outages;
#[cfg(test)]
mod power;
#[cfg(test)]
mod power_cuts;
mod tiering;
mod upkeep;

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tierio_local::report::BlockDeviceStats;
use tierio_local::wire::devices::{Class, Wanted};
use tierio_store::extents::{Device, about};
use tierio_store::placements::Placement;

use crate::DiskTier;
pub use draining::Drain;
use draining::Drainer;
pub use offline::take_segment_offline;
pub use outages::DeviceWatcher;
pub use upkeep::{Upkeep, save_devices};

#[derive(Clone, Default)]
pub struct DeviceSettings {
    /// The devices that the settings name, in addition to those that the node remembers.
    pub wanted: Vec<Wanted>,
    pub wipe: bool,
    pub daily_write_bytes: Option<u64>,
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    let place = |of: &Metadata| if of.is_file() { (of.dev(), of.ino()) } else { (of.rdev(), 0) };
    place(a) == place(b)
}

impl DiskTier {
    pub fn has_devices(&self) -> bool {
        self.disk().is_some_and(|disk| disk.store.has_raw_devices())
    }

    /// The capacity of the devices, those that are away included.
    pub fn device_bytes(&self) -> u64 {
        let devices = self.disk().map(|disk| disk.store.raw_devices()).unwrap_or_default();
        devices.iter().map(|device| device.capacity_bytes()).sum()
    }

    pub fn device_stats(&self) -> Vec<BlockDeviceStats> {
        let Some(disk) = self.disk() else { return Vec::new() };
        let describe = |device: &Arc<Device>| {
            let used_bytes = disk.index().placements().segments().live_bytes(&[device.number]);
            device.stats(used_bytes as u64, disk.daily_write_bytes)
        };
        disk.store.raw_devices().iter().map(describe).collect()
    }

    /// Whether the node has this device, and in the wanted class if one is given.
    pub fn has_device(&self, wanted: &Wanted) -> bool {
        let class = self.device_named("", wanted.path.as_ref()).map(|device| device.class());
        class.is_some_and(|class| wanted.class.is_none_or(|wanted| wanted == class))
    }

    /// Finds a device by id or path. If several have had the path, it picks the one there now.
    fn device_named(&self, id: &str, path: &Path) -> Option<Arc<Device>> {
        let real = path.canonicalize().ok();
        let is_there = |device: &Device| {
            device.path() == path || (real.is_some() && device.path().canonicalize().ok() == real)
        };
        let mut devices = self.disk()?.store.raw_devices();
        devices.retain(|device| device.id() == id || is_there(device) || device.was_at(path));
        devices.into_iter().max_by_key(|one| (one.id() == id, is_there(one), one.is_up()))
    }

    /// The device is named by its id, or else by its path.
    pub fn drain_device(&self, id: &str, path: &Path) -> io::Result<Drain> {
        let unknown =
            || io::Error::other("it is not a device of this node; see `tierio device ls`");
        let (disk, device) = self.disk().zip(self.device_named(id, path)).ok_or_else(unknown)?;
        Drainer::start(disk.clone(), device)
    }

    /// Adds a device, and returns its class and capacity. One that the node already has is looked
    /// for at that path, and only has its class changed.
    pub async fn add_device(
        self: &Arc<Self>,
        wanted: Wanted,
        wipe: bool,
    ) -> io::Result<(Class, u64)> {
        let (this, path) = (self.clone(), PathBuf::from(&wanted.path));
        // A task of its own, since it must not be dropped half way with the command that asked.
        let adding = tokio::spawn(async move { this.add_in_turn(wanted, wipe).await });
        let device = adding.await?.map_err(about(&path))?;
        Ok((device.class(), device.capacity_bytes()))
    }

    async fn add_in_turn(&self, wanted: Wanted, wipe: bool) -> io::Result<Arc<Device>> {
        let (disk, _turn) = self.open_for_device().await?;
        let device = match disk.store.device_at(wanted.path.as_ref()).await? {
            Some(device) => {
                if let Ok(attachment) = device.attachment()
                    && !is_same(
                        &attachment.medium.file.metadata()?,
                        &Path::new(&wanted.path).metadata()?,
                    )
                {
                    let own = device.path();
                    let cause = format!("it is a copy of {}, or another way to it", own.display());
                    return Err(io::Error::other(cause));
                }
                device.look_at(wanted.path.into());
                DeviceWatcher { disk: disk.clone(), device: device.clone() }.bring_back().await?;
                wanted.class.into_iter().for_each(|class| device.set_class(class));
                disk.store.change_device_list(|_| ()).await?;
                device
            }
            None => {
                let device = disk.store.take_on(wanted, wipe).await?;
                disk.allocator().await.log().add(device.clone(), true, |_| false);
                device.note_indexed();
                tokio::spawn(DeviceWatcher { disk: disk.clone(), device: device.clone() }.run());
                device
            }
        };
        disk.measure();
        disk.index().queue_all(|placement| matches!(placement, Placement::Nowhere));
        disk.retry_refused();
        disk.upkeep.notify_one();
        Ok(device)
    }
}
