//! For commands that work without a running node, since one can run inside them.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use tierio_transports::local::Client;

use super::{NODE_APPEARS_WITHIN, NodeEnded, PAUSE_BETWEEN_TRIES, no_node, try_connect};
use crate::node::{self, Lifetime};
use crate::settings::NodeSettings;

/// The node may be another such command's, and end before it takes up the request. `talk` then
/// begins again with the next, so it must print nothing before its last answer.
pub fn with_any_node(cache_dir: &Path, talk: impl Fn(&mut Client) -> Result<()>) -> Result<()> {
    let (mut own_node, mut silent_since) = (None, Instant::now());
    loop {
        if let Some(mut client) = try_connect(cache_dir)? {
            match talk(&mut client) {
                Err(error) if error.is::<NodeEnded>() && own_node.is_none() => {}
                outcome => return outcome,
            }
            silent_since = Instant::now();
        }
        if own_node.is_some()
            || !node::directory::is_cache(cache_dir)
            || silent_since.elapsed() > NODE_APPEARS_WITHIN
        {
            return Err(no_node(cache_dir));
        }
        match node::start(NodeSettings::stand_in(cache_dir), Lifetime::OneCommand, true)? {
            Some(started) => own_node = Some(started.run_beside_command()),
            None => std::thread::sleep(PAUSE_BETWEEN_TRIES),
        }
    }
}
