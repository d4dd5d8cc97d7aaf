//! Runs a minimal node inside a command, so that the command works when none is running.

use std::path::Path;

use anyhow::{Result, bail};
use tierio_local::socket::Client;

use super::backoff::Backoff;
use super::{NodeEnded, no_node, try_connect};
use crate::node::{self, NodeLifetime};
use crate::settings::NodeSettings;

/// Runs `talk` against the running node, or else one of its own. The node may belong to another
/// such command, and end before it takes the request. `talk` is then run again, so it must print
/// nothing before its last answer.
pub fn with_any_node(cache_dir: &Path, talk: impl Fn(&mut Client) -> Result<()>) -> Result<()> {
    let (mut own_node, mut backoff, mut has_lost_one) = (None, Backoff::default(), false);
    loop {
        if let Some(mut client) = try_connect(cache_dir)? {
            match talk(&mut client) {
                Err(error) if error.is::<NodeEnded>() && own_node.is_none() => has_lost_one = true,
                // The error may be due to the first node's end, as for a path in one of its mounts.
                Err(error) if has_lost_one => bail!("{NodeEnded}; without that node: {error:#}"),
                outcome => return outcome,
            }
            backoff = Backoff::default();
        }
        if own_node.is_some() || !node::directory::is_cache(cache_dir) {
            return Err(no_node(cache_dir));
        }
        let (settings, unsupervised) = (NodeSettings::embedded(cache_dir), Default::default());
        match node::start(settings, NodeLifetime::OneCommand, true, unsupervised)? {
            Some(started) => own_node = Some(started.run_beside_command()),
            None if backoff.pause() => {}
            None => return Err(no_node(cache_dir)),
        }
    }
}
