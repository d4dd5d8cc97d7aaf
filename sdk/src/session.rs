//! One connection to a node, with the node's arena.
//!
//! A step whose values are streamed looks like any other to the caller, except that its runs lie in
//! memory of the session's own.

use std::io;
use std::sync::Arc;

use tierio_io::arena::{Run, Runs, SharedArena};
use tierio_io::copy::Copier;
use tierio_local::socket::Client;
use tierio_local::wire::kv::{KvRequest, KvResponse, PART_BYTES};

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
    pub crashes: u64,
    pub has_pool: bool,
    opened_by_pid: u32,
    /// Room for streamed values, which is kept until the call ends.
    scratch: Option<SharedArena>,
    is_streamed: bool,
    /// How much of `scratch` goes to the node before the next step of a put.
    unsent_bytes: usize,
}

/// The runs of values that lie end to end.
fn end_to_end(lengths: Vec<Option<usize>>) -> Vec<Option<Runs>> {
    let mut end = 0;
    let mut next = |len: usize| {
        end += len;
        Runs::from_iter((len > 0).then_some(Run { offset: end - len, len }))
    };
    lengths.into_iter().map(|len| len.map(&mut next)).collect()
}

impl NodeSession {
    pub fn new(
        client: Client,
        arena: Arc<SharedArena>,
        [instance, lineage, crashes]: [u64; 3],
        has_pool: bool,
    ) -> Self {
        let (opened_by_pid, (scratch, is_streamed, unsent_bytes)) =
            (std::process::id(), Default::default());
        Self {
            client,
            arena,
            instance,
            lineage,
            crashes,
            has_pool,
            opened_by_pid,
            scratch,
            is_streamed,
            unsent_bytes,
        }
    }

    /// The memory that the last answer's runs lie in.
    pub fn memory(&self) -> &SharedArena {
        self.scratch.as_ref().filter(|_| self.is_streamed).unwrap_or(&self.arena)
    }

    fn scratch_of(&mut self, len: usize) -> io::Result<&SharedArena> {
        let kept = self.scratch.take().filter(|kept| kept.contains(Run { offset: 0, len }));
        Ok(self.scratch.insert(kept.map_or_else(|| SharedArena::private(len), Ok)?))
    }

    pub fn end_call(&mut self) {
        (self.scratch, self.is_streamed, self.unsent_bytes) = Default::default();
    }

    pub fn send(&mut self, request: &KvRequest) -> SessionResult<()> {
        let unsent_bytes = std::mem::take(&mut self.unsent_bytes);
        for offset in (0..unsent_bytes).step_by(PART_BYTES) {
            let part =
                self.memory().read(Run { offset, len: PART_BYTES.min(unsent_bytes - offset) });
            self.client.send(&KvRequest::Part(part.into()))?;
        }
        Ok(self.client.send(request)?)
    }

    pub fn receive(&mut self) -> SessionResult<KvResponse> {
        loop {
            let response = self.client.receive()?;
            self.is_streamed =
                matches!(response, KvResponse::StreamedValues(_) | KvResponse::RoomToStream { .. });
            match response {
                KvResponse::Failed(refusal) => {
                    return Err(SessionError::Refused(Error::refused(refusal)));
                }
                KvResponse::Part { offset, total_bytes, bytes } => {
                    let (scratch, run) =
                        (self.scratch_of(total_bytes)?, Run { offset, len: bytes.len() });
                    scratch
                        .contains(run)
                        .then_some(())
                        .ok_or_else(protocol_error::<SessionError>)?;
                    scratch.write(run, &bytes, &mut Copier::for_value(0));
                }
                KvResponse::StreamedValues(lengths) => {
                    return Ok(KvResponse::Values(end_to_end(lengths)));
                }
                KvResponse::RoomToStream { outcomes, lengths } => {
                    self.unsent_bytes = lengths.iter().flatten().sum();
                    self.scratch_of(self.unsent_bytes)?;
                    return Ok(KvResponse::Room { outcomes, room: end_to_end(lengths) });
                }
                response => return Ok(response),
            }
        }
    }

    pub fn ask(&mut self, request: &KvRequest) -> SessionResult<KvResponse> {
        self.send(request)?;
        self.receive()
    }

    /// Checks that `runs` lie in [`Self::memory`], and returns their total length.
    pub fn measure(&self, runs: &Runs) -> SessionResult<usize> {
        match runs.iter().all(|&run| self.memory().contains(run)) {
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
