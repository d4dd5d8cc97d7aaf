//! The settings that keep a pool's traffic in its lanes, and that choose RDMA devices.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tierio_local::location::variable;
use tierio_net::{Lanes, Marks, verbs};

use super::values::{self, between};
use super::{Sources, Spelling};
use crate::cli::LaneArgs;

/// The variables that Mooncake's Transfer Engine reads for the same settings, in order of
/// precedence.
const MOONCAKE_VARIABLES: [(&str, &str); 8] = [
    ("ib-sl", "MC_IB_SL"),
    ("ib-tc", "MC_IB_TC"),
    ("ib-pkey-index", "MC_PKEY_INDEX"),
    ("ib-gid-index", "MC_GID_INDEX"),
    ("ib-gid-index", "NCCL_IB_GID_INDEX"),
    ("ib-port", "MC_IB_PORT"),
    ("ib-mtu", "MC_MTU"),
    ("ib-devices", "MC_TE_FILTERS"),
];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LaneOptions {
    demand: Marks,
    background: Marks,
    background_rate: Option<u64>,
    pub verbs: verbs::VerbsSettings,
}

struct LaneReader<'a> {
    sources: &'a Sources,
    has_pool: bool,
}

impl LaneReader<'_> {
    fn get<T>(
        &self,
        key: &str,
        flag: &Option<String>,
        parse: fn(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        let own = self.sources.unless_empty(key, flag, parse)?;
        // A variable that is meant for another program must not stop a node that has no use for it.
        if own.is_some() || !self.has_pool {
            return Ok(own);
        }
        let names = MOONCAKE_VARIABLES.into_iter().filter(|(setting, _)| *setting == key);
        names
            .filter_map(|(_, name)| Some((name, variable(name)?.to_string_lossy().into_owned())))
            // Both Mooncake and NCCL write -1 for unset.
            .find(|(_, text)| !matches!(text.trim(), "" | "-1"))
            .map(|(name, text)| values::read(name, &text, parse))
            .transpose()
    }
}

impl LaneOptions {
    pub fn read(sources: &Sources, args: &LaneArgs, has_pool: bool) -> Result<Self> {
        let reader = LaneReader { sources, has_pool };
        let (level, byte) = (between::<u8, 0, 15>, between::<u8, 0, 255>);
        Ok(Self {
            demand: Marks {
                service_level: reader.get("ib-sl", &args.ib_sl, level)?,
                traffic_class: reader.get("ib-tc", &args.ib_tc, byte)?,
            },
            background: Marks {
                service_level: reader.get("ib-background-sl", &args.ib_background_sl, level)?,
                traffic_class: reader.get("ib-background-tc", &args.ib_background_tc, byte)?,
            },
            background_rate: reader.get("background-rate", &args.background_rate, values::rate)?,
            verbs: verbs::VerbsSettings {
                devices: reader
                    .get("ib-devices", &args.ib_devices, |text| {
                        values::devices(text, "mlx5_0,mlx5_1")
                    })?
                    .unwrap_or_default(),
                port: reader.get("ib-port", &args.ib_port, between::<_, 1, 255>)?,
                gid_index: reader.get("ib-gid-index", &args.ib_gid_index, byte)?,
                pkey_index: reader.get(
                    "ib-pkey-index",
                    &args.ib_pkey_index,
                    between::<_, 0, 65535>,
                )?,
                mtu_bytes: reader.get("ib-mtu", &args.ib_mtu, values::mtu)?,
            },
        })
    }

    pub fn lanes(&self) -> Lanes {
        Lanes {
            demand: self.demand,
            background: self.background.or(self.demand),
            background_rate: self.background_rate.filter(|rate| *rate != values::NO_LIMIT),
        }
    }

    /// Fills in the defaults, except those that are chosen for each device.
    pub fn with_defaults(&self) -> Self {
        let demand = self.demand.or(Marks { service_level: Some(0), traffic_class: Some(0) });
        Self {
            demand,
            background: self.background.or(demand),
            background_rate: self.background_rate.or(Some(values::NO_LIMIT)),
            verbs: verbs::VerbsSettings {
                pkey_index: self.verbs.pkey_index.or(Some(0)),
                ..self.verbs.clone()
            },
        }
    }

    pub fn spellings(&self) -> [Spelling; 10] {
        fn number(value: Option<impl ToString>) -> Option<String> {
            value.map(|value| value.to_string())
        }
        let Self { demand, background, background_rate, verbs } = self;
        [
            ("ib-sl", number(demand.service_level)),
            ("ib-tc", number(demand.traffic_class)),
            ("ib-background-sl", number(background.service_level)),
            ("ib-background-tc", number(background.traffic_class)),
            ("background-rate", background_rate.map(values::exact_rate)),
            ("ib-pkey-index", number(verbs.pkey_index)),
            ("ib-gid-index", number(verbs.gid_index)),
            ("ib-port", number(verbs.port)),
            ("ib-mtu", number(verbs.mtu_bytes)),
            ("ib-devices", (!verbs.devices.is_empty()).then(|| verbs.devices.join(","))),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn background_traffic_follows_demand_unless_told_otherwise() {
        let options = LaneOptions {
            demand: Marks { service_level: Some(3), traffic_class: Some(96) },
            background: Marks { service_level: None, traffic_class: Some(0) },
            background_rate: values::rate("none").ok(),
            ..Default::default()
        };
        let background = Marks { service_level: Some(3), traffic_class: Some(0) };
        assert_eq!(
            options.lanes(),
            Lanes { demand: options.demand, background, background_rate: None }
        );
        assert_eq!(LaneOptions::default().lanes(), Lanes::default());
    }
}
