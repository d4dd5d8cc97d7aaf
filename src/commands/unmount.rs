//! `unmount`.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use tierio_fs::mountpoint::{self, IfBusy};
use tierio_transports::local::Client;
use tierio_transports::wire::{Request, Response};

use super::progress::Progress;
use super::{await_end, paths, receive, try_connect, unexpected};
use crate::{node, text};

pub fn run(cache_dir: &Path, path: &Path) -> Result<()> {
    let path = paths::resolve(path)?;
    let mounted = mountpoint::find(&path).filter(|mounted| mounted.is_tierio());
    // Even for one that has left the tree, whose files may still be on their way.
    if let Ok(Some(mut client)) = try_connect(cache_dir)
        && ask_node(&mut client, &path)?
    {
        return Ok(());
    }
    let mounted = mounted.with_context(|| {
        format!(
            "{} is not a tierio mountpoint; `findmnt -t fuse.tierio` lists them",
            path.display()
        )
    })?;
    if mounted.is_dead() && tierio_cache::holds_owed_files(cache_dir) {
        text::complain(&format!(
            "warning: {} holds files that an origin is still owed; mount that with --write to upload them",
            cache_dir.display()
        ));
    }
    // It is dead, or belongs to another node, which will notice.
    match mounted.is_dead() {
        true => mountpoint::unmount(&path, IfBusy::Detach)
            .with_context(|| format!("cannot unmount {}", path.display())),
        false => node::unmount_unless_busy(&path),
    }
}

/// Returns whether the mount was that node's.
fn ask_node(client: &mut Client, path: &Path) -> Result<bool> {
    client.send(&Request::Unmount { mountpoint: path.into() })?;
    let mut progress = None;
    loop {
        match receive(client)? {
            Response::Progress { done_bytes, total_bytes } => {
                progress
                    .get_or_insert_with(|| Progress::also_in_logs("uploading"))
                    .show(done_bytes, total_bytes);
            }
            Response::Unmounted { node_is_ending, warnings, unpaid } => {
                drop(progress);
                if node_is_ending {
                    await_end(client);
                }
                return report(&warnings, unpaid).map(|()| true);
            }
            Response::NotMounted => return Ok(false),
            other => return Err(unexpected(&other)),
        }
    }
}

pub fn report(warnings: &[String], unpaid: Option<String>) -> Result<()> {
    warnings.iter().for_each(|warning| text::complain(&format!("warning: {warning}")));
    unpaid.map_or(Ok(()), |problem| Err(anyhow!(problem)))
}
