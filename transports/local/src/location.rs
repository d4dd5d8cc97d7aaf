//! Which node the environment names: by its cache directory, or by a tenant's socket.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

pub const CACHE_DIR_VARIABLE: &str = "TIERIO_CACHE_DIR";
pub const CONFIG_VARIABLE: &str = "TIERIO_CONFIG";
pub const SOCKET_VARIABLE: &str = "TIERIO_SOCKET";
const SYSTEM_CONFIG: &str = "/etc/tierio/tierio.toml";

/// An empty variable is unset.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

fn home() -> io::Result<PathBuf> {
    std::env::home_dir().ok_or_else(|| io::Error::other("there is no home directory"))
}

/// Makes `path` absolute. It may start with `~`, and is otherwise relative to `base`.
pub fn expand(path: &Path, base: &Path) -> io::Result<PathBuf> {
    std::path::absolute(match path.strip_prefix("~") {
        Ok(rest) => home()?.join(rest),
        Err(_) => base.join(path),
    })
}

/// The cache directory that a flag or argument gives, or else the variable.
pub fn given(path: Option<PathBuf>) -> Option<io::Result<PathBuf>> {
    let path = path.or_else(|| variable(CACHE_DIR_VARIABLE).map(PathBuf::from))?;
    Some(expand(&path, Path::new("")))
}

/// The tenant's socket that an argument gives. Otherwise it is the variable's, unless an argument
/// names a node.
pub fn tenant_socket(given: Option<PathBuf>, names_node: bool) -> Option<io::Result<PathBuf>> {
    let of_variable = || variable(SOCKET_VARIABLE).filter(|_| !names_node).map(PathBuf::from);
    Some(expand(&given.or_else(of_variable)?, Path::new("")))
}

/// The system's configuration file, if it applies. It does for root, unless a file or a cache
/// directory has been named.
pub fn system_config(cache_dir: Option<&Path>) -> Option<PathBuf> {
    let is_named = cache_dir.is_some()
        || [CACHE_DIR_VARIABLE, CONFIG_VARIABLE].into_iter().any(|name| variable(name).is_some());
    let applies = !is_named && rustix::process::geteuid().is_root();
    Some(PathBuf::from(SYSTEM_CONFIG)).filter(|file| applies && file.exists())
}

pub fn default_cache_dir() -> io::Result<PathBuf> {
    std::path::absolute(match variable("XDG_CACHE_HOME") {
        Some(caches) => Path::new(&caches).join("tierio"),
        None => home()?.join(".cache/tierio"),
    })
}
