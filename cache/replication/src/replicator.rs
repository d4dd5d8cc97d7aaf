//! One node's part in the protocol, as its host sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::{join, join5};
use tierio_types::fingerprint::fingerprint_of_namespace;
use tierio_types::version::KvVersion;

use crate::copying::{Urgency, ValueCopier};
use crate::gossip::{Gossip, JournalScreen, each_at_once};
use crate::handover::{Handover, Predecessors};
use crate::host::Host;
use crate::journal::{Journal, JournalChange};
use crate::majority::{MajorityWait, PauseWatch};
use crate::messages::{
    CallingNode, Effect, Intact, Offer, Pull, Pulled, Push, Pushed, Reports, Taken, Write,
};
use crate::reading::{QuorumReader, Resolution};
use crate::repair::{RepairState, Repairer};
use crate::telling::Teller;
use crate::voids::Group;

/// How often each kind of background work is looked for.
pub const TICK: Duration = Duration::from_millis(250);
const GOSSIP_EVERY: Duration = Duration::from_secs(1);
/// The journal is synced and members are flushed this often, so that a client's flush does not fail
/// over a member that stopped long after it had synced.
const SYNC_EVERY: Duration = Duration::from_secs(5);
/// After so many timeouts a write's change is made, even though its values are still on their way.
const OWN_CHANGE_TIMEOUTS: u32 = 10;

pub struct ReplicationSettings {
    /// A random number that is new with each start.
    pub instance: u64,
    pub replicas: usize,
    /// How long a node may be silent before a call to it fails.
    pub timeout: Duration,
    /// How long a member may be away before its values are copied again.
    pub repair_after: Duration,
}

pub struct Progress {
    /// This node's changes that some member has yet to get.
    pub untold_changes: u64,
    /// The values that repair has listed or is offering. The host knows those that are due.
    pub pending_values: usize,
    /// Repair has looked at every key since the members last changed.
    pub is_repaired: bool,
    /// How many members are up and not leaving, and whether this node is among them.
    pub staying_members: usize,
    pub is_staying_member: bool,
    pub is_leaving: bool,
    /// Every value has been offered since the node began to leave.
    pub has_handed_over: bool,
}

pub struct Replicator<H: Host> {
    pub(crate) copier: ValueCopier<H>,
    pub(crate) repair: RepairState,
    /// How many of this node's changes every member has.
    told_to_all: AtomicU64,
    own_changes: AtomicU64,
    predecessors: Predecessors,
}

impl<H: Host> Replicator<H> {
    pub fn new(
        host: Arc<H>,
        settings: &ReplicationSettings,
        journal: Journal,
        inherited: Handover,
    ) -> Self {
        let copier = ValueCopier::new(Gossip::new(host, settings, journal), settings.repair_after);
        copier.unflushed.inherit(inherited.unflushed);
        let (repair, told_to_all, own_changes) = Default::default();
        let predecessors = inherited.predecessors;
        let this = Self { copier, repair, told_to_all, own_changes, predecessors };
        let with_own = this.predecessors.and(this.intact());
        this.host().leave_to_successor(|handover| handover.predecessors = with_own);
        this
    }

    fn intact(&self) -> Intact {
        let own = self.gossip().status();
        Intact { instance: own.instance, losses: own.losses }
    }

    fn gossip(&self) -> &Gossip<H> {
        &self.copier.gossip
    }

    pub fn host(&self) -> &Arc<H> {
        &self.gossip().host
    }

    /// Does the background work, for ever.
    pub async fn run(&self) {
        let (gossip, host) = (self.gossip(), self.host());
        gossip.ring().await;
        let telling = async {
            loop {
                host.sleep(TICK).await;
                gossip.peers().remove_guests_unless(|route| host.is_up(route));
                gossip.catch_up().await;
                let retries = gossip.peers().take_retries();
                each_at_once(retries.into_iter().map(|one| gossip.pull_now(one)).collect()).await;
                self.publish_overdue().await;
                self.tell_backlog().await;
            }
        };
        let gossiping = async {
            for turn in u64::from(gossip.instance.to_le_bytes()[0]) * 257.. {
                host.sleep(GOSSIP_EVERY).await;
                let ring = gossip.ring().await;
                if let Some(place) = turn.checked_rem(ring.members.len() as u64) {
                    gossip
                        .pull_now(ring.members[usize::try_from(place).unwrap_or(0)].instance)
                        .await;
                }
            }
        };
        let syncing = async {
            loop {
                // What fails here is reported by a client's next flush.
                let _ = join(gossip.save(true), self.copier.unflushed.flush(&**host, false)).await;
                host.sleep(SYNC_EVERY).await;
            }
        };
        let retrying = async {
            loop {
                host.sleep(TICK).await;
                Repairer(self).offer_due(Some(Duration::ZERO)).await;
            }
        };
        let repairing = async {
            loop {
                host.sleep(TICK).await;
                Repairer(self).repair().await;
            }
        };
        join(join5(telling, gossiping, syncing, retrying, repairing), gossip.stay_awake()).await;
    }

    /// Gives the peers the changes of this node that they lack.
    pub async fn tell_backlog(&self) {
        if self.told_to_all.load(Ordering::Relaxed) < self.own_changes.load(Ordering::Relaxed) {
            let told = Teller(self.gossip()).push_backlog().await;
            if !self.gossip().peers().is_anyone_away {
                self.told_to_all.fetch_max(told, Ordering::Relaxed);
            }
        }
    }

    /// The host calls this whenever its listing may have changed.
    pub async fn follow_members(&self) {
        self.gossip().relist().await;
        self.gossip().catch_up().await;
    }

    /// Asks what the pool has of each key, and drops this node's copies that are outdated. Every
    /// write begins with this too, so that its version is newer than any before it. An immutable
    /// key's value is right however old it is, so its query is never cut off.
    pub async fn query(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: H::Purpose,
        is_immutable: bool,
    ) -> Vec<Resolution<H::Details, H::Route>> {
        let mut wait = MajorityWait::for_members(self.gossip());
        loop {
            let found =
                QuorumReader(self.gossip()).query(namespace, keys, purpose, is_immutable).await;
            if !found.iter().any(|one| one.is_cut_off) || !wait.is_worth_a_retry().await {
                return found;
            }
        }
    }

    pub fn watch_for_pauses(&self) -> PauseWatch<'_, H> {
        PauseWatch::begin(self.gossip())
    }

    /// Returns once this node's own copies in the namespace can be read without a query. From then
    /// on, each change in the namespace has to wait for this node.
    pub async fn until_own_copies_are_current(&self, namespace: &str) {
        QuorumReader(self.gossip()).until_own_copies_are_current(namespace).await;
    }

    pub async fn screen(&self, namespace: &str) -> JournalScreen<'_> {
        self.gossip().screen(namespace).await
    }

    /// Says why this node cannot make changes now, if it cannot.
    pub fn check_majority(&self) -> Result<(), String> {
        let peers = self.gossip().peers();
        peers.majority.check(peers.ring.members.len())
    }

    /// As [`Self::check_majority`], but waits for members that have only just gone.
    pub async fn await_majority(&self) -> Result<(), String> {
        let mut wait = MajorityWait::for_members(self.gossip());
        while self.check_majority().is_err() && wait.is_worth_a_retry().await {}
        self.check_majority()
    }

    /// Call this before a write that the resolutions are for, so that a refused one has no effect.
    pub async fn check_writable(
        &self,
        resolutions: &[Resolution<H::Details, H::Route>],
    ) -> Result<(), String> {
        match resolutions.iter().any(|one| one.is_cut_off) {
            true => Err(self.gossip().peers().majority.shortfall()),
            false => self.await_majority().await,
        }
    }

    /// Call this before a value that is about to be [shared](Self::share) can be read.
    pub fn note_written(&self, namespace: &str, write: &Write<H::Details>) {
        if write.effect > Effect::Adds {
            let (gossip, change) =
                (self.gossip(), JournalChange::of_key(namespace, &write.key, write.version));
            let overdue_at = self.host().now() + gossip.timeout * OWN_CHANGE_TIMEOUTS;
            gossip.uncommitted.note(change, overdue_at, true);
        }
    }

    /// Call this at the start for a value that the last run may have been sharing when it ended.
    pub fn note_interrupted(&self, namespace: &str, key: &[u8], version: KvVersion) {
        let change = JournalChange::of_key(namespace, key, version);
        self.gossip().uncommitted.note(change, Duration::ZERO, false);
    }

    /// Makes this node's writes those of the pool. If it fails, they may or may not last.
    pub async fn share(
        &self,
        namespace: &str,
        writes: &[Write<H::Details>],
        chain: Option<&H::Chain>,
    ) -> Result<(), String> {
        let values = writes.iter().filter(|write| write.value.is_some()).collect();
        let placing = self.copier.place(namespace, values, chain, Urgency::Put);
        if writes.iter().all(|write| write.effect < Effect::Replaces) {
            return join(placing, self.publish(namespace, writes)).await.1;
        }
        // The old values stay until the new ones are there, so that no read finds neither.
        placing.await;
        self.publish(namespace, writes).await
    }

    pub(crate) async fn publish(
        &self,
        namespace: &str,
        writes: &[Write<H::Details>],
    ) -> Result<(), String> {
        let changing = writes.iter().filter(|write| write.effect > Effect::Adds);
        let changes =
            changing.map(|write| JournalChange::of_key(namespace, &write.key, write.version));
        self.publish_changes(&Vec::from_iter(changes)).await
    }

    async fn publish_changes(&self, changes: &[JournalChange]) -> Result<(), String> {
        if changes.is_empty() {
            return Ok(());
        }
        self.own_changes.fetch_add(changes.len() as u64, Ordering::Relaxed);
        let outcome = Teller(self.gossip()).publish(changes).await;
        self.gossip().uncommitted.forget(changes);
        outcome
    }

    async fn publish_overdue(&self) {
        let gossip = self.gossip();
        let overdue = gossip.uncommitted.overdue(&*gossip.journal.lock().await, self.host().now());
        // No client is left to tell of a failure, and the changes go out with the backlog.
        let _ = self.publish_changes(&overdue).await;
    }

    /// Deletes every key of the namespace, on every node. Gives the version of that change.
    pub async fn clear(&self, namespace: &str) -> Result<KvVersion, String> {
        // That brings every peer's clock, so no value so far is newer than the change.
        let (gossip, began) = (self.gossip(), self.host().now());
        gossip.catch_up_with_all().await;
        self.await_majority().await?;
        if !gossip.catch_up_with_half(began).await {
            return Err(gossip.peers().majority.shortfall());
        }
        let (fingerprint, group) = (fingerprint_of_namespace(namespace), Group::of(namespace));
        let version = self.host().next_version();
        let change = JournalChange { fingerprint, version, group, is_clear: true };
        self.publish_changes(&[change]).await.map(|()| version)
    }

    /// Offers the values that are due within this time, or else all that will be. Gives how many
    /// are due afterwards.
    pub async fn offer_due(&self, within: Option<Duration>) -> usize {
        Repairer(self).offer_due(within).await
    }

    /// Flushes the members that have taken values from this node. If so many of them fail that a
    /// value may have lost all its copies, one call says why.
    pub async fn flush_members(&self) -> Result<(), String> {
        self.copier.unflushed.flush(&**self.host(), true).await
    }

    pub async fn sync_journal(&self) -> Result<(), String> {
        self.gossip().save_for_client(self.host().now()).await
    }

    /// Has the other members offer this one its values again, after it has lost some.
    pub fn note_loss(&self) {
        self.gossip().note_loss();
    }

    /// Call this after a flush for another node. It fails if that node's values may have gone.
    pub fn check_nothing_lost(&self, since: Intact) -> Result<(), String> {
        self.predecessors.check_nothing_lost(self.intact(), since)
    }

    /// From now on this node is no key's replica, and repair hands over all that it has.
    pub async fn begin_leaving(&self) {
        self.gossip().peers().announce(|own| own.is_leaving = true);
        self.follow_members().await;
    }

    pub fn progress(&self) -> Progress {
        let [own, told] = [&self.own_changes, &self.told_to_all].map(|n| n.load(Ordering::Relaxed));
        let peers = self.gossip().peers();
        let staying = peers.ring.staying();
        Progress {
            untold_changes: own.saturating_sub(told),
            is_repaired: peers.listed_since.is_some() && peers.shifts.are_repaired(),
            pending_values: self.repair.pending(),
            staying_members: staying.len(),
            is_staying_member: staying.iter().any(|member| member.route.is_none()),
            is_leaving: peers.own.is_leaving,
            has_handed_over: self.repair.has_handed_over.load(Ordering::Relaxed),
        }
    }

    /// Call this before a query is answered or a value is read for another node. It returns whether
    /// that may be done.
    pub async fn catch_up_with(&self, from: &H::Route, caller: CallingNode) -> bool {
        self.gossip().catch_up_with(from, caller).await
    }

    pub async fn answer_query(
        &self,
        namespace: &str,
        keys: &[&[u8]],
        purpose: H::Purpose,
    ) -> Reports<H::Details> {
        QuorumReader(self.gossip()).answer_query(namespace, keys, purpose).await
    }

    pub async fn answer_offer(
        &self,
        from: &H::Route,
        offer: &Offer<H::Details, H::Chain>,
    ) -> Vec<Taken> {
        self.copier.answer_offer(from, offer).await
    }

    pub async fn answer_pull(&self, from: &H::Route, pull: Pull) -> Pulled {
        // It will be stopped soon, and no later flush should take that for a loss.
        if pull.status.is_leaving {
            self.copier.unflushed.flush_one(&**self.host(), pull.status.instance).await;
        }
        self.gossip().answer_pull(from, pull).await
    }

    pub async fn answer_push(&self, from: &H::Route, push: Push) -> Option<Pushed> {
        Teller(self.gossip()).answer_push(from, push).await
    }
}
