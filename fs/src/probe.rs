//! Finding out what FUSE can do here, by mounting an empty file system for a moment.
//!
//! It is never served or entered. A process that waited on its own mount could not be killed.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::mpsc::{Sender, channel};

use fuser::{BackingId, Config, Filesystem, KernelConfig, Request};

use crate::connection::{self, KernelTerms};
use crate::mountpoint;
use crate::passthrough::Passthrough;

/// An empty file system that reports whether the kernel offers passthrough, and on what terms.
struct Empty(Sender<(bool, KernelTerms)>);

impl Filesystem for Empty {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let passthrough = Passthrough::default();
        passthrough.negotiate(config);
        self.0.send((passthrough.is_on(), KernelTerms::of(config))).map_err(io::Error::other)
    }
}

pub struct KernelSupport {
    /// Whether the kernel accepts the file for passthrough. It is `Unsupported` if it has none.
    pub passthrough: io::Result<()>,
    pub terms: KernelTerms,
}

/// Fails if nothing can be mounted.
pub fn probe(empty_directory: &Path, backing: &File) -> io::Result<KernelSupport> {
    let ((offer, offered), mut config) = (channel(), Config::default());
    config.mount_options.push(mountpoint::subtype());
    let (_mounted, device) = connection::mount(Empty(offer), empty_directory, &config)?;
    let (has_passthrough, terms) = offered.try_recv().map_err(io::Error::other)?;
    let passthrough = match has_passthrough {
        true => BackingId::create_raw(device, backing).map(drop),
        false => Err(io::ErrorKind::Unsupported.into()),
    };
    Ok(KernelSupport { passthrough, terms })
}
