//! `loads`.

use std::path::Path;

use anyhow::Result;
use tierio_local::report::LoadReport;
use tierio_local::wire::{Request, Response};
use tierio_reports::text::print;

use super::{connect_briefly, no_node, receive, send, unexpected};

pub fn fetch(cache_dir: &Path) -> Result<Vec<LoadReport>> {
    let mut client = connect_briefly(cache_dir)?.ok_or_else(|| no_node(cache_dir))?;
    send(&mut client, &Request::Loads)?;
    match receive(&mut client)? {
        Response::Loads(loads) => Ok(loads),
        other => Err(unexpected(&other)),
    }
}

pub fn run(cache_dir: &Path, json: bool) -> Result<()> {
    let loads = fetch(cache_dir)?;
    print(&if json {
        serde_json::to_string_pretty(&loads)?
    } else {
        tierio_reports::loads::page(&loads)
    })
}
