//! One connection, with many calls under way in either direction.
//!
//! A connection runs two tasks. One writes the frames of its outbox (`sending.rs`). The other reads
//! frames (`receiving.rs`) and watches for silence (`watchdog.rs`). Calls have ids, so their
//! answers may come in any order.
//!
//! Any error closes the whole connection, and its calls fail with their rooms so that they can be
//! tried on another. Memory that a NIC could still write to is held back until the channel has
//! closed. Start with [`PeerConnection::call`].

use std::collections::HashMap;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tierio_io::on_thread;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::bounce::BounceSlot;
use super::fabric::{Delivery, ZeroCopyTarget};
use super::frame::{FrameKind, MAX_HEAD_BYTES, WireFrame, ZERO_COPY};
use super::nic_set::PortChannel;
use super::socket::PeerStream;
use super::watchdog::Heartbeat;
use super::{ConnectionPool, Endpoint, Lane, MAX_PAYLOAD_BYTES, Payload, Room, count_for_warning};

/// The most calls under way in each direction. More would fill no link further, and the other end
/// refuses more.
pub const MAX_CALLS: usize = 32;
/// A payload below this size arrives sooner on the socket, with its answer, than on a channel.
const MIN_ONE_SIDED_BYTES: usize = 8 << 10;
/// The pause between attempts to close a channel starts at this, and doubles.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Answer {
    pub head: Vec<u8>,
    /// Whether a payload has filled the call's room and passed its checksum.
    pub is_filled: bool,
}

pub struct CallFailure {
    pub error: io::Error,
    pub room: Room,
}

/// A call that has not been answered. It stays in the table even if its caller has gone.
pub struct PendingCall {
    pub room: Room,
    pub began: Instant,
    /// Whether the call was answered with a read offer, whose payload we are now reading.
    pub is_being_read: bool,
    /// Where a zero-copy call's payload goes. Such a call ends only with its answer, or once the
    /// channel has been closed.
    pub target: Option<ZeroCopyTarget>,
    caller: Option<oneshot::Sender<Result<Answer, Room>>>,
    _permit: OwnedSemaphorePermit,
}

impl PendingCall {
    pub fn finish(mut self, answer: Answer) {
        self.room = Room::default();
        self.caller.take().map(|caller| caller.send(Ok(answer)));
    }
}

impl Drop for PendingCall {
    fn drop(&mut self) {
        self.caller.take().map(|caller| caller.send(Err(std::mem::take(&mut self.room))));
    }
}

#[derive(Default)]
pub struct CallTable {
    pub pending: HashMap<u32, PendingCall>,
    /// The bounce slots of pending calls. Each is freed only by its answer, or once the channel has
    /// been closed.
    pub slots: HashMap<u32, BounceSlot>,
    /// The payloads that we have offered to the other end, which are kept while it reads them.
    pub offered: HashMap<u32, Payload>,
    last_id: u32,
}

impl CallTable {
    /// Finds the call that `answer` is for, unless that call has been answered already.
    pub fn awaiting(&mut self, answer: &WireFrame) -> Option<&mut PendingCall> {
        self.pending.get_mut(&answer.id).filter(|call| !call.is_being_read)
    }

    pub fn take(&mut self, id: u32) -> Option<(PendingCall, Option<BounceSlot>)> {
        Some((self.pending.remove(&id)?, self.slots.remove(&id)))
    }
}

pub struct PeerConnection {
    pub endpoint: Arc<Endpoint>,
    pub lane: Lane,
    pub channel: Option<PortChannel>,
    pub calls: Mutex<CallTable>,
    /// How many of the other end's calls are not yet answered, or have an offer still being read.
    pub serving: AtomicUsize,
    pub heartbeat: Heartbeat,
    /// The frames to send. It needs no bound, since the calls under way are limited.
    pub outbox: mpsc::UnboundedSender<(WireFrame, Payload)>,
    /// The tasks that check payloads which the channel has delivered.
    pub copies: TaskTracker,
    call_permits: Arc<Semaphore>,
    /// How many of our own calls are under way or waiting for a permit.
    load: AtomicUsize,
    cause: OnceLock<String>,
    closing: CancellationToken,
}

struct LoadGuard<'a>(&'a AtomicUsize);

impl Drop for LoadGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl PeerConnection {
    /// Starts the connection's tasks, and keeps it in the connection pool until it closes.
    pub fn start(
        connection_pool: &Arc<ConnectionPool>,
        stream: PeerStream,
        lane: Lane,
        channel: Option<PortChannel>,
    ) -> Arc<Self> {
        let (outbox, queue) = mpsc::unbounded_channel();
        let (calls, serving, heartbeat, copies, load, cause, closing) = Default::default();
        let (endpoint, call_permits) =
            (connection_pool.endpoint.clone(), Arc::new(Semaphore::new(MAX_CALLS)));
        let this = Arc::new(Self {
            endpoint,
            lane,
            channel,
            calls,
            serving,
            heartbeat,
            outbox,
            copies,
            call_permits,
            load,
            cause,
            closing,
        });
        connection_pool.add(this.clone());
        let sender = this.clone();
        tokio::spawn(async move { sender.run(sender.keep_sending(stream.output, queue)).await });
        let (receiver, connection_pool) = (this.clone(), connection_pool.clone());
        tokio::spawn(async move {
            let work = async {
                tokio::select! {
                    biased;
                    outcome = receiver.keep_receiving(stream.input, &connection_pool) => outcome,
                    error = receiver.run_watchdog() => {
                        connection_pool.note_unanswered(&error);
                        Err(error)
                    }
                }
            };
            receiver.run(work).await;
            connection_pool.remove(&receiver);
            receiver.clean_up().await;
        });
        this
    }

    /// Runs `work` until the connection closes. An error from `work` closes it.
    pub async fn run(&self, work: impl Future<Output = io::Result<()>>) {
        if let Some(Err(error)) = self.closing.run_until_cancelled(work).await {
            if error.kind() == io::ErrorKind::InvalidData
                && let Some(count) = count_for_warning(&self.endpoint.counters.damage_found)
            {
                tracing::warn!(count, "closed a connection of the pool: {error}");
            }
            self.close(&error.to_string());
        }
    }

    async fn clean_up(self: Arc<Self>) {
        // A payload that fails its check puts its call back into the table.
        self.copies.close();
        self.copies.wait().await;
        let CallTable { pending, slots, offered, .. } = std::mem::take(&mut *self.calls.lock());
        let (zero_copy, pending): (Vec<_>, Vec<_>) =
            pending.into_values().partition(|call| call.target.is_some());
        // Offers can be dropped at once. If the memory of one changes while it is still being read,
        // the reader's checksum shows that.
        drop((pending, offered));
        if self.channel.is_none() {
            return;
        }
        // The NIC may still write to this memory, so it stays out of use even if this task is
        // dropped.
        let (slots, zero_copy) = (ManuallyDrop::new(slots), ManuallyDrop::new(zero_copy));
        if let Err(error) = self.close_channel().await {
            let nic_set = self.endpoint.nic_set.as_ref().expect("the connection has one");
            let _stuck = (!slots.is_empty()).then(|| nic_set.bounce.note_stuck());
            tracing::warn!(
                slots = slots.len(),
                "a channel keeps its bounce slots until it closes: {error}"
            );
            let mut pause = FIRST_PAUSE;
            while tokio::time::sleep(pause).then(|()| self.close_channel()).await.is_err() {
                pause = LONGEST_PAUSE.min(2 * pause);
            }
            tracing::info!("a channel that was stuck has closed");
        }
        drop((ManuallyDrop::into_inner(slots), ManuallyDrop::into_inner(zero_copy)));
    }

    async fn close_channel(self: &Arc<Self>) -> io::Result<()> {
        let this = self.clone();
        on_thread(move || this.channel.iter().try_for_each(|channel| channel.close())).await
    }

    pub async fn call(&self, head: &[u8], room: Room) -> Result<Answer, CallFailure> {
        assert!(head.len() <= MAX_HEAD_BYTES && room.bytes() <= MAX_PAYLOAD_BYTES);
        self.load.fetch_add(1, Ordering::Relaxed);
        let _counted = LoadGuard(&self.load);
        let mut frame = WireFrame {
            payload_bytes: room.bytes(),
            ..WireFrame::new(FrameKind::Call, 0, head.into())
        };
        let target = self.zero_copy_target(&room, &mut frame);
        let slot_bytes = if target.is_some() { 0 } else { room.bytes() };
        let capacity = self.closing.run_until_cancelled(self.wait_for_capacity(slot_bytes)).await;
        let (caller, answer) = oneshot::channel();
        {
            let mut calls = self.calls.lock();
            // This is checked under the lock, so that no call is added after `clean_up` has run.
            let Some((permit, slot)) = capacity.filter(|_| self.is_open()) else {
                return Err(self.failure(room));
            };
            frame.id = (1..)
                .map(|step| calls.last_id.wrapping_add(step))
                .find(|id| !calls.pending.contains_key(id))
                .expect("few ids are in use");
            calls.last_id = frame.id;
            frame.bounce_offset =
                slot.as_ref().map(|slot| slot.buffer().offset()).or(frame.bounce_offset);
            calls.slots.extend(slot.map(|slot| (frame.id, slot)));
            let (began, caller) = (Instant::now(), Some(caller));
            let pending =
                PendingCall { room, began, is_being_read: false, target, caller, _permit: permit };
            calls.pending.insert(frame.id, pending);
        }
        self.heartbeat.note_use();
        let _ = self.outbox.send((frame, Payload::default()));
        answer.await.expect("a call is always ended").map_err(|room| self.failure(room))
    }

    fn zero_copy_target(&self, room: &Room, call: &mut WireFrame) -> Option<ZeroCopyTarget> {
        let channel = self.channel.as_ref().filter(|_| room.bytes() >= MIN_ONE_SIDED_BYTES)?;
        // On a channel that reads, we move the bytes, so the other end need not be sent the target.
        let target = room.zero_copy_target(&channel.port);
        let target = target
            .filter(|target| channel.delivery() == Delivery::Read || call.add_target(target))?;
        call.bounce_offset = Some(ZERO_COPY);
        Some(target)
    }

    async fn wait_for_capacity(
        &self,
        room_bytes: usize,
    ) -> (OwnedSemaphorePermit, Option<BounceSlot>) {
        let permit = self.call_permits.clone().acquire_owned().await.expect("it is never closed");
        match &self.endpoint.nic_set {
            Some(nic_set) if self.channel.is_some() && room_bytes >= MIN_ONE_SIDED_BYTES => {
                // Another peer or a stuck NIC may hold all slots. The wait is bounded, since the
                // payload can also take the socket.
                let timeout = match self.lane {
                    Lane::Demand => self.endpoint.settings.timeout,
                    Lane::Background => self.endpoint.settings.step_limit(),
                };
                let taking = nic_set.bounce.take(self.lane);
                match nic_set.bounce.has_stuck_slots() {
                    true => (permit, tokio::task::unconstrained(taking).now_or_never()),
                    false => (permit, tokio::time::timeout(timeout, taking).await.ok()),
                }
            }
            _ => (permit, None),
        }
    }

    fn failure(&self, room: Room) -> CallFailure {
        let cause = self.cause.get().map_or("it is too busy", String::as_str);
        CallFailure { error: io::Error::other(cause), room }
    }

    pub fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    pub fn is_idle(&self) -> bool {
        self.serving.load(Ordering::Relaxed) == 0 && self.calls.lock().pending.is_empty()
    }

    pub fn is_open(&self) -> bool {
        self.cause.get().is_none()
    }

    pub fn close(&self, cause: &str) {
        self.cause.get_or_init(|| cause.into());
        self.closing.cancel();
    }

    pub async fn closed(&self) {
        self.closing.cancelled().await;
    }
}
