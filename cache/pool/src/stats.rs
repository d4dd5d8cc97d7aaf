//! What `stats` shows of the pool.

use std::sync::Arc;

use tierio_local::report::{LaneStats, MemberStats, PoolStats};
use tierio_net::{Lanes, Peer};

use super::Pool;
use crate::kv::ReplicationBacklog;

impl Pool {
    pub fn stats(&self, backlog: &ReplicationBacklog) -> PoolStats {
        let describe = |peer: &Arc<Peer>| {
            let (identity, error, (fabric, fallback)) =
                (peer.identity(), peer.error(), peer.fabric());
            MemberStats {
                address: peer.address.to_string(),
                this_node: identity.is_some_and(|known| known.instance == self.instance()),
                up: identity.is_some() && error.is_none(),
                capacity_bytes: identity.map(|known| known.capacity_bytes),
                fabric,
                fallback,
                error,
            }
        };
        PoolStats {
            listen: self.endpoint.address().map(|address| address.to_string()),
            replicas: self.settings.replicas as u64,
            tls: self.settings.net.tls,
            discovery_error: self
                .watcher
                .get()
                .and_then(|one| one.address_list().borrow().error.clone()),
            traffic: self.endpoint.traffic(),
            block_hits: self.blocks.hits.get(),
            filled_blocks: self.blocks.filled.get(),
            kv_hits: self.kv_hits.get(),
            owed_changes: backlog.owed_changes,
            under_replicated_values: backlog.under_replicated_values,
            draining: backlog.is_draining,
            lanes: self.lanes(),
            devices: self.endpoint.devices(),
            members: self.members.peers.lock().values().map(describe).collect(),
        }
    }

    pub(super) fn lanes(&self) -> LaneStats {
        let Lanes { demand, background, background_rate } = self.settings.net.lanes;
        LaneStats {
            service_level: demand.service_level,
            traffic_class: demand.traffic_class,
            background_service_level: background.service_level,
            background_traffic_class: background.traffic_class,
            background_bytes_per_second: background_rate,
            pkey_index: self.settings.net.verbs.pkey_index.unwrap_or(0),
        }
    }
}
