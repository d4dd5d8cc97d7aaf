//! Handing cached files to the kernel.

use std::sync::atomic::{AtomicBool, Ordering};

use fuser::{BackingId, FileHandle, FopenFlags, ReplyOpen};
use tierio_cache::{Backing, Stamp};

use crate::tally::Tally;

/// Whether the mount can do it.
#[derive(Default)]
pub struct Passthrough(AtomicBool);

/// The kernel fails an open whose mode differs from that of the inode's other open files, so the
/// first opener decides for all.
#[derive(Default)]
pub struct Openers {
    count: usize,
    passthrough: Option<(BackingId, Stamp)>,
}

impl Passthrough {
    pub fn set(&self, is_on: bool) {
        self.0.store(is_on, Ordering::Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    fn failed(&self, error: &std::io::Error) {
        let is_passing = error.kind() == std::io::ErrorKind::OutOfMemory;
        if !is_passing && self.0.swap(false, Ordering::Relaxed) {
            tracing::info!("going on without passthrough, which needs CAP_SYS_ADMIN: {error}");
        }
    }
}

impl Openers {
    /// Not if they hold a mirror that has since been evicted or found damaged, or that of another.
    pub fn admit(&self, backing: Option<&Backing>) -> bool {
        let stamp = backing.map(|backing| backing.stamp);
        self.passthrough.as_ref().is_none_or(|(_, in_use)| stamp == Some(*in_use))
    }

    pub fn add(&mut self, backing: Option<Backing>, mount: &Passthrough, reply: &ReplyOpen) {
        if let Some(backing) = backing.as_ref().filter(|_| self.count == 0) {
            match reply.open_backing(&backing.file) {
                Ok(id) => self.passthrough = Some((id, backing.stamp)),
                Err(error) => mount.failed(&error),
            }
        }
        backing.iter().filter(|_| self.passthrough.is_some()).for_each(Backing::note_use);
        self.add_plain();
    }

    pub fn add_plain(&mut self) {
        self.count += 1;
    }

    pub fn answer(&self, handle: FileHandle, flags: FopenFlags, tally: &Tally, reply: ReplyOpen) {
        tally.opens.add(1);
        match &self.passthrough {
            Some((id, _)) => {
                tally.passthrough_opens.add(1);
                reply.opened_passthrough(handle, flags & FopenFlags::FOPEN_NOFLUSH, id);
            }
            None => reply.opened(handle, flags),
        }
    }

    pub fn remove(&mut self) {
        self.count -= 1;
        if self.count == 0 {
            self.passthrough = None;
        }
    }
}
