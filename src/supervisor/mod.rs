//! The supervisor, which makes a crash or an upgrade of the node a pause.
//!
//! The process that the user starts does no serving. It runs a child for that, and holds the
//! descriptors that must outlive the child: the cache directory's lock, the socket, each mount's FUSE
//! device and the [stash](tierio_io::stash). While they are open, the kernel keeps the mounts and
//! queues their requests, and clients queue on the socket. When the child dies, the supervisor has
//! the kernel queue its unanswered requests again, and gives all of this to a new child. It also
//! keeps the pages locked that the kernel serves by passthrough.
//!
//! An upgrade is the same, except that the child first hands over its memory, and the new one runs
//! another program. The supervisor itself stays, so it knows as little as it can: it never reads the
//! stash, and `channel` is all that it shares with its children. If it dies, so does its child.
//!
//! Start with `Supervisor::run`. The child's side is `node::supervision`.

pub mod channel;
mod crashes;
mod pages;
mod process;
pub mod systemd;

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use crate::node::log::NodeLog;
use crate::node::{NodeLifetime, Stop, StopSignals};
use crate::settings::limits;
use channel::{Held, NOT_UPGRADED, Order, Plan, Report, SupervisorChannel, UpgradeStep};
use crashes::{Crashes, MAX_TRIES};
use pages::LockedFiles;
pub use process::clean_environment;
use process::{ANSWER_WITHIN, ServingProcess};

/// How long the mounts wait for a new program, before the old one is brought back.
const UPGRADE_STARTS_WITHIN: Duration = Duration::from_secs(120);

enum Event {
    Report(Report, Option<OwnedFd>),
    /// The serving process has closed its channel, which it does only by ending.
    Ended,
    Signal(Stop),
}

/// What the supervisor has to act on.
enum Step {
    Started { is_serving: bool },
    UpgradeAsked,
    Ended(ExitStatus),
}

struct Supervisor {
    plan: Plan,
    program: File,
    process: ServingProcess,
    held: BTreeMap<Held, OwnedFd>,
    locked: Arc<LockedFiles>,
    events: (Sender<Event>, Receiver<Event>),
    upgrades: VecDeque<SupervisorChannel>,
    crashes: Crashes,
    /// Why the last process could not start, if it said.
    failure: Option<String>,
    /// The mounts that the last process could not take over, each with the cause.
    lost_mounts: Vec<String>,
    /// The node has been told to end, which each new process must hear.
    is_terminated: bool,
    is_stopping: bool,
}

/// A node that is running, with its supervisor on a thread of this process.
pub struct Supervised(JoinHandle<Result<()>>);

impl Supervised {
    /// Returns once the node serves. Gives `None` if another node holds the cache directory.
    pub fn start(plan: Plan) -> Result<Option<Self>> {
        limits::claim_descriptors()?;
        let (started, has_started) = channel();
        // The kernel ends a child with the thread that has made it, so one thread makes them all.
        let thread = std::thread::Builder::new().name("supervisor".into()).spawn(move || {
            let Some(supervisor) = Supervisor::start(plan)? else { return Ok(()) };
            let _ = started.send(());
            supervisor.run()
        })?;
        match has_started.recv() {
            Ok(()) => Ok(Some(Self(thread))),
            Err(_) => Self(thread).wait().map(|()| None),
        }
    }

    /// Returns when the node has ended.
    pub fn wait(self) -> Result<()> {
        self.0.join().ok().context("the node's supervisor has failed")?
    }
}

fn forward_signals(events: Sender<Event>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = runtime.block_on(async { StopSignals::listen() })?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        while events.send(Event::Signal(runtime.block_on(signals.received()))).is_ok() {}
    })?;
    Ok(())
}

impl Supervisor {
    fn start(plan: Plan) -> Result<Option<Self>> {
        let program = File::open("/proc/self/exe").context("cannot start a node")?;
        let process = ServingProcess::spawn(&program, &plan).context("cannot start a node")?;
        let (held, upgrades, crashes, failure, lost_mounts, is_terminated, is_stopping) =
            Default::default();
        let mut this = Self {
            plan,
            program,
            process,
            held,
            locked: LockedFiles::new()?.into(),
            events: channel(),
            upgrades,
            crashes,
            failure,
            lost_mounts,
            is_terminated,
            is_stopping,
        };
        this.start_process(None);
        match this.until_started(None)? {
            Step::Started { is_serving: true } => {}
            Step::Ended(status) => {
                bail!(this.failure.unwrap_or(format!("the node ended as it started ({status})")))
            }
            _ => return Ok(None),
        }
        // Until now a signal has ended this process, and with it the child.
        forward_signals(this.events.0.clone())?;
        if this.plan.lifetime == NodeLifetime::UntilStopped {
            systemd::say_ready();
        }
        Ok(Some(this))
    }

    fn run(mut self) -> Result<()> {
        loop {
            let step = match self.process.serving_since.and_then(|_| self.upgrades.pop_front()) {
                Some(command) => self.upgrade(&command)?,
                None => self.next_step(None)?,
            };
            let Step::Ended(status) = step else { continue };
            if self.is_stopping {
                return status
                    .success()
                    .then_some(())
                    .context(format!("the node ended as it stopped ({status})"));
            }
            let served_for = self.process.serving_since.map_or(Duration::ZERO, |at| at.elapsed());
            let crash = self.failure.take().unwrap_or(status.to_string());
            let Some(pause) = self.crashes.note(status, served_for) else {
                return self.give_up(&crash);
            };
            std::thread::sleep(pause);
            self.restart(crash)?;
        }
    }

    fn start_process(&mut self, crash: Option<String>) {
        self.lost_mounts.clear();
        let start = Order::Start { crash, crashes: self.crashes.total };
        self.process.start(&self.held, self.locked.clone(), &start, self.events.0.clone());
        if self.is_terminated {
            self.process.tell(&Order::Stop(Stop::Terminate));
        }
    }

    fn restart(&mut self, crash: String) -> Result<()> {
        self.process = ServingProcess::spawn(&self.program, &self.plan)?;
        self.start_process(Some(crash));
        Ok(())
    }

    /// Returning closes the mounts' devices, so their readers get errors.
    fn give_up(&self, crash: &str) -> Result<()> {
        let cause = format!(
            "the node is given up, since it has crashed {MAX_TRIES} times in a row ({crash})"
        );
        if self.plan.log_to_file {
            let settings = &self.plan.settings;
            let _log = NodeLog::start(Some(settings.cache_dir()), settings.log_level())?;
            tracing::error!("{cause}");
        }
        bail!(cause)
    }

    fn until_started(&mut self, deadline: Option<Instant>) -> Result<Step> {
        loop {
            match self.next_step(deadline)? {
                Step::UpgradeAsked => {}
                step => return Ok(step),
            }
        }
    }

    /// Deals with events until one needs a decision. At the deadline the process is killed.
    fn next_step(&mut self, mut deadline: Option<Instant>) -> Result<Step> {
        loop {
            let left =
                deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            match self.events.1.recv_timeout(left) {
                Ok(Event::Report(report, descriptor)) => {
                    if let Some(step) = self.note(report, descriptor) {
                        return Ok(step);
                    }
                }
                Ok(Event::Signal(stop)) => self.pass_on(stop),
                Ok(Event::Ended) => {
                    let status = self.process.wait()?;
                    for (name, device) in &self.held {
                        // On an older kernel this fails, and the requests have failed instead.
                        let _ =
                            matches!(name, Held::Mount(_)).then(|| tierio_io::fuse::resend(device));
                    }
                    return Ok(Step::Ended(status));
                }
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {
                    deadline = None;
                    self.process.kill();
                }
            }
        }
    }

    fn note(&mut self, report: Report, descriptor: Option<OwnedFd>) -> Option<Step> {
        match report {
            Report::Prepared(outcome) => self.failure = outcome.err(),
            Report::Failed(cause) => self.failure = Some(cause),
            Report::MountLost(cause) => self.lost_mounts.push(cause),
            Report::Hold(name) => self.held.extend(descriptor.map(|it| (name, it))),
            Report::Release(name) => drop(self.held.remove(&name)),
            Report::Stopping => {
                self.is_stopping = true;
                systemd::say_stopping();
            }
            Report::Started { is_serving } => {
                self.process.serving_since = Some(Instant::now());
                return Some(Step::Started { is_serving });
            }
            Report::UpgradeAsked => {
                self.upgrades.push_back(SupervisorChannel::new(descriptor?));
                return Some(Step::UpgradeAsked);
            }
        }
        None
    }

    fn pass_on(&mut self, stop: Stop) {
        // A process that is still starting hears nothing, and may be hanging on a disk.
        if self.is_terminated && self.process.serving_since.is_none() {
            self.is_stopping = true;
            self.process.kill();
        }
        self.is_terminated |= stop == Stop::Terminate || self.process.serving_since.is_none();
        self.process.tell(&Order::Stop(stop));
    }

    /// Replaces the serving process with one that runs the command's program, or else with one that
    /// runs the old program again. Returns the last step, which may be that process's end.
    fn upgrade(&mut self, command: &SupervisorChannel) -> Result<Step> {
        let answer = |outcome: Result<u32>| {
            let _ = command
                .send(&UpgradeStep::Done(outcome.map_err(|error| format!("{error:#}"))), None);
        };
        let (program, successor) = match self.prepare_successor(command) {
            Ok(prepared) => prepared,
            Err(error) => {
                answer(Err(error.context(NOT_UPGRADED)));
                return Ok(Step::UpgradeAsked);
            }
        };
        self.process.tell(&Order::HandOver);
        let deadline = Some(Instant::now() + ANSWER_WITHIN);
        let status = loop {
            if let Step::Ended(status) = self.next_step(deadline)? {
                break status;
            }
        };
        if self.is_stopping {
            answer(Err(anyhow!("the node has ended meanwhile")));
            return Ok(Step::Ended(status));
        } else if !status.success() {
            self.held.retain(|name, _| !matches!(name, Held::Memory(_)));
        }
        self.process = successor;
        self.start_process((!status.success()).then(|| status.to_string()));
        let deadline = Some(Instant::now() + UPGRADE_STARTS_WITHIN);
        let Step::Ended(status) = self.until_started(deadline)? else {
            self.program = program;
            answer(match self.lost_mounts.is_empty() {
                true => Ok(self.process.id()),
                false => Err(anyhow!(
                    "the node is upgraded, but has lost {}",
                    self.lost_mounts.join("; ")
                )),
            });
            return Ok(Step::Started { is_serving: true });
        };
        if self.is_stopping {
            return Ok(Step::Ended(status));
        }
        let cause = self.failure.take().unwrap_or(format!("it ended as it started ({status})"));
        self.restart(format!("an upgrade has failed: {cause}"))?;
        let step = self.until_started(None);
        answer(Err(anyhow!(cause).context(NOT_UPGRADED)));
        step
    }

    fn prepare_successor(&self, command: &SupervisorChannel) -> Result<(File, ServingProcess)> {
        command.socket.set_nonblocking(false)?;
        command.socket.set_read_timeout(Some(ANSWER_WITHIN))?;
        command.send(&UpgradeStep::Ready, None)?;
        let (UpgradeStep::Program, Some(program)) = command.receive()? else {
            bail!("the program did not arrive");
        };
        if self.is_stopping {
            bail!("the node is ending");
        }
        let program = File::from(program);
        let successor = ServingProcess::spawn(&program, &self.plan)?.prepared()?;
        Ok((program, successor))
    }
}
