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

const CHECK_EVERY: Duration = Duration::from_millis(200);
/// A program that handles Ctrl-C is left alone while its request may be merely slow.
const CTRL_C_AFTER: Duration = Duration::from_secs(1);
/// For a caller in a PID namespace that the node cannot see into.
const ANY_SIGNAL_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Caller {
    request: RequestId,
    thread: u32,
}

impl Caller {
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
    pub fn interrupt(&self, request: RequestId) {
        self.interrupted.lock().entry(request).and_modify(|interrupted| *interrupted = true);
    }

    pub async fn unless_stopped<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = T>,
    ) -> Result<T, Errno> {
        let mut waited = false;
        let outcome = tokio::select! {
            biased;
            result = work => Ok(result),
            () = async {
                waited = true;
                self.until_stopped(caller).await;
            } => Err(Errno::EINTR),
        };
        if waited {
            self.interrupted.lock().remove(&caller.request);
        }
        outcome
    }

    async fn until_stopped(&self, caller: Caller) {
        self.interrupted.lock().insert(caller.request, false);
        let began = Instant::now();
        loop {
            sleep(CHECK_EVERY).await;
            let stopped = match std::fs::read(format!("/proc/{}/status", caller.thread)) {
                Ok(status) => should_stop(&String::from_utf8_lossy(&status), began.elapsed()),
                Err(_) => {
                    began.elapsed() > ANY_SIGNAL_AFTER
                        && self.interrupted.lock().get(&caller.request) == Some(&true)
                }
            };
            if stopped {
                return;
            }
        }
    }
}

/// A signal that ends a process without a core shows as `SIGKILL` in each of its threads.
fn should_stop(status: &str, waited: Duration) -> bool {
    let mask = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.and_then(|value| u64::from_str_radix(value.trim(), 16).ok()).unwrap_or(0)
    };
    let bit = |signal: Signal| 1u64 << (signal.as_raw() - 1);
    let pending = (mask("SigPnd:") | mask("ShdPnd:")) & !mask("SigBlk:");
    let fatal = bit(Signal::KILL) | ((bit(Signal::QUIT) | bit(Signal::ABORT)) & !mask("SigCgt:"));
    pending & fatal != 0 || (pending & bit(Signal::INT) != 0 && waited >= CTRL_C_AFTER)
}
