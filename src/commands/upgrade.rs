//! `upgrade`, which gives the node's supervisor this program to serve with.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use tierio_local::socket::connect_to_supervisor;

use super::no_node;
use crate::supervisor::channel::{Channel, UpgradeStep};
use crate::text::print;

pub fn run(cache_dir: &Path) -> Result<()> {
    let directory = cache_dir.display();
    let connected = connect_to_supervisor(cache_dir)
        .with_context(|| format!("cannot use the node in {directory}"))?;
    let supervisor = Channel(connected.ok_or_else(|| no_node(cache_dir))?);
    let Ok((UpgradeStep::Ready, _)) = supervisor.receive() else {
        bail!(
            "the node in {directory} has ended, or is of a release that cannot hand over; restart it"
        );
    };
    supervisor.send(&UpgradeStep::Program, Some(File::open("/proc/self/exe")?.as_fd()))?;
    match supervisor.receive() {
        Ok((UpgradeStep::Done(Ok(pid)), _)) => {
            print(&format!("upgraded to tierio {}, pid {pid}", env!("CARGO_PKG_VERSION")))
        }
        Ok((UpgradeStep::Done(Err(cause)), _)) => bail!("the node is not upgraded: {cause}"),
        _ => Err(super::NodeEnded.into()),
    }
}
