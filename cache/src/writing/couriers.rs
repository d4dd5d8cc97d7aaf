//! Paying debts in the background: a task for each path, for as long as something is owed there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

use super::OriginFiles;
use super::account::{Attempts, Debt};
use super::record::{self, TRACE};
use crate::error::Result;
use crate::link::Expected;
use crate::staging::{Phase, blocking};

/// Programs rename a file and set its attributes just after closing it, and that is then free.
const LINGER: Duration = Duration::from_millis(250);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Couriers {
    /// Each with what ends its present attempt.
    running: Mutex<HashMap<PathBuf, CancellationToken>>,
    turns: Semaphore,
    pub hurry: Notify,
    draining: CancellationToken,
}

impl Couriers {
    pub fn new(at_once: usize) -> Self {
        let (running, hurry, draining) = Default::default();
        Self { running, turns: Semaphore::new(at_once), hurry, draining }
    }

    /// What it is sending to `path` must not land there.
    pub fn recall(&self, path: &Path) {
        self.running.lock().get(path).iter().for_each(|attempt| attempt.cancel());
    }

    pub fn hurry_from_now_on(&self) {
        self.draining.cancel();
        self.hurry.notify_waiters();
    }
}

impl OriginFiles {
    /// Clears away what an earlier node's unfinished uploads have left at the origin.
    pub(super) async fn clear_traces(
        self: Arc<Self>,
        _no_uploads: tokio::sync::OwnedRwLockWriteGuard<()>,
    ) {
        let traces = std::mem::take(&mut *self.account.traces.lock());
        for (id, trace) in traces {
            self.view.link.abandon(&trace.destination.path, &trace.trace).await;
            blocking(|| record::remove(&self.view.cache.staging, id, TRACE)).await;
        }
    }

    pub(super) fn dispatch(&self, path: &Path) {
        let mut running = self.couriers.running.lock();
        if let Some(this) = self.this.upgrade().filter(|_| !running.contains_key(path)) {
            running.insert(path.into(), CancellationToken::new());
            let stop = self.view.link.stop.clone();
            tokio::spawn(stop.run_until_cancelled_owned(this.keep_paying(path.into())));
        }
    }

    async fn keep_paying(self: Arc<Self>, path: PathBuf) {
        let (couriers, mut pause) = (&self.couriers, FIRST_PAUSE);
        loop {
            let linger = tokio::time::timeout(LINGER, couriers.hurry.notified());
            couriers.draining.run_until_cancelled(linger).await;
            let turn = couriers.turns.acquire().await;
            let began = Instant::now();
            let (debt, attempt) = {
                let (debts, mut running) = (self.account.debts.lock(), couriers.running.lock());
                let Some(debt) = debts.get(&path) else { return drop(running.remove(&path)) };
                let attempt = CancellationToken::new();
                running.insert(path.clone(), attempt.clone());
                (debt.clone(), attempt)
            };
            let outcome = self.pay(&path, &debt, &attempt).await;
            drop(turn);
            let Err(error) = outcome else {
                let mut debts = self.account.debts.lock();
                if let Some(newer) = debts.get_mut(&path).filter(|_| !attempt.is_cancelled()) {
                    newer.attempts = Attempts { failure: None, paid_as_of: Some(began) };
                    pause = FIRST_PAUSE;
                }
                continue;
            };
            if pause == FIRST_PAUSE {
                tracing::warn!(file = ?self.view.name_of(&path), "cannot upload, and will try again: {error}");
            }
            let hurry = couriers.hurry.notified();
            if let Some(debt) = self.account.debts.lock().get_mut(&path) {
                debt.attempts.failure = Some((Instant::now(), error.to_string()));
                debt.file.enter(Phase::Staying);
            }
            let _ = tokio::time::timeout(pause, hurry).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    async fn pay(&self, path: &Path, debt: &Debt, attempt: &CancellationToken) -> Result<()> {
        let sending = async {
            // It would make its directory again, if that is being renamed.
            drop(self.at_origin.lock(path).await);
            self.send(path, &debt.file).await
        };
        let sent = tokio::select! {
            biased;
            () = attempt.cancelled() => return Ok(()),
            sent = sending => sent,
        };
        let (sent, _trace) = sent?;
        let _turn = self.at_origin.lock(path).await;
        let debt = {
            let _records = self.in_journal.lock(path).await;
            let mut debts = self.account.debts.lock();
            let Some(now) = debts.get_mut(path).filter(|_| !attempt.is_cancelled()) else {
                return Ok(());
            };
            // A newer file's record has to know that the origin may have this one.
            if Arc::ptr_eq(&now.file, &debt.file) {
                now.may_have_landed = true;
                now.clone()
            } else {
                Debt { may_have_landed: true, expected: now.expected.clone(), ..debt.clone() }
            }
        };
        self.tell_successor(path, &debt).await?;
        let mut landed = sent.commit(&debt.expected, &debt.attributes).await?;

        let _records = self.in_journal.lock(path).await;
        let Some(now) = self.account.debt(path) else { return Ok(()) };
        if !Arc::ptr_eq(&now.file, &debt.file) {
            if let (None, Some(now)) = (&landed.aside, self.account.debts.lock().get_mut(path)) {
                let tag = landed.entry.version().map(|version| version.tag.clone());
                now.expected = Expected { tag, ..Expected::default() };
            }
            self.note_landed(path, &debt.file, debt.attributes, &landed).await;
            return Ok(());
        }
        if now.attributes != debt.attributes && self.view.link.is_file_system() {
            let place = landed.aside.as_deref().unwrap_or(path);
            landed.entry = self.view.link.change(place, &now.attributes.into()).await?;
        }
        // A record that a power cut brought back would undo a later delete. The file is safe by now.
        let _ = blocking(|| self.view.cache.journal.strike_for_good(&debt.file)).await;
        self.note_landed(path, &debt.file, now.attributes, &landed).await;
        self.restore_time_of_directory(path).await;
        self.account.debts.lock().remove(path);
        // It may have been opened until just now.
        self.note_version(
            debt.file.id,
            landed.aside.as_deref().unwrap_or(path),
            &landed.entry,
            Some(now.attributes),
        );
        Ok(())
    }

    async fn tell_successor(&self, path: &Path, landing: &Debt) -> Result<()> {
        let _records = self.in_journal.lock(path).await;
        match self.account.debt(path).filter(|now| !Arc::ptr_eq(&now.file, &landing.file)) {
            Some(now) => {
                self.move_debt(path, path, Debt { expected: landing.expected_after(), ..now }).await
            }
            None => Ok(()),
        }
    }
}
