//! A note, kept off the cache's disk, that the ledger there lacks a replace or a delete.
//!
//! A node that finds it starts with an empty store. It outlasts the node but not the machine, and
//! a restart of the machine promises only what was flushed, which nothing is while the note stands.

use std::fs::OpenOptions;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub struct StaleNote(PathBuf);

impl StaleNote {
    pub fn for_folder(folder: &Path) -> Self {
        let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
        let name = blake3::hash(folder.as_os_str().as_bytes()).to_hex();
        Self(format!("/dev/shm/tierio-stale-{}", &name[..32]).into())
    }

    /// Another user's file under that name is no note.
    pub fn stands(&self) -> bool {
        let user = rustix::process::geteuid().as_raw();
        self.0.symlink_metadata().is_ok_and(|metadata| metadata.uid() == user)
    }

    pub fn put_up(&self) -> io::Result<()> {
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&self.0) {
            Err(error) if !self.stands() => Err(error),
            _ => Ok(()),
        }
    }

    pub fn take_down(&self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
