//! The steps of a session's batches, and what a client that stalls between them has to give up.
//!
//! A streamed step names no memory, so the node can take all of it back. The client is then offered
//! the same keys again, and has longer for them. One that is too slow even so is refused in the end.

use std::io;
use std::time::Duration;

use tierio_io::arena::Runs;
use tierio_local::socket::Connection;
use tierio_local::wire::kv::{KvRequest, KvResponse, PART_BYTES, PutOutcome, Refusal};
use tierio_pool::KvSession;
use tokio::time::Instant;

const STALLED_AFTER: Duration = Duration::from_secs(1);
/// It is below the time for which other clients wait for memory.
const STALLED_AT_MOST_AFTER: Duration = Duration::from_secs(4);
const MAX_TRIES_OF_STEP: u32 = 5;
/// A client that moves less than this in each timeout counts as stalled too.
const MIN_BYTES_PER_TIMEOUT: u32 = 32 << 20;

/// How far the values of a put's streamed step have arrived.
struct StreamedPut {
    received_bytes: usize,
    total_bytes: usize,
}

pub struct Batches {
    pub kv: KvSession,
    arrival: Option<StreamedPut>,
    timeout: Duration,
    /// How often in a row a step has been taken back.
    failed_tries: u32,
    deadline: Instant,
}

fn lengths_of(values: &[Option<Runs>]) -> Vec<Option<usize>> {
    let len = |runs: &Runs| runs.iter().map(|run| run.len).sum();
    values.iter().map(|value| value.as_ref().map(len)).collect()
}

/// Runs `work` to its end, and calls `on_stall` if that takes too long.
async fn watch<T>(deadline: Instant, work: impl Future<Output = T>, on_stall: impl FnOnce()) -> T {
    let mut work = std::pin::pin!(work);
    if let Ok(outcome) = tokio::time::timeout_at(deadline, &mut work).await {
        return outcome;
    }
    on_stall();
    work.await
}

impl Batches {
    pub fn new(kv: KvSession) -> Self {
        Self {
            kv,
            arrival: None,
            timeout: STALLED_AFTER,
            failed_tries: 0,
            deadline: Instant::now(),
        }
    }

    pub fn end(&mut self) {
        self.kv.end_batch();
        (self.arrival, self.timeout, self.failed_tries) = (None, STALLED_AFTER, 0);
    }

    /// Gives `None` for a request that has no answer.
    pub async fn answer(&mut self, request: KvRequest) -> Option<KvResponse> {
        if self.failed_tries < MAX_TRIES_OF_STEP {
            return self.kv.answer(request).await;
        }
        self.end();
        let cause = "this program has stalled too often on values that must go through the socket; give it more CPU, or the node more memory";
        Some(KvResponse::Failed(Refusal::TooLarge(cause.into())))
    }

    fn take_step_back(&mut self) {
        self.kv.take_step_back();
        self.failed_tries += 1;
        (self.arrival, self.timeout) = (None, STALLED_AT_MOST_AFTER.min(2 * self.timeout));
    }

    fn restart_timer(&mut self) {
        self.deadline = Instant::now() + self.timeout;
    }

    /// Each part earns time by its size, so that a trickle cannot keep a step for ever.
    fn note_progress(&mut self, bytes: usize) {
        let bytes = u32::try_from(bytes).unwrap_or(u32::MAX);
        let earned = self.timeout * bytes / MIN_BYTES_PER_TIMEOUT;
        self.deadline = (self.deadline + earned).min(Instant::now() + self.timeout);
    }

    fn note_stall(&mut self) {
        match self.arrival {
            Some(_) => self.take_step_back(),
            None => self.kv.drop_read_ahead(),
        }
    }

    /// Gives the next request, once the parts before it have been copied to their room.
    pub async fn receive(&mut self, connection: &mut Connection) -> io::Result<KvRequest> {
        self.restart_timer();
        loop {
            let request = match self.kv.is_in_batch() {
                true => watch(self.deadline, connection.receive(), || self.note_stall()).await?,
                false => {
                    connection.forget_requests();
                    connection.receive().await?
                }
            };
            let KvRequest::Part(bytes) = request else {
                match self.arrival.take() {
                    Some(it) if it.received_bytes != it.total_bytes => self.take_step_back(),
                    Some(_) => self.failed_tries = 0,
                    None => {}
                }
                return Ok(request);
            };
            self.note_progress(bytes.len());
            self.fill(&bytes);
        }
    }

    /// The parts of a step that has been taken back are dropped.
    fn fill(&mut self, mut bytes: &[u8]) {
        let Some(arrival) = &mut self.arrival else { return };
        let mut offset = arrival.received_bytes;
        arrival.received_bytes += bytes.len();
        for draft in self.kv.drafts() {
            let start = offset.min(draft.bytes());
            let (own, rest) = bytes.split_at(bytes.len().min(draft.bytes() - start));
            draft.write_at(start, own);
            (bytes, offset) = (rest, offset - start);
        }
    }

    /// Has the client send the values for the room of a put's step.
    pub async fn ask_for_values(
        &mut self,
        connection: &mut Connection,
        outcomes: Vec<PutOutcome>,
        room: &[Option<Runs>],
    ) -> io::Result<()> {
        let lengths = lengths_of(room);
        self.arrival =
            Some(StreamedPut { received_bytes: 0, total_bytes: lengths.iter().flatten().sum() });
        let response = KvResponse::RoomToStream { outcomes, lengths };
        self.restart_timer();
        watch(self.deadline, connection.send(&response), || self.note_stall()).await
    }

    /// Sends the values of a get's step. If the client stalls, it gives the step to send instead.
    pub async fn send_values(
        &mut self,
        connection: &mut Connection,
        values: &[Option<Runs>],
    ) -> io::Result<Option<KvResponse>> {
        let (lengths, mut unsent) = (lengths_of(values), self.kv.take_lent());
        let (total_bytes, mut offset, mut start) = (lengths.iter().flatten().sum(), 0, 0);
        unsent.reverse();
        self.restart_timer();
        while offset < total_bytes {
            let mut bytes = Vec::with_capacity(PART_BYTES);
            while let Some(value) = unsent.last().filter(|_| bytes.len() < PART_BYTES) {
                let end = value.bytes().min(start + PART_BYTES - bytes.len());
                value.chunks(start..end).for_each(|chunk| bytes.extend_from_slice(chunk));
                start = unsent.pop_if(|value| end == value.bytes()).map_or(end, |_| 0);
            }
            let (len, mut has_stalled) = (bytes.len(), false);
            let part = KvResponse::Part { offset, total_bytes, bytes };
            let deadline = self.deadline;
            let on_stall = || {
                unsent.clear();
                self.take_step_back();
                has_stalled = true;
            };
            watch(deadline, connection.send(&part), on_stall).await?;
            if has_stalled {
                return Ok(self.answer(KvRequest::Next).await);
            }
            self.note_progress(len);
            offset += len;
        }
        self.failed_tries = 0;
        let response = KvResponse::StreamedValues(lengths);
        watch(self.deadline, connection.send(&response), || self.note_stall()).await.map(|()| None)
    }
}
