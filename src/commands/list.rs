//! `ls`.

use std::path::Path;

use anyhow::Result;
use tierio_local::report::CachedFile;
use tierio_local::socket::Client;
use tierio_local::wire::{Request, Response};
use tierio_reports::text::{print, printable, size};

use super::embedded::with_any_node;
use super::{receive, send, unexpected};

pub fn run(cache_dir: &Path, json: bool) -> Result<()> {
    with_any_node(cache_dir, |client| list(client, json))
}

fn list(client: &mut Client, json: bool) -> Result<()> {
    send(client, &Request::ListFiles)?;
    let mut files: Vec<CachedFile> = Vec::new();
    loop {
        match receive(client)? {
            Response::Files(more) => files.extend(more),
            Response::Done => break,
            other => return Err(unexpected(&other)),
        }
    }
    files.sort_by(|a, b| a.name.cmp(&b.name));
    if json {
        return print(&serde_json::to_string_pretty(&files)?);
    }
    print(&format!("{:>10}  {:>6}  {:6}  NAME", "SIZE", "CACHED", "PINNED"))?;
    for file in files {
        let percent = (file.cached_bytes * 100).checked_div(file.size_bytes).unwrap_or(100);
        let pinned = if file.pinned { "yes" } else { "-" };
        print(&format!(
            "{:>10}  {percent:>5}%  {pinned:6}  {}",
            size(file.size_bytes),
            printable(&file.name)
        ))?;
    }
    Ok(())
}
