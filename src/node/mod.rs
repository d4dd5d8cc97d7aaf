//! A node: one cache, the mounts on it, and the socket that commands and clients reach it by.

mod cache;
mod devices;
mod direct;
pub mod directory;
mod last_run;
mod lifetime;
mod loans;
pub mod log;
mod managing;
mod metrics;
mod mounting;
mod mounts;
mod requests;
mod sessions;
mod signals;
mod stopping;
mod succession;
mod supervision;
mod tenants;
mod trimming;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tierio_io::stash::Stash;
use tierio_local::socket::Listener;
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::settings::{NodeSettings, limits};
use crate::supervisor::channel::{Held, Report};
use cache::Cache;
pub use cache::CacheSettings;
use direct::DirectStorage;
use last_run::LastRun;
pub use lifetime::NodeLifetime;
use lifetime::Users;
use log::NodeLog;
pub use mounts::unmount_unless_busy;
use signals::NodeSignals;
pub use signals::{Stop, StopSignals};
use succession::Inheritance;
pub use supervision::{Supervision, run_serving_process};
use tenants::Tenants;

const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

struct ServingNode {
    cache: Cache,
    direct: DirectStorage,
    tenants: Tenants,
    stash: Stash,
    supervision: Arc<Supervision>,
    /// The settings have every default filled in.
    settings: NodeSettings,
    run: LastRun,
    lifetime: NodeLifetime,
    started: Instant,
    instance: u64,
    lineage: u64,
    metrics: Option<Arc<metrics::MetricsServer>>,
    users: Mutex<Users>,
    user_left: Notify,
    ending: CancellationToken,
    answers_owed: TaskTracker,
}

/// A node that clients can connect to, and that answers them once it runs.
pub struct Started {
    node: Arc<ServingNode>,
    listener: Listener,
    stop_signals: NodeSignals,
    runtime: Runtime,
    log: NodeLog,
    lock: directory::Lock,
}

/// Gives `None` if another node holds the cache directory.
pub fn start(
    given: NodeSettings,
    lifetime: NodeLifetime,
    log_to_file: bool,
    supervision: Arc<Supervision>,
) -> Result<Option<Started>> {
    // Before any thread, since the limit on heaps is fixed when the second is wanted.
    tierio_io::allocator::limit_idle_memory();
    limits::claim_descriptors()?;
    let blocking_threads = limits::max_blocking_threads()?;
    let run = LastRun::next(given.clone(), lifetime)?;
    let mut settings = run.settings.clone();
    let is_filled_in = settings.given() != given.given();
    let explain = |error: anyhow::Error| match is_filled_in {
        true => error.context("cannot run the node as it last ran; `tierio serve` starts afresh"),
        false => error,
    };
    let resolved = settings.resolve(lifetime != NodeLifetime::OneCommand);
    let (cache_settings, metrics) = resolved.map_err(explain)?;
    let inherited_lock = supervision.take(Held::Lock).map(|file| directory::Lock(file.into()));
    let is_successor = inherited_lock.is_some();
    let lock =
        inherited_lock.map_or_else(|| directory::claim(settings.cache_dir()), |it| Ok(Some(it)));
    let Some(lock) = lock? else { return Ok(None) };
    supervision.hold(Held::Lock, &lock.0);
    let log = NodeLog::start(log_to_file.then_some(settings.cache_dir()), settings.log_level())?;
    if let Some(crash) = &supervision.crash {
        tracing::error!("the serving process has ended ({crash}), and this one takes over");
    }
    // Everything that the node makes is its user's alone.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));

    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(blocking_threads)
        .thread_name("node")
        .on_thread_park(trimming::trim_when_due())
        .enable_all()
        .build()?;
    let entered = runtime.enter();
    let metrics = metrics.map(metrics::MetricsServer::bind).transpose()?.map(Arc::new);
    // Before the cache, so that other commands wait for a long recovery instead of giving up.
    let listener = match supervision.take(Held::Socket) {
        Some(socket) => Listener::inherit(settings.cache_dir(), socket),
        None => Listener::bind(settings.cache_dir()),
    };
    let listener = listener.with_context(|| {
        format!(
            "cannot make a socket in {}; choose another --cache-dir",
            settings.cache_dir().display()
        )
    })?;
    supervision.hold(Held::Socket, &listener);
    let (inheritance, memory) =
        Inheritance::take(&supervision).context("cannot keep open files")?;
    let stash = inheritance.stash.clone();
    let cache = Cache::open(cache_settings, memory, supervision.take_heaps(), stash.clone())
        .with_context(|| format!("cannot use the cache in {}", settings.cache_dir().display()))?;
    supervision.hold(Held::Arena(cache.writes.arena_id()), cache.kv.local.memfd());
    // Before the pool can bring their values.
    let tenants = match lifetime {
        NodeLifetime::OneCommand => Tenants::default(),
        _ => Tenants::recover(&cache.kv.local)?,
    };
    let heaps = cache.kv.local.heaps();
    heaps.iter().for_each(|heap| supervision.hold_heap(heap));
    cache.join_pool().map_err(|error| explain(error.into()))?;
    supervision.release_heaps_except(&heaps);
    // That of a mount is saved once it has worked, so that a mistake in its flags does not last.
    let has_worked = !stash.peek::<mounts::StashedMount>().is_empty();
    if has_worked || matches!(lifetime, NodeLifetime::UntilStopped | NodeLifetime::OnDemand) {
        run.save();
    }
    let stop_signals = NodeSignals::listen(supervision.take_stops())?;
    drop(entered);

    settings.disk_bytes.get_or_insert(cache.files.disk_stats().capacity_bytes);
    let (users, user_left, ending, answers_owed) = Default::default();
    let node = Arc::new(ServingNode {
        lineage: succession::lineage(&stash),
        cache,
        direct: DirectStorage::default(),
        tenants,
        stash,
        supervision,
        settings,
        run,
        lifetime,
        started: Instant::now(),
        instance: fastrand::u64(..),
        metrics,
        users,
        user_left,
        ending,
        answers_owed,
    });
    runtime.block_on(node.resume(inheritance));
    runtime.block_on(tenants::listen_again(&node));
    // A node that is started for a mount says nothing before that has worked.
    if lifetime == NodeLifetime::UntilStopped || is_successor {
        let version = env!("CARGO_PKG_VERSION");
        tracing::info!(version, options = ?node.settings.given(), "serving");
    }
    Ok(Some(Started { node, listener, stop_signals, runtime, log, lock }))
}

impl Started {
    /// Returns when the node has ended. `own_mount` is the mount of the supervisor's command.
    pub fn run(self, own_mount: Option<&Path>) {
        let Self { node, listener, mut stop_signals, runtime, log, lock } = self;
        let has_successor = runtime.block_on(async {
            if let Some(server) = node.metrics.clone() {
                tokio::spawn(server.run(node.clone()));
            }
            tokio::spawn(node.clone().end_when_unused());
            tokio::select! {
                () = accept(&node, &listener) => {}
                () = until_stopped(&node, &mut stop_signals, own_mount) => {}
                () = node.ending.cancelled() => {}
                () = node.supervision.handover.cancelled() => {
                    node.hand_over().await;
                    return true;
                }
            }
            if node.lifetime == NodeLifetime::WhileUsed && node.ending.is_cancelled() {
                node.run.give_up_home();
            }
            node.ending.cancel();
            node.supervision.report(&Report::Stopping, None);
            tokio::select! {
                () = node.stop(accept(&node, &listener)) => {}
                _ = stop_signals.received() => tracing::info!("stopped without waiting for uploads or the disk"),
            }
            false
        });
        drop(log);
        if !has_successor {
            listener.remove();
            // The supervisor has the lock too, and ends a moment after clients see this process end.
            let _ = lock.0.unlock();
        }
        // Clients take the end of their connection for the end of the node, so connections go with
        // the process. Waiting for threads could also mean waiting for a hung origin.
        // Dropping the node would remove from the stash what a successor needs.
        std::mem::forget((runtime, node));
    }
}

async fn until_stopped(node: &ServingNode, signals: &mut NodeSignals, own_mount: Option<&Path>) {
    while signals.received().await == Stop::FromTerminal
        && let Some(path) = own_mount
        && node.detach_if_others_remain(path).await
    {
        tracing::warn!("other mounts still use this node; press Ctrl-C again to end them too");
    }
}

async fn accept(node: &Arc<ServingNode>, listener: &Listener) {
    loop {
        match listener.accept().await {
            Ok(connection) => drop(tokio::spawn(requests::serve(node.clone(), connection))),
            Err(_) => tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
        }
    }
}
