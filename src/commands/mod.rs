//! The subcommands, and the connection to the node that they share.
//!
//! `serve` supervises a node from this process. Most others send a request over the node's socket and print
//! the answer. When none is running, `mount` and `kv` start one (`launch`), and `ls`, `unpin` and
//! `evict` run a minimal one inside the command (`embedded`). Several commands may race to start or
//! end a node in one directory, so each retries until the winner answers (`backoff`).
//!
//! Start with [`run`].

mod backoff;
mod bench;
mod csi;
mod devices;
mod digest;
mod doctor;
mod embedded;
mod kv;
mod launch;
mod list;
mod loads;
mod manage;
mod manual;
mod mount;
mod paths;
mod pool;
mod progress;
mod stats;
mod temp_node;
mod tenants;
mod top;
mod unmount;
mod upgrade;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tierio_local::location::{system_config, tenant_socket};
use tierio_local::socket::{Client, Waiting, is_absent};
use tierio_local::wire::{Action, Request, Response};
use tierio_reports::text;

use crate::cli::{Cli, Command, PoolCommand};
use crate::node::{self, NodeLifetime};
use crate::settings::{NodeSettings, Sources};
use crate::supervisor::Supervised;
use crate::supervisor::channel::Plan;
use backoff::Backoff;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const OTHER_VERSION: &str = "the running node is another version of tierio; restart it";

pub fn run(mut cli: Cli) -> Result<ExitCode> {
    let socket = tenant_socket(None, cli.cache_dir.is_some() || cli.config.is_some());
    cli.config = cli.config.or_else(|| system_config(cli.cache_dir.as_deref()));
    let done = |outcome: Result<()>| outcome.map(|()| ExitCode::SUCCESS);
    match cli.command {
        Command::Kv(command) if socket.is_some() => kv::run(None, None, command),
        Command::Stats(format) if let Some(socket) = socket => {
            done(tenants::own_stats(&socket?, format.json))
        }
        Command::BackgroundNode => done(launch::run_background_node()),
        Command::ServingProcess => node::run_serving_process(),
        Command::Completions { shell } => done(manual::completions(shell)),
        Command::Manual => done(manual::manual()),
        Command::Doctor { origins, format } => {
            doctor::run(Sources::load(cli.config), cli.cache_dir, &origins, format.json)
        }
        _ => run_with_settings(cli),
    }
}

fn run_with_settings(cli: Cli) -> Result<ExitCode> {
    let sources = Sources::load(cli.config.clone())?;
    let cache_dir = sources.cache_dir(cli.cache_dir)?;
    match cli.command {
        Command::Mount(args) => mount::mount(&sources, cache_dir, &args),
        Command::Unmount { mountpoint } => unmount::run(&cache_dir, &mountpoint),
        Command::Serve(args) => serve(sources.node(cache_dir, &args)?),
        Command::Upgrade => upgrade::run(&cache_dir),
        Command::Stats(format) => stats::run(&cache_dir, format.json),
        Command::Loads(format) => loads::run(&cache_dir, format.json),
        Command::Top { interval } => top::run(&cache_dir, interval.as_deref()),
        Command::Bench(args) => bench::run(&sources, cache_dir, &args),
        Command::Ls(format) => list::run(&cache_dir, format.json),
        Command::Warm(args) => manage::run(&sources, cache_dir, Action::Warm, args),
        Command::Pin(args) => manage::run(&sources, cache_dir, Action::Pin, args),
        Command::Unpin(args) => manage::run(&sources, cache_dir, Action::Unpin, args),
        Command::Evict(args) => manage::run(&sources, cache_dir, Action::Evict, args),
        Command::Digest { files } => digest::run(cache_dir, &files),
        Command::Kv(command) => return kv::run(Some(cache_dir), cli.config, command),
        Command::Device(command) => devices::run(&cache_dir, command),
        Command::Tenant(command) => tenants::run(&cache_dir, command),
        Command::Csi(args) => csi::run(&sources, cache_dir, &args),
        Command::Pool(PoolCommand::Drain) => pool::drain(&cache_dir),
        Command::StartNode(args) => {
            let settings = sources.node(cache_dir, &args)?;
            launch::background_node(&settings, NodeLifetime::OnDemand)
        }
        Command::CacheDir => text::print_bytes(cache_dir.as_os_str().as_bytes()),
        Command::BackgroundNode
        | Command::ServingProcess
        | Command::Completions { .. }
        | Command::Manual
        | Command::Doctor { .. } => {
            unreachable!("it needs no valid settings, and has been run")
        }
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Runs a node in the foreground, after retiring any idle one that a client started. It retries,
/// since another command may lock the directory at any moment, some time before its node answers.
fn serve(settings: NodeSettings) -> Result<()> {
    let mut backoff = Backoff::default();
    loop {
        let mut is_staying = false;
        if let Ok(Some(mut client)) = try_connect(settings.cache_dir())
            && let Ok(answer) = client.send(&Request::Retire).and_then(|()| client.receive())
        {
            match answer {
                Response::Ending => await_end(&mut client),
                _ => is_staying = true,
            }
            backoff = Backoff::default();
        }
        let (lifetime, log_to_file, own_mount) = (NodeLifetime::UntilStopped, false, None);
        let plan = Plan { settings: settings.clone(), lifetime, log_to_file, own_mount };
        if let Some(node) = Supervised::start(plan)? {
            return node.wait();
        }
        ensure!(
            !is_staying && backoff.pause(),
            "a node is running in {} already; give another --cache-dir",
            settings.cache_dir().display()
        );
    }
}

fn try_connect(cache_dir: &Path) -> Result<Option<Client>> {
    connect_waiting(cache_dir, Waiting::default())
}

/// Connects with a timeout, for commands that must be able to say that the node hangs.
fn connect_briefly(cache_dir: &Path) -> Result<Option<Client>> {
    connect_waiting(cache_dir, Waiting { timeout: Some(ANSWER_WITHIN), should_stop: None })
}

fn connect_waiting(cache_dir: &Path, waiting: Waiting) -> Result<Option<Client>> {
    let directory = cache_dir.display();
    Client::connect(cache_dir, waiting).map_err(|error| match error.raw_os_error() {
        _ if error.kind() == std::io::ErrorKind::WouldBlock => SilentNode.into(),
        Some(_) => anyhow!("cannot use {directory}: {error}; check --cache-dir"),
        None => anyhow!("cannot use the node in {directory}: {error}"),
    })
}

#[derive(Debug, thiserror::Error)]
#[error("the node has not answered for {ANSWER_WITHIN:?}; it hangs, or is still reading its cache")]
struct SilentNode;

#[derive(Debug, thiserror::Error)]
#[error(
    "the node ended before it answered; after a crash or an upgrade, run the command again, or see {} in its cache directory",
    node::log::FILE_NAME
)]
struct NodeEnded;

fn no_node(cache_dir: &Path) -> anyhow::Error {
    if tenant_socket(None, false).is_some() {
        let place = cache_dir.display();
        return anyhow!(
            "no node is running in {place}, and TIERIO_SOCKET is only for `kv` and `stats`"
        );
    }
    anyhow!(
        "no node is running in {}; start one with `tierio mount` or `tierio serve`, or check --cache-dir",
        cache_dir.display()
    )
}

fn connect(cache_dir: &Path) -> Result<Client> {
    try_connect(cache_dir)?.ok_or_else(|| no_node(cache_dir))
}

fn running_settings(cache_dir: &Path) -> Result<Option<NodeSettings>> {
    let Some(mut client) = connect_briefly(cache_dir)? else { return Ok(None) };
    send(&mut client, &Request::Settings)?;
    match receive(&mut client)? {
        Response::Settings(text) => serde_json::from_str(&text).context(OTHER_VERSION),
        other => Err(unexpected(&other)),
    }
}

fn await_end(client: &mut Client) {
    while client.receive::<Response>().is_ok() {}
}

/// Receives the node's next answer, and turns a failure into an error.
fn receive(client: &mut Client) -> Result<Response> {
    match client.receive() {
        Ok(Response::Failed(cause)) => bail!(cause),
        Ok(Response::Ending) => Err(NodeEnded.into()),
        other => other.map_err(explain),
    }
}

fn send(client: &mut Client, request: &Request) -> Result<()> {
    client.send(request).map_err(explain)
}

fn explain(error: std::io::Error) -> anyhow::Error {
    match error.kind() {
        _ if is_absent(&error) => NodeEnded.into(),
        std::io::ErrorKind::WouldBlock => SilentNode.into(),
        _ => error.into(),
    }
}

fn unexpected(response: &Response) -> anyhow::Error {
    anyhow!("the node gave an answer that does not fit the request: {response:?}")
}
