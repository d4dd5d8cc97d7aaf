//! Answers one client of the local socket.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::join_all;
use tierio_io::shared_lock::held_times;
use tierio_local::report::{NodeStats, Stats};
use tierio_local::socket::{ClientGreeting, Connection};
use tierio_local::wire::{Request, Response};

use super::{ServingNode, devices, managing, mounting, sessions, tenants};

const FILES_PER_MESSAGE: usize = 1024;
pub const PROGRESS_EVERY: Duration = Duration::from_millis(100);

pub async fn serve(node: Arc<ServingNode>, mut connection: Connection) {
    match connection.greet().await {
        Ok(ClientGreeting::Client) => {}
        Ok(ClientGreeting::Upgrade) => return node.pass_upgrade_on(&connection).await,
        Err(error) => return tracing::warn!("refused a client: {error}"),
    }
    loop {
        let request = connection.receive().await;
        if let Ok(Request::KvSession) = request {
            return sessions::serve_owner(node, connection).await;
        }
        let _owed = node.answers_owed.token();
        let response = match request {
            Ok(_) if node.has_stood_down() => Ok(Response::Ending),
            Ok(request) => answer(&node, request, &mut connection).await,
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                let _ = connection.send(&Response::Failed(error.to_string())).await;
                return;
            }
            Err(_) => return,
        };
        let response = response.unwrap_or_else(|error| Response::Failed(format!("{error:#}")));
        if connection.send(&response).await.is_err() {
            return;
        }
    }
}

async fn answer(
    node: &Arc<ServingNode>,
    request: Request,
    connection: &mut Connection,
) -> Result<Response> {
    match request {
        Request::Mount(request) => mounting::mount(node, &request, connection).await,
        Request::Unmount { mountpoint } => {
            mounting::unmount(node, mountpoint.as_ref(), connection).await
        }
        Request::AwaitUnmount { mountpoint } => {
            while_connected(connection, mounting::await_unmount(node, mountpoint.as_ref())).await
        }
        Request::KvSession => unreachable!("a session has taken over the connection"),
        Request::Retire => Ok(if node.retire() { Response::Ending } else { Response::Done }),
        Request::AddDevice { device, wipe } => devices::add(node, device, wipe).await,
        Request::DrainDevice { name, path } => {
            devices::drain(node, &name, path.as_ref(), connection).await
        }
        Request::DrainMember => {
            drain_member(node, connection).await.context("cannot drain the node")
        }
        Request::AddTenant(request) => tenants::add(node, request).await,
        Request::RemoveTenant { name } => tenants::remove(node, &name).await,
        Request::Stats => Ok(Response::Stats(serde_json::to_string(&node.stats())?)),
        Request::Settings => Ok(Response::Settings(serde_json::to_string(&node.settings)?)),
        Request::CheckOrigins => {
            let mounts = node.mounts();
            let checks = mounts.iter().filter_map(|mount| Some(mount.files.view()?.check()));
            while_connected(connection, join_all(checks)).await.map(Response::Origins)
        }
        Request::ListFiles => {
            let mut files = node.cache.files.local.list().into_iter().peekable();
            while files.peek().is_some() {
                let some = files.by_ref().take(FILES_PER_MESSAGE).collect();
                connection.send(&Response::Files(some)).await?;
            }
            Ok(Response::Done)
        }
        Request::Manage(request) => managing::manage(node, &request, connection).await,
        Request::Loads => Ok(Response::Loads(node.cache.files.load_log.recent())),
    }
}

/// The drain goes on if the command is ended.
async fn drain_member(node: &ServingNode, connection: &mut Connection) -> Result<Response> {
    let drain = tierio_pool::kv::MemberDrain::begin(&node.cache.kv).await?;
    while !while_connected(connection, drain.is_done()).await?? {
        let (done_bytes, total_bytes) = (drain.moved_bytes(), drain.total_bytes);
        connection.send(&Response::Progress { done_bytes, total_bytes }).await?;
        tokio::time::sleep(PROGRESS_EVERY).await;
    }
    Ok(Response::Drained { moved_bytes: drain.total_bytes, dropped_bytes: 0 })
}

/// Work ends with the command that asked for it.
pub async fn while_connected<T>(
    connection: &mut Connection,
    work: impl Future<Output = T>,
) -> Result<T> {
    tokio::select! {
        result = work => Ok(result),
        () = connection.hung_up() => bail!("the client left"),
    }
}

impl ServingNode {
    pub fn stats(&self) -> Stats {
        let cache = &self.cache;
        Stats {
            node: NodeStats {
                version: env!("CARGO_PKG_VERSION").into(),
                pid: std::process::id(),
                supervisor_pid: self.supervision.supervisor_pid(),
                crashes: self.supervision.crashes,
                cache_dir: self.settings.cache_dir().display().to_string(),
                uptime_seconds: self.started.elapsed().as_secs(),
                stopping: self.ending.is_cancelled(),
                metrics: self.metrics.as_ref().map(|server| server.address.to_string()),
                lock_seconds: held_times()
                    .map(|(name, time)| (name.into(), time.as_secs_f64()))
                    .collect(),
            },
            tiers: cache.files.usage.tier_stats(),
            files: cache.files.file_stats(),
            memory: cache.files.memory.stats(),
            disk: cache.files.disk_stats(),
            devices: cache.kv.local.disk_tier.device_stats(),
            kv: cache.kv.stats(),
            direct: super::direct::stats(self),
            owed: cache.writes.owed(),
            pool: cache.pool().map(|pool| pool.stats(&cache.kv.backlog())),
            mounts: self.mounts().iter().map(|mount| mount.stats()).collect(),
            tenants: self.tenants.stats(&cache.kv.local, None),
        }
    }
}
