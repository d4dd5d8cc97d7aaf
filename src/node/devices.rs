//! Answers `device add` and `device drain`.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tierio_kv::Drain;
use tierio_local::socket::Connection;
use tierio_local::wire::Response;
use tierio_local::wire::devices::Wanted;

use super::ServingNode;
use super::requests::{PROGRESS_EVERY, while_connected};

pub async fn add(node: &ServingNode, device: Wanted, wipe: bool) -> Result<Response> {
    ensure!(node.takes_users(), "the node is ending; start one with `tierio serve`");
    let (class, capacity_bytes) = node.cache.kv.local.disk_tier.add_device(device, wipe).await?;
    Ok(Response::DeviceAdded { class, capacity_bytes })
}

pub async fn drain(
    node: &ServingNode,
    name: &OsStr,
    path: &Path,
    connection: &mut Connection,
) -> Result<Response> {
    let doing = || format!("cannot drain {}", name.display());
    let Drain { total_bytes, moved_bytes, mut outcome } = node
        .cache
        .kv
        .local
        .disk_tier
        .drain_device(&name.to_string_lossy(), path)
        .with_context(doing)?;
    loop {
        let waiting = tokio::time::timeout(PROGRESS_EVERY, &mut outcome);
        if let Ok(outcome) = while_connected(connection, waiting).await? {
            let dropped_bytes = outcome?.with_context(doing)?;
            return Ok(Response::Drained { moved_bytes: moved_bytes.get(), dropped_bytes });
        }
        let done_bytes = moved_bytes.get().min(total_bytes);
        connection.send(&Response::Progress { done_bytes, total_bytes }).await?;
    }
}
