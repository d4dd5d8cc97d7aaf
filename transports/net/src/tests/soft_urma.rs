//! Unified Bus as a transport: on `tools/soft-urma`, and on whatever the machine has.

use std::sync::Arc;

use tierio_io::arena::Arena;

use super::soft_device::SoftDevice;
use super::{Cabled, Side, Transport};
use crate::urma::{self, Mode};
use crate::{Fabric, NicSet};

fn nic_set_on(settings: urma::UrmaSettings, arena: &Arc<Arena>) -> Option<Arc<NicSet>> {
    let own = arena.clone();
    let open = move |_, bounce_region| urma::open(&settings, &own, bounce_region);
    Some(NicSet::with_opener(Some(Fabric::Ub), arena, Box::new(open)))
}

pub struct SoftUb {
    mode: Mode,
    /// The devices are indexed by side, and then by NIC.
    pub devices: [[SoftDevice; 2]; 2],
}

impl SoftUb {
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            devices: ["a", "b"]
                .map(|side| [0, 1].map(|nic| SoftDevice::new(&format!("{side}{nic}_")))),
        }
    }
}

impl Transport for SoftUb {
    fn fabric(&self) -> Fabric {
        Fabric::Ub
    }

    fn nic_set(&self, side: Side, nics: usize, arena: &Arc<Arena>) -> Option<Arc<NicSet>> {
        let devices = self.devices[side as usize][..nics].iter().map(SoftDevice::name).collect();
        nic_set_on(
            urma::UrmaSettings { devices, mode: Some(self.mode), ..Default::default() },
            arena,
        )
    }
}

impl Cabled for SoftUb {
    fn pull_cable(&self, side: Side, nic: usize) -> impl Sized {
        self.devices[side as usize][nic].switch_on("down")
    }
}

/// The machine's own liburma. `TIERIO_UB_DEVICES` names the dialer's device and then the listener's,
/// and `TIERIO_UB_MODE` may name a mode.
pub struct InstalledUb;

impl Transport for InstalledUb {
    fn fabric(&self) -> Fabric {
        Fabric::Ub
    }

    fn nic_set(&self, side: Side, _nics: usize, arena: &Arc<Arena>) -> Option<Arc<NicSet>> {
        let names =
            std::env::var("TIERIO_UB_DEVICES").expect("TIERIO_UB_DEVICES names the devices");
        let devices =
            names.split(',').cycle().skip(side as usize).take(1).map(Into::into).collect();
        let mode = std::env::var("TIERIO_UB_MODE").ok().map(|mode| mode.parse().unwrap());
        nic_set_on(urma::UrmaSettings { devices, mode, ..Default::default() }, arena)
    }
}
