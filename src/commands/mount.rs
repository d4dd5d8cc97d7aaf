//! `mount`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tierio_fs::mountpoint::{self, IfBusy};
use tierio_local::socket::{Client, is_absent};
use tierio_local::wire::{MountRequest, Request, Response, WriteMode};
use tierio_origin::Address;
use tierio_reports::text;

use super::backoff::Backoff;
use super::{await_end, launch, paths, try_connect, unexpected, unmount};
use crate::cli::MountArgs;
use crate::node::{self, NodeLifetime, StopSignals};
use crate::settings::{NodeSettings, Sources};
use crate::supervisor::channel::Plan;
use crate::supervisor::{Supervised, systemd};

pub fn mount(sources: &Sources, cache_dir: PathBuf, args: &MountArgs) -> Result<()> {
    let settings = sources.node(cache_dir, &args.node)?;
    let mut request = sources.mount(args, &settings)?;
    let foreground = sources.switch("foreground", args.foreground)?;
    let is_kv = Address::namespace_in(&args.origin).is_some();
    ensure!(
        is_kv || !args.no_evict,
        "--no-evict is for kv://; `tierio pin` keeps an origin's files"
    );
    let asks_read_only = args.write.is_some() && request.write.is_none();
    ensure!(!(is_kv && asks_read_only), "kv:// always takes writes; leave --write off out");
    let directory = match (!is_kv).then(|| Address::parse(&args.origin)).transpose()? {
        Some(Address::Directory(path)) => {
            Some(std::path::absolute(path).context("cannot use the origin")?)
        }
        _ => None,
    };
    let mountpoint = paths::resolve(&args.mountpoint)?;
    paths::check_layout(directory.as_deref(), &mountpoint, settings.cache_dir())?;
    let made = paths::prepare_mountpoint(&mountpoint)?;
    request.mountpoint = mountpoint.clone().into();
    request.origin = directory.map_or(request.origin, Into::into);

    let (mut own_node, writes_back) = (None, request.write == Some(WriteMode::Back) && !is_kv);
    let mounted = request_mount(&settings, request, foreground, &mut own_node);
    if mounted.is_ok() {
        made.keep();
        if foreground {
            systemd::say_ready();
        }
    }
    match (mounted, own_node) {
        // The node under this process runs for as long as any mount needs it, even if that is not
        // ours.
        (mounted, Some(node)) => {
            node.wait().and(mounted)?;
            if writes_back { unmount::require_nothing_owed(settings.cache_dir()) } else { Ok(()) }
        }
        (Ok(client), None) if foreground => {
            stay_until_unmounted(client, settings.cache_dir().into(), mountpoint)
        }
        (mounted, None) => mounted.map(drop),
    }
}

/// Asks the node to mount, starting one if needed. It retries, since other commands may be starting
/// or ending a node in the same directory.
fn request_mount(
    settings: &NodeSettings,
    request: MountRequest,
    foreground: bool,
    own_node: &mut Option<Supervised>,
) -> Result<Client> {
    let mountpoint = PathBuf::from(&request.mountpoint);
    let request = Request::Mount(request);
    let (mut backoff, mut is_first_try) = (Backoff::default(), true);
    loop {
        if let Some(mut client) = try_connect(settings.cache_dir())? {
            match client.send(&request).and_then(|()| client.receive()) {
                Ok(Response::Mounted { warning }) => {
                    warning
                        .iter()
                        .for_each(|warning| text::complain(&format!("warning: {warning}")));
                    return Ok(client);
                }
                Ok(Response::MountFailed { cause, node_is_ending }) => {
                    if node_is_ending && own_node.is_none() {
                        await_end(&mut client);
                    }
                    bail!(cause)
                }
                Ok(Response::Failed(cause)) => bail!(cause),
                Ok(Response::Ending) if own_node.is_none() => await_end(&mut client),
                Ok(other) => return Err(unexpected(&other)),
                Err(error) if is_absent(&error) => {}
                Err(error) => return Err(error.into()),
            }
        }
        ensure!(
            own_node.is_none() && (is_first_try || backoff.pause()),
            "no node answers in {0}; see {0}/{1}",
            settings.cache_dir().display(),
            node::log::FILE_NAME
        );
        if foreground {
            let (lifetime, own_mount) = (NodeLifetime::WhileUsed, Some(mountpoint.clone().into()));
            let plan = Plan { settings: settings.clone(), lifetime, log_to_file: false, own_mount };
            *own_node = Supervised::start(plan)?;
        } else {
            launch::background_node(settings, NodeLifetime::WhileUsed)?;
        }
        is_first_try = false;
    }
}

/// Asks each serving process in turn to say when the mount has ended. Gives `None` if the node has
/// died with the mount still in the tree.
fn await_unmount(mut client: Client, cache_dir: &Path, mountpoint: &Path) -> Option<Response> {
    let (request, mut is_first) = (Request::AwaitUnmount { mountpoint: mountpoint.into() }, true);
    loop {
        if let Ok(answer) = client.send(&request).and_then(|()| client.receive()) {
            let is_dead = || mountpoint::find(mountpoint).is_some_and(|mounted| mounted.is_dead());
            return (is_first || !is_dead()).then_some(answer);
        }
        (client, is_first) = (try_connect(cache_dir).ok()??, false);
    }
}

/// Waits for a foreground mount to end, on a node that some other command started.
fn stay_until_unmounted(client: Client, cache_dir: PathBuf, mountpoint: PathBuf) -> Result<()> {
    let (directory, path) = (cache_dir.clone(), mountpoint.clone());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let mut signals = StopSignals::listen()?;
        let mut ending = tokio::task::spawn_blocking(move || await_unmount(client, &directory, &path));
        tokio::select! {
            ended = &mut ending => {
                match ended?.context("the node has died; mount again, or `tierio unmount` it")? {
                    Response::Unmounted { warnings, unpaid, .. } => unmount::report(&warnings, unpaid),
                    other => Err(unexpected(&other)),
                }
            }
            _ = signals.received() => {
                mountpoint::unmount(&mountpoint, IfBusy::Detach)?;
                let uploads = move || unmount::await_uploads(&cache_dir, &mountpoint);
                let waiting = async {
                    let was_still_there = tokio::task::spawn_blocking(uploads).await??;
                    // If the node was done before it could be asked, only its first answer tells.
                    match was_still_there {
                        true => Ok(()),
                        false => match ending.await? {
                            Some(Response::Unmounted { warnings, unpaid, .. }) => {
                                unmount::report(&warnings, unpaid)
                            }
                            _ => Ok(()),
                        },
                    }
                };
                tokio::select! {
                    outcome = waiting => outcome,
                    _ = signals.received() => Ok(()),
                }
            }
        }
    });
    runtime.shutdown_background();
    outcome
}
