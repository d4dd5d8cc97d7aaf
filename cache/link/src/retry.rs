//! Timeouts and exponential backoff for one request to an origin.

use std::time::Duration;

use tierio_types::error::{Error, Result};
use tokio::time::{Instant, sleep, timeout};

use super::{Link, ended};

/// The timeout of the first attempt. It doubles each time it expires, so that an origin which is
/// slow to start answering is still served.
pub(super) const FIRST_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// How often to retry with renewed credentials. A role issues new ones each time it is asked, even
/// where none would be accepted.
const MAX_RENEWALS: u32 = 2;

pub struct Retry<'a> {
    link: &'a Link,
    limit: Duration,
    pub(super) last_progress: Instant,
    step_timeout: Duration,
    pause: Duration,
    renewals: u32,
}

impl<'a> Retry<'a> {
    /// Starts a request that gives up after `limit` without progress.
    pub fn new(link: &'a Link, limit: Duration) -> Self {
        let last_progress = Instant::now();
        Self {
            link,
            limit,
            last_progress,
            step_timeout: FIRST_TIMEOUT,
            pause: FIRST_BACKOFF,
            renewals: 0,
        }
    }

    pub fn progressed(&mut self) {
        self.last_progress = Instant::now();
        self.pause = FIRST_BACKOFF;
    }

    fn time_left(&self) -> Duration {
        self.limit.saturating_sub(self.last_progress.elapsed())
    }

    /// Waits for one step of an attempt, unless it stalls or the mount ends.
    pub async fn with_timeout<T>(&mut self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let step_timeout = self.step_timeout.min(self.time_left().max(FIRST_TIMEOUT));
        match self.link.stop.run_until_cancelled(timeout(step_timeout, step)).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => {
                self.step_timeout *= 2;
                Err(Error::Stalled(step_timeout))
            }
            None => Err(ended()),
        }
    }

    /// Waits until the next attempt is due, or gives `error` back if there should be none.
    pub async fn pause(&mut self, error: Error) -> Result<()> {
        let asked = match error {
            Error::Preparing => {
                self.progressed();
                return Ok(());
            }
            Error::Unavailable { retry_after: Some(asked), .. } => asked,
            _ => Duration::ZERO,
        };
        self.renewals += u32::from(matches!(error, Error::Rotating { has_new: true, .. }));
        let is_late = asked >= self.time_left();
        match error {
            Error::Rotating { cause, .. } if is_late || self.renewals > MAX_RENEWALS => {
                return Err(Error::Denied(cause));
            }
            _ if is_late || !error.is_transient() => return Err(error),
            _ => {}
        }
        // Each request fails under its own name, so an outage would otherwise fill the log.
        match self.link.counters.retries.add(1).saturating_add(1) {
            retries if retries.is_power_of_two() => {
                tracing::warn!(origin = ?self.link.name, retries, "retrying: {error}");
            }
            _ => tracing::debug!(origin = ?self.link.name, "retrying: {error}"),
        }
        let jittered = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.pause = MAX_BACKOFF.min(self.pause * 2);
        self.link.stop.run_until_cancelled(sleep(asked.max(jittered))).await;
        Ok(())
    }
}
