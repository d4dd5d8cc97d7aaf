//! `upgrade`, which gives the node's supervisor this program to serve with.

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, bail};
use tierio_local::socket::connect_to_supervisor;
use tierio_reports::text::print;

use super::backoff::Backoff;
use super::{NodeEnded, no_node};
use crate::supervisor::channel::{SupervisorChannel, UpgradeStep};

pub fn run(cache_dir: &Path) -> Result<()> {
    let pid = hand_over(cache_dir)?;
    print(&format!("upgraded to tierio {}, pid {pid}", env!("CARGO_PKG_VERSION")))
}

/// Gives the id of the new serving process.
pub fn hand_over(cache_dir: &Path) -> Result<u32> {
    let supervisor = reach_supervisor(cache_dir)?;
    supervisor.send(&UpgradeStep::Program, Some(File::open("/proc/self/exe")?.as_fd()))?;
    match supervisor.receive() {
        Ok((UpgradeStep::Done(Ok(pid)), _)) => Ok(pid),
        Ok((UpgradeStep::Done(Err(cause)), _)) => bail!(cause),
        _ => Err(NodeEnded.into()),
    }
}

/// Retries, since the process that is to pass the connection on may be ending for another upgrade.
fn reach_supervisor(cache_dir: &Path) -> Result<SupervisorChannel> {
    let (directory, mut backoff) = (cache_dir.display(), Backoff::default());
    loop {
        let connected = connect_to_supervisor(cache_dir)
            .with_context(|| format!("cannot use the node in {directory}"))?;
        let supervisor = SupervisorChannel::new(connected.ok_or_else(|| no_node(cache_dir))?);
        match supervisor.receive() {
            Ok((UpgradeStep::Ready, _)) => return Ok(supervisor),
            Ok((UpgradeStep::Done(Err(cause)), _)) => bail!(cause),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                bail!("the node in {directory} is of a release that cannot hand over; restart it")
            }
            _ if backoff.pause() => {}
            _ => return Err(NodeEnded.into()),
        }
    }
}
