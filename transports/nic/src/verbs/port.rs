//! A port as it is now, the GID that we use on it, and whether the settings suit it.

use std::io;
use std::net::Ipv6Addr;

use super::VerbsSettings;
use super::context::VerbsContext;
use super::endpoint_info::LinkLayer;
use super::sys::*;
use crate::driver::errors::invalid;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
}

#[derive(Clone, Copy)]
pub struct VerbsPort {
    pub number: u8,
    pub attributes: ibv_port_attr,
    /// A port that is down may have no GID, and may come back with another.
    pub gid: Option<Gid>,
}

impl VerbsPort {
    /// The port that the settings name, or else the first that is active, or else the first.
    pub fn choose(context: &VerbsContext, settings: &VerbsSettings) -> io::Result<Self> {
        let count = context.attributes.phys_port_cnt;
        let is_active =
            |&number: &u8| context.port(number).is_ok_and(|port| port.state == IBV_PORT_ACTIVE);
        let number = settings.port.or_else(|| (1..=count).find(is_active)).unwrap_or(1);
        if !(1..=count).contains(&number) {
            return Err(invalid(format!("it has no port {number}: --ib-port can be 1 to {count}")));
        }
        let port = Self::query(context, number, settings.gid_index)?;
        port.check(settings)?;
        Ok(port)
    }

    pub fn query(context: &VerbsContext, number: u8, gid_index: Option<u8>) -> io::Result<Self> {
        let attributes = context.port(number)?;
        let entry = |index| Some(Gid { index, address: context.gid(number, index)? });
        let table = (0..=u8::MAX).take_while(|&index| i32::from(index) < attributes.gid_tbl_len);
        let is_roce_v2 = |gid: &Gid| {
            let path =
                context.sysfs().join(format!("ports/{number}/gid_attrs/types/{}", gid.index));
            std::fs::read_to_string(path).is_ok_and(|kind| kind.trim() == "RoCE v2")
        };
        let gid = match (gid_index, attributes.link_layer) {
            (Some(index), _) => entry(index),
            (None, IBV_LINK_LAYER_ETHERNET) => best(table.filter_map(entry).filter(is_roce_v2)),
            (None, _) => best(table.filter_map(entry)),
        };
        Ok(Self { number, attributes, gid })
    }

    fn check(&self, settings: &VerbsSettings) -> io::Result<()> {
        let Self { number, attributes, .. } = self;
        let (gids, pkeys) = (attributes.gid_tbl_len, attributes.pkey_tbl_len);
        // The active MTU of a port that is down says nothing of what it will be.
        let largest_mtu =
            mtu_bytes(if self.is_active() { attributes.active_mtu } else { attributes.max_mtu });
        let lacks_gid = self.is_active() && self.gid.is_none();

        let why = if !matches!(
            attributes.link_layer,
            IBV_LINK_LAYER_INFINIBAND | IBV_LINK_LAYER_ETHERNET
        ) {
            "is neither InfiniBand nor RoCE: use other --ib-devices, or tcp://".to_owned()
        } else if let Some(index) = settings.gid_index
            && (lacks_gid || i32::from(index) >= gids)
        {
            format!("has no GID at index {index}: see `ibv_devinfo -v`, or omit --ib-gid-index")
        } else if lacks_gid {
            "has no RoCE v2 GID: give its interface an IP address, or set --ib-gid-index".to_owned()
        } else if let Some(index) = settings.pkey_index
            && index >= pkeys
        {
            format!("has no partition key at index {index}: --ib-pkey-index must be below {pkeys}")
        } else if let Some(mtu) = settings.mtu_bytes
            && u32::from(mtu) > largest_mtu
        {
            format!("has an MTU of {largest_mtu}, not {mtu}: lower --ib-mtu, or raise the link's")
        } else {
            return Ok(());
        };
        Err(invalid(format!("port {number} {why}")))
    }

    pub fn is_active(&self) -> bool {
        self.attributes.state == IBV_PORT_ACTIVE
    }

    pub fn mtu_bytes(&self, settings: &VerbsSettings) -> u32 {
        mtu_bytes(self.attributes.active_mtu).min(settings.mtu_bytes.map_or(u32::MAX, u32::from))
    }

    /// On InfiniBand a traffic class needs the global header, which alone has room for it.
    pub fn link(&self, traffic_class: Option<u8>) -> LinkLayer {
        if self.attributes.link_layer == IBV_LINK_LAYER_ETHERNET {
            return LinkLayer::Ethernet;
        }
        let needs_global_header =
            self.attributes.flags & IBV_QPF_GRH_REQUIRED != 0 || traffic_class.unwrap_or(0) != 0;
        LinkLayer::InfiniBand { lid: self.attributes.lid, needs_global_header }
    }
}

fn mtu_bytes(code: u32) -> u32 {
    256 << (code.clamp(IBV_MTU_256, IBV_MTU_4096) - IBV_MTU_256)
}

pub fn mtu_code(bytes: u32) -> u32 {
    IBV_MTU_256 + (bytes / 256).ilog2()
}

/// How far a GID's address reaches, best first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GidScope {
    Routable,
    PrivateIpv4,
    LinkLocal,
}

fn best(gids: impl Iterator<Item = Gid>) -> Option<Gid> {
    gids.min_by_key(|gid| {
        let ipv4 = gid.address.to_ipv4_mapped();
        let scope = match ipv4 {
            Some(address) if address.is_link_local() => GidScope::LinkLocal,
            Some(address) if address.is_private() => GidScope::PrivateIpv4,
            None if gid.address.is_unicast_link_local() => GidScope::LinkLocal,
            _ => GidScope::Routable,
        };
        // IPv4 wins a tie, so that nodes agree on a family whatever the order of their tables.
        (scope, ipv4.is_none(), gid.index)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best_index(table: &[&str]) -> Option<u8> {
        let gids = table
            .iter()
            .zip(0..)
            .map(|(text, index)| Gid { index, address: text.parse().unwrap() });
        best(gids).map(|gid| gid.index)
    }

    fn infiniband_port() -> VerbsPort {
        let attributes = ibv_port_attr {
            state: IBV_PORT_ACTIVE,
            max_mtu: mtu_code(4096),
            active_mtu: mtu_code(1024),
            gid_tbl_len: 8,
            pkey_tbl_len: 4,
            lid: 12,
            link_layer: IBV_LINK_LAYER_INFINIBAND,
            ..Default::default()
        };
        VerbsPort {
            number: 1,
            attributes,
            gid: Some(Gid { index: 0, address: Ipv6Addr::LOCALHOST }),
        }
    }

    #[test]
    fn gids_rank_routable_then_private_then_link_local() {
        assert_eq!(best_index(&["fe80::1", "::ffff:10.0.0.1", "2001:db8::1"]), Some(2));
        assert_eq!(best_index(&["::ffff:172.16.0.1", "::ffff:192.0.2.1"]), Some(1));
        assert_eq!(best_index(&["fe80::1", "::ffff:169.254.0.1", "::ffff:10.0.0.1"]), Some(2));
        assert_eq!(best_index(&["2001:db8::1", "::ffff:192.0.2.1"]), Some(1));
        assert_eq!(best_index(&["fe80::2", "fe80::1"]), Some(0));
        assert_eq!(best_index(&[]), None);
    }

    #[test]
    fn a_port_that_is_down_is_held_only_to_what_cannot_change() {
        let settings =
            VerbsSettings { gid_index: Some(3), mtu_bytes: Some(4096), ..VerbsSettings::default() };
        let mut port = VerbsPort { gid: None, ..infiniband_port() };
        assert!(port.check(&settings).unwrap_err().to_string().contains("no GID at index 3"));
        let error = infiniband_port().check(&settings).unwrap_err();
        assert!(error.to_string().contains("MTU of 1024, not 4096"));

        port.attributes.state = 1;
        port.check(&settings).unwrap();
        assert!(
            port.check(&VerbsSettings { gid_index: Some(8), ..VerbsSettings::default() }).is_err()
        );
        assert!(
            port.check(&VerbsSettings { pkey_index: Some(4), ..VerbsSettings::default() }).is_err()
        );
    }

    #[test]
    fn infiniband_needs_a_global_header_for_a_traffic_class_or_if_the_port_says_so() {
        let link = |needs_global_header| LinkLayer::InfiniBand { lid: 12, needs_global_header };
        let mut port = infiniband_port();
        assert_eq!((port.link(None), port.link(Some(104))), (link(false), link(true)));
        port.attributes.flags = IBV_QPF_GRH_REQUIRED;
        assert_eq!(port.link(None), link(true));
    }
}
