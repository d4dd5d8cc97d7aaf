//! Reading a connection's frames: answering calls, and filling the rooms of our own.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tierio_io::checksum::{Running, checksum_of};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

use super::bounce::BounceSlot;
use super::connection::{Answer, MAX_CALLS, PeerConnection, PendingCall};
use super::fabric::Delivery;
use super::frame::{FrameKind, MAX_HEAD_BYTES, WireFrame, ZERO_COPY};
use super::{Call, ConnectionPool, Lane, Reply, Room, malformed};

/// The read buffer holds a header and a usual head. Larger reads bypass it, straight into the
/// arena.
const BUFFER_BYTES: usize = 1 << 10;
/// The memory that a call is charged, besides its head, while it is being answered.
const CALL_BYTES: usize = 4 << 10;

impl PeerConnection {
    pub async fn keep_receiving(
        self: &Arc<Self>,
        input: impl AsyncRead + Unpin,
        connection_pool: &Arc<ConnectionPool>,
    ) -> io::Result<()> {
        let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
        loop {
            if input.fill_buf().await?.is_empty() {
                return Err(io::Error::other("it has hung up"));
            }
            self.heartbeat.note_heard();
            self.heartbeat.note_frame_begun();
            let frame = WireFrame::read(&mut input).await?;
            match frame.kind {
                FrameKind::Ping => self.heartbeat.schedule(&self.heartbeat.pong_due),
                FrameKind::Pong => {}
                FrameKind::Call | FrameKind::ZeroCopyCall => {
                    self.take_call(frame, connection_pool)?
                }
                FrameKind::Answer | FrameKind::Busy => self.take_answer(frame, &mut input).await?,
                FrameKind::ReadOffer => self.accept_read_offer(frame)?,
                FrameKind::Done => self.release_offer(frame.id)?,
            }
            self.heartbeat.receiving.set_running(false);
        }
    }

    /// Starts answering a call. This must not wait, since the answers to our own calls are behind
    /// it on the socket.
    fn take_call(
        self: &Arc<Self>,
        frame: WireFrame,
        connection_pool: &Arc<ConnectionPool>,
    ) -> io::Result<()> {
        if self.serving.fetch_add(1, Relaxed) >= MAX_CALLS {
            return Err(malformed("it made too many calls at once"));
        }
        self.heartbeat.note_use();
        let cost = u32::try_from(CALL_BYTES + frame.head.len()).expect("heads are short");
        let Ok(charge) = self.endpoint.serving_bytes.clone().try_acquire_many_owned(cost) else {
            self.send_bare(FrameKind::Busy, frame.id);
            return Ok(());
        };
        let (this, from) = (self.clone(), connection_pool.clone());
        tokio::spawn(async move {
            this.run(this.answer(frame, from)).await;
            drop(charge);
        });
        Ok(())
    }

    async fn answer(&self, mut frame: WireFrame, from: Arc<ConnectionPool>) -> io::Result<()> {
        let target = frame.take_target()?;
        let WireFrame { id, head, payload_bytes: room_bytes, bounce_offset, .. } = frame;
        let (endpoint, lane) = (&self.endpoint, self.lane);
        if lane == Lane::Background {
            endpoint.background_out.admit(room_bytes).await;
        }
        let service =
            endpoint.service.upgrade().ok_or_else(|| io::Error::other("the node is ending"))?;
        let Reply { head, mut payload } =
            service.answer(Call { head, lane, room_bytes, from }).await?;
        let payload_bytes = payload.bytes();
        if head.len() > MAX_HEAD_BYTES || ![0, room_bytes].contains(&payload_bytes) {
            return Err(malformed("the answer to its call does not fit"));
        }
        let mut answer = WireFrame { payload_bytes, ..WireFrame::new(FrameKind::Answer, id, head) };
        if let Some(offset) = bounce_offset.filter(|_| payload_bytes > 0) {
            let channel = self
                .channel
                .as_ref()
                .ok_or_else(|| malformed("it named a slot but has no channel"))?;
            match channel.delivery() {
                Delivery::Read => self.offer_for_read(&mut answer, &mut payload)?,
                Delivery::Written => {
                    (answer.bounce_offset, answer.payload_sum) =
                        (bounce_offset, payload.checksum());
                    match &target {
                        Some(target) => {
                            channel.write_zero_copy(std::mem::take(&mut payload), target)
                        }
                        None => channel.write(std::mem::take(&mut payload), offset),
                    }
                    .await?;
                    channel.port.sent_bytes.fetch_add(payload_bytes as u64, Relaxed);
                }
            }
        }
        endpoint.counters.sent_bytes[lane as usize].fetch_add(payload_bytes as u64, Relaxed);
        let _ = self.outbox.send((answer, payload));
        Ok(())
    }

    async fn take_answer(
        self: &Arc<Self>,
        frame: WireFrame,
        input: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<()> {
        let (mut pending, slot) = {
            let mut calls = self.calls.lock();
            let offered = calls.slots.get(&frame.id).map(|slot| slot.buffer().offset());
            let is_due = calls.awaiting(&frame).is_some_and(|call| {
                let offered = offered.or(call.target.as_ref().map(|_| ZERO_COPY));
                [0, call.room.bytes()].contains(&frame.payload_bytes)
                    && [None, offered].contains(&frame.bounce_offset)
            });
            let call = is_due.then(|| calls.take(frame.id)).flatten();
            call.ok_or_else(|| malformed("it sent an answer that fits no call"))?
        };
        if frame.kind == FrameKind::Busy {
            return Ok(());
        }
        if frame.payload_bytes == 0 {
            pending.finish(Answer { head: frame.head, is_filled: false });
            return Ok(());
        }
        if frame.bounce_offset.is_none() {
            let sum = self.fill_from_socket(&mut pending.room, input).await;
            return self.finish(frame, pending, None, sum);
        }
        // A NIC delivers faster than one core copies, so each payload gets a task of its own.
        let this = self.clone();
        self.copies.spawn(async move {
            let sum = match &slot {
                Some(slot) => this.fill_from_slot(&mut pending.room, slot),
                None => this.checksum_in_place(&mut pending.room),
            };
            let outcome = this.finish(frame, pending, slot, Ok(sum));
            this.run(std::future::ready(outcome)).await;
        });
        Ok(())
    }

    /// Ends a call whose room has been filled, given the checksum of what arrived.
    pub fn finish(
        &self,
        answer: WireFrame,
        pending: PendingCall,
        slot: Option<BounceSlot>,
        sum: io::Result<u64>,
    ) -> io::Result<()> {
        if !sum.as_ref().is_ok_and(|&sum| sum == answer.payload_sum) {
            // The call and its slot are put back to wait for the close. The real payload may still
            // be on its way, and the caller would otherwise retry on this connection.
            let mut calls = self.calls.lock();
            // An offer is read on a separate task, so `clean_up` may have emptied the table
            // already.
            if self.is_open() || slot.is_some() || answer.bounce_offset.is_some() {
                calls.slots.extend(slot.map(|slot| (answer.id, slot)));
                calls.pending.insert(answer.id, pending);
            }
            return sum.and(Err(malformed("it sent a payload that does not match its checksum")));
        }
        let received_bytes = &self.endpoint.counters.received_bytes[self.lane as usize];
        received_bytes.fetch_add(answer.payload_bytes as u64, Relaxed);
        pending.finish(Answer { head: answer.head, is_filled: true });
        Ok(())
    }

    /// Copies a payload to its room, and returns the checksum of the copy, which no other node can
    /// change any more.
    pub fn fill_from_slot(&self, room: &mut Room, slot: &BounceSlot) -> u64 {
        self.count_one_sided(room);
        if room.is_registered() {
            self.endpoint.counters.relayed_bytes.fetch_add(room.bytes() as u64, Relaxed);
        }
        let (mut sum, mut arrived) = (Running::default(), &slot.buffer()[..]);
        for chunk in room.chunks_mut() {
            chunk.copy_from_slice(arrived.split_off(..chunk.len()).expect("a room fits a slot"));
            sum.add(chunk);
        }
        sum.sum()
    }

    pub fn checksum_in_place(&self, room: &mut Room) -> u64 {
        self.count_one_sided(room);
        checksum_of(room.chunks_mut().map(|chunk| &*chunk))
    }

    fn count_one_sided(&self, room: &Room) {
        if let Some(channel) = &self.channel {
            channel.port.received_bytes.fetch_add(room.bytes() as u64, Relaxed);
        }
    }

    async fn fill_from_socket(
        &self,
        room: &mut Room,
        input: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<u64> {
        let mut sum = Running::default();
        for mut chunk in room.chunks_mut() {
            while !chunk.is_empty() {
                let len = input.read(chunk).await?;
                if len == 0 {
                    return Err(io::Error::other("it has hung up"));
                }
                self.heartbeat.note_heard();
                sum.add(&chunk[..len]);
                chunk = &mut chunk[len..];
            }
        }
        Ok(sum.sum())
    }
}
