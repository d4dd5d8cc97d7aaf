//! Making lost copies again, and moving values to the members that they now belong on.
//!
//! Each member looks after the values that it has. When the members change it lists those whose
//! replicas may lack them, and offers each to its replicas, as its writer did. If a member has gone
//! it waits a while first, since most are only restarting.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures::lock::Mutex as AsyncMutex;

use crate::copying::{Urgency, ValueCopier};
use crate::host::{Host, Slot};
use crate::messages::Write;
use crate::replicator::{Replicator, TICK};

const SLOTS_PER_STEP: usize = 1024;
const BYTES_PER_STEP: usize = 32 << 20;
/// While the node is being read, repair rests for this many times as long as it has worked.
const REST_PER_WORK: u32 = 15;

#[derive(Default)]
pub struct RepairState {
    /// How many of the listed values have yet to be offered.
    listed: AtomicUsize,
    /// How many due values are being offered now.
    in_hand: AtomicUsize,
    /// Held while due values are offered, so that a flush waits for those.
    offering_due: AsyncMutex<()>,
    /// Every value has been offered since the node began to leave.
    pub has_handed_over: AtomicBool,
}

impl RepairState {
    pub fn pending(&self) -> usize {
        self.listed.load(Ordering::Relaxed) + self.in_hand.load(Ordering::Relaxed)
    }
}

pub struct Repairer<'a, H: Host>(pub &'a Replicator<H>);

impl<H: Host> Repairer<'_, H> {
    fn copier(&self) -> &ValueCopier<H> {
        &self.0.copier
    }

    /// Offers the values that earlier offers have left short, and gives how many are due
    /// afterwards.
    pub async fn offer_due(&self, within: Option<Duration>) -> usize {
        let state = &self.0.repair;
        let _turn = state.offering_due.lock().await;
        let due = self.copier().gossip.host.take_due(within);
        state.in_hand.store(due.len(), Ordering::Relaxed);
        for slots in due.chunks(SLOTS_PER_STEP) {
            self.offer(slots, 0).await;
            state.in_hand.fetch_sub(slots.len(), Ordering::Relaxed);
        }
        self.copier().gossip.host.due_count()
    }

    /// Repairs what the changes of members so far call for. Once it has begun to copy it goes on to
    /// the end whatever else changes, or one member that keeps restarting would stop all repair.
    pub async fn repair(&self) {
        let (gossip, state) = (&self.copier().gossip, &self.0.repair);
        let (ring, shifts, strangers_since, is_leaving) = {
            let peers = gossip.peers();
            if peers.shifts.are_repaired() {
                return;
            }
            let strangers_since = peers.listed_since.filter(|_| peers.has_strangers);
            (peers.ring.clone(), peers.shifts.clone(), strangers_since, peers.own.is_leaving)
        };
        let (host, serial) = (&gossip.host, shifts.serial);
        let is_member = ring.staying().iter().any(|member| member.route.is_none());
        let away_since = shifts.missing_since(&ring).into_iter().chain(strangers_since).min();
        let start = away_since.filter(|_| is_member).map(|at| at + self.copier().repair_after);
        let is_affected = shifts.affected(ring.replicas);
        let (mut slots, mut next) = (Vec::new(), Some(0));
        while let Some(from) = next {
            let (mut kept, more) = host.kept(from).await;
            // A node that is no member hands on all that it brought, or kept while it was one.
            kept.retain(|&(_, fingerprint)| !is_member || is_affected(fingerprint));
            slots.extend(kept.into_iter().map(|(slot, _)| slot));
            next = more;
        }
        state.listed.store(slots.len(), Ordering::Relaxed);
        self.offer_due(None).await;
        while start.is_some_and(|start| host.now() < start) {
            if gossip.peers().shifts.serial != serial {
                return;
            }
            host.sleep(TICK).await;
        }
        for slots in slots.chunks(SLOTS_PER_STEP) {
            self.offer(slots, REST_PER_WORK).await;
            state.listed.fetch_sub(slots.len(), Ordering::Relaxed);
        }
        state.has_handed_over.store(is_leaving && !is_member, Ordering::Relaxed);
        let mut peers = gossip.peers();
        if peers.shifts.serial == serial {
            peers.shifts.note_repaired(&ring);
        }
    }

    async fn offer(&self, slots: &[Slot], rest_per_work: u32) {
        let host = &self.copier().gossip.host;
        let mut by_namespace = BTreeMap::<String, Vec<Write<H::Details>>>::new();
        for (namespace, write) in host.describe(slots).await {
            by_namespace.entry(namespace).or_default().push(write);
        }
        for (namespace, writes) in by_namespace {
            let mut bytes = 0;
            let fits = |write: &Write<H::Details>, _: &_| {
                bytes += write.value.as_ref().map_or(0, H::len_of);
                let fits = bytes < BYTES_PER_STEP;
                bytes *= usize::from(fits);
                fits
            };
            for writes in Vec::from_iter(writes.chunk_by(fits)) {
                // A value that was held back has no change yet. No client is left to tell of a
                // failure, and the next flush reports the disk.
                let _ = self.0.publish(&namespace, writes).await;
                let values = writes.iter().collect();
                let spent =
                    self.copier().place(&namespace, values, None, Urgency::Background).await;
                if spent * rest_per_work > Duration::ZERO && host.has_been_read() {
                    host.sleep(spent * rest_per_work).await;
                }
            }
        }
    }
}
