//! One serving process, as the supervisor sees it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tierio_origin::Environment;

use super::channel::{self, Held, Order, Plan, Report, SupervisorChannel};
use super::pages::LockedFiles;
use super::{Event, systemd};

/// How long a process may take to say whether it can take over, or to read a message.
pub const ANSWER_WITHIN: Duration = Duration::from_secs(20);

/// Dropping it kills the process, so that no two ever serve at once.
pub struct ServingProcess {
    child: Child,
    channel: Arc<SupervisorChannel>,
    pub serving_since: Option<Instant>,
}

/// Credentials belong to the mount that brought them, and must not serve a later one. And a service
/// manager is waiting to hear from this process, not from its child.
pub fn clean_environment(command: &mut Command) -> &mut Command {
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(Environment::configures_origins) {
            command.env_remove(name);
        }
    }
    command.env_remove(systemd::SOCKET_VARIABLE)
}

impl ServingProcess {
    /// Runs `program` by its descriptor, since a package manager may have replaced its file. The
    /// process touches nothing until it is [started](Self::start).
    pub fn spawn(program: &File, plan: &Plan) -> Result<Self> {
        let (own, theirs) = UnixStream::pair()?;
        own.set_write_timeout(Some(ANSWER_WITHIN))?;
        let mut command = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
        command.arg0("tierio").arg("serving-process").stdin(OwnedFd::from(theirs));
        let child = clean_environment(&mut command).spawn().context("cannot run the program")?;
        let process =
            Self { child, channel: SupervisorChannel::new(own).into(), serving_since: None };
        let plan = serde_json::to_value(plan)?;
        process.tell(&Order::Prepare { version: channel::version(), plan });
        Ok(process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits until the process has said that it can take over.
    pub fn prepared(mut self) -> Result<Self> {
        self.channel.socket.set_read_timeout(Some(ANSWER_WITHIN))?;
        match self.channel.receive() {
            Ok((Report::Prepared(outcome), _)) => outcome.map_err(|cause| anyhow!(cause))?,
            _ => {
                self.kill();
                bail!("the program has not answered the supervisor ({})", self.wait()?);
            }
        }
        self.channel.socket.set_read_timeout(None)?;
        Ok(self)
    }

    /// Gives the process all that is held. Its reports go to `events`, and then [`Event::Ended`].
    pub fn start(
        &self,
        held: &BTreeMap<Held, OwnedFd>,
        locked: Arc<LockedFiles>,
        start: &Order,
        events: Sender<Event>,
    ) {
        for (name, descriptor) in held {
            self.channel.tell(&Order::Inherit(*name), Some(descriptor.as_fd()));
        }
        locked.pass_on(&self.channel);
        self.tell(start);
        let channel = self.channel.clone();
        std::thread::spawn(move || {
            while let Ok((report, descriptor)) = channel.receive() {
                match report {
                    // An `open` waits for this, while the supervisor may be busy with an upgrade.
                    Report::Hold(Held::Pages(id)) => locked.lock(id, descriptor, channel.clone()),
                    Report::Release(Held::Pages(id)) => locked.unlock(id),
                    report => drop(events.send(Event::Report(report, descriptor))),
                }
            }
            let _ = events.send(Event::Ended);
        });
    }

    pub fn tell(&self, order: &Order) {
        self.channel.tell(order, None);
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    pub fn wait(&mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }
}

impl Drop for ServingProcess {
    fn drop(&mut self) {
        self.kill();
        let _ = self.wait();
    }
}
