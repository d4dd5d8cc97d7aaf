//! Keeps this node's own key in etcd, under a lease.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::Arc;

use futures::future::join_all;
use tierio_net::PeerAddress;
use tokio_util::sync::CancellationToken;

use super::{Etcd, Gateway};

struct Registration {
    own: PeerAddress,
    /// The lease's id. We choose it, so that it can be revoked even if its grant is never answered.
    lease: i64,
    /// The key that was put under the lease.
    key: Option<String>,
}

impl Etcd {
    pub async fn register(self: Arc<Self>, own: PeerAddress, leaving: CancellationToken) {
        let gateways = self.gateways();
        let mut registration = Registration { own, lease: fastrand::i64(1..), key: None };
        leaving.run_until_cancelled(self.stay(&gateways, &mut registration)).await;
        self.board.set_registration_error(None);
        // Every server is asked at once, since there is no time to find out which of them works.
        join_all(gateways.iter().map(|gateway| gateway.revoke(registration.lease))).await;
    }

    async fn stay(&self, gateways: &[Gateway], registration: &mut Registration) {
        let mut failures = 0;
        for gateway in gateways.iter().cycle() {
            let cause = loop {
                if let Err(cause) = self.refresh(gateway, registration).await {
                    break cause;
                }
                failures = 0;
                self.board.set_registration_error(None);
                self.tried_to_register.notify_one();
                tokio::time::sleep(self.beat()).await;
            };
            failures += 1;
            if failures % gateways.len() == 0 {
                let error = format!("cannot register with etcd at {}: {cause}", gateway.endpoint);
                self.board.set_registration_error(Some(error));
                self.tried_to_register.notify_one();
                self.pause_before_retry().await;
            }
        }
    }

    async fn refresh(
        &self,
        gateway: &Gateway,
        registration: &mut Registration,
    ) -> Result<(), String> {
        if !gateway.renew(registration.lease).await? {
            // A lease that has run out keeps its number until etcd gets round to removing it.
            (registration.lease, registration.key) = (fastrand::i64(1..), None);
            gateway.grant(registration.lease, self.lease).await?;
        }
        if let Some(key) = &registration.key
            && !gateway.get(key).await?.pairs.is_empty()
        {
            return Ok(());
        }
        let address = gateway.in_time(reachable(&registration.own, &gateway.endpoint)).await?;
        let key = format!("{}{}", self.prefix, PeerAddress { fabric: None, ..address.clone() });
        gateway.put(&key, &address.to_string(), registration.lease).await?;
        tracing::info!("registered in etcd as {address}");
        registration.key = Some(key);
        Ok(())
    }
}

/// A wildcard is no address for others to call, so it gives way to the one that reaches etcd.
async fn reachable(own: &PeerAddress, etcd: &PeerAddress) -> Result<PeerAddress, String> {
    let Some(wildcard) = own.host.parse().ok().filter(IpAddr::is_unspecified) else {
        return Ok(own.clone());
    };
    let targets = tokio::net::lookup_host((etcd.host.as_str(), etcd.port)).await;
    // A socket on `::` takes both families.
    let mut targets = (targets.map_err(|error| error.to_string())?)
        .filter(|target| wildcard.is_ipv6() || target.is_ipv4());
    let local = targets.find_map(|target| {
        let any: IpAddr = if target.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // This picks a route, and sends nothing.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(target).and_then(|()| socket.local_addr()).ok()
    });
    let local = local.ok_or("no address of --listen has a route to it; name one there")?.ip();
    if local.is_loopback() {
        tracing::warn!(
            "etcd is on loopback, so this node registers as {local}; for other machines to reach it, name its address in --listen"
        );
    }
    Ok(PeerAddress { host: local.to_string(), ..own.clone() })
}
