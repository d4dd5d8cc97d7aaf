//! All connections to one other node. Calls are striped over them, and move to another when theirs
//! breaks.
//!
//! The node that dials and the node that listens each have a [`ConnectionPool`] for the other, so
//! both can call. A call takes the least loaded connection of its lane, and prefers one with a
//! channel. Once the other node is known to be down, calls fail at once instead of each waiting for
//! a timeout. Start with [`ConnectionPool::call`].

use std::io;
use std::sync::Arc;

use tierio_io::timeout::timeout_ignoring_pauses;
use tokio::sync::watch;

use super::connection::{Answer, PeerConnection};
use super::{Endpoint, Lane, PeerAddress, Room};

/// A call is tried this often, since every connection through one NIC may break in turn.
const ATTEMPTS: usize = 6;
/// A dead channel shows only once it is used, so after this many attempts a call prefers TCP.
const ATTEMPTS_ON_CHANNELS: usize = 2;

#[derive(Default)]
pub(super) struct ConnectionPoolState {
    pub connections: Vec<Arc<PeerConnection>>,
    /// Why the other node counts as down, if it does. Calls then fail at once.
    pub down: Option<String>,
    /// Whether each lane has had traffic that is worth opening its connections for.
    pub wanted: [bool; 2],
    session: u64,
    /// A connection has broken since the last one was made.
    has_lost_one: bool,
}

pub struct ConnectionPool {
    pub id: u64,
    pub(super) endpoint: Arc<Endpoint>,
    /// The other node's address, if we are the end that dials.
    address: Option<PeerAddress>,
    pub(super) state: watch::Sender<ConnectionPoolState>,
}

impl ConnectionPool {
    pub(super) fn new(endpoint: Arc<Endpoint>, address: Option<PeerAddress>) -> Arc<Self> {
        Arc::new(Self { id: fastrand::u64(..), endpoint, address, state: watch::Sender::default() })
    }

    /// Makes a call, and retries it on other connections. `room` is empty, or takes a payload of
    /// exactly its size.
    pub async fn call(&self, lane: Lane, head: &[u8], mut room: Room) -> io::Result<Answer> {
        if lane == Lane::Background {
            self.endpoint.background_in.admit(room.bytes()).await;
        }
        let is_worth_striping = lane == Lane::Background || room.bytes() > 0;
        if is_worth_striping && !self.state.borrow().wanted[lane as usize] {
            self.state.send_modify(|state| state.wanted[lane as usize] = true);
        }
        let (mut attempts, began) = (0, tokio::time::Instant::now());
        loop {
            let failure = match self
                .pick(lane, attempts < ATTEMPTS_ON_CHANNELS)
                .await?
                .call(head, room)
                .await
            {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            attempts += 1;
            if attempts == ATTEMPTS || self.endpoint.settings.is_overdue(lane, began) {
                return Err(failure.error);
            }
            room = failure.room;
        }
    }

    async fn pick(&self, lane: Lane, prefers_channel: bool) -> io::Result<Arc<PeerConnection>> {
        let choose = |state: &ConnectionPoolState| {
            if let Some(cause) = &state.down {
                return Some(Err(io::Error::other(cause.clone())));
            }
            let open = state.connections.iter().filter(|one| one.lane == lane && one.is_open());
            open.min_by_key(|one| (one.channel.is_some() != prefers_channel, one.load()))
                .cloned()
                .map(Ok)
        };
        if let Some(chosen) = choose(&self.state.borrow()) {
            return chosen;
        }
        let (mut state, mut chosen) = (self.state.subscribe(), None);
        let waiting = state.wait_for(|state| {
            chosen = choose(state);
            chosen.is_some()
        });
        drop(timeout_ignoring_pauses(2 * self.endpoint.settings.timeout, waiting).await);
        chosen.unwrap_or_else(|| Err(io::Error::other("no connection could be made in time")))
    }

    /// A node that is being dialed again counts as up until that fails.
    pub fn is_up(&self) -> bool {
        self.state.borrow().down.is_none()
    }

    /// Rises whenever a connection is made after one has broken, since the other node may have
    /// given this one up meanwhile.
    pub fn session(&self) -> u64 {
        self.state.borrow().session
    }

    /// Whether it is the other node that has dialed.
    pub fn is_inbound(&self) -> bool {
        self.address.is_none()
    }

    pub async fn until_down(&self) {
        drop(self.state.subscribe().wait_for(|state| state.down.is_some()).await);
    }

    pub(super) fn add(&self, connection: Arc<PeerConnection>) {
        let mut was_down = false;
        self.state.send_modify(|state| {
            state.session += u64::from(
                std::mem::take(&mut state.has_lost_one)
                    || state.down.is_some()
                    || state.connections.iter().any(|one| !one.is_open()),
            );
            state.connections.push(connection);
            was_down = state.down.take().is_some();
        });
        if let Some(address) = &self.address {
            if was_down {
                tracing::info!(member = %address, "the member answers");
            }
            self.endpoint.peers_changed.send_replace(());
        }
    }

    pub(super) fn remove(&self, connection: &PeerConnection) {
        self.state.send_modify(|state| {
            let count = state.connections.len();
            state.connections.retain(|other| !std::ptr::eq(&**other, connection));
            state.has_lost_one |= state.connections.len() < count && !connection.is_open();
            if self.address.is_none() && state.connections.is_empty() {
                state.down = Some("it has hung up".into());
            }
        });
    }

    /// Notes that a connection or a dial got no answer. Unless another connection is being answered
    /// right now, the node counts as down, so that no other call waits to find that out.
    pub(super) fn note_unanswered(&self, cause: &io::Error) {
        if !self
            .state
            .borrow()
            .connections
            .iter()
            .any(|one| one.is_open() && one.heartbeat.is_responsive())
        {
            self.shut(cause.to_string());
        }
    }

    pub(super) fn shut(&self, cause: String) {
        let mut before = None;
        self.state.send_modify(|state| {
            state.connections.drain(..).for_each(|connection| connection.close(&cause));
            before = state.down.replace(cause.clone());
        });
        if let Some(address) = self.address.as_ref().filter(|_| before.as_ref() != Some(&cause)) {
            if before.is_none() {
                tracing::warn!(member = %address, "going on without the member: {cause}");
            }
            self.endpoint.peers_changed.send_replace(());
        }
    }
}
