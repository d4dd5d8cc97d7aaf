//! A node that we dial. Its connections are kept up, each on the best channel that works.
//!
//! Each connection has a task that dials it, and dials again with a growing pause when it breaks.
//! One demand connection is always kept, so that we know whether the node is up. The others are
//! opened once their lane has traffic for them.
//!
//! While a fabric is wanted, each task also checks every second whether a better pair of NICs has
//! become usable (`routing.rs`), and replaces its connection if so. Start with
//! [`Peer::keep_connected`].

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::connection::PeerConnection;
use super::connection_pool::ConnectionPoolState;
use super::dialing::{DialFailure, Dialed};
use super::routing::RouteState;
use super::{ConnectionPool, Endpoint, Lane, PeerAddress};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const LOOK_FOR_BETTER_CHANNEL_EVERY: Duration = Duration::from_secs(1);

pub struct Peer {
    pub address: PeerAddress,
    pub connection_pool: Arc<ConnectionPool>,
    pub(super) routes: Mutex<RouteState>,
    /// How many connections each lane has.
    width: AtomicUsize,
    /// A random offset among the pairs of NICs, so that peers do not all start with the same one.
    first_turn: usize,
    leaving: CancellationToken,
}

impl Endpoint {
    /// Starts dialing a node. It opens one connection at first. A lane that carries payloads gets
    /// `width` connections, or one for each NIC if that is more.
    pub fn peer(self: &Arc<Self>, address: PeerAddress, width: usize) -> Arc<Peer> {
        let peer = Arc::new(Peer {
            connection_pool: ConnectionPool::new(self.clone(), Some(address.clone())),
            address,
            routes: Mutex::default(),
            width: AtomicUsize::new(0),
            first_turn: fastrand::u16(..).into(),
            leaving: CancellationToken::new(),
        });
        peer.widen(width.max(1));
        peer
    }
}

impl Peer {
    /// Says why the peer is down, if it is.
    pub fn error(&self) -> Option<String> {
        self.connection_pool.state.borrow().down.clone()
    }

    pub fn leave(&self) {
        self.leaving.cancel();
        self.connection_pool.shut("it has left the pool".into());
    }

    fn widen(self: &Arc<Self>, width: usize) {
        for place in self.width.fetch_max(width, Ordering::Relaxed)..width {
            for lane in [Lane::Demand, Lane::Background] {
                let peer = self.clone();
                tokio::spawn(async move {
                    peer.leaving.run_until_cancelled(peer.keep_connected(lane, place)).await;
                    // This is repeated, since a connection may have been made just as the peer
                    // left.
                    peer.leave();
                });
            }
        }
    }

    async fn keep_connected(self: &Arc<Self>, lane: Lane, place: usize) {
        let (endpoint, is_first) =
            (&self.connection_pool.endpoint, (lane, place) == (Lane::Demand, 0));
        let (mut state, mut pause) = (self.connection_pool.state.subscribe(), FIRST_PAUSE);
        let (mut current, turn) = (None::<Dialed>, self.first_turn + place);
        // Ruling out a dead pair of NICs can take seconds, so a plain TCP connection is made first
        // to carry the calls meanwhile.
        let mut needs_tcp_first = false;
        loop {
            if let Some(lost) = current.take_if(|dialed| !dialed.connection.is_open()) {
                needs_tcp_first = lost.pair.is_some();
            }
            if !is_first {
                let is_called_for = |state: &ConnectionPoolState| {
                    state.wanted[lane as usize] && state.down.is_none()
                };
                drop(state.wait_for(is_called_for).await);
            }
            let in_use = current.as_ref().and_then(|dialed| dialed.pair);
            if let Some(Dialed { connection, .. }) = &current
                && self.choose(turn, in_use) == in_use
            {
                self.while_best(connection).await;
                if !self.is_opening_devices() {
                    continue;
                }
            }
            let (began, new_caller) = (Instant::now(), endpoint.new_caller.notified());
            match self.dial(lane, || self.choose(turn, in_use).filter(|_| !needs_tcp_first)).await {
                Ok(dialed) => {
                    if let Some(nic_set) =
                        endpoint.nic_set.as_ref().filter(|_| dialed.pair.is_some())
                    {
                        self.note_channel_opened();
                        self.widen(nic_set.ports().len());
                    }

                    if let Some(old) = current.replace(dialed) {
                        self.retire(old.connection);
                    }
                    // A peer that ends each connection at once must not be dialed in a tight loop.
                    tokio::time::sleep_until(began + FIRST_PAUSE).await;
                    (pause, needs_tcp_first) = (FIRST_PAUSE, false);
                }
                Err(DialFailure::Channel(pair, error)) => {
                    self.back_off(pair, &error);
                    needs_tcp_first = current.is_none();
                }
                Err(DialFailure::Peer(error)) => {
                    self.connection_pool.note_unanswered(&error);
                    sleep(FIRST_PAUSE).await;
                    let _ = timeout(pause.mul_f64(0.5 + fastrand::f64() / 2.0), new_caller).await;
                    (pause, needs_tcp_first) = (LONGEST_PAUSE.min(pause * 2), false);
                }
            }
        }
    }

    async fn while_best(&self, connection: &PeerConnection) {
        match self.wants_channels() {
            true => drop(timeout(LOOK_FOR_BETTER_CHANNEL_EVERY, connection.closed()).await),
            false => connection.closed().await,
        }
    }

    fn retire(&self, connection: Arc<PeerConnection>) {
        self.connection_pool.remove(&connection);
        tokio::spawn(async move {
            while connection.is_open() && (connection.load() > 0 || !connection.is_idle()) {
                sleep(FIRST_PAUSE).await;
            }
            connection.close("a better one has taken its place");
        });
    }
}
