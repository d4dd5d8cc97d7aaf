//! Bringing this node's own changes to its peers: at once to a majority and to those that a reader
//! could otherwise be misled by, and to the rest a moment later.

use std::collections::BTreeSet;

use futures::future::join;

use crate::gossip::{Gossip, each_at_once};
use crate::host::Host;
use crate::journal::{ChangeRun, Journal, JournalChange, Page};
use crate::majority::{MajorityWait, lease_for};
use crate::messages::{Push, Pushed};
use crate::safeguards::Safeguard;
use crate::voids::VoidedNamespaces;

pub struct Teller<'a, H: Host>(pub &'a Gossip<H>);

impl<H: Host> Teller<'_, H> {
    /// Returns once no node that can be reached will read what the changes void. It fails unless a
    /// majority of the members have them, and some disk.
    pub async fn publish(&self, changes: &[JournalChange]) -> Result<(), String> {
        let (gossip, began) = (self.0, self.0.host.now());
        gossip.ring().await;
        let head = {
            let mut journal = gossip.journal.lock().await;
            let page = journal.page_of_own(changes.to_vec());
            gossip.learn(&mut journal, page).await;
            journal.head(gossip.instance)
        };
        let saving = async {
            match Safeguard::SaveOwnChanges.applies() {
                true => gossip.save(true).await,
                false => Ok(()),
            }
        };
        let telling = async {
            let mut wait = MajorityWait::for_members(gossip);
            loop {
                let told = self.tell(changes, head).await;
                if told.is_ok() || !wait.is_worth_a_retry().await {
                    return told;
                }
            }
        };
        let (saved, told) = join(saving, telling).await;
        told?;
        let is_saved = saved.is_ok() || gossip.peers().iter().any(|(_, peer)| peer.saved >= head);
        if is_saved { Ok(()) } else { gossip.save_for_client(began).await }
    }

    async fn tell(&self, changes: &[JournalChange], head: u64) -> Result<(), String> {
        let gossip = self.0;
        let groups = changes.iter().map(|one| VoidedNamespaces::only(one.group));
        let groups = groups.fold(VoidedNamespaces::default(), VoidedNamespaces::with);
        let (ring, majority, others, mut audience) = {
            let peers = self.0.peers();
            let audience = BTreeSet::from_iter(peers.not_asking(groups));
            (peers.ring.clone(), peers.majority, peers.other_members(), audience)
        };
        let places = changes.iter().flat_map(|change| ring.quorum_of(change.fingerprint));
        let quorum = places.map(|place| &ring.members[place]).filter(|one| one.route.is_some());
        audience.extend(quorum.map(|member| member.instance));
        let members_with = |peers: &BTreeSet<u64>| {
            ring.members
                .iter()
                .filter(|one| one.route.is_none() || peers.contains(&one.instance))
                .count()
        };
        let is_leased =
            majority.needs_lease(ring.replicas) && Safeguard::TellLeasedReaders.applies();
        let wanted = if is_leased { ring.members.len() } else { majority.to_write() };
        let lacking = wanted.saturating_sub(members_with(&audience));
        let more = others.into_iter().filter(|one| !audience.contains(one)).take(lacking);
        audience.extend(Vec::from_iter(more));
        let (asked, mut told) = (members_with(&audience), self.push_to(audience, head, true).await);
        // Retries would reach a majority too, but wait for one silent member after another.
        let has_failed = members_with(&told) < asked;
        if has_failed || changes.iter().any(|change| change.is_clear) {
            let all = self.0.peers().iter().map(|(instance, _)| instance).collect();
            told = self.push_to(all, head, true).await;
        }
        // Two nodes that are not members have no connection, so a member has to stand between.
        if !ring.includes_this_node() && Safeguard::Relay.applies() {
            let members = ring.members.iter().map(|member| member.instance);
            for instance in members.filter(|instance| told.contains(instance)) {
                let read = self.0.peers().get(instance).map(|peer| peer.read_by_its_peers);
                if read.is_some_and(|read| read.overlaps(groups))
                    && self.push(instance, head, false, groups).await
                {
                    break;
                }
            }
        }
        majority.check(members_with(&told))?;
        let untold = majority.listed.unwrap_or(0).saturating_sub(members_with(&told));
        if is_leased && untold > ring.replicas && Safeguard::OutwaitLeases.applies() {
            gossip.host.sleep(lease_for(gossip.timeout)).await;
        }
        Ok(())
    }

    /// Gives the peers that have answered.
    async fn push_to(&self, peers: BTreeSet<u64>, head: u64, must_last: bool) -> BTreeSet<u64> {
        let push = async |instance| {
            self.push(instance, head, must_last, VoidedNamespaces::default())
                .await
                .then_some(instance)
        };
        each_at_once(peers.into_iter().map(push).collect()).await.into_iter().flatten().collect()
    }

    /// Pushes to each peer that lacks some of this node's changes. Gives how many they all have.
    pub async fn push_backlog(&self) -> u64 {
        let head = self.0.journal.lock().await.head(self.0.instance);
        if head > 0 {
            let lagging = {
                let peers = self.0.peers();
                peers.iter().filter(|(_, peer)| peer.told < head).map(|(one, _)| one).collect()
            };
            self.push_to(lagging, head, false).await;
        }
        self.0.peers().iter().map(|(_, peer)| peer.told).fold(head, u64::min)
    }

    /// Returns whether the peer now has this node's changes up to `head`.
    async fn push(
        &self,
        instance: u64,
        head: u64,
        must_last: bool,
        relay: VoidedNamespaces,
    ) -> bool {
        let gossip = self.0;
        let turns = gossip.peers().get(instance).map(|peer| peer.turns.clone());
        let Some(turns) = turns else { return false };
        let _turn = turns.pushing.lock().await;
        let known = gossip.peers().get(instance).map(|peer| (peer.told, peer.saved));
        let Some((told, saved)) = known else { return false };
        if relay == VoidedNamespaces::default() && head <= if must_last { saved } else { told } {
            return true;
        }
        let (run, head) = {
            let journal = gossip.journal.lock().await;
            (journal.own_run(told), journal.head(gossip.instance))
        };
        let push = Push { status: gossip.status(), run, head, must_last, relay };
        let Some(Pushed { is_saved, read_by_peers, .. }) = self.call(instance, push).await else {
            return false;
        };
        if let Some(peer) = gossip.peers().get(instance) {
            (peer.told, peer.saved) = (head, if is_saved { head } else { saved });
            peer.read_by_its_peers = read_by_peers;
        }
        true
    }

    async fn call(&self, instance: u64, push: Push) -> Option<Pushed> {
        let gossip = self.0;
        let route = gossip.peers().get(instance)?.route()?.clone();
        match gossip.host.push(&route, push).await {
            Some(pushed) if gossip.note_answer(instance, pushed.status).await => Some(pushed),
            _ => {
                gossip.note_failure(instance).await;
                None
            }
        }
    }

    pub async fn answer_push(&self, from: &H::Route, push: Push) -> Option<Pushed> {
        let (gossip, Push { status, run, head, must_last, relay }) = (self.0, push);
        let writer = run.writer;
        gossip.note_call(from, status).await;
        let has_all = |journal: &Journal, _| journal.head(writer) >= head;
        let is_complete = {
            let mut journal = gossip.journal.lock().await;
            if run.after <= journal.head(writer) {
                gossip.learn(&mut journal, Page::of_run(run)).await;
            }
            has_all(&journal, 0)
        };
        if !is_complete && !gossip.pull_back(from, status.instance, has_all).await {
            return None;
        }
        let readers = match relay == VoidedNamespaces::default() {
            true => Vec::new(),
            false => gossip.peers().reading_beyond(status.view, relay),
        };
        let relays = readers.into_iter().filter(|&reader| reader != writer).map(|reader| {
            let (status, run, relay) =
                (gossip.status(), ChangeRun::naming(writer), VoidedNamespaces::default());
            self.call(reader, Push { status, run, head, must_last: false, relay })
        });
        each_at_once(relays.collect()).await;
        let is_saved = must_last
            && (!Safeguard::SaveOthersChanges.applies() || gossip.save(true).await.is_ok());
        let read_by_peers = gossip.peers().read_by_peers;
        Some(Pushed { status: gossip.status(), is_saved, read_by_peers })
    }
}
