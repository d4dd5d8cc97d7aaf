//! `stats`, and how other commands get a node's figures.

use std::path::Path;

use anyhow::{Context, Result};
use tierio_local::report::Stats;
use tierio_local::wire::{Request, Response};
use tierio_reports::text::print;

use super::{OTHER_VERSION, connect_briefly, no_node, receive, send, unexpected};

fn fetch_json(cache_dir: &Path) -> Result<Option<String>> {
    let Some(mut client) = connect_briefly(cache_dir)? else { return Ok(None) };
    send(&mut client, &Request::Stats)?;
    match receive(&mut client)? {
        Response::Stats(text) => Ok(Some(text)),
        other => Err(unexpected(&other)),
    }
}

pub fn fetch_if_running(cache_dir: &Path) -> Result<Option<Stats>> {
    fetch_json(cache_dir)?
        .map(|text| serde_json::from_str(&text).context(OTHER_VERSION))
        .transpose()
}

pub fn fetch(cache_dir: &Path) -> Result<Stats> {
    fetch_if_running(cache_dir)?.ok_or_else(|| no_node(cache_dir))
}

pub fn run(cache_dir: &Path, json: bool) -> Result<()> {
    if json {
        let text = fetch_json(cache_dir)?.ok_or_else(|| no_node(cache_dir))?;
        return print(&format!("{:#}", serde_json::from_str::<serde_json::Value>(&text)?));
    }
    print(&tierio_reports::stats::page(&fetch(cache_dir)?))
}
