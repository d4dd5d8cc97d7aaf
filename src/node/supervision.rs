//! The serving process's side of its [supervisor](crate::supervisor).

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use parking_lot::Mutex;
use rustix::process::Signal;
use tierio_fs::StandIn;
use tierio_io::arena::Heap;
use tierio_store::mirror::PageKeeper;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::signals::Stop;
use crate::supervisor::channel::{self, Held, Order, Plan, Report, SupervisorChannel};

/// Those who wait to hear whether pages are locked, by the lock's id.
type AwaitedLocks = Mutex<HashMap<u64, oneshot::Sender<Result<bool, String>>>>;

/// The default has no supervisor, as for a node inside a command.
#[derive(Default)]
pub struct Supervision {
    channel: Option<Arc<SupervisorChannel>>,
    inherited: Mutex<BTreeMap<Held, OwnedFd>>,
    /// The heaps that the supervisor holds, by their ids.
    heaps: Mutex<BTreeSet<u64>>,
    awaited_locks: Arc<AwaitedLocks>,
    /// How the last process ended, unless this is the first or it handed over.
    pub crash: Option<String>,
    pub crashes: u64,
    stops: Mutex<Option<UnboundedReceiver<Stop>>>,
    pub handover: CancellationToken,
    /// It looks after the inherited mounts until they are about to be served.
    pub stand_in: Mutex<Option<StandIn>>,
}

/// Runs the process that a supervisor has started, with its channel as the standard input.
pub fn run_serving_process() -> Result<ExitCode> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // The kernel has named the process after the descriptor by which it was run.
    rustix::thread::set_name(c"tierio")?;
    let channel = Arc::new(SupervisorChannel::new(std::io::stdin().as_fd().try_clone_to_owned()?));
    // The channel must end with this process, so none of its children may have it.
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let plan = read_plan(&channel);
    let outcome = plan.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    channel.send(&Report::Prepared(outcome), None).context("only a node's supervisor runs this")?;
    let Ok(Plan { settings, lifetime, log_to_file, own_mount }) = plan else {
        return Ok(ExitCode::FAILURE);
    };
    let supervision = Arc::new(Supervision::receive(channel)?);
    match super::start(settings, lifetime, log_to_file, supervision.clone()) {
        Ok(started) => {
            supervision.report(&Report::Started { is_serving: started.is_some() }, None);
            started
                .into_iter()
                .for_each(|it| it.run(own_mount.clone().map(PathBuf::from).as_deref()));
            Ok(ExitCode::SUCCESS)
        }
        Err(error) => {
            supervision.report(&Report::Failed(format!("{error:#}")), None);
            Ok(ExitCode::FAILURE)
        }
    }
}

fn read_plan(channel: &SupervisorChannel) -> Result<Plan> {
    let (Order::Prepare { version, plan }, _) = channel.receive()? else { bail!("it has no plan") };
    ensure!(
        version == channel::version(),
        "the node hands over in version {version} and this program in {}; restart the node instead",
        channel::version()
    );
    serde_json::from_value(plan).context("this program cannot read the node's settings")
}

impl Supervision {
    /// Receives what is inherited, and goes on listening for orders.
    fn receive(channel: Arc<SupervisorChannel>) -> Result<Self> {
        let mut inherited = BTreeMap::<_, OwnedFd>::new();
        let (crash, crashes) = loop {
            match channel.receive()? {
                (Order::Inherit(name), Some(descriptor)) => {
                    drop(inherited.insert(name, descriptor))
                }
                (Order::Start { crash, crashes }, _) => break (crash, crashes),
                _ => bail!("a descriptor did not arrive; are too many files open?"),
            }
        };
        let devices = inherited.iter().filter(|(name, _)| matches!(name, Held::Mount(_)));
        let devices = devices.map(|(_, device)| device.try_clone()).collect::<Result<_, _>>()?;
        let stand_in = Some(StandIn::start(devices)?).into();
        let ((stop, stops), handover) = (unbounded_channel(), CancellationToken::new());
        let awaited_locks = Arc::<AwaitedLocks>::default();
        let (orders, asked, awaited) = (channel.clone(), handover.clone(), awaited_locks.clone());
        std::thread::Builder::new().name("orders".into()).spawn(move || {
            while let Ok((order, _)) = orders.receive() {
                match order {
                    Order::Stop(kind) => drop(stop.send(kind)),
                    Order::HandOver => asked.cancel(),
                    Order::PagesLocked { id, outcome } => {
                        let _ = awaited.lock().remove(&id).map(|waiter| waiter.send(outcome));
                    }
                    Order::Prepare { .. } | Order::Inherit(_) | Order::Start { .. } => {}
                }
            }
            // The supervisor has gone, or has given this process up.
            let _ = rustix::process::kill_process(rustix::process::getpid(), Signal::KILL);
        })?;
        let (channel, inherited, stops) = (Some(channel), inherited.into(), Some(stops).into());
        Ok(Self {
            channel,
            inherited,
            heaps: Mutex::default(),
            awaited_locks,
            crash,
            crashes,
            stops,
            handover,
            stand_in,
        })
    }

    pub fn supervisor_pid(&self) -> Option<u32> {
        self.channel.is_some().then(std::os::unix::process::parent_id)
    }

    /// A failure means that the supervisor has gone, which ends this process too.
    pub fn report(&self, report: &Report, descriptor: Option<BorrowedFd<'_>>) {
        let _ = self.channel.as_ref().map(|channel| channel.send(report, descriptor));
    }

    /// Has the supervisor hold the descriptor, in place of any with that name.
    pub fn hold(&self, name: Held, descriptor: impl AsFd) {
        self.report(&Report::Hold(name), Some(descriptor.as_fd()));
    }

    pub fn release(&self, name: Held) {
        self.report(&Report::Release(name), None);
    }

    pub fn take_heaps(&self) -> HashMap<u64, File> {
        let heaps = self.take_all(|name| if let Held::Heap(id) = name { Some(id) } else { None });
        self.heaps.lock().extend(heaps.iter().map(|(id, _)| id));
        heaps.into_iter().map(|(id, heap)| (id, heap.into())).collect()
    }

    /// Call this before any value is put in the heap.
    pub fn hold_heap(&self, heap: &Heap) {
        if self.heaps.lock().insert(heap.arena().id()) {
            self.hold(Held::Heap(heap.arena().id()), heap.arena().memfd());
        }
    }

    pub fn release_heaps_except(&self, kept: &[Arc<Heap>]) {
        let is_kept = |id: &u64| kept.iter().any(|heap| heap.arena().id() == *id);
        let unused = Vec::from_iter(self.heaps.lock().extract_if(.., |id| !is_kept(id)));
        unused.into_iter().for_each(|id| self.release(Held::Heap(id)));
    }

    pub fn take_locked_files(&self) -> HashMap<u64, File> {
        let files = self.take_all(|name| if let Held::Pages(id) = name { Some(id) } else { None });
        files.into_iter().map(|(id, file)| (id, file.into())).collect()
    }

    pub fn take(&self, name: Held) -> Option<OwnedFd> {
        self.inherited.lock().remove(&name)
    }

    /// Takes the inherited descriptors for which `key` gives one, in the order of their names.
    pub fn take_all<K>(&self, key: impl Fn(Held) -> Option<K>) -> Vec<(K, OwnedFd)> {
        let mut inherited = self.inherited.lock();
        let taken = inherited.extract_if(.., |name, _| key(*name).is_some());
        taken.filter_map(|(name, descriptor)| Some((key(name)?, descriptor))).collect()
    }

    /// The signals that the supervisor gets.
    pub fn take_stops(&self) -> UnboundedReceiver<Stop> {
        self.stops.lock().take().unwrap_or_else(|| unbounded_channel().1)
    }
}

#[async_trait]
impl PageKeeper for Supervision {
    async fn lock(&self, id: u64, file: &File) -> io::Result<bool> {
        let channel = self.channel.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        let (waiter, answer) = oneshot::channel();
        self.awaited_locks.lock().insert(id, waiter);
        channel.send(&Report::Hold(Held::Pages(id)), Some(file.as_fd()))?;
        answer.await.map_err(io::Error::other)?.map_err(io::Error::other)
    }

    fn unlock(&self, id: u64) {
        self.awaited_locks.lock().remove(&id);
        self.release(Held::Pages(id));
    }
}
