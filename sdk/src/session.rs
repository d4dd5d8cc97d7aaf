//! One connection to a node, with the node's arena.

use std::io;
use std::sync::Arc;

use tierio_io::arena::{Runs, SharedArena};
use tierio_local::socket::Client;
use tierio_local::wire::kv::{KvRequest, KvResponse};

use crate::Error;

/// Why a call on a session failed.
pub enum SessionError {
    /// The connection cannot be used again.
    Broken(io::Error),
    Refused(Error),
}

pub type SessionResult<T> = Result<T, SessionError>;

impl From<io::Error> for SessionError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

pub fn protocol_error<E: From<io::Error>>() -> E {
    io::Error::other("its answer does not fit the request").into()
}

/// The error for a wait that `should_stop` has ended.
pub fn stopped() -> SessionError {
    SessionError::Broken(io::ErrorKind::ConnectionAborted.into())
}

pub struct NodeSession {
    pub client: Client,
    pub arena: Arc<SharedArena>,
    pub instance: u64,
    pub lineage: u64,
    pub has_pool: bool,
    opened_by_pid: u32,
}

impl NodeSession {
    pub fn new(
        client: Client,
        arena: Arc<SharedArena>,
        [instance, lineage]: [u64; 2],
        has_pool: bool,
    ) -> Self {
        Self { client, arena, instance, lineage, has_pool, opened_by_pid: std::process::id() }
    }

    pub fn send(&mut self, request: &KvRequest) -> SessionResult<()> {
        Ok(self.client.send(request)?)
    }

    pub fn receive(&mut self) -> SessionResult<KvResponse> {
        match self.client.receive()? {
            KvResponse::Failed(refusal) => Err(SessionError::Refused(Error::refused(refusal))),
            response => Ok(response),
        }
    }

    pub fn ask(&mut self, request: &KvRequest) -> SessionResult<KvResponse> {
        self.send(request)?;
        self.receive()
    }

    /// Checks that `runs` lie in the arena, and returns their total length.
    pub fn measure(&self, runs: &Runs) -> SessionResult<usize> {
        match runs.iter().all(|&run| self.arena.contains(run)) {
            true => Ok(runs.iter().map(|run| run.len).sum()),
            false => Err(protocol_error()),
        }
    }
}

impl Drop for NodeSession {
    fn drop(&mut self) {
        if self.opened_by_pid == std::process::id() {
            self.client.hang_up();
        }
    }
}
