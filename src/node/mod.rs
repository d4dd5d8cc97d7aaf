//! A node: one cache, the mounts on it, and the socket that commands and clients reach it by.

mod cache;
mod devices;
mod direct;
pub mod directory;
mod last_run;
mod lifetime;
mod loans;
pub mod log;
mod metrics;
mod mounting;
mod mounts;
mod requests;
mod sessions;
mod signals;
mod stopping;
mod trimming;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tierio_local::socket::Listener;
use tokio::runtime::Runtime;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::settings::{NodeSettings, limits};
use crate::supervisor;
use cache::Cache;
pub use cache::CacheSettings;
use direct::DirectStorage;
use last_run::LastRun;
pub use lifetime::NodeLifetime;
use lifetime::Users;
use log::NodeLog;
pub use mounts::unmount_unless_busy;
use signals::Stop;
pub use signals::StopSignals;

const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

struct Node {
    cache: Cache,
    direct: DirectStorage,
    /// The settings have every default filled in.
    settings: NodeSettings,
    run: LastRun,
    lifetime: NodeLifetime,
    started: Instant,
    instance: u64,
    metrics: Option<Arc<metrics::MetricsServer>>,
    users: Mutex<Users>,
    user_left: Notify,
    ending: CancellationToken,
    answers_owed: TaskTracker,
}

/// A node that clients can connect to, and that answers them once it runs.
pub struct Started {
    node: Arc<Node>,
    listener: Listener,
    stop_signals: StopSignals,
    runtime: Runtime,
    log: NodeLog,
    lock: directory::Lock,
}

/// Gives `None` if another node holds the cache directory.
pub fn start(
    given: NodeSettings,
    lifetime: NodeLifetime,
    log_to_file: bool,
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
    let Some(lock) = directory::claim(settings.cache_dir())? else { return Ok(None) };
    let log = NodeLog::start(log_to_file.then_some(settings.cache_dir()), settings.log_level())?;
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
    let listener = Listener::bind(settings.cache_dir()).with_context(|| {
        format!(
            "cannot make a socket in {}; choose another --cache-dir",
            settings.cache_dir().display()
        )
    })?;
    let cache = Cache::open(cache_settings, Vec::new())
        .with_context(|| format!("cannot use the cache in {}", settings.cache_dir().display()))?;
    cache.join_pool().map_err(|error| explain(error.into()))?;
    // That of a mount is saved once it has worked, so that a mistake in its flags does not last.
    if matches!(lifetime, NodeLifetime::UntilStopped | NodeLifetime::OnDemand) {
        run.save();
    }
    let stop_signals = StopSignals::listen()?;
    drop(entered);

    settings.disk_bytes.get_or_insert(cache.files.disk_stats().capacity_bytes);
    let (users, user_left, ending, answers_owed) = Default::default();
    let node = Arc::new(Node {
        cache,
        direct: DirectStorage::default(),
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
    // A node that is started for a mount says nothing before that has worked.
    if lifetime == NodeLifetime::UntilStopped {
        tracing::info!(options = ?node.settings.given(), "serving");
    }
    Ok(Some(Started { node, listener, stop_signals, runtime, log, lock }))
}

impl Started {
    /// Returns when the node has ended. `own_mount` is the mount of the command that it runs in.
    pub fn run(self, own_mount: Option<&Path>) {
        let Self { node, listener, mut stop_signals, runtime, log, lock } = self;
        runtime.block_on(async {
            if let Some(server) = node.metrics.clone() {
                tokio::spawn(server.run(node.clone()));
            }
            tokio::spawn(node.clone().end_when_unused());
            if node.lifetime == NodeLifetime::UntilStopped {
                supervisor::say_ready();
            }
            tokio::select! {
                () = accept(&node, &listener) => {}
                () = until_stopped(&node, &mut stop_signals, own_mount) => {}
                () = node.ending.cancelled() => {}
            }
            if node.lifetime == NodeLifetime::WhileUsed && node.ending.is_cancelled() {
                node.run.give_up_home();
            }
            node.ending.cancel();
            if node.lifetime != NodeLifetime::OneCommand {
                supervisor::say_stopping();
            }
            tokio::select! {
                () = node.stop(accept(&node, &listener)) => {}
                _ = stop_signals.received() => tracing::info!("stopped without waiting for uploads or the disk"),
            }
        });
        drop(log);
        drop(listener);
        drop(lock);
        // Clients take the end of their connection for the end of the node, so connections go with
        // the process. Waiting for threads could also mean waiting for a hung origin.
        std::mem::forget(runtime);
    }
}

async fn until_stopped(node: &Node, signals: &mut StopSignals, own_mount: Option<&Path>) {
    while signals.received().await == Stop::FromTerminal
        && let Some(path) = own_mount
        && node.detach_if_others_remain(path).await
    {
        tracing::warn!("other mounts still use this node; press Ctrl-C again to end them too");
    }
}

async fn accept(node: &Arc<Node>, listener: &Listener) {
    loop {
        match listener.accept().await {
            Ok(connection) => drop(tokio::spawn(requests::serve(node.clone(), connection))),
            Err(_) => tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
        }
    }
}
