//! Runs the `tierio` program to find or start a node, since only the program reads settings.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tierio_local::location;

use crate::{Error, ErrorKind, Options, Result};

pub fn tenant_socket(options: &Options) -> Result<Option<PathBuf>> {
    let names_node = options.cache_dir.is_some() || options.config.is_some();
    if names_node && options.socket.is_some() {
        let message =
            "a socket names the node by itself; give no cache directory or config with it";
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let socket = location::tenant_socket(options.socket.clone(), names_node).transpose();
    socket
        .map_err(|error| Error::new(ErrorKind::Invalid, format!("cannot use the socket: {error}")))
}

pub fn cache_dir(options: &Options) -> Result<PathBuf> {
    if let Some((path, Err(error))) = options.config.as_ref().map(|path| (path, path.metadata())) {
        let message = format!("cannot use {}: {error}", path.display());
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let directory = match location::given(options.cache_dir.clone()) {
        Some(given) => given,
        None if options.config.is_some()
            || location::variable(location::CONFIG_VARIABLE).is_some() =>
        {
            Ok(OsStr::from_bytes(&run(options, &["cache-dir".as_ref()])?).into())
        }
        None => location::default_cache_dir(),
    };
    directory.map_err(|error| {
        Error::new(ErrorKind::Invalid, format!("cannot use the cache directory: {error}"))
    })
}

/// Starts a node. Returns once it listens, or has found another already running.
pub fn start_node(options: &Options, cache_dir: &Path) -> Result<()> {
    let mut arguments = vec!["start-node".as_ref(), "--cache-dir".as_ref(), cache_dir.as_ref()];
    arguments.extend(options.node_flags.iter().map(OsStr::new));
    run(options, &arguments).map(drop)
}

fn run(options: &Options, arguments: &[&OsStr]) -> Result<Vec<u8>> {
    let program = options.program.as_deref().unwrap_or("tierio".as_ref());
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null());
    if let Some(config) = &options.config {
        command.arg("--config").arg(config);
    }
    let output = command.output().map_err(|error| {
        Error::unavailable(format!("cannot run {}: {error}; is it on PATH?", program.display()))
    })?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Error::unavailable(match said.trim().strip_prefix("tierio: ") {
        Some(cause) => cause.into(),
        None => format!("{} failed ({}): {}", program.display(), output.status, said.trim()),
    }))
}
