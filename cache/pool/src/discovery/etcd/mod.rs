//! Members as keys in etcd: `/tierio/NAME/members/HOST:PORT`, whose value is the member's address.

mod access;
mod following;
mod gateway;
mod registration;
mod registry;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use tierio_net::PeerAddress;
use tokio::sync::Notify;

use super::Board;
pub use access::EtcdAccess;
use gateway::Gateway;

pub struct Etcd {
    endpoints: Vec<PeerAddress>,
    tls: bool,
    access: EtcdAccess,
    prefix: String,
    lease: Duration,
    board: Board,
    tried_to_register: Notify,
}

impl Etcd {
    pub fn new(
        endpoints: Vec<PeerAddress>,
        tls: bool,
        access: EtcdAccess,
        pool: &str,
        lease: Duration,
        board: Board,
    ) -> Arc<Self> {
        let prefix = format!("/tierio/{pool}/members/");
        Arc::new(Self {
            endpoints,
            tls,
            access,
            prefix,
            lease,
            board,
            tried_to_register: Notify::new(),
        })
    }

    /// Both the time between heartbeats and the timeout for one. So a freeze of half a lease is
    /// noticed, and a shorter one ends no lease.
    fn beat(&self) -> Duration {
        self.lease / 4
    }

    fn gateways(&self) -> Vec<Gateway> {
        let gateway = |at: &PeerAddress| Gateway::new(at, self.tls, &self.access, self.beat());
        self.endpoints.iter().map(gateway).collect()
    }

    /// Pauses for a random time, so that a fleet does not come back to etcd all at once.
    async fn pause_before_retry(&self) {
        tokio::time::sleep(self.lease.mul_f64(0.05 + 0.1 * fastrand::f64())).await;
    }
}
