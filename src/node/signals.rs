//! The signals that ask a node or a foreground mount to end.

use std::io;

use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tierio_fs::signal_masks::{bit, mask};
use tokio::signal::unix::{self, SignalKind};
use tokio::sync::mpsc::UnboundedReceiver;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    /// Ctrl-C, or the terminal has closed. This is meant for the command that was typed, and not
    /// for other mounts on its node.
    FromTerminal,
    Terminate,
}

pub struct StopSignals {
    terminate: unix::Signal,
    interrupt: unix::Signal,
    hangup: Option<unix::Signal>,
}

/// Whether `SIGHUP` is ignored, as under `nohup`. Installing a handler would undo that.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    mask(&status, "SigIgn:") & bit(Signal::HUP) != 0
}

impl StopSignals {
    /// Installs the handlers. It must be called within a tokio runtime.
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: unix::signal(SignalKind::terminate())?,
            interrupt: unix::signal(SignalKind::interrupt())?,
            hangup: (!ignores_hangup()).then(|| unix::signal(SignalKind::hangup())).transpose()?,
        })
    }

    pub async fn received(&mut self) -> Stop {
        tokio::select! {
            _ = self.terminate.recv() => Stop::Terminate,
            _ = self.interrupt.recv() => Stop::FromTerminal,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => Stop::FromTerminal,
        }
    }
}

/// The signals to a serving process and to its supervisor. One that is sent to both, as Ctrl-C and
/// `pkill` do, counts once.
pub struct NodeSignals {
    own: StopSignals,
    passed_on: UnboundedReceiver<Stop>,
    /// How many more have come directly than through the supervisor.
    lead: isize,
}

impl NodeSignals {
    pub fn listen(passed_on: UnboundedReceiver<Stop>) -> io::Result<Self> {
        Ok(Self { own: StopSignals::listen()?, passed_on, lead: 0 })
    }

    pub async fn received(&mut self) -> Stop {
        loop {
            let (stop, step) = tokio::select! {
                stop = self.own.received() => (stop, 1),
                Some(stop) = self.passed_on.recv() => (stop, -1),
            };
            self.lead += step;
            if self.lead.signum() == step {
                return stop;
            }
        }
    }
}
