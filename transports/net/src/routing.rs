//! Which channel each connection to a peer should have, given what it offers and what has failed.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use tokio::time::Instant;

use super::fabric::NicReport;
use super::handshake::Welcome;
use super::nic_set::STILL_OPENING;
use super::pairing::{self, NicPair};
use super::{Fabric, Identity, Lane, Peer};

/// How long a pair of NICs is avoided after a channel between them has failed.
const BACKOFF: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct RouteState {
    welcome: Option<Welcome>,
    /// The pairs whose channel has failed, each with the time and the cause.
    backed_off: HashMap<NicPair, (Instant, String)>,
    fallback: Option<String>,
}

impl RouteState {
    fn latest_failure(&self) -> Option<String> {
        self.backed_off.values().max().map(|(_, cause)| cause.clone())
    }
}

impl Peer {
    /// The peer's identity as of the last time that it answered.
    pub fn identity(&self) -> Option<Identity> {
        self.routes.lock().welcome.as_ref().map(|welcome| welcome.identity)
    }

    /// The fabric that carries the peer's payloads, with the reason if it has fallen back to TCP.
    pub fn fabric(&self) -> (Fabric, Option<String>) {
        // An idle lane may have a dead channel and not know it, so the worse lane counts.
        let has_channels = [Lane::Demand, Lane::Background].into_iter().filter_map(|lane| {
            let state = self.connection_pool.state.borrow();
            let in_lane = state.connections.iter().filter(|one| one.lane == lane);
            in_lane.map(|one| one.channel.is_some()).max()
        });
        let fabric =
            self.connection_pool.endpoint.nic_set.as_ref().and_then(|nic_set| nic_set.fabric());
        if let (Some(fabric), Some(true)) = (fabric, has_channels.min()) {
            return (fabric, None);
        }
        let routes = self.routes.lock();
        (Fabric::Tcp, routes.fallback.clone().or_else(|| routes.latest_failure()))
    }

    pub(super) fn note_welcome(&self, welcome: Welcome) {
        let mut routes = self.routes.lock();
        if routes.welcome.as_ref().is_some_and(|old| old.identity != welcome.identity) {
            (routes.backed_off, routes.fallback) = Default::default();
        }
        routes.welcome = Some(welcome);
    }

    pub(super) fn note_channel_opened(&self) {
        if self.routes.lock().fallback.take().is_some() {
            tracing::info!(member = %self.address, "no longer falling back to TCP");
        }
    }

    pub(super) fn back_off(&self, pair: NicPair, error: &io::Error) {
        let names = self.devices().and_then(Result::ok).and_then(|[own, theirs]| {
            Some(format!("{} to its {}", own.get(pair.0)?.name, theirs.get(pair.1)?.name))
        });
        let cause = format!("{} failed: {error}", names.unwrap_or_else(|| "a channel".into()));
        let before = self.routes.lock().backed_off.insert(pair, (Instant::now(), cause.clone()));
        if before.is_none_or(|(since, _)| since.elapsed() > 3 * BACKOFF) {
            tracing::warn!(member = %self.address, "{cause}");
        }
    }

    pub(super) fn wants_channels(&self) -> bool {
        self.devices().is_some()
    }

    /// Whether the peer was still opening its devices. Only a new connection will tell us of them.
    pub(super) fn is_opening_devices(&self) -> bool {
        matches!(self.devices(), Some(Err(cause)) if cause == without_devices(STILL_OPENING))
    }

    /// Lists our devices and the peer's, or says why either has none. `None` means that only TCP is
    /// wanted.
    fn devices(&self) -> Option<Result<[Vec<NicReport>; 2], String>> {
        let Welcome { fabric, devices, .. } = self.routes.lock().welcome.clone()?;
        let wanted =
            Some(self.address.fabric.unwrap_or(fabric)).filter(|&one| one != Fabric::Tcp)?;
        let endpoint = &self.connection_pool.endpoint;
        let nic_set = endpoint.nic_set.as_ref().filter(|nic_set| nic_set.settle_on(wanted));
        Some(match (nic_set, devices) {
            _ if endpoint.settings.tls => Err("--pool-tls covers only TCP".into()),
            (None, _) => Err(format!("this node is not set up for {wanted}")),
            _ if fabric != wanted => Err(without_devices(&format!("it listens on {fabric}://"))),
            (_, Err(cause)) => Err(without_devices(&cause)),
            (Some(nic_set), Ok(theirs)) => nic_set.devices().map(|own| [own, theirs]),
        })
    }

    /// Picks the NICs for a connection. Each turn has a preferred pair, and while that is backed
    /// off any channel that works is kept.
    pub(super) fn choose(&self, turn: usize, in_use: Option<NicPair>) -> Option<NicPair> {
        let devices = self.devices()?;
        let mut routes = self.routes.lock();
        let chosen = devices.and_then(|[own, mut theirs]| {
            if !own.iter().any(|device| device.up) {
                return Err("no port is up".to_owned());
            }
            // What the peer said of its ports may be out of date, so all of them are tried.
            theirs.iter_mut().for_each(|device| device.up = true);
            let usable =
                |pair| routes.backed_off.get(&pair).is_none_or(|entry| entry.0.elapsed() > BACKOFF);
            (pairing::choose(&own, &theirs, turn, |_| true).filter(|&pair| usable(pair)))
                .or(in_use.filter(|pair| own[pair.0].up))
                .or_else(|| pairing::choose(&own, &theirs, turn, usable))
                .ok_or_else(|| routes.latest_failure().unwrap_or_else(|| "it has no port".into()))
        });
        if let Err(cause) = &chosen
            && routes.fallback.replace(cause.clone()).is_none()
        {
            tracing::warn!(member = %self.address, "falling back to TCP: {cause}");
        }
        chosen.ok()
    }
}

fn without_devices(cause: &str) -> String {
    format!("the member has no devices: {cause}")
}
