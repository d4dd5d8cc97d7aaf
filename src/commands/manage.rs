//! `warm`, `pin`, `unpin` and `evict`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tierio_transports::wire::{Action, Request, Response};

use super::{connect, connect_or_stand_in, paths, receive, unexpected};
use crate::text;

const BAR: &str = "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left";

pub fn run(cache_dir: &Path, action: Action, given: &[PathBuf]) -> Result<()> {
    let paths = given.iter().map(|path| for_the_node(path)).collect::<Result<_>>()?;
    let (mut client, bar) = match action {
        Action::Warm | Action::Pin => (connect(cache_dir)?, ProgressBar::no_length()),
        Action::Unpin | Action::Evict => (connect_or_stand_in(cache_dir)?, ProgressBar::hidden()),
    };
    client.send(&Request::Manage { action, paths })?;

    let bar =
        bar.with_style(ProgressStyle::with_template(BAR)?).with_finish(ProgressFinish::AndClear);
    let (files, bytes) = loop {
        match receive(&mut client)? {
            Response::Progress { done_bytes, total_bytes } => {
                bar.set_length(total_bytes);
                bar.set_position(done_bytes);
            }
            Response::Managed { files, bytes } => break (files, bytes),
            other => return Err(unexpected(&other)),
        }
    };
    drop(bar);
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
