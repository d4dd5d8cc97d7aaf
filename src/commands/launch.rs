//! Starting a node in the background.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, RawFd};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::node::NodeLifetime;
use crate::settings::NodeSettings;
use crate::supervisor::channel::Plan;
use crate::supervisor::{Supervised, clean_environment};

/// What the new process writes to its standard output before closing it.
type StartReport = std::result::Result<(), String>;

/// Returns once the node listens, or has found another in its place.
pub fn background_node(settings: &NodeSettings, lifetime: NodeLifetime) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    clean_environment(command.arg("background-node").current_dir("/"));
    let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().context("cannot start a node")?;
    let input = child.stdin.take().context("the node has no input")?;
    serde_json::to_writer(input, &(settings, lifetime))?;
    let mut said = String::new();
    child.stdout.take().context("the node has no output")?.read_to_string(&mut said)?;
    match serde_json::from_str::<StartReport>(&said) {
        Ok(Ok(())) => Ok(()),
        Ok(Err(cause)) => {
            child.wait()?;
            bail!(cause)
        }
        Err(_) => bail!("the node ended as it started ({}); try `tierio serve`", child.wait()?),
    }
}

/// Closes inherited descriptors. Otherwise a lock or a pipe of whoever ran the command would be
/// held for as long as the node lives.
fn close_inherited() {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let numbers: Vec<RawFd> =
        open.filter_map(|one| one.file_name().to_str()?.parse().ok()).collect();
    numbers
        .into_iter()
        .filter(|&number| number > 2)
        .for_each(|number| _ = nix::unistd::close(number));
}

pub fn run_background_node() -> Result<()> {
    // Leave the terminal's session, so that its Ctrl-C and its closing do not end the node.
    rustix::process::setsid()?;
    close_inherited();
    let (settings, lifetime) = serde_json::from_reader(std::io::stdin())?;
    // The serving process inherits the standard output, so the pipe must not stay that.
    let mut output = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    let started =
        Supervised::start(Plan { settings, lifetime, log_to_file: true, own_mount: None });
    let outcome: StartReport = started.as_ref().map(drop).map_err(|error| format!("{error:#}"));
    let _ = output.write_all(&serde_json::to_vec(&outcome)?);
    drop(output);
    started?.map_or(Ok(()), Supervised::wait)
}
