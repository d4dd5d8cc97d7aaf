//! Dials the listed addresses, and learns from their answers who the members are.

use std::collections::BTreeMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tierio_net::{Endpoint, Peer, PeerAddress};
use tierio_replication::placement::MemberWeight;
use tokio::sync::watch;

use super::discovery::AddressList;
use super::ring::{Member, Membership};

/// Connections for each lane and member. A large pool gets fewer, since it has enough in all.
const CONNECTIONS: usize = 4;
const CONNECTIONS_PER_LANE_IN_ALL: usize = 256;
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(60);

pub struct Members {
    endpoint: Arc<Endpoint>,
    pub peers: Mutex<BTreeMap<PeerAddress, Arc<Peer>>>,
    /// The members, or `None` at the start until each address has answered or failed to.
    membership: watch::Sender<Option<Arc<Membership>>>,
}

impl Members {
    pub fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        Arc::new(Self { endpoint, peers: Mutex::default(), membership: watch::Sender::default() })
    }

    pub fn latest(&self) -> Option<Arc<Membership>> {
        self.membership.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Arc<Membership>>> {
        self.membership.subscribe()
    }

    pub async fn membership(&self) -> Arc<Membership> {
        if let Some(membership) = self.latest() {
            return membership;
        }
        let mut membership = self.membership.subscribe();
        let known = membership.wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        known.unwrap_or_default()
    }

    /// With `has_aliases`, each member may be listed once for IPv4 and once for IPv6.
    pub async fn follow(
        self: Arc<Self>,
        mut address_list: watch::Receiver<AddressList>,
        has_aliases: bool,
    ) {
        let mut peers_changed = self.endpoint.peers_changed.subscribe();
        let ready_by = Instant::now() + self.endpoint.settings.timeout;
        loop {
            let AddressList { addresses, is_settled, .. } =
                address_list.borrow_and_update().clone();
            self.dial(&addresses);
            let is_heard = |peer: &Arc<Peer>| peer.identity().is_some() || peer.error().is_some();
            let is_ready = self.membership.borrow().is_some()
                || Instant::now() >= ready_by
                || (is_settled && self.peers.lock().values().all(is_heard));
            let mut wait = ready_by.saturating_duration_since(Instant::now());
            if is_ready {
                self.membership.send_replace(Some(Arc::new(self.list(has_aliases))));
                wait = LOOK_AGAIN_AFTER;
            }
            tokio::select! {
                Ok(()) = address_list.changed() => {}
                Ok(()) = peers_changed.changed() => {}
                () = tokio::time::sleep(wait) => {}
            }
        }
    }

    /// Dials the new ones among the sorted `addresses`, and leaves those no longer listed.
    fn dial(&self, addresses: &[PeerAddress]) {
        let width = (CONNECTIONS_PER_LANE_IN_ALL / addresses.len().max(1)).clamp(1, CONNECTIONS);
        let mut peers = self.peers.lock();
        for address in addresses {
            if !peers.contains_key(address) {
                peers.insert(address.clone(), self.endpoint.peer(address.clone(), width));
            }
        }
        let left = peers.extract_if(.., |address, _| addresses.binary_search(address).is_err());
        left.for_each(|(_, peer)| peer.leave());
    }

    fn list(&self, has_aliases: bool) -> Membership {
        let (mut by_id, mut strangers, peers) =
            (BTreeMap::<_, Member>::new(), 0, self.peers.lock());
        for peer in peers.values() {
            let Some(identity) = peer.identity() else {
                strangers += 1;
                continue;
            };
            // One node may be listed under several addresses.
            if let Some(other) = by_id.get(&identity.node).filter(|other| other.is_up()) {
                if other.instance != identity.instance && peer.connection_pool.is_up() {
                    warn_of_twin(&peer.address);
                }
                continue;
            }
            let is_this_node = identity.instance == self.endpoint.identity.instance;
            let route = (!is_this_node).then(|| peer.connection_pool.clone());
            let member_weight = MemberWeight { id: identity.node, weight: identity.capacity_bytes };
            by_id.insert(
                member_weight.id,
                Member { member_weight, instance: identity.instance, route },
            );
        }
        // A member that listens in one family only must not count as two, of which one is down.
        let v6 = peers.keys().filter(|address| address.host.contains(':')).count();
        let count = match has_aliases {
            true => by_id.len().max(v6).max(peers.len() - v6),
            false => by_id.len() + strangers,
        };
        let members = by_id.into_values().map(Arc::new).collect();
        Membership { members, has_strangers: strangers > 0, count }
    }
}

fn warn_of_twin(address: &PeerAddress) {
    static TOLD: Once = Once::new();
    TOLD.call_once(|| {
        let cure = "delete the file node-id from a cache directory that was copied";
        tracing::warn!(member = %address, "not using it, since another has the same id; {cure}");
    });
}
