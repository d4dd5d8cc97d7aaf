//! `unmount`.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tierio_fs::mountpoint::{self, IfBusy};
use tierio_local::socket::handle_token::HandleToken;
use tierio_local::socket::{Client, Waiting};
use tierio_local::wire::{Request, Response};
use tierio_reports::text;

use super::progress::ProgressMeter;
use super::{SilentNode, await_end, connect_briefly, paths, receive, send, unexpected};
use crate::node;

pub fn run(cache_dir: &Path, path: &Path) -> Result<()> {
    let path = paths::resolve(path)?;
    let mounted = mountpoint::find(&path).filter(|mounted| mounted.is_tierio());
    // Ask the node even about a mount that has left the tree, whose files may still be uploading.
    let mut own = greet(cache_dir);
    if let Ok(Some(client)) = &mut own
        && ask_node(client, &path)?
    {
        return Ok(());
    }
    let mounted = mounted.with_context(|| {
        format!(
            "{} is not a tierio mountpoint; `findmnt -t fuse.tierio` lists them",
            path.display()
        )
    })?;
    // If the node hangs, any access to its mount would hang too.
    if let Some(silence) = own.err().filter(|error| error.is::<SilentNode>()) {
        text::complain(&format!("warning: not waiting for uploads, since {silence}"));
        return node::unmount_unless_busy(&path);
    }
    if mounted.is_dead() {
        if let Err(still_owed) = require_nothing_owed(cache_dir) {
            text::complain(&format!("warning: {still_owed}"));
        }
        return mountpoint::unmount(&path, IfBusy::Detach)
            .with_context(|| format!("cannot unmount {}", path.display()));
    }
    let handle_token = File::open(&path).ok().and_then(|root| HandleToken::of(&root));
    if let Some(Ok(Some(mut owner))) =
        handle_token.map(|handle_token| greet(handle_token.node.cache_dir.as_ref()))
        && ask_node(&mut owner, &path)?
    {
        return Ok(());
    }
    node::unmount_unless_busy(&path)?;
    if mounted.is_writable {
        text::complain("warning: its node cannot be reached, and may still be uploading");
    }
    Ok(())
}

pub fn require_nothing_owed(cache_dir: &Path) -> Result<()> {
    ensure!(
        !tierio_writes::holds_owed_files(cache_dir),
        "{} holds files that an origin is still owed; mount that with --write to upload them",
        cache_dir.display()
    );
    Ok(())
}

/// Connects with a timeout and then lifts it, since a node that answers may take any time to
/// upload.
fn greet(cache_dir: &Path) -> Result<Option<Client>> {
    let Some(mut client) = connect_briefly(cache_dir)? else { return Ok(None) };
    client.set_waiting(Waiting::default())?;
    Ok(Some(client))
}

/// Waits for the uploads of a mount that has left the tree. Returns whether the node still had it.
pub fn await_uploads(cache_dir: &Path, path: &Path) -> Result<bool> {
    greet(cache_dir)?.map_or(Ok(false), |mut client| ask_node(&mut client, path))
}

/// Asks a node to unmount `path`, and returns whether the mount was that node's.
fn ask_node(client: &mut Client, path: &Path) -> Result<bool> {
    send(client, &Request::Unmount { mountpoint: path.into() })?;
    let mut progress = None;
    loop {
        match receive(client)? {
            Response::Progress { done_bytes, total_bytes } => {
                progress
                    .get_or_insert_with(|| ProgressMeter::also_in_logs("uploading"))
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
