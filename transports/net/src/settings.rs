//! How a node is told to use the network.

use std::time::Duration;

use tokio::time::Instant;

use super::{Lane, Lanes, PeerAddress, urma, verbs};

/// A handshake or a frame may take this many timeouts, however steadily it trickles.
pub(super) const STEP_TIMEOUTS: u32 = 10;
/// A demand call may take this many timeouts, since at worst it waits for a disk. Background calls
/// have no limit, since they may wait behind a rate limit.
const CALL_TIMEOUTS: u32 = 30;

#[derive(Clone)]
pub struct Settings {
    pub listen: Option<PeerAddress>,
    pub key: Option<Key>,
    pub tls: bool,
    /// How long a peer may be silent.
    pub timeout: Duration,
    pub lanes: Lanes,
    pub verbs: verbs::VerbsSettings,
    pub urma: urma::UrmaSettings,
}

impl Settings {
    pub(super) fn step_limit(&self) -> Duration {
        STEP_TIMEOUTS * self.timeout
    }

    pub(super) fn is_overdue(&self, lane: Lane, call_began: Instant) -> bool {
        lane == Lane::Demand && call_began.elapsed() > CALL_TIMEOUTS * self.timeout
    }
}

/// The pool's shared secret. It is never sent, and is not `Debug` so that it is never logged.
#[derive(Clone)]
pub struct Key(pub(super) [u8; 32]);

impl Key {
    pub fn derive(secret: &[u8]) -> Self {
        Self(blake3::derive_key("tierio pool key 1", secret))
    }
}
