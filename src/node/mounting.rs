//! Answers requests to mount and to unmount.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use tierio_fs::{Mount, MountSource};
use tierio_local::socket::Connection;
use tierio_local::wire::{MountRequest, Response};
use tierio_reports::text::{count, size};

use super::ServingNode;
use super::requests::{PROGRESS_EVERY, while_connected};

pub async fn mount(
    node: &Arc<ServingNode>,
    request: &MountRequest,
    connection: &mut Connection,
) -> Result<Response> {
    if node.refuse_conflicts(&request.node_options).is_err() {
        node.retire();
    }
    let Some(starting) = node.begin_mount(request.mountpoint.as_ref())? else {
        return Ok(Response::Ending);
    };
    let mounting = async {
        node.refuse_conflicts(&request.node_options)?;
        let id = fastrand::u64(1..);
        let files =
            Arc::new(while_connected(connection, node.open_files(request, id, None)).await??);
        let mounted = node.mount(request, id, files.clone()).await;
        if mounted.is_err() {
            files.close().await;
        }
        mounted.map(|()| warning_at_start(node, &files))
    };
    let outcome = mounting.await;
    if outcome.is_ok() && node.lifetime == super::NodeLifetime::WhileUsed {
        node.run.save();
    }
    drop(starting);
    Ok(match outcome {
        Ok(warning) => Response::Mounted { warning },
        Err(error) => Response::MountFailed {
            cause: format!("{error:#}"),
            node_is_ending: node.ending.is_cancelled(),
        },
    })
}

fn warning_at_start(node: &ServingNode, files: &MountSource) -> Option<String> {
    let view = files.view()?;
    let outage = view.outage_at_start.as_ref();
    let outage = outage
        .map(|error| format!("{error}; until the origin is back, only cached files can be read"));
    let owed = Some(node.cache.writes.owed_to(view)).filter(|owed| owed.files > 0 && !owed.uploading).map(|owed| {
        let files = count(owed.files, "file");
        format!(
            "the origin is still owed {files}, which only a mount with --write shows and uploads"
        )
    });
    outage.into_iter().chain(owed).reduce(|first, second| format!("{first}; {second}"))
}

/// Unmounts, and reports progress until the uploads are done. They go on if the client leaves.
pub async fn unmount(
    node: &ServingNode,
    path: &Path,
    connection: &mut Connection,
) -> Result<Response> {
    let Some(active) = node.unmount(path).await? else { return Ok(Response::NotMounted) };
    tokio::select! {
        () = active.settled() => Ok(unmounted(node, Some(&active.mount))),
        failure = report_uploads(&active.mount, connection) => failure,
    }
}

async fn report_uploads(mount: &Mount, connection: &mut Connection) -> Result<Response> {
    let MountSource::Origin(files) = &*mount.files else { return std::future::pending().await };
    let (mut total_bytes, sent_before) = (0, files.stats().sent_bytes);
    loop {
        let owed = files.owed();
        total_bytes = owed.bytes.max(total_bytes);
        if owed.files > 0 {
            let sent_bytes = files.stats().sent_bytes - sent_before;
            let done_bytes = sent_bytes.clamp(total_bytes - owed.bytes, total_bytes);
            connection.send(&Response::Progress { done_bytes, total_bytes }).await?;
        }
        while_connected(connection, tokio::time::sleep(PROGRESS_EVERY)).await?;
    }
}

pub async fn await_unmount(node: &ServingNode, path: &Path) -> Response {
    let Some(active) = node.active_at(path) else { return unmounted(node, None) };
    active.removed.cancelled().await;
    unmounted(node, Some(&active.mount))
}

fn unmounted(node: &ServingNode, mount: Option<&Mount>) -> Response {
    let (mut warnings, mut unpaid) = (Vec::new(), None);
    if let Some(MountSource::Origin(files)) = mount.map(|mount| &*mount.files) {
        warnings.extend(files.stats().conflicts.iter().map(ToString::to_string));
        let lives_on = mount.is_some_and(|mount| !mount.has_ended());
        if lives_on {
            warnings.push("a copy of the mount lives on, as in a bind mount or a container; until that ends, a new mount of the origin counts as a second one".into());
        }
        let uploader = if lives_on { "the copy" } else { "the next mount with --write" };
        unpaid = Some(files.owed()).filter(|owed| owed.files > 0).map(|owed| {
            let cause = owed.error.unwrap_or_else(|| "another mount has taken over".into());
            format!(
                "unmounted, but {} is still owed {} ({}): {cause}; that is safe in the cache directory, and {uploader} uploads it",
                owed.name,
                count(owed.files, "file"),
                size(owed.bytes)
            )
        });
    }
    Response::Unmounted { node_is_ending: node.ending.is_cancelled(), warnings, unpaid }
}
