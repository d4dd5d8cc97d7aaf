//! The read-only file system, which serves a [`View`] of an origin.
//!
//! Each version of a file has an inode of its own (`inodes`), so its contents never change and the
//! kernel may keep its pages and attributes for as long as it likes. Only names expire. An open
//! that finds its inode outdated fails with `ESTALE`, and the kernel then looks the name up again.
//!
//! `requests` decodes the kernel's requests, and `directories` and `files` do the work. A mount of
//! the whole Hub also takes `changes`, which go to its `upper` layer and never to the origin.

mod changes;
mod directories;
mod files;
mod inodes;
mod requests;
mod upper;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use fuser::{Errno, INodeNo, Notifier};
use tierio_files::View;
use tierio_io::stash::Stash;
use tierio_types::error::Error;

use crate::attributes::ShownOwner;
use crate::callers::Callers;
use crate::counters::MountCounters;
use crate::handles::Handles;
use crate::passthrough::Passthrough;
use directories::OpenDirectory;
use files::ReadHandle;
use inodes::InodeTable;
pub use requests::ReadOnlyFs;
pub use upper::REMOVED_FOLDER;
use upper::{Overlay, Upper, UpperFiles, is_upper};

pub struct ReadOnlyState {
    view: Arc<View>,
    inodes: InodeTable,
    upper: Option<Upper>,
    files: Handles<ReadHandle>,
    directories: Handles<OpenDirectory>,
    callers: Callers,
    passthrough: Passthrough,
    /// Sends invalidations to the kernel. It is set once the mount exists.
    notifier: OnceLock<Notifier>,
    stash: Stash,
    pub counters: MountCounters,
}

impl ReadOnlyState {
    /// Takes up the inodes and handles that are in the stash. `upper` is the upper layer's folder.
    pub fn new(
        view: Arc<View>,
        upper: Option<PathBuf>,
        owner: ShownOwner,
        stash: Stash,
    ) -> Arc<Self> {
        let (files, directories, callers, passthrough, notifier, counters) = Default::default();
        let inodes = InodeTable::open(&view, owner, stash.clone());
        let state = Self {
            view,
            inodes,
            upper: upper.map(|folder| Upper::open(folder, owner, &stash)),
            files,
            directories,
            callers,
            passthrough,
            notifier,
            stash,
            counters,
        };
        state.inherit_directories();
        state.into()
    }

    /// Connects it to the kernel, before any request is read.
    pub fn attach(&self, notifier: Notifier, device: Arc<OwnedFd>) {
        self.notifier.get_or_init(|| notifier);
        self.passthrough.device.get_or_init(|| device);
        self.inherit_files();
    }

    pub fn takes_changes(&self) -> bool {
        self.upper.is_some()
    }

    fn overlay(&self) -> Option<Overlay<'_>> {
        self.upper.as_ref().map(|upper| Overlay { upper, view: &self.view })
    }

    /// The upper layer's files, if the inode is one of them.
    fn upper_files(&self, number: INodeNo) -> Option<&UpperFiles> {
        self.upper.as_ref().filter(|_| is_upper(number)).map(|upper| &upper.files)
    }

    fn failed(&self, path: &Path, error: &Error) -> Errno {
        self.counters.failed(|| self.view.name_of(path), error)
    }
}
