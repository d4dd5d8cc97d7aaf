//! The settings that choose Unified Bus devices.

use anyhow::{Result, anyhow};
use tierio_net::urma::{Mode, UrmaSettings};

use super::values::{self, between};
use super::{Sources, Spelling};
use crate::cli::LaneArgs;

pub fn read(sources: &Sources, args: &LaneArgs) -> Result<UrmaSettings> {
    let mode = |text: &str| text.parse::<Mode>().map_err(|problem| anyhow!(problem));
    let (port, index) = (between::<_, 0, 7>, between::<_, 0, 65535>);
    Ok(UrmaSettings {
        devices: sources
            .unless_empty("ub-devices", &args.ub_devices, |text| {
                values::devices(text, "udma2,udma3")
            })?
            .unwrap_or_default(),
        port: sources.unless_empty("ub-port", &args.ub_port, port)?,
        eid_index: sources.unless_empty("ub-eid-index", &args.ub_eid_index, index)?,
        mode: sources.unless_empty("ub-mode", &args.ub_mode, mode)?,
    })
}

pub fn spellings(UrmaSettings { devices, port, eid_index, mode }: &UrmaSettings) -> [Spelling; 4] {
    [
        ("ub-devices", (!devices.is_empty()).then(|| devices.join(","))),
        ("ub-port", port.map(|port| port.to_string())),
        ("ub-eid-index", eid_index.map(|index| index.to_string())),
        ("ub-mode", mode.map(|mode| mode.to_string())),
    ]
}
