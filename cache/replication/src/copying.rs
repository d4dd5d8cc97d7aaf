//! Offering values to their replicas, and taking those that other nodes offer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tierio_types::fingerprint::{fingerprint, seed_of};
use tierio_types::version::KvVersion;

use crate::flush::Unflushed;
use crate::gossip::Gossip;
use crate::host::{Host, Settlement};
use crate::journal::JournalChange;
use crate::messages::{CallingNode, Effect, Intact, Offer, Taken, Write};
use crate::ring::ReplicaRing;
use crate::safeguards::Safeguard;

/// How often an offer is made at once. A member that fails is passed over in the next round.
const ROUNDS: usize = 3;
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// Room is made by evicting, so a member that has none is unlikely to get some soon.
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(30);
/// A replica waits so many timeouts for a value's change, since its writer may be waiting for others.
const CHANGE_TIMEOUTS: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// A client waits, and nothing has been promised of the values yet.
    Put,
    /// The values may have been flushed, so this node gives none up until others' disks have it.
    Background,
}

#[derive(Clone, Copy, Default)]
struct Outcome {
    copies: usize,
    is_replica: bool,
    /// A replica has no room for it, or cannot flush it.
    is_refused: bool,
    has_failed: bool,
}

type Arrival = (u64, KvVersion);

/// For each other member's place, how it was before an offer, and the positions of the values that
/// it has taken.
type Takers = BTreeMap<usize, (Intact, Vec<usize>)>;

/// Values that one call is fetching, and that another need not fetch too.
struct Arriving<'a> {
    all: &'a Mutex<BTreeSet<Arrival>>,
    own: Vec<Arrival>,
}

impl Arriving<'_> {
    fn claim(&mut self, arrival: Arrival) -> bool {
        let is_new = self.all.lock().insert(arrival);
        self.own.extend(is_new.then_some(arrival));
        is_new
    }
}

impl Drop for Arriving<'_> {
    fn drop(&mut self) {
        let mut all = self.all.lock();
        self.own.iter().for_each(|arrival| _ = all.remove(arrival));
    }
}

pub struct ValueCopier<H: Host> {
    pub gossip: Gossip<H>,
    pub unflushed: Unflushed,
    /// How long a member may be away before its values are copied again.
    pub repair_after: Duration,
    arriving: Mutex<BTreeSet<Arrival>>,
}

impl<H: Host> ValueCopier<H> {
    pub fn new(gossip: Gossip<H>, repair_after: Duration) -> Self {
        Self { gossip, unflushed: Unflushed::default(), repair_after, arriving: Mutex::default() }
    }

    /// Offers this node's values to their replicas, and settles what becomes of them here. Gives
    /// how long the offers took.
    pub async fn place(
        &self,
        namespace: &str,
        mut left: Vec<&Write<H::Details>>,
        chain: Option<&H::Chain>,
        urgency: Urgency,
    ) -> Duration {
        let (host, mut spent) = (&self.gossip.host, Duration::ZERO);
        for round in 1..=ROUNDS {
            if left.is_empty() {
                break;
            }
            let (ring, began) = (self.gossip.ring().await, host.now());
            let (mut outcomes, takers) = self.offer(&ring, namespace, &left, chain).await;
            spent += host.now() - began;
            self.secure(&ring, takers, &mut outcomes, urgency).await;
            if outcomes.iter().any(|outcome| outcome.has_failed || outcome.is_refused) {
                self.gossip.relist().await;
            }
            let (view, is_member) = (self.gossip.status().view, ring.includes_this_node());
            let (mut settlements, mut again) = (Vec::new(), Vec::new());
            for (write, outcome) in left.into_iter().zip(outcomes) {
                let settlement = match outcome {
                    // Without members of its own, the node is all that it can reach.
                    _ if view.is_none() => Settlement::Keep,
                    _ if outcome.has_failed || view != Some(ring.view) => {
                        if round < ROUNDS {
                            again.push(write);
                            continue;
                        }
                        Settlement::OfferAgainAfter(RETRY_AFTER)
                    }
                    Outcome { is_refused: true, .. } | Outcome { copies: 0, .. } => {
                        Settlement::OfferAgainAfter(RETRY_REFUSED_AFTER)
                    }
                    Outcome { is_replica: true, .. } => Settlement::Keep,
                    _ if is_member => Settlement::Release,
                    _ => Settlement::Spare,
                };
                settlements.push((write, settlement));
            }
            host.settle(namespace, &settlements);
            left = again;
        }
        spent
    }

    async fn offer(
        &self,
        ring: &ReplicaRing<H::Route>,
        namespace: &str,
        writes: &[&Write<H::Details>],
        chain: Option<&H::Chain>,
    ) -> (Vec<Outcome>, Takers) {
        let (mut outcomes, seed) = (vec![Outcome::default(); writes.len()], seed_of(namespace));
        let mut offered = Takers::new();
        for (position, (write, outcome)) in writes.iter().zip(&mut outcomes).enumerate() {
            for place in ring.replicas_of(fingerprint(seed, &write.key)) {
                let member = &ring.members[place];
                let first = || (self.gossip.peers().intact(member.instance), Vec::new());
                match member.route {
                    Some(_) => offered.entry(place).or_insert_with(first).1.push(position),
                    None => (outcome.is_replica, outcome.copies) = (true, 1),
                }
            }
        }
        let mut calls = Vec::new();
        for (&place, (_, positions)) in &offered {
            let route = ring.members[place].route.as_ref().expect("only other nodes get offers");
            let writes = positions.iter().map(|&position| writes[position].clone()).collect();
            let (namespace, chain) = (namespace.into(), chain.cloned());
            let offer = Offer { namespace, writes, chain, view: ring.view };
            calls.push(self.gossip.host.offer(route, offer));
        }
        for ((_, positions), answers) in offered.values_mut().zip(join_all(calls).await) {
            let mut answers = answers.into_iter();
            positions.retain(|&position| {
                let (outcome, taken) = (&mut outcomes[position], answers.next());
                match taken {
                    Some(Taken::Yes) => outcome.copies += 1,
                    Some(Taken::NoRoom) => outcome.is_refused = true,
                    Some(Taken::NotNow) | None => outcome.has_failed = true,
                }
                taken == Some(Taken::Yes)
            });
        }
        (outcomes, offered)
    }

    /// Flushes the members that have taken values, or leaves that to a client's next flush.
    async fn secure(
        &self,
        ring: &ReplicaRing<H::Route>,
        takers: Takers,
        outcomes: &mut [Outcome],
        urgency: Urgency,
    ) {
        let mut flushes = Vec::new();
        for (place, (since, positions)) in takers {
            let member = &ring.members[place];
            let least_copies = positions.iter().map(|&position| outcomes[position].copies).min();
            let Some((route, copies)) = member.route.as_ref().zip(least_copies) else { continue };
            match urgency {
                Urgency::Put => {
                    self.unflushed.note(&*self.gossip.host, member.weight.id, since, copies)
                }
                Urgency::Background if Safeguard::FlushBeforeRelease.applies() => {
                    let flushing = self.gossip.host.flush(route, since);
                    flushes.push(async { (flushing.await, positions) });
                }
                Urgency::Background => {}
            }
        }
        for (outcome, positions) in join_all(flushes).await {
            positions.iter().for_each(|&at| outcomes[at].is_refused |= outcome.is_err());
        }
    }

    pub async fn answer_offer(
        &self,
        from: &H::Route,
        offer: &Offer<H::Details, H::Chain>,
    ) -> Vec<Taken> {
        let (gossip, host, Offer { namespace, writes, .. }) =
            (&self.gossip, &self.gossip.host, offer);
        let mut taken = vec![Taken::NotNow; writes.len()];
        if gossip.status().is_leaving {
            return taken;
        }
        let (mut arriving, mut wanted) =
            (Arriving { all: &self.arriving, own: Vec::new() }, Vec::new());
        let ticket = {
            let (screen, seed) = (gossip.screen(namespace).await, seed_of(namespace));
            for (place, is_present) in host.keep_present(namespace, writes).into_iter().enumerate()
            {
                let Write { key, version, .. } = &writes[place];
                if is_present || screen.is_void(key, *version) {
                    taken[place] = Taken::Yes;
                } else if arriving.claim((fingerprint(seed, key), *version)) {
                    wanted.push(place);
                }
            }
            screen.ticket()
        };
        self.recheck_strays(offer, &taken);
        let caller = CallingNode { instance: gossip.instance, epoch: ticket.0 };
        let mut packs = host.fetch(from, caller, offer, wanted);
        while let Some(pack) = packs.next().await {
            let (screen, mut values) = (gossip.screen(namespace).await, Vec::new());
            for (place, bytes) in pack {
                match bytes {
                    _ if screen.is_void(&writes[place].key, writes[place].version) => {
                        taken[place] = Taken::Yes;
                    }
                    _ if !screen.is_valid(ticket) || gossip.status().is_leaving => {}
                    Ok(bytes) => values.push((place, bytes)),
                    Err(refusal) => taken[place] = refusal,
                }
            }
            let places = Vec::from_iter(values.iter().map(|&(place, _)| place));
            for (place, has_room) in places.into_iter().zip(host.adopt(offer, values)) {
                taken[place] = if has_room { Taken::Yes } else { Taken::NoRoom };
                let Write { key, version, effect, .. } = &writes[place];
                if has_room && *effect > Effect::Adds {
                    let overdue_at = host.now() + gossip.timeout * CHANGE_TIMEOUTS;
                    gossip.uncommitted.note(
                        JournalChange::of_key(namespace, key, *version),
                        overdue_at,
                        false,
                    );
                }
            }
        }
        self.recheck_strays(offer, &taken);
        taken
    }

    /// Repair looks at a key only when this node's view changes. So a value that has come under
    /// another view, and may not belong here, is marked to be offered on.
    fn recheck_strays(&self, offer: &Offer<H::Details, H::Chain>, taken: &[Taken]) {
        let is_foreign = self.gossip.status().view.is_some_and(|view| view != offer.view);
        if is_foreign && Safeguard::RecheckStrays.applies() {
            let kept = offer.writes.iter().zip(taken).filter(|(_, taken)| **taken == Taken::Yes);
            let later = |(write, _)| (write, Settlement::OfferAgainAfter(self.repair_after));
            self.gossip.host.settle(&offer.namespace, &Vec::from_iter(kept.map(later)));
        }
    }
}
