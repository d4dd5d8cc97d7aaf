//! Frees a process that waits on the mount and has been told to stop.
//!
//! The kernel's interrupts are no guide to that. It sends one for any signal that has a handler,
//! and failing a page fault over a timer's tick would be a `SIGBUS`. It sends none for read-ahead,
//! where most readers wait. So the caller's pending signals are looked up instead.

use std::collections::HashMap;
use std::time::Duration;

use fuser::{Errno, Request, RequestId};
use parking_lot::Mutex;
use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use crate::signal_masks::{self, bit};

const CHECK_EVERY: Duration = Duration::from_millis(200);
/// How long a request waits before a handled `SIGINT` ends it. Until then it may be merely slow.
const CTRL_C_AFTER: Duration = Duration::from_secs(1);
/// How long a request waits before any interrupt ends it, if the caller's signals cannot be read
/// because it is in another PID namespace.
const ANY_SIGNAL_AFTER: Duration = Duration::from_secs(10);

/// The signals that do not end a process which has no handler for them.
const HARMLESS: [Signal; 8] = [
    Signal::CHILD,
    Signal::CONT,
    Signal::STOP,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
    Signal::URG,
    Signal::WINCH,
];

#[derive(Clone, Copy)]
pub struct Caller {
    request: RequestId,
    /// The calling thread's id, or zero if it is in a PID namespace that the node cannot see.
    pub thread: u32,
}

impl Caller {
    /// The request's id, which is the same when the kernel sends the request again.
    pub fn request_id(self) -> u64 {
        const IS_RESENT: u64 = 1 << 63;
        self.request.0 & !IS_RESENT
    }

    pub fn of(request: &Request) -> Self {
        Self { request: request.request_id(), thread: request.pid() }
    }
}

#[derive(Default)]
pub struct Callers {
    /// For each request that is waiting, whether the kernel has interrupted it.
    interrupted: Mutex<HashMap<RequestId, bool>>,
}

impl Callers {
    /// Marks a waiting request as interrupted. If it is not waiting yet, `EAGAIN` makes the kernel
    /// send the interrupt again.
    pub fn interrupt(&self, request: RequestId) -> Result<(), Errno> {
        self.interrupted
            .lock()
            .get_mut(&request)
            .map(|interrupted| *interrupted = true)
            .ok_or(Errno::EAGAIN)
    }

    /// Waits for `timeout` and returns whether the request was interrupted. Call it only under
    /// [`Self::unless_stopped`], which registers the request.
    pub async fn is_interrupted_within(&self, caller: Caller, timeout: Duration) -> bool {
        sleep(timeout).await;
        self.is_interrupted(caller)
    }

    pub async fn unless_stopped<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = T>,
    ) -> Result<T, Errno> {
        self.unless(caller, work, |waited| match status_of(caller.thread) {
            Some(status) => should_stop(&status, waited),
            None => waited > ANY_SIGNAL_AFTER && self.is_interrupted(caller),
        })
        .await
    }

    /// Runs a cache call under [`Self::unless_stopped`]. `failed` turns its error into an errno.
    pub async fn ask<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = tierio_types::error::Result<T>>,
        failed: impl FnOnce(&tierio_types::error::Error) -> Errno,
    ) -> Result<T, Errno> {
        self.unless_stopped(caller, work).await?.map_err(|error| failed(&error))
    }

    /// Runs `work` until any signal interrupts it, which is how waiting for a lock behaves.
    pub async fn unless_interrupted<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = T>,
    ) -> Result<T, Errno> {
        self.unless(caller, work, |_| self.is_interrupted(caller)).await
    }

    /// Runs a change that must not be left half made. A stopped caller is answered at once, and the
    /// work goes on.
    pub async fn to_the_end<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = tierio_types::error::Result<T>>,
        failed: impl FnOnce(&tierio_types::error::Error) -> Errno,
        answer: impl FnOnce(Result<T, Errno>),
    ) {
        let mut work = std::pin::pin!(async { work.await.map_err(|error| failed(&error)) });
        match self.unless_stopped(caller, &mut work).await {
            Ok(outcome) => answer(outcome),
            Err(errno) => {
                answer(Err(errno));
                let _ = work.await;
            }
        }
    }

    fn is_interrupted(&self, caller: Caller) -> bool {
        self.interrupted.lock().get(&caller.request) == Some(&true)
    }

    /// Runs `work` until `should_end`, which is given the time waited so far, returns true.
    async fn unless<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = T>,
        should_end: impl Fn(Duration) -> bool,
    ) -> Result<T, Errno> {
        let mut waited = false;
        let outcome = tokio::select! {
            biased;
            result = work => Ok(result),
            () = async {
                waited = true;
                self.interrupted.lock().entry(caller.request).or_default();
                let began = Instant::now();
                sleep(CHECK_EVERY).await;
                while !should_end(began.elapsed()) {
                    sleep(CHECK_EVERY).await;
                }
            } => Err(Errno::EINTR),
        };
        if waited {
            self.interrupted.lock().remove(&caller.request);
        }
        outcome
    }
}

fn status_of(thread: u32) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{thread}/status")).ok()?).into())
}

/// Whether a thread that has waited for a while has a signal that should end its wait.
pub fn is_told_to_stop(thread: u32) -> bool {
    status_of(thread).is_some_and(|status| should_stop(&status, CTRL_C_AFTER))
}

fn should_stop(status: &str, waited: Duration) -> bool {
    let mask = |field| signal_masks::mask(status, field);
    let pending = (mask("SigPnd:") | mask("ShdPnd:")) & !mask("SigBlk:");
    let fatal = !mask("SigCgt:") & !mask("SigIgn:") & !HARMLESS.into_iter().map(bit).sum::<u64>();
    pending & fatal != 0 || (pending & bit(Signal::INT) != 0 && waited >= CTRL_C_AFTER)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel does not turn a fatal signal into `SIGKILL` while another signal is pending.
    #[test]
    fn a_fatal_signal_counts_behind_a_handled_one() {
        let stops = |pending: u64, caught: u64| {
            should_stop(&format!("ShdPnd:\t{pending:016x}\nSigCgt:\t{caught:016x}\n"), CTRL_C_AFTER)
        };
        let (alarm, term, child) = (1 << 13, 1 << 14, 1 << 16);
        assert!(stops(alarm | term, alarm));
        assert!(!stops(alarm | term, alarm | term) && !stops(child, 0));
    }
}
