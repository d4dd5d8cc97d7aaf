//! Keeping this node's journal up with its peers', and on the disk.
//!
//! A node *pulls* what it lacks. After a start, a lost connection or a new view it pulls from every
//! peer before it reads, which also gives them its status. Otherwise writers push their own changes
//! (`telling`), and one pull a second finds those of writers that have gone.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::lock::{Mutex as AsyncMutex, MutexGuard as AsyncGuard};
use parking_lot::{Mutex, MutexGuard};
use tierio_types::fingerprint::{Seed, fingerprint, seed_of};
use tierio_types::version::KvVersion;

use crate::host::Host;
use crate::journal::{Journal, Page};
use crate::messages::{CallingNode, Pull, Pulled, Status};
use crate::peers::{PeerState, Peers};
use crate::replicator::ReplicationSettings;
use crate::ring::ReplicaRing;
use crate::safeguards::Safeguard;
use crate::uncommitted::Uncommitted;

/// How many peers are called at once, when all have to be.
const PEERS_AT_ONCE: usize = 128;
/// A save that follows a failure writes the whole journal, so it is not tried with every change.
const REST_AFTER_FAILED_SAVE: Duration = Duration::from_secs(2);

pub async fn each_at_once<T>(calls: Vec<impl Future<Output = T>>) -> Vec<T> {
    futures::stream::iter(calls).buffer_unordered(PEERS_AT_ONCE).collect().await
}

/// Taken before another node is asked for a copy. See [`JournalScreen::allows`].
#[derive(Clone, Copy, Default)]
pub struct Ticket(pub(crate) u64);

/// The journal's word on the keys of one namespace. No change is learnt while it is held, so a copy
/// that it allows is stored before any later change comes to drop it.
pub struct JournalScreen<'a> {
    journal: AsyncGuard<'a, Journal>,
    seed: Seed,
    cleared: KvVersion,
}

impl JournalScreen<'_> {
    pub(crate) fn ticket(&self) -> Ticket {
        Ticket(self.journal.epoch())
    }

    /// Whether the journal still has every change that the other node may have lacked.
    pub(crate) fn is_valid(&self, ticket: Ticket) -> bool {
        self.journal.epoch() <= ticket.0 + 1 || !Safeguard::ScreenCopies.applies()
    }

    /// The version below which the key's are void, and whether the key itself has been changed.
    pub(crate) fn voided(&self, key: &[u8]) -> (KvVersion, bool) {
        let latest = self.journal.latest(fingerprint(self.seed, key));
        (latest.unwrap_or_default().max(self.cleared), latest.is_some())
    }

    pub(crate) fn is_void(&self, key: &[u8], version: KvVersion) -> bool {
        version < self.voided(key).0 && Safeguard::ScreenCopies.applies()
    }

    /// Whether this node may keep a copy that it has asked for after taking `ticket`.
    pub fn allows(&self, ticket: Ticket, key: &[u8], version: KvVersion) -> bool {
        self.is_valid(ticket) && !self.is_void(key, version)
    }
}

/// Counts of the times that the journal has learnt something.
#[derive(Default)]
struct SavedCounts {
    written: u64,
    synced: u64,
    /// The last save failed or was given up, so it is not known how the file ends.
    is_interrupted: bool,
    /// When and why the last save failed.
    failure: Option<(Duration, String)>,
}

pub struct Gossip<H: Host> {
    pub host: Arc<H>,
    pub instance: u64,
    /// How long a node may be silent before its peers give it up.
    pub timeout: Duration,
    pub journal: AsyncMutex<Journal>,
    pub uncommitted: Uncommitted,
    peers: Mutex<Peers<H::Route>>,
    /// A node that lacks much takes it from one peer at a time, or each would send it all.
    paging: AsyncMutex<()>,
    learnt: AtomicU64,
    saved: AsyncMutex<SavedCounts>,
}

impl<H: Host> Gossip<H> {
    pub fn new(host: Arc<H>, settings: &ReplicationSettings, journal: Journal) -> Self {
        let ReplicationSettings { instance, replicas, timeout, .. } = *settings;
        host.observe(journal.newest());
        Self {
            host,
            instance,
            timeout,
            journal: AsyncMutex::new(journal),
            uncommitted: Uncommitted::default(),
            peers: Mutex::new(Peers::new(instance, replicas)),
            paging: AsyncMutex::default(),
            learnt: AtomicU64::default(),
            saved: AsyncMutex::default(),
        }
    }

    pub fn peers(&self) -> MutexGuard<'_, Peers<H::Route>> {
        self.peers.lock()
    }

    pub async fn screen(&self, namespace: &str) -> JournalScreen<'_> {
        let journal = self.journal.lock().await;
        JournalScreen { seed: seed_of(namespace), cleared: journal.cleared(namespace), journal }
    }

    /// Takes the members anew from the host.
    pub async fn relist(&self) {
        self.host.until_listed().await;
        self.peers().follow(self.host.listing(), self.host.now());
    }

    pub async fn ring(&self) -> Arc<ReplicaRing<H::Route>> {
        if self.peers().listed_since.is_none() {
            self.relist().await;
        }
        self.peers().ring.clone()
    }

    /// Gives a ring to read under, once each peer has been told of it and has given its changes, or
    /// has failed to answer.
    pub async fn catch_up(&self) -> Arc<ReplicaRing<H::Route>> {
        self.ring().await;
        let (ring, (awaited, demand)) = {
            let mut peers = self.peers();
            peers.note_awake(self.host.now(), self.longest_gap());
            (peers.ring.clone(), peers.awaited())
        };
        if !awaited.is_empty() {
            each_at_once(awaited.into_iter().map(|one| self.pull_for(one, demand)).collect()).await;
        }
        ring
    }

    /// Peers count silence in eighths of the timeout, and so may give up a quarter of it early.
    fn longest_gap(&self) -> Duration {
        self.timeout * 5 / 8
    }

    /// Looks at the clock so often that a gap shows a pause.
    pub async fn stay_awake(&self) {
        loop {
            self.peers().note_awake(self.host.now(), self.longest_gap());
            self.host.sleep(self.timeout / 4).await;
        }
    }

    pub async fn catch_up_with_all(&self) {
        self.peers().announce(|_| ());
        self.catch_up().await;
    }

    pub async fn pull_now(&self, instance: u64) {
        let demand = self.peers().next_demand();
        self.pull_for(instance, demand).await;
    }

    /// Returns whether this node has every change that half of the members had at `since`, after
    /// pulls if need be.
    pub async fn catch_up_with_half(&self, since: Duration) -> bool {
        let mut tried = BTreeSet::new();
        loop {
            let (lacking, mut stale) = {
                let mut peers = self.peers();
                let mut stale = peers.other_members();
                stale.retain(|&one| peers.get(one).is_none_or(|peer| peer.pulled_at < Some(since)));
                let heard = peers.ring.members.len() - stale.len();
                (peers.majority.to_read().saturating_sub(heard), stale)
            };
            stale.retain(|instance| !tried.contains(instance));
            if lacking == 0 || stale.len() < lacking {
                return lacking == 0;
            }
            // After a failure all are asked, or each silent member would cost a timeout in turn.
            if tried.is_empty() {
                stale.truncate(lacking);
            }
            tried.extend(stale.iter().copied());
            each_at_once(stale.into_iter().map(|one| self.pull_now(one)).collect()).await;
        }
    }

    /// Pulls from the peer, unless that has been tried since demand number `demand`.
    async fn pull_for(&self, instance: u64, demand: u64) {
        let Some(turns) = self.peers().get(instance).map(|peer| peer.turns.clone()) else { return };
        let _turn = turns.pulling.lock().await;
        let (route, is_greeting, demand) = {
            let mut peers = self.peers();
            let latest = peers.demands();
            let Some(peer) = peers.get(instance).filter(|peer| peer.tried < demand) else { return };
            (peer.route().cloned(), peer.greeting_demand > peer.answered, latest)
        };
        let is_done = match route {
            Some(route) => self.pull(instance, &route, is_greeting, Some(&self.paging)).await,
            None => false,
        };
        self.peers().note_tried(instance, demand, is_done);
        if !is_done {
            self.note_failure(instance).await;
        }
    }

    /// The peer is greeted again until it answers, unless the host now says that it is down.
    pub async fn note_failure(&self, instance: u64) {
        self.peers().note_failure(instance);
        self.relist().await;
    }

    /// Returns whether this node now has all that the peer had.
    async fn pull(
        &self,
        instance: u64,
        route: &H::Route,
        is_greeting: bool,
        mut paging: Option<&AsyncMutex<()>>,
    ) -> bool {
        let mut _paging_turn = None;
        loop {
            let (heads, began) = (self.journal.lock().await.heads(), self.host.now());
            let pull = Pull { status: self.status(), heads, is_greeting };
            let Some(Pulled { status, clock, page, complete_at }) =
                self.host.pull(route, pull).await
            else {
                return false;
            };
            if !self.note_answer(instance, status).await {
                return false;
            }
            self.observe(clock);
            self.learn(&mut *self.journal.lock().await, page).await;
            if let Some(epoch) = complete_at {
                if let Some(peer) = self.peers().get(instance) {
                    peer.pulled_epoch = epoch.max(peer.pulled_epoch);
                    peer.pulled_at = peer.pulled_at.max(Some(began));
                }
                return true;
            }
            if let Some(paging) = paging.take() {
                _paging_turn = Some(paging.lock().await);
            }
        }
    }

    pub fn observe(&self, clock: KvVersion) {
        if Safeguard::ObserveClocks.applies() {
            self.host.observe(clock);
        }
    }

    pub fn status(&self) -> Status {
        self.peers().own
    }

    /// Returns whether the answer is from that instance. If not, the peer has restarted.
    pub async fn note_answer(&self, instance: u64, status: Status) -> bool {
        match status.instance == instance {
            true => self.note_status(status).await,
            false => self.peers().remove(instance),
        }
        status.instance == instance
    }

    fn meet<T>(
        &self,
        from: &H::Route,
        instance: u64,
        look: impl FnOnce(&PeerState<H::Route>) -> T,
    ) -> T {
        look(self.peers().meet(instance, H::is_inbound(from).then(|| from.clone())))
    }

    pub async fn note_call(&self, from: &H::Route, status: Status) {
        self.meet(from, status.instance, |_| ());
        self.note_status(status).await;
    }

    async fn note_status(&self, status: Status) {
        if self.peers().note_status(status, self.host.now()) {
            self.relist().await;
        }
    }

    /// The caller's status is noted before the journal is read, and a writer does it the other way
    /// round. So either the caller gets a change here, or its writer sees the status.
    pub async fn answer_pull(&self, from: &H::Route, pull: Pull) -> Pulled {
        self.note_call(from, pull.status).await;
        let journal = self.journal.lock().await;
        if journal.is_behind(&pull.heads) {
            let mut peers = self.peers();
            if pull.is_greeting && Safeguard::CatchUpWithGreeter.applies() {
                peers.await_pull(pull.status.instance);
            } else if peers.own.view.is_none() {
                // This node has no members of its own to pull from.
                peers.pull_soon(pull.status.instance);
            }
        }
        let (page, is_last) = journal.page_after(&pull.heads);
        let (status, clock) = (self.status(), self.host.observe(KvVersion::default()));
        Pulled { status, clock, page, complete_at: is_last.then(|| journal.epoch()) }
    }

    /// Pulls from a node whose call is waiting for that, unless `is_needless` by its turn.
    pub async fn pull_back(
        &self,
        from: &H::Route,
        instance: u64,
        is_needless: impl Fn(&Journal, u64) -> bool,
    ) -> bool {
        let turns = self.meet(from, instance, |peer| peer.turns.clone());
        let _turn = turns.pulling_back.lock().await;
        let pulled_epoch = self.meet(from, instance, |peer| peer.pulled_epoch);
        let is_needless = is_needless(&*self.journal.lock().await, pulled_epoch);
        is_needless || self.pull(instance, from, false, None).await
    }

    /// Returns whether this node's copies may be shown to the caller.
    pub async fn catch_up_with(
        &self,
        from: &H::Route,
        CallingNode { instance, epoch }: CallingNode,
    ) -> bool {
        let pulled_epoch = self.meet(from, instance, |peer| peer.pulled_epoch);
        pulled_epoch >= epoch
            || !Safeguard::CatchUpWithCaller.applies()
            || self.pull_back(from, instance, |_, pulled_epoch| pulled_epoch >= epoch).await
    }

    /// Copies are dropped first, so the journal never claims a change that has not had its effect.
    pub async fn learn(&self, journal: &mut Journal, page: Page) {
        self.observe(page.newest());
        let mut next = Some(page);
        while let Some(page) = next {
            let voids = journal.voids_of(&page);
            self.host.drop_voided(&voids).await;
            if voids.namespaces.has_doubts() {
                self.note_loss();
            }
            let has_news = journal.learn(page);
            self.learnt.fetch_add(has_news.into(), Ordering::Relaxed);
            next = journal.retirement().filter(|_| has_news);
        }
    }

    pub fn note_loss(&self) {
        self.host.leave_to_successor(crate::Handover::note_loss);
        self.peers().announce(|own| own.losses += 1);
    }

    /// As [`Self::save`] with a sync, for a client that would be told of a failure. The disk may have
    /// recovered, so a failure from before the call `began` is not repeated.
    pub async fn save_for_client(&self, began: Duration) -> Result<(), String> {
        self.saved.lock().await.failure.take_if(|(at, _)| *at < began);
        self.save(true).await
    }

    /// Returns once the journal's file has all that has been learnt so far.
    pub async fn save(&self, must_sync: bool) -> Result<(), String> {
        let wanted = self.learnt.load(Ordering::Relaxed);
        let mut saved = self.saved.lock().await;
        if wanted <= if must_sync { saved.synced } else { saved.written } {
            return Ok(());
        }
        if let Some((at, cause)) = &saved.failure
            && self.host.now() < *at + REST_AFTER_FAILED_SAVE
        {
            return Err(cause.clone());
        }
        let (saving, learnt) = {
            let mut journal = self.journal.lock().await;
            if std::mem::replace(&mut saved.is_interrupted, true) {
                journal.note_unsaved();
            }
            (journal.take_unsaved(), self.learnt.load(Ordering::Relaxed))
        };
        let writing = async {
            if Safeguard::DropBeforeSaving.applies() {
                self.host.make_drops_last().await?;
            }
            self.host.save_journal(saving, must_sync).await
        };
        let outcome = writing.await;
        match &outcome {
            Ok(()) => {
                let synced = if must_sync { learnt } else { saved.synced };
                *saved = SavedCounts { written: learnt, synced, ..SavedCounts::default() };
            }
            Err(cause) => saved.failure = Some((self.host.now(), cause.clone())),
        }
        outcome
    }
}
