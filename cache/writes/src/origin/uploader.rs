//! Works a mount's queue off: starts each change when it may go, and tries it again when it fails.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tierio_local::report::OwedTo;
use tierio_staging::Phase;
use tierio_types::error::{Error, Result};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::applier::Applier;
use super::coalescing;
use super::pending::{Failure, LARGE_BYTES, PendingChange, Serial, UploadProgress};
use super::recorder::{RecordSubject, Recorder};
use super::tree::Tree;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How many of the oldest changes are looked at for one that may go.
const WINDOW: usize = 4096;
/// How many large files may have their parts sent before it is their turn to be committed.
const SENT_AHEAD: usize = 4;

pub struct Uploader {
    pub applier: Applier,
    pub recorder: Arc<Recorder>,
    tree: Arc<Mutex<Tree>>,
    turns: Arc<Semaphore>,
    /// A large file needs one of these too, which leaves some turns to logs and other small ones.
    large_turns: Arc<Semaphore>,
    turns_ahead: Arc<Semaphore>,
    /// What the journal could not be told. Older records stay until the queue is empty.
    unrecorded: Mutex<Vec<RecordSubject>>,
    has_work: Notify,
    /// This uploader writes back, or has taken up what an earlier mount left. An origin has only
    /// one such.
    pub is_sole: bool,
    closing: tokio::sync::Mutex<()>,
    is_closed: AtomicBool,
}

/// A change that is in the queue, and what the journal has to learn before it may go.
#[must_use]
pub struct QueuedChange {
    pub serial: Serial,
    subjects: Vec<RecordSubject>,
}

impl Uploader {
    pub fn new(applier: Applier, is_sole: bool) -> Arc<Self> {
        let (recorder, tree) = (applier.recorder.clone(), applier.tree.clone());
        let connections = applier.view.link.slots.connections;
        let [turns, large_turns] =
            [connections + SENT_AHEAD + 1, connections].map(|count| Semaphore::new(count).into());
        let (turns_ahead, (has_work, closing, is_closed, unrecorded)) =
            (Semaphore::new(SENT_AHEAD).into(), Default::default());
        Arc::new(Self {
            applier,
            recorder,
            tree,
            turns,
            large_turns,
            turns_ahead,
            unrecorded,
            has_work,
            is_sole,
            closing,
            is_closed,
        })
    }

    /// `mounting` is as the origin had it when the oldest changes were made.
    pub fn start(self: &Arc<Self>, mounting: usize) {
        let stop = self.applier.view.link.stop.clone();
        tokio::spawn(stop.run_until_cancelled_owned(self.clone().keep_starting(mounting)));
    }

    /// Queues the change and drops those that it supersedes. Pass the result to [`Self::release`].
    pub fn enqueue(&self, tree: &mut Tree, change: PendingChange) -> QueuedChange {
        let serial = self.applier.area.journal.next_serial();
        let (own, is_removal) = (RecordSubject::of(serial, &change), change.is_removal());
        tree.enqueue(serial, change);
        let mut dropped = coalescing::drop_superseded(&mut tree.queue, serial);
        if is_removal {
            dropped.extend(coalescing::drop_all_if_removed(&mut tree.queue));
        }
        // The new record comes first, so that a crash in between loses nothing.
        let subjects =
            [own].into_iter().chain(dropped.iter().map(|change| RecordSubject::of(0, change)));
        QueuedChange { serial, subjects: subjects.collect() }
    }

    /// Brings the journal up to date, and lets the change go.
    pub async fn release(&self, QueuedChange { serial, subjects }: QueuedChange) {
        for (done, subject) in subjects.iter().enumerate() {
            if let Err(error) = self.recorder.update(subject).await {
                tracing::warn!(origin = ?self.recorder.account.origin, "cannot write the journal: {error}");
                self.unrecorded.lock().extend_from_slice(&subjects[done..]);
                break;
            }
        }
        self.tree.lock().queue.update(serial, |change| change.progress = UploadProgress::Waiting);
        self.wake();
    }

    /// Returns once a crash cannot undo the changes so far, which the journal usually sees to.
    pub async fn await_unrecorded(&self) -> Result<()> {
        if self.unrecorded.lock().is_empty() { Ok(()) } else { self.wait_for(|_| true).await }
    }

    pub fn wake(&self) {
        self.has_work.notify_one();
        self.applier.progressed.notify_waiters();
    }

    async fn keep_starting(self: Arc<Self>, mounting: usize) {
        if let Some(sink) = self.applier.view.link.origin.sink() {
            sink.require_mounting(mounting).await;
        }
        self.applier.clear_traces().await;
        loop {
            let due = self.start_what_may_go();
            let budget = self.recorder.staging.budget.as_ref();
            tokio::select! {
                () = self.has_work.notified() => {}
                Some(()) = OptionFuture::from(due.map(|due| tokio::time::sleep_until(due.into()))) => {}
                Some(()) = OptionFuture::from(budget.map(|budget| budget.is_wanted.notified())) => {
                    self.tree.lock().queue.hurry_through(self.applier.area.journal.next_serial());
                }
            }
        }
    }

    /// Starts every change that may go now, and returns the time at which another falls due.
    fn start_what_may_go(self: &Arc<Self>) -> Option<Instant> {
        let (queue, now) = (&mut self.tree.lock().queue, Instant::now());
        let (mut starting, mut next_due) = (Vec::new(), None::<Instant>);
        let (oldest, waiting) = (
            queue.iter().next()?.0,
            queue.iter().filter(|(_, change)| change.progress == UploadProgress::Waiting),
        );
        // The oldest change needs no permit, since those that hold one may be waiting for it.
        for (serial, change) in waiting
            .take(WINDOW)
            .take_while(|one| one.0 == oldest || self.turns.available_permits() > 0)
        {
            let due = queue.due_at(change);
            if due > now {
                next_due = Some(next_due.map_or(due, |next| next.min(due)));
                continue;
            }
            let also = match (queue.awaits_its_turn(serial, change), change.size() > LARGE_BYTES) {
                (false, false) => None,
                (false, true) => Some(&self.large_turns),
                (true, true) => Some(&self.turns_ahead),
                (true, false) => continue,
            };
            let wanted = also.into_iter().chain([&self.turns]).filter(|_| serial != oldest);
            if let Ok(turns) = wanted
                .map(|turns| turns.clone().try_acquire_owned())
                .collect::<std::result::Result<Vec<_>, _>>()
                && !queue.awaits_its_path(serial, change)
            {
                starting.push((serial, turns));
            }
        }
        for (serial, turn) in starting {
            let cancel = CancellationToken::new();
            queue.update(serial, |change| {
                let is_upload = change.upload().is_some();
                change.progress =
                    if is_upload { UploadProgress::Sending } else { UploadProgress::Committing };
                change.cancel = cancel.clone();
            });
            tokio::spawn(self.clone().attempt(serial, cancel, turn));
        }
        next_due
    }

    async fn attempt(
        self: Arc<Self>,
        serial: Serial,
        cancel: CancellationToken,
        turn: Vec<OwnedSemaphorePermit>,
    ) {
        let outcome = self.applier.apply(serial, &cancel).await;
        match outcome {
            _ if cancel.is_cancelled() => {}
            Ok(followers) => self.finish(serial, followers).await,
            Err(_) if self.applier.view.link.stop.is_cancelled() => {}
            Err(error) => self.fail(serial, error).await,
        }
        drop(turn);
        self.wake();
    }

    /// `followers` are the changes whose records have changed with it.
    async fn finish(&self, serial: Serial, followers: Vec<Serial>) {
        let (subjects, inode) = {
            let queue = &self.tree.lock().queue;
            let Some(change) = queue.get(serial) else { return };
            let next = change.paths().filter_map(|path| queue.at(path).find(|one| *one > serial));
            let next = next.chain(queue.relying_on(&change.inode));
            let changed = followers.into_iter().chain(next).chain([serial]);
            let subjects = changed.filter_map(|one| Some(RecordSubject::of(one, queue.get(one)?)));
            (subjects.collect::<Vec<_>>(), change.inode.clone())
        };
        // The change's own record goes last. Until then a restart finds it made, and goes on.
        self.recorder.update_all(subjects).await;
        self.applier.copies.put_away(&inode, 1).await;
        let done = self.tree.lock().queue.remove(serial);
        drop(done);
        if self.tree.lock().queue.is_empty() {
            let outdated = std::mem::take(&mut *self.unrecorded.lock());
            self.recorder.update_all(outdated).await;
        }
        // The file's writer may have closed it just now, and found it still pending.
        self.applier.copies.put_away(&inode, 0).await;
    }

    async fn fail(&self, serial: Serial, error: Error) {
        let failed = self.tree.lock().queue.update(serial, |change| {
            let pause = change.failure.as_ref().map(|last| LONGEST_PAUSE.min(last.pause * 2));
            if pause.is_none() {
                let file = self.applier.view.name_of(&change.path);
                tracing::warn!(?file, "cannot upload, and will try again: {error}");
            }
            change.is_promised = true;
            (RecordSubject::of(serial, change), pause.unwrap_or(FIRST_PAUSE))
        });
        let Some((subject, pause)) = failed else { return };
        if let RecordSubject::Copy(copy) = &subject {
            copy.stage.read().await.enter(Phase::Staying);
        }
        // Whoever is told of the failure may end, and must find the file kept.
        let _logged_at_close = self.recorder.update(&subject).await;
        let at = Instant::now();
        self.tree.lock().queue.update(serial, |change| {
            (change.failure, change.progress) =
                (Some(Failure { at, error, pause, retry_at: at + pause }), UploadProgress::Waiting);
        });
        // The file may have been removed before its upload failed.
        let dropped = {
            let queue = &mut self.tree.lock().queue;
            let next = queue
                .get(serial)
                .and_then(|change| queue.at(&change.path).find(|one| *one > serial));
            let removal =
                next.filter(|next| queue.get(*next).is_some_and(PendingChange::is_removal));
            let own =
                removal.and_then(|serial| Some(RecordSubject::of(serial, queue.get(serial)?)));
            let dropped = removal
                .map(|removal| coalescing::drop_superseded(queue, removal))
                .unwrap_or_default();
            Vec::from_iter(
                own.into_iter().chain(dropped.iter().map(|change| RecordSubject::of(0, change))),
            )
        };
        self.recorder.update_all(dropped).await;
    }

    /// Waits until the origin has those of the changes so far that pass the test. Fails once an
    /// attempt at one of them has, or at one that it waits for.
    pub async fn wait_for(&self, is_awaited: impl Fn(&PendingChange) -> bool) -> Result<()> {
        let (last, began) = (self.applier.area.journal.next_serial(), Instant::now());
        let is_awaited = |change: &PendingChange| change.since < last && is_awaited(change);
        let mut is_hurried = false;
        loop {
            let progressed = self.applier.progressed.notified();
            {
                let queue = &mut self.tree.lock().queue;
                let Some((first, change)) = queue.iter().find(|one| is_awaited(one.1)) else {
                    return Ok(());
                };
                let is_blocked = queue.is_blocked(first, change);
                let counts = |(serial, other): &(Serial, &PendingChange)| {
                    is_awaited(other) || (is_blocked && *serial < first)
                };
                let failures =
                    || queue.failures().filter(counts).filter_map(|one| one.1.failure.as_ref());
                if let Some(failure) = failures().find(|failure| failure.at > began) {
                    return Err(failure.error.clone());
                }
                if !std::mem::replace(&mut is_hurried, true) {
                    queue.hurry_through(last);
                    self.has_work.notify_one();
                }
            }
            let stop = &self.applier.view.link.stop;
            stop.run_until_cancelled(progressed).await.ok_or_else(tierio_link::ended)?;
        }
    }

    /// Returns when no change is pending, or all that can go has failed once more.
    pub async fn drain(&self) {
        let began = Instant::now();
        self.tree.lock().queue.hurry_through(Serial::MAX);
        self.has_work.notify_one();
        loop {
            let progressed = self.applier.progressed.notified();
            {
                let queue = &self.tree.lock().queue;
                let is_stuck = |(serial, change): (Serial, &PendingChange)| {
                    change.failure.as_ref().is_some_and(|failure| failure.at > began)
                        || (change.progress != UploadProgress::Held
                            && queue.is_blocked(serial, change))
                };
                if queue.iter().all(is_stuck) {
                    return;
                }
            }
            if self.applier.view.link.stop.run_until_cancelled(progressed).await.is_none() {
                return;
            }
        }
    }

    pub fn owed(&self) -> OwedTo {
        let queue = &self.tree.lock().queue;
        let failures =
            queue.failures().filter_map(|(_, it)| Some((&it.path, it.failure.as_ref()?)));
        let describe = |(path, failure): (&PathBuf, &Failure)| {
            format!("{}: {}", path.display(), failure.error)
        };
        OwedTo {
            name: self.recorder.account.origin.clone(),
            files: queue.iter().count() as u64,
            bytes: queue.iter().map(|(_, change)| change.size()).sum(),
            uploading: !self.is_closed(),
            error: failures.max_by_key(|(_, failure)| failure.at).map(describe),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Call this once the view is closed. Uploads that are still pending wait for the next mount.
    pub async fn close(&self) {
        let _once = self.closing.lock().await;
        if self.is_closed() {
            return;
        }
        let OwedTo { name, files, bytes, .. } = self.owed();
        if files > 0 {
            tracing::warn!(origin = ?name, files, bytes, "still owed, until its next mount with --write");
        }
        let stored = self.recorder.store_all().await;
        for copy in stored.iter().filter_map(|one| one.copy.as_ref()) {
            copy.stage.read().await.enter(Phase::Staying);
        }
        self.recorder.account.stored.lock().extend(stored);
        self.is_closed.store(true, Ordering::Relaxed);
    }

    /// Calls `change`, which alters the mount's names, and queues the change that it returns.
    pub async fn defer(&self, change: impl FnOnce(&mut Tree) -> PendingChange) {
        let queued = {
            let tree = &mut *self.tree.lock();
            let change = change(tree);
            self.enqueue(tree, change)
        };
        self.release(queued).await;
    }
}
