//! `pool drain`.

use std::path::Path;

use anyhow::Result;
use tierio_local::wire::Request;
use tierio_reports::text::{print, size};

use super::progress::await_drain;
use super::{connect, send};

pub fn drain(cache_dir: &Path) -> Result<()> {
    let mut client = connect(cache_dir)?;
    send(&mut client, &Request::DrainMember)?;
    let [moved, _] = await_drain(&mut client)?.map(size);
    print(&format!(
        "drained the node: the other members have taken its {moved}, and it can be stopped"
    ))
}
