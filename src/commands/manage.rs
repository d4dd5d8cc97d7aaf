//! `warm`, `pin`, `unpin` and `evict`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tierio_local::socket::Client;
use tierio_local::wire::{Action, Request, Response};
use tierio_reports::text;

use super::embedded::with_any_node;
use super::progress::ProgressMeter;
use super::{connect, paths, receive, send, unexpected};

pub fn run(cache_dir: &Path, action: Action, given: &[PathBuf]) -> Result<()> {
    let paths = given.iter().map(|path| for_the_node(path)).collect::<Result<_>>()?;
    let request = Request::Manage { action, paths };
    let manage = |client: &mut Client, progress| {
        send(client, &request)?;
        report(client, action, progress)
    };
    match action {
        Action::Warm | Action::Pin => manage(&mut connect(cache_dir)?, Some(ProgressMeter::new())),
        Action::Unpin | Action::Evict => with_any_node(cache_dir, |client| manage(client, None)),
    }
}

fn report(client: &mut Client, action: Action, mut progress: Option<ProgressMeter>) -> Result<()> {
    let (files, bytes) = loop {
        match receive(client)? {
            Response::Progress { done_bytes, total_bytes } => {
                progress.iter_mut().for_each(|progress| progress.show(done_bytes, total_bytes));
            }
            Response::Managed { files, bytes } => break (files, bytes),
            other => return Err(unexpected(&other)),
        }
    };
    drop(progress);
    let verb = match action {
        Action::Warm => "warmed",
        Action::Pin => "pinned",
        Action::Unpin => "unpinned",
        Action::Evict => "evicted",
    };
    text::print(&format!("{verb} {}, {}", text::count(files, "file"), text::size(bytes)))
}

fn for_the_node(path: &Path) -> Result<OsString> {
    let is_url = path.to_str().is_some_and(|text| text.contains("://")) && !path.exists();
    Ok(if is_url { path.into() } else { paths::resolve(path)?.into() })
}
