//! Taking debts on, moving and ending them. The caller holds the path in `in_journal`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::OriginFiles;
use super::account::Debt;
use crate::error::{Error, Result};
use crate::staging::{Phase, blocking};

const LOOK_EVERY: Duration = Duration::from_millis(20);

impl OriginFiles {
    /// Puts `debt` at `to`, in place of what is owed there and at `from`. An upload to `to` goes
    /// on, or a file that is replaced faster than it is uploaded would never land.
    pub(super) async fn move_debt(&self, from: &Path, to: &Path, mut debt: Debt) -> Result<()> {
        let journal = &self.view.cache.journal;
        blocking(|| journal.enter(&self.account, to, &debt)).await?;
        debt.file.enter(Phase::Leaving);
        let file = debt.file.clone();
        let replaced = {
            let mut debts = self.account.debts.lock();
            if from != to {
                debts.remove(from);
                self.couriers.recall(from);
            }
            debt.attempts = debts.get(to).map(|owed| owed.attempts.clone()).unwrap_or_default();
            debts.insert(to.into(), debt)
        };
        if let Some(replaced) = replaced.filter(|replaced| !Arc::ptr_eq(&replaced.file, &file)) {
            replaced.file.enter(Phase::Staying);
            blocking(|| journal.strike(&replaced.file)).await;
        }
        self.dispatch(to);
        Ok(())
    }

    /// For a file that has been removed or replaced at the origin.
    pub(super) async fn forgive(&self, path: &Path) -> Result<()> {
        let Some(debt) = self.account.debts.lock().remove(path) else { return Ok(()) };
        self.couriers.recall(path);
        debt.file.enter(Phase::Staying);
        Ok(blocking(|| self.view.cache.journal.strike_for_good(&debt.file)).await?)
    }

    /// Waits until each path is paid, or an upload to it that began after this call has landed.
    /// Fails once an attempt at one of them has. The caller holds none of the paths.
    pub(super) async fn until_paid(&self, paths: &[PathBuf]) -> Result<()> {
        let began = Instant::now();
        for path in paths {
            while let Some(Debt { attempts, .. }) = self.account.debt(path)
                && attempts.paid_as_of.is_none_or(|time| time <= began)
            {
                if let Some(cause) = attempts.failure_since(began) {
                    return Err(Error::refused(Errno::IO, cause));
                }
                self.couriers.hurry.notify_waiters();
                tokio::time::sleep(LOOK_EVERY).await;
            }
        }
        Ok(())
    }

    /// For commands that act on the cache, which has a file only once the origin has.
    pub async fn until_uploaded(&self, tree: &Path) -> Result<()> {
        self.until_paid(&self.account.paths_under(tree)).await
    }

    /// Returns when nothing is owed, or all that is has failed once more.
    pub async fn drain(&self) {
        let began = Instant::now();
        let has_failed = |debt: &Debt| debt.attempts.failure_since(began).is_some();
        self.couriers.hurry_from_now_on();
        while !self.account.debts.lock().values().all(has_failed) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        self.mark_empty_directories().await;
    }
}
