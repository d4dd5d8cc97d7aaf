//! Asking a key's quorum what is current, and who has it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use smallvec::SmallVec;
use tierio_types::fingerprint::{fingerprint, seed_of};
use tierio_types::version::{KvVersion, Versioned};

use crate::gossip::{Gossip, Ticket};
use crate::host::Host;
use crate::majority::{Majority, lease_for};
use crate::messages::{CallingNode, Effect, KeyReport, Reports};
use crate::ring::{ReplicaRing, RingMember};
use crate::safeguards::Safeguard;
use crate::uncommitted::WriteId;
use crate::voids::{Group, VoidedNamespaces};

/// The pauses between looks at whether a value's change has come.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// The current value, on other nodes.
#[derive(Clone)]
pub struct Remote<D, R> {
    pub found: Versioned<D>,
    /// The nodes that have it, best first.
    pub holders: SmallVec<[R; 2]>,
    /// For keeping a copy of it.
    pub ticket: Ticket,
}

/// What the pool has of one key. A copy that this node still has afterwards is as new as any,
/// unless the node is cut off.
pub struct Resolution<D, R> {
    pub remote: Option<Remote<D, R>>,
    /// The journal has a change of this very key.
    pub was_changed: bool,
    /// Some node has, has had, or may have a value.
    pub may_exist: bool,
    /// Too few members have answered to tell what is current, so this node's copy must not be read.
    pub is_cut_off: bool,
    /// Too few members are up to take a change.
    pub is_read_only: bool,
}

impl<D, R> Default for Resolution<D, R> {
    fn default() -> Self {
        Self {
            remote: None,
            was_changed: false,
            may_exist: false,
            is_cut_off: false,
            is_read_only: false,
        }
    }
}

impl<D, R> Resolution<D, R> {
    /// The effect of a put that follows. `replaces_own` says that this node had a value.
    pub fn effect_of_put(&self, is_immutable: bool, replaces_own: bool) -> Effect {
        match (replaces_own || self.remote.is_some(), is_immutable) {
            (_, true) if self.is_read_only => Effect::Adds,
            (true, _) => Effect::Replaces,
            (false, true) => Effect::Adds,
            (false, false) if self.may_exist => Effect::Replaces,
            (false, false) => Effect::MayReplace,
        }
    }
}

/// What a key's quorum has said: the other members' places in the ring, best first, each with its
/// report.
struct Answers<D> {
    reports: SmallVec<[(usize, Option<KeyReport<D>>); 3]>,
}

impl<D> Answers<D> {
    fn given(&self) -> impl Iterator<Item = (usize, &KeyReport<D>)> {
        self.reports.iter().filter_map(|(place, report)| Some((*place, report.as_ref()?)))
    }

    fn values(&self) -> impl Iterator<Item = (usize, &Versioned<D>)> {
        self.given().filter_map(|(place, report)| Some((place, report.found.as_ref()?)))
    }

    fn is_complete(&self) -> bool {
        self.given().count() == self.reports.len()
    }
}

pub struct QuorumReader<'a, H: Host>(pub &'a Gossip<H>);

impl<H: Host> QuorumReader<'_, H> {
    /// Returns once this node's own copies in the namespace can be read without asking anyone.
    pub async fn until_own_copies_are_current(&self, namespace: &str) {
        let groups = VoidedNamespaces::only(Group::of(namespace));
        {
            let mut peers = self.0.peers();
            if !peers.own.read_locally.overlaps(groups) {
                peers.announce(|own| own.read_locally = own.read_locally.with(groups));
            }
        }
        self.ring_to_read_under().await;
    }

    async fn ring_to_read_under(&self) -> Arc<ReplicaRing<H::Route>> {
        match Safeguard::CatchUpBeforeReading.applies() {
            true => self.0.catch_up().await,
            false => self.0.ring().await,
        }
    }

    pub async fn query(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: H::Purpose,
        is_immutable: bool,
    ) -> Vec<Resolution<H::Details, H::Route>> {
        let (gossip, began) = (self.0, self.0.host.now());
        let mut ring = self.ring_to_read_under().await;
        let majority = if is_immutable { Majority::default() } else { gossip.peers().majority };
        let needed = majority.to_read();
        let leased_since = began.saturating_sub(lease_for(gossip.timeout));
        // A change that was learnt after the answers would void them, and hide the new value too.
        if majority.needs_lease(ring.replicas) {
            gossip.catch_up_with_half(leased_since).await;
            ring = self.ring_to_read_under().await;
        }
        let ticket = gossip.screen(namespace).await.ticket();
        let caller = CallingNode { instance: gossip.instance, epoch: ticket.0 };
        let answers = self.ask(&ring, caller, namespace, keys, purpose).await;
        let is_complete = answers.iter().all(Answers::is_complete);
        if !is_complete {
            gossip.relist().await;
        }
        let own_voice = usize::from(ring.includes_this_node());
        let is_cut_off = answers.iter().any(|answers| own_voice + answers.given().count() < needed)
            && !gossip.catch_up_with_half(if is_complete { leased_since } else { began }).await;
        self.await_commits(self.uncommitted(namespace, keys)).await;
        let (is_anyone_away, is_read_only) = {
            let peers = gossip.peers();
            (
                peers.is_anyone_away || ring.members.is_empty() || !peers.shifts.are_repaired(),
                is_cut_off || peers.ring.members.len() < peers.majority.to_write(),
            )
        };
        let screen = gossip.screen(namespace).await;
        let known = keys.iter().zip(&answers).map(|(key, answers)| {
            let (voided, was_changed) = screen.voided(key);
            let versions = answers.given().map(|(_, report)| report.voided);
            let versions = versions.chain(answers.values().map(|(_, found)| found.version));
            let was_changed = was_changed || answers.given().any(|(_, one)| one.was_changed);
            (versions.fold(voided, KvVersion::max), was_changed)
        });
        let (newest, were_changed): (Vec<_>, Vec<_>) = known.unzip();
        let own = gossip.host.drop_older(namespace, keys, &newest);
        let resolve = |at: usize| {
            let (answers, was_changed) = (&answers[at], were_changed[at]);
            let is_usable = !is_cut_off && screen.is_valid(ticket) && own[at] <= Some(newest[at]);
            let current =
                || answers.values().filter(|(_, found)| is_usable && found.version == newest[at]);
            let remote = current().next().map(|(_, found)| {
                // Values from before any pool all have one version.
                let len = H::len_of(&found.value);
                let same = current().filter(|(_, other)| H::len_of(&other.value) == len);
                let holders = same.filter_map(|(place, _)| ring.members[place].route.clone());
                Remote { found: found.clone(), holders: holders.collect(), ticket }
            });
            let is_known = was_changed || own[at].is_some() || answers.values().next().is_some();
            let may_exist = is_known || is_anyone_away || is_cut_off || !answers.is_complete();
            Resolution { remote, was_changed, may_exist, is_cut_off, is_read_only }
        };
        (0..keys.len()).map(resolve).collect()
    }

    fn uncommitted(&self, namespace: &str, keys: &[&[u8]]) -> Vec<WriteId> {
        let seed = seed_of(namespace);
        self.0.uncommitted.of_keys(keys.iter().map(|key| fingerprint(seed, key)))
    }

    async fn await_commits(&self, writes: Vec<WriteId>) {
        let (gossip, mut pause) = (self.0, FIRST_PAUSE);
        for id in writes {
            while gossip.uncommitted.is_awaited(&*gossip.journal.lock().await, id) {
                gossip.host.sleep(pause).await;
                pause = LONGEST_PAUSE.min(pause * 2);
            }
        }
    }

    async fn ask(
        &self,
        ring: &ReplicaRing<H::Route>,
        caller: CallingNode,
        namespace: &str,
        keys: &[&[u8]],
        purpose: H::Purpose,
    ) -> Vec<Answers<H::Details>> {
        // By member: each key's position, and the rank of the member's report.
        let mut questions = BTreeMap::<usize, Vec<(usize, usize)>>::new();
        let (mut all, seed) = (Vec::with_capacity(keys.len()), seed_of(namespace));
        for (position, key) in keys.iter().enumerate() {
            let mut answers = Answers { reports: SmallVec::new() };
            for place in ring.quorum_of(fingerprint(seed, key)) {
                if ring.members[place].route.is_none() {
                    continue;
                }
                questions.entry(place).or_default().push((position, answers.reports.len()));
                answers.reports.push((place, None));
            }
            all.push(answers);
        }
        let mut calls = Vec::new();
        for (&place, asked) in &questions {
            calls.push(async move {
                let keys = Vec::from_iter(asked.iter().map(|&(position, _)| keys[position]));
                let RingMember { route, instance, .. } = &ring.members[place];
                let reports =
                    self.0.host.query(route.as_ref()?, caller, namespace, &keys, purpose).await?;
                self.has_all_forgotten_by(*instance, reports.epoch).await.then_some(reports)
            });
        }
        for (asked, answer) in questions.values().zip(join_all(calls).await) {
            let Some(Reports { clock, keys, .. }) = answer else { continue };
            self.0.observe(clock);
            for (&(position, rank), report) in asked.iter().zip(keys) {
                all[position].reports[rank].1 = Some(report);
            }
        }
        all
    }

    /// Whether this node has the changes that the peer has forgotten by `epoch`, after a pull if
    /// need be.
    async fn has_all_forgotten_by(&self, instance: u64, epoch: u64) -> bool {
        let has_all =
            || self.0.peers().get(instance).map_or(0, |peer| peer.pulled_epoch) + 1 >= epoch;
        if has_all() || !Safeguard::CatchUpWithForgetter.applies() {
            return true;
        }
        self.0.pull_now(instance).await;
        has_all()
    }

    /// The caller must have passed [`Gossip::catch_up_with`].
    pub async fn answer_query(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: H::Purpose,
    ) -> Reports<H::Details> {
        let (host, screen) = (&self.0.host, self.0.screen(namespace).await);
        let report = |(key, found): (&&[u8], _)| {
            let (voided, was_changed) = screen.voided(key);
            KeyReport { found, voided, was_changed }
        };
        let reports = keys.iter().zip(host.report(namespace, keys, purpose)).map(report).collect();
        let (epoch, uncommitted) = (screen.ticket().0, self.uncommitted(namespace, keys));
        drop(screen);
        self.await_commits(uncommitted).await;
        Reports { clock: host.observe(KvVersion::default()), epoch, keys: reports }
    }
}
