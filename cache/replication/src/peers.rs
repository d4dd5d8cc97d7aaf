//! What this node knows of the nodes that it can call: what each has announced, what each has been
//! told, and which of them this node has to catch up with.
//!
//! A peer is a member that this node dials, or a *guest*, which has dialed this node. Peers go by
//! their instance, so one that restarts is a new peer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::lock::Mutex as AsyncMutex;

use crate::host::MemberListing;
use crate::majority::Majority;
use crate::messages::{Intact, Status};
use crate::ring::{ReplicaRing, RingMember};
use crate::safeguards::Safeguard;
use crate::shifts::Shifts;
use crate::voids::VoidedNamespaces;

/// Calls of each kind go to a peer one at a time, so that those who wait can share the next.
#[derive(Default)]
pub struct Turns {
    pub pulling: AsyncMutex<()>,
    /// A pull that the peer's own call is waiting for must not queue behind one of ours.
    pub pulling_back: AsyncMutex<()>,
    pub pushing: AsyncMutex<()>,
}

#[derive(Clone)]
struct DialedPeer<R> {
    id: u64,
    session: u64,
    route: R,
}

pub struct PeerState<R> {
    dialed: Option<DialedPeer<R>>,
    callback: Option<R>,
    pub status: Option<Status>,
    pub turns: Arc<Turns>,
    /// The number of the last demand at which the peer may not have known this node's status, or
    /// had all its changes.
    pub greeting_demand: u64,
    /// The number of the last demand that a pull from the peer has succeeded for.
    pub answered: u64,
    /// The number of the last demand that a pull from the peer has been tried for.
    pub tried: u64,
    /// The epoch of the peer's journal when this node last had all of it.
    pub pulled_epoch: u64,
    /// This node has every change that the peer had at this time.
    pub pulled_at: Option<Duration>,
    /// How many of this node's own changes the peer has, and how many of them on its disk.
    pub told: u64,
    pub saved: u64,
    pub read_by_its_peers: VoidedNamespaces,
}

impl<R> PeerState<R> {
    fn new() -> Self {
        Self {
            dialed: None,
            callback: None,
            status: None,
            turns: Arc::default(),
            greeting_demand: 0,
            answered: 0,
            tried: 0,
            pulled_epoch: 0,
            pulled_at: None,
            told: 0,
            saved: 0,
            read_by_its_peers: VoidedNamespaces::default(),
        }
    }

    pub fn route(&self) -> Option<&R> {
        self.dialed.as_ref().map(|dialed| &dialed.route).or(self.callback.as_ref())
    }
}

pub struct Peers<R> {
    pub own: Status,
    pub ring: Arc<ReplicaRing<R>>,
    pub majority: Majority,
    pub shifts: Shifts,
    pub listed_since: Option<Duration>,
    /// When a member that was up was last found down, or found to have restarted.
    pub lost_member_at: Option<Duration>,
    /// The last time that this node is known to have been running.
    awake_at: Option<Duration>,
    pub has_strangers: bool,
    pub is_anyone_away: bool,
    pub read_by_peers: VoidedNamespaces,
    all: BTreeMap<u64, PeerState<R>>,
    guests: BTreeSet<u64>,
    /// The peers to pull from before the next read, each with the number of that demand.
    awaited: BTreeMap<u64, u64>,
    demands: u64,
    /// The peers to pull from soon, without holding up any read.
    retries: BTreeSet<u64>,
    /// A peer's new view, which may mean that a member has failed unnoticed.
    foreign_view: Option<u64>,
}

impl<R: Clone> Peers<R> {
    pub fn new(instance: u64, replicas: usize) -> Self {
        Self {
            own: Status { instance, ..Status::default() },
            ring: Arc::new(ReplicaRing::new(Vec::new(), replicas)),
            majority: Majority::default(),
            shifts: Shifts::default(),
            listed_since: None,
            lost_member_at: None,
            awake_at: None,
            has_strangers: false,
            is_anyone_away: false,
            read_by_peers: VoidedNamespaces::default(),
            all: BTreeMap::new(),
            guests: BTreeSet::new(),
            awaited: BTreeMap::new(),
            demands: 0,
            retries: BTreeSet::new(),
            foreign_view: None,
        }
    }

    pub fn get(&mut self, instance: u64) -> Option<&mut PeerState<R>> {
        self.all.get_mut(&instance)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &PeerState<R>)> {
        self.all.iter().map(|(&instance, peer)| (instance, peer))
    }

    pub fn follow(&mut self, listing: Option<MemberListing<R>>, now: Duration) {
        self.listed_since.get_or_insert(now);
        let Some(MemberListing { members, has_strangers, count }) = listing else { return };
        self.majority.listed = Some(count);
        let (up, away): (Vec<_>, Vec<_>) = members.into_iter().partition(|member| member.is_up);
        (self.has_strangers, self.is_anyone_away) =
            (has_strangers, has_strangers || !away.is_empty());
        // A member that has just gone down is no better as a guest, and finding that out would take
        // another timeout.
        for member in &away {
            if self.all.get(&member.instance).is_some_and(|peer| peer.dialed.is_some()) {
                self.remove(member.instance);
            }
        }
        let listed: BTreeSet<_> = up.iter().map(|member| member.instance).collect();
        if self.ring.members.iter().any(|member| !listed.contains(&member.instance)) {
            self.lost_member_at = Some(now);
        }
        for (&instance, peer) in self.all.iter_mut().filter(|(one, _)| !listed.contains(one)) {
            peer.dialed = None;
            self.guests.insert(instance);
        }
        for member in &up {
            let Some(route) = member.route.clone() else { continue };
            let (id, session) = (member.weight.id, member.session);
            let peer = self.all.entry(member.instance).or_insert_with(PeerState::new);
            let before = peer.dialed.replace(DialedPeer { id, session, route });
            self.guests.remove(&member.instance);
            if before.is_none_or(|before| before.session != session) {
                peer.greeting_demand = self.demands + 1;
                self.await_pull(member.instance);
            }
        }
        let members = up.into_iter().map(|member| (member.weight, member.instance, member.route));
        let members = members.map(|(weight, instance, route)| RingMember {
            weight,
            instance,
            route,
            is_leaving: self.is_leaving(instance),
        });
        self.set_ring(members.collect(), now);
    }

    fn is_leaving(&self, instance: u64) -> bool {
        let status = self.all.get(&instance).and_then(|peer| peer.status);
        status.map_or(instance == self.own.instance && self.own.is_leaving, |one| one.is_leaving)
    }

    fn set_ring(&mut self, members: Vec<RingMember<R>>, now: Duration) {
        let ring = ReplicaRing::new(members, self.ring.replicas);
        if self.own.view != Some(ring.view) {
            self.shifts.follow(&self.ring, &ring, now);
            self.announce(|own| own.view = Some(ring.view));
        }
        self.ring = Arc::new(ring);
    }

    /// Changes this node's status. No read begins until each peer has been given it.
    pub fn announce(&mut self, change: impl FnOnce(&mut Status)) {
        change(&mut self.own);
        self.own.serial += 1;
        self.demands += 1;
        for (&instance, peer) in &mut self.all {
            peer.greeting_demand = self.demands;
            self.awaited.insert(instance, self.demands);
        }
    }

    /// A node that has not run for `longest_gap` may have been given up by writers, and has to hear
    /// from each before it reads again.
    pub fn note_awake(&mut self, now: Duration, longest_gap: Duration) {
        let has_paused = self.awake_at.replace(now).is_some_and(|at| now > at + longest_gap);
        if has_paused && Safeguard::CatchUpAfterPause.applies() {
            self.announce(|_| ());
        }
    }

    /// Notes a call from another node, and the way back to it if that node has dialed.
    pub fn meet(&mut self, instance: u64, callback: Option<R>) -> &mut PeerState<R> {
        if !self.all.contains_key(&instance) {
            self.guests.insert(instance);
        }
        let peer = self.all.entry(instance).or_insert_with(PeerState::new);
        peer.callback = callback.or(peer.callback.take());
        peer
    }

    /// Returns whether the peer has begun to leave, which changes the ring.
    pub fn note_status(&mut self, status: Status, now: Duration) -> bool {
        let Some(peer) = self.all.get_mut(&status.instance) else { return false };
        if peer.status.is_some_and(|known| known.serial >= status.serial) {
            return false;
        }
        let before = peer.status.replace(status).unwrap_or_default();
        self.read_by_peers = self.read_by_peers.with(status.read_locally);
        if let Some(dialed) = &peer.dialed {
            if status.losses != before.losses && Safeguard::RefillAfterLoss.applies() {
                self.shifts.note_unsteady(dialed.id, now);
            }
            if status.view != before.view {
                self.foreign_view = status.view;
            }
        }
        status.is_leaving != before.is_leaving
    }

    pub fn remove(&mut self, instance: u64) {
        self.all.remove(&instance);
        self.guests.remove(&instance);
        self.awaited.remove(&instance);
        self.retries.remove(&instance);
    }

    pub fn remove_guests_unless(&mut self, is_up: impl Fn(&R) -> bool) {
        let is_gone = |guest: &&u64| !self.all[guest].route().is_some_and(&is_up);
        for guest in Vec::from_iter(self.guests.iter().filter(is_gone).copied()) {
            self.remove(guest);
        }
    }

    pub fn await_pull(&mut self, instance: u64) {
        let demand = self.next_demand();
        self.awaited.insert(instance, demand);
    }

    pub fn next_demand(&mut self) -> u64 {
        self.demands += 1;
        self.demands
    }

    /// The other members that are up. Each node starts with another, so that none is asked by all.
    pub fn other_members(&self) -> Vec<u64> {
        let others = self.ring.members.iter().filter(|member| member.route.is_some());
        let mut others = Vec::from_iter(others.map(|member| member.instance));
        others.sort_unstable_by_key(|instance| instance.wrapping_sub(self.own.instance));
        others
    }

    pub fn intact(&self, instance: u64) -> Intact {
        let status = self.all.get(&instance).and_then(|peer| peer.status);
        Intact { instance, losses: status.map_or(0, |status| status.losses) }
    }

    pub fn pull_soon(&mut self, instance: u64) {
        self.retries.insert(instance);
    }

    /// The peers that a read has to wait for, and the number of the latest demand.
    pub fn awaited(&self) -> (Vec<u64>, u64) {
        (self.awaited.keys().copied().collect(), self.demands)
    }

    pub fn demands(&self) -> u64 {
        self.demands
    }

    /// Notes the end of a pull that began after demand number `demand`.
    pub fn note_tried(&mut self, instance: u64, demand: u64, is_answered: bool) {
        if let Some(peer) = self.get(instance) {
            peer.tried = demand;
            peer.answered = if is_answered { demand } else { peer.answered };
        }
        if self.awaited.get(&instance).is_some_and(|&awaited| awaited <= demand) {
            self.awaited.remove(&instance);
        }
    }

    pub fn note_failure(&mut self, instance: u64) {
        if let Some(peer) = self.all.get_mut(&instance) {
            self.demands += 1;
            peer.greeting_demand = self.demands;
            self.retries.insert(instance);
        }
    }

    /// Takes the peers to pull from now. That is all of them if one has come to see other members
    /// than this node does, since only a call shows that a member has failed.
    pub fn take_retries(&mut self) -> Vec<u64> {
        let retries = std::mem::take(&mut self.retries);
        match self.foreign_view.take().is_some_and(|view| Some(view) != self.own.view) {
            true => self.all.keys().copied().collect(),
            false => retries.into_iter().collect(),
        }
    }

    /// The peers that might not ask a key's quorum, as this node sees it, before they read a key
    /// in these namespaces.
    pub fn not_asking(&self, groups: VoidedNamespaces) -> impl Iterator<Item = u64> {
        let may_not_ask = move |status: Status| {
            let has_other_view = status.view.is_some() && status.view != self.own.view;
            (has_other_view && Safeguard::TellOtherViews.applies())
                || (status.read_locally.overlaps(groups) && Safeguard::TellLocalReaders.applies())
        };
        let peers = self.iter().filter(move |(_, peer)| peer.status.is_none_or(may_not_ask));
        peers.map(|(instance, _)| instance)
    }

    /// The peers that read these namespaces locally, and that a node with `view` may not reach.
    pub fn reading_beyond(&self, view: Option<u64>, groups: VoidedNamespaces) -> Vec<u64> {
        let is_beyond = |(_, peer): &(u64, &PeerState<R>)| {
            peer.status.is_some_and(|status| status.read_locally.overlaps(groups))
                && (peer.dialed.is_none() || view != self.own.view)
        };
        self.iter().filter(is_beyond).map(|(instance, _)| instance).collect()
    }
}
