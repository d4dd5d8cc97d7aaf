//! How a node is told of its pool.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tierio_io::arena::Arena;
use tierio_net::{Fabric, NicSet, PeerAddress};

use super::EtcdAccess;

#[derive(Clone)]
pub struct PoolSettings {
    pub net: tierio_net::Settings,
    /// Where to find the members. Without it, the node serves others but shares nothing itself.
    pub members: Option<Discovery>,
    pub etcd: EtcdAccess,
    pub replicas: usize,
    /// How long a member may be away before its values are copied again.
    pub repair_after: Duration,
}

impl PoolSettings {
    /// Blocks while it opens the NICs, if an address names their fabric. If addresses leave that
    /// open, they are opened once a member offers it. The arena must be unused so far.
    pub fn nics(&self, arena: &Arc<Arena>) -> Option<Arc<NicSet>> {
        let (listed, is_open_ended) = match &self.members {
            Some(Discovery::List(listed)) => {
                (&listed[..], listed.iter().any(|one| one.fabric.is_none()))
            }
            other => (&[][..], other.is_some()),
        };
        let mut fabrics = self.net.listen.iter().chain(listed).filter_map(|one| one.fabric);
        let named = fabrics.find(|&fabric| fabric != Fabric::Tcp);
        let nics =
            (named.is_some() || is_open_ended).then(|| NicSet::new(named, arena, &self.net))?;
        nics.open();
        Some(nics)
    }
}

/// Who says which nodes are members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Discovery {
    List(Vec<PeerAddress>),
    Dns {
        name: String,
        port: u16,
    },
    Etcd {
        endpoints: Vec<PeerAddress>,
        pool: String,
        #[serde(default)]
        tls: bool,
    },
}
