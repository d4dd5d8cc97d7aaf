//! Finding out what FUSE can do here, by mounting an empty file system for a moment.
//!
//! It is never served or entered. A process that waited on its own mount could not be killed.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};

use fuser::{BackingId, Config, Filesystem, KernelConfig, Request, Session};

use crate::{mountpoint, serving, session};

/// Tells whether the kernel offers passthrough.
struct Empty(Sender<bool>, Option<rustix::fs::StatFs>);

impl Filesystem for Empty {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.0.send(serving::tune(config, self.1)).map_err(io::Error::other)
    }
}

/// Fails if nothing can be mounted. Otherwise gives whether the kernel takes `backing` for
/// passthrough, with `Unsupported` if it takes no file at all.
pub fn probe(empty_directory: &Path, backing: &File) -> io::Result<io::Result<()>> {
    let ((offer, offered), mut config) = (channel(), Config::default());
    config.mount_options.push(mountpoint::subtype());
    let mounted =
        Session::new(Empty(offer, rustix::fs::fstatfs(backing).ok()), empty_directory, &config)
            .map_err(session::explain)?;
    Ok(match offered.try_recv() {
        Ok(true) => BackingId::create_raw(&mounted, backing).map(drop),
        _ => Err(io::ErrorKind::Unsupported.into()),
    })
}
