//! Work that takes longer than a request may, such as unpacking a layer.
//!
//! It runs on blocking threads for as long as the mount lasts. A request that needs its result waits
//! for a moment, and then fails with [`Error::Preparing`] if the work is getting on, or else with the
//! outage that holds it up. So the link's timeouts apply to it as to any other request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tierio_types::error::{Error, Result};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

const JOBS_AT_ONCE: usize = 8;
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const SILENT_AFTER: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// How often a request is tried again with renewed credentials.
const MAX_RENEWALS: usize = 2;
/// Or else each request would fetch all of a damaged layer again.
const FAULT_KEPT_FOR: Duration = Duration::from_secs(300);

pub struct Background {
    pub stop: CancellationToken,
    turns: Semaphore,
    /// When bytes last came, and the outage since then.
    progress: Mutex<(Instant, Option<Error>)>,
}

/// It comes with the time at which it was known.
type Outcome<T> = Shared<BoxFuture<'static, (Result<Arc<T>>, Instant)>>;

/// Work that is done once, unless it fails.
pub struct Job<T>(Mutex<Option<Outcome<T>>>);

impl<T> Default for Job<T> {
    fn default() -> Self {
        Self(None.into())
    }
}

impl Default for Background {
    fn default() -> Self {
        let progress = (Instant::now(), None).into();
        Self { stop: CancellationToken::new(), turns: Semaphore::new(JOBS_AT_ONCE), progress }
    }
}

impl Background {
    pub fn note_progress(&self) {
        *self.progress.lock() = (Instant::now(), None);
    }

    pub async fn with_retries<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let retrying = async {
            let mut renewals = 0;
            loop {
                let error = match attempt().await {
                    Err(error) if error.is_transient() => error,
                    outcome => return outcome,
                };
                let mut pause = RETRY_AFTER;
                match &error {
                    Error::Rotating { cause, .. } if renewals == MAX_RENEWALS => {
                        return Err(Error::Denied(cause.clone()));
                    }
                    Error::Rotating { has_new, .. } => renewals += usize::from(*has_new),
                    Error::Unavailable { retry_after: Some(asked), .. } => {
                        pause = pause.max(*asked)
                    }
                    _ => {}
                }
                self.progress.lock().1 = Some(error);
                tokio::time::sleep(pause).await;
            }
        };
        let ended = || Err(Error::Invalid("the mount has ended".into()));
        self.stop.run_until_cancelled(retrying).await.unwrap_or_else(ended)
    }

    /// Waits a moment for `work`, which must go on by itself if it is dropped.
    pub async fn await_briefly<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(ANSWER_WITHIN, work).await.unwrap_or_else(|_| {
            Err(match &*self.progress.lock() {
                (last, _) if last.elapsed() < SILENT_AFTER => Error::Preparing,
                (_, Some(error)) if error.is_outage() => error.clone(),
                (last, _) => Error::Stalled(last.elapsed()),
            })
        })
    }
}

impl<T: Send + Sync + 'static> Job<T> {
    /// Starts `work`, unless the job is done or under way.
    pub async fn run(
        &self,
        background: &Arc<Background>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Arc<T>> {
        let start = || {
            let task = tokio::spawn(work);
            background.note_progress();
            let outcome = async {
                let ended =
                    task.await.unwrap_or_else(|error| Err(Error::Invalid(error.to_string())));
                (ended.map(Arc::new), Instant::now())
            };
            outcome.boxed().shared()
        };
        let is_due_again = |job: &mut Outcome<T>| match job.peek() {
            Some((Err(Error::Invalid(_)), ended)) => ended.elapsed() > FAULT_KEPT_FOR,
            outcome => outcome.is_some_and(|(outcome, _)| outcome.is_err()),
        };
        let job = {
            let mut job = self.0.lock();
            job.take_if(is_due_again);
            job.get_or_insert_with(start).clone()
        };
        job.await.0
    }
}

pub async fn on_blocking_thread<T: Send + 'static>(
    background: &Background,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let _turn = background.turns.acquire().await;
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::Invalid(error.to_string()))?
}
