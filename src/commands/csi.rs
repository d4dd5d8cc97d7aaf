//! `csi`, which runs the Kubernetes driver for the node in the cache directory.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tierio_csi::{AllowedServers, CsiService, LocalNode, Publisher, TenantBudget, VolumePolicy};
use tierio_local::report::Stats;
use tierio_local::wire::tenant::TenantRequest;
use tierio_local::wire::{MountRequest, Request, Response};
use tierio_origin::Environment;

use super::{await_end, connect, paths, receive, send, stats, tenants, try_connect};
use super::{unexpected, upgrade};
use crate::cli::{CsiArgs, MountArgs, NodeArgs};
use crate::node::StopSignals;
use crate::node::log::NodeLog;
use crate::settings::{NodeSettings, Sources, values};

/// As it registers a driver, the kubelet sends the socket's path as HTTP/2's authority. Only with an
/// `@` in it is that a valid one.
const SOCKET: &str = "plugins_registry/tierio@csi.sock";
const STATE_DIR: &str = "plugins/tierio";
const NODE_LOOKED_FOR_EVERY: Duration = Duration::from_secs(1);
const UPGRADE_TRIED_EVERY: Duration = Duration::from_secs(60);

/// It never starts a node, which would end with the driver's pod.
struct RunningNode {
    cache_dir: PathBuf,
}

pub fn run(sources: &Sources, cache_dir: PathBuf, args: &CsiArgs) -> Result<()> {
    let mut node_variables = Environment::of_this_process().0;
    node_variables.retain(|name, _| Environment::configures_origins(name));
    let tenants = args.tenant.iter().map(|text| values::read("--tenant", text, tenant_budget));
    let policy = VolumePolicy {
        servers: AllowedServers::parse(&args.allow_server).context("--allow-server")?,
        tenants: tenants.collect::<Result<_>>()?,
        node_variables,
    };
    let log_level = sources.node(cache_dir.clone(), &NodeArgs::default())?.log_level();
    let _log = NodeLog::start(None, log_level)?;
    let node = Arc::new(RunningNode { cache_dir: cache_dir.clone() });
    let publisher = Publisher::new(node.clone(), policy, &args.kubelet_dir.join(STATE_DIR));
    let publisher = publisher.context("cannot use --kubelet-dir")?;
    if args.upgrade_node {
        std::thread::spawn(move || keep_node_upgraded(&cache_dir));
    }
    let service = CsiService { node, node_id: args.node_id.clone(), publisher };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        service.run(&args.kubelet_dir.join(SOCKET), StopSignals::listen()?.received()).await
    });
    runtime.shutdown_background();
    outcome
}

fn tenant_budget(text: &str) -> Result<(String, TenantBudget)> {
    let parts = text.split_once('=').and_then(|(name, sizes)| Some((name, sizes.split_once(',')?)));
    let (name, (memory, disk)) = parts.context("is not NAME=MEMORY,DISK")?;
    let (memory_bytes, disk_bytes) = (values::memory(memory.trim())?, values::disk(disk.trim())?);
    Ok((name.trim().into(), TenantBudget { memory_bytes, disk_bytes }))
}

/// The node's pod keeps its old image, so this is needed again whenever that restarts.
fn keep_node_upgraded(cache_dir: &Path) {
    loop {
        // A node of another protocol version gives an error.
        let Some(connected) = try_connect(cache_dir).transpose() else {
            std::thread::sleep(NODE_LOOKED_FOR_EVERY);
            continue;
        };
        match connected {
            Ok(mut client) if runs_this_program(cache_dir).unwrap_or(false) => {
                await_end(&mut client)
            }
            _ => match upgrade::hand_over(cache_dir) {
                Ok(pid) => {
                    tracing::info!(pid, "the node now runs this program");
                    // This process may be unable to see which program that is.
                    connect(cache_dir).iter_mut().for_each(await_end);
                }
                Err(error) => {
                    tracing::error!(
                        "the node runs another program until its pod is deleted: {error:#}"
                    );
                    std::thread::sleep(UPGRADE_TRIED_EVERY);
                }
            },
        }
    }
}

fn runs_this_program(cache_dir: &Path) -> Result<bool> {
    let hash = |process: &str| -> Result<_> {
        let program = File::open(format!("/proc/{process}/exe"))?;
        Ok(blake3::Hasher::new().update_reader(program)?.finalize())
    };
    Ok(hash(&stats::fetch(cache_dir)?.node.pid.to_string())? == hash("self")?)
}

impl LocalNode for RunningNode {
    fn mount_request(
        &self,
        origin: &str,
        settings: &BTreeMap<String, String>,
    ) -> Result<MountRequest> {
        let (origin, write) = (origin.into(), Some("off".into()));
        let mut args = MountArgs { origin, write, allow_other: true, ..MountArgs::default() };
        for (name, value) in settings {
            let setting = match name.as_str() {
                "ttl" => &mut args.ttl,
                "timeout" => &mut args.timeout,
                "connections" => &mut args.connections,
                "write" => &mut args.write,
                "owner" => &mut args.owner,
                _ => bail!(
                    "{name:?} is no attribute of an origin; use ttl, timeout, connections, write, owner or credentials"
                ),
            };
            *setting = Some(value.clone());
        }
        let request = Sources::default().mount(&args, &NodeSettings::embedded(&self.cache_dir));
        // An attribute is its flag without the dashes.
        let request =
            request.map_err(|error| anyhow!(format!("{error:#}").replacen("--", "", 1)))?;
        Ok(MountRequest { node_options: BTreeMap::new(), ..request })
    }

    fn mount(&self, request: MountRequest) -> Result<()> {
        let mut client = connect(&self.cache_dir)?;
        let made = paths::prepare_mountpoint(request.mountpoint.as_ref())?;
        send(&mut client, &Request::Mount(request))?;
        match receive(&mut client)? {
            Response::Mounted { warning } => warning.iter().for_each(|it| tracing::warn!("{it}")),
            Response::MountFailed { cause, .. } => bail!(cause),
            other => return Err(unexpected(&other)),
        }
        made.keep();
        Ok(())
    }

    fn add_tenant(&self, request: TenantRequest) -> Result<()> {
        tenants::change(&self.cache_dir, &Request::AddTenant(request))
    }

    fn stats(&self) -> Result<Stats> {
        stats::fetch(&self.cache_dir)
    }
}
