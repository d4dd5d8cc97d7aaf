//! The cache directory, which one node at a time holds.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

const FORMAT_FILE: &str = "format";
const FORMAT_PREFIX: &str = "tierio cache ";
const FORMAT_VERSION: u32 = 1;
const LOCK_FILE: &str = "node.lock";
/// The folders that are closed to other users even where the cache directory itself is not.
const PRIVATE_FOLDERS: [&str; 9] =
    ["hub", "kv", "layers", "mirrors", "names", "orders", "pins", "verified", "writes"];

/// The lock on a cache directory. The kernel releases it once no process has the descriptor.
pub struct Lock(pub File);

pub fn is_cache(directory: &Path) -> bool {
    directory.join(LOCK_FILE).exists()
}

/// Prepares and locks the directory. Returns `None` if another node holds it.
pub fn claim(directory: &Path) -> Result<Option<Lock>> {
    prepare(directory).with_context(|| unfit(directory))
}

/// Fails where [`claim`] would refuse what is there. Changes nothing.
pub fn check(directory: &Path) -> Result<()> {
    if directory.exists() {
        examine(directory).with_context(|| unfit(directory))?;
    }
    Ok(())
}

fn unfit(directory: &Path) -> String {
    format!("cannot keep a cache in {}", directory.display())
}

fn prepare(directory: &Path) -> Result<Option<Lock>> {
    let cure = |error: io::Error| anyhow::anyhow!("{error}; choose another --cache-dir");
    DirBuilder::new().recursive(true).mode(0o700).create(directory).map_err(cure)?;
    let format = examine(directory)?;

    let mut options = OpenOptions::new();
    let lock = options
        .write(true)
        .create(true)
        .mode(0o600)
        .open(directory.join(LOCK_FILE))
        .map_err(cure)?;
    match lock.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(cure(error)),
    }
    // A full disk is no reason not to start: the disk tier reports it.
    if format.is_none() {
        let _ = std::fs::write(
            directory.join(FORMAT_FILE),
            format!("{FORMAT_PREFIX}{FORMAT_VERSION}\n"),
        );
    }
    for folder in PRIVATE_FOLDERS {
        let _ = DirBuilder::new().mode(0o700).create(directory.join(folder));
    }
    // No program has a file of an earlier node open.
    let _ = std::fs::remove_dir_all(directory.join("hub").join(tierio_fs::REMOVED_FOLDER));
    Ok(Some(Lock(lock)))
}

/// Checks the directory's owner and format, and returns the format if one is recorded.
fn examine(directory: &Path) -> Result<Option<u32>> {
    let (metadata, user) = (directory.metadata()?, rustix::process::geteuid().as_raw());
    // A volume that an administrator or Kubernetes provides belongs to root.
    let owners = [metadata.uid()].into_iter().filter(|&owner| owner != 0);
    let inner = [LOCK_FILE, FORMAT_FILE].iter().chain(&PRIVATE_FOLDERS);
    let inner = inner.filter_map(|name| Some(directory.join(name).symlink_metadata().ok()?.uid()));
    if let Some(owner) = owners.chain(inner).find(|&owner| owner != user) {
        bail!("it belongs to user {owner}; choose another --cache-dir");
    }
    check_format(directory)
}

fn check_format(directory: &Path) -> Result<Option<u32>> {
    let text = std::fs::read_to_string(directory.join(FORMAT_FILE)).unwrap_or_default();
    let version = text.strip_prefix(FORMAT_PREFIX).and_then(|rest| rest.trim().parse().ok());
    if let Some(version) = version {
        ensure!(
            version <= FORMAT_VERSION,
            "it has format {version} and this tierio knows {FORMAT_VERSION}; upgrade, or choose another --cache-dir"
        );
    } else {
        // The node replaces and removes files under these names, so they must be its own. It
        // creates its lock file before any of them.
        let taken =
            [FORMAT_FILE].iter().chain(&PRIVATE_FOLDERS).find(|name| directory.join(name).exists());
        if let Some(name) = taken.filter(|_| !is_cache(directory)) {
            bail!("it holds a {name:?} that is not tierio's; choose another --cache-dir");
        }
    }
    Ok(version)
}
