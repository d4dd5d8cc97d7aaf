//! FUSE passthrough: the kernel reads a fully cached file from its mirror, without asking the node.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use fuser::{BackingId, FileHandle, FopenFlags, INodeNo, InitFlags, KernelConfig, ReplyOpen};
use serde::{Deserialize, Serialize};
use tierio_files::Backing;
use tierio_io::stash::{Stash, StashEntry, Stashed};
use tierio_store::mirror::Stamp;

use crate::counters::MountCounters;

/// Whether this mount can use passthrough.
#[derive(Default)]
pub struct Passthrough {
    is_on: AtomicBool,
    pub device: OnceLock<Arc<OwnedFd>>,
}

/// A mirror that is registered with the kernel. All of an inode's handles must have the same `id`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RegisteredBacking {
    pub inode: u64,
    id: u32,
    stamp: Stamp,
}

impl Stashed for RegisteredBacking {
    const KIND: [u8; 8] = *b"ro-backs";
}

/// The open handles of one inode. The kernel fails an open whose passthrough mode differs from that
/// of the inode's other handles, so the first opener decides for all.
#[derive(Default)]
pub struct Openers {
    count: usize,
    passthrough: Option<(StashEntry, RegisteredBacking)>,
}

impl Passthrough {
    /// Turns passthrough on if the kernel supports it.
    pub fn negotiate(&self, config: &mut KernelConfig) {
        // The kernel allows two levels of stacked file systems. Taking one leaves one for an
        // overlay.
        let is_on = config.add_capabilities(InitFlags::FUSE_PASSTHROUGH).is_ok()
            && config.set_max_stack_depth(1).is_ok();
        self.is_on.store(is_on, Ordering::Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Relaxed)
    }

    fn register(&self, backing: &Backing) -> Option<u32> {
        let failed = |error: &io::Error| {
            let is_transient = error.kind() == io::ErrorKind::OutOfMemory;
            if !is_transient && self.is_on.swap(false, Ordering::Relaxed) {
                tracing::info!("going on without passthrough, which needs CAP_SYS_ADMIN: {error}");
            }
        };
        BackingId::create_raw(self.device.get()?, &backing.file).inspect_err(failed).ok()
    }

    /// The entry goes first, since the kernel may give the id to another file at once.
    pub fn unregister(&self, (entry, backing): (StashEntry, RegisteredBacking)) {
        drop(entry);
        let _ = self.device.get().map(|device| tierio_io::fuse::close_backing(device, backing.id));
    }
}

impl Openers {
    /// Whether a new opener may join. It may not if the others use a different mirror, for example
    /// one that has since been evicted or found damaged.
    pub fn admit(&self, backing: Option<&Backing>) -> bool {
        let stamp = backing.map(|backing| backing.stamp);
        self.passthrough.as_ref().is_none_or(|(_, in_use)| stamp == Some(in_use.stamp))
    }

    pub fn add(
        &mut self,
        inode: INodeNo,
        backing: Option<Backing>,
        mount: &Passthrough,
        stash: &Stash,
    ) {
        if let Some(backing) = backing.as_ref().filter(|_| self.count == 0) {
            self.passthrough = mount.register(backing).map(|id| {
                let registered = RegisteredBacking { inode: inode.0, id, stamp: backing.stamp };
                (stash.add(&registered), registered)
            });
        }
        backing.iter().filter(|_| self.passthrough.is_some()).for_each(Backing::note_use);
        self.count += 1;
    }

    /// Counts a handle of an earlier process. The inode's first brings its backing, if it has one.
    pub fn inherit(&mut self, passthrough: Option<(StashEntry, RegisteredBacking)>) {
        self.passthrough = self.passthrough.take().or(passthrough);
        self.count += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Replies to an open. With `reads_through_node`, only mappings use passthrough, and `read`
    /// calls still come to the node.
    pub fn answer(
        &self,
        handle: FileHandle,
        reads_through_node: bool,
        counters: &MountCounters,
        reply: ReplyOpen,
    ) {
        counters.opens.add(1);
        let mut flags = FopenFlags::FOPEN_NOFLUSH;
        match &self.passthrough {
            Some((_, backing)) => {
                counters.passthrough_opens.add(1);
                flags.set(FopenFlags::FOPEN_DIRECT_IO, reads_through_node);
                #[allow(unsafe_code)]
                // SAFETY: the id is registered on this mount, and is given back before its drop.
                let id = unsafe { reply.wrap_backing(backing.id) };
                reply.opened_passthrough(handle, flags, &id);
                id.into_raw();
            }
            None => reply.opened(handle, flags | FopenFlags::FOPEN_KEEP_CACHE),
        }
    }

    pub fn remove(&mut self, mount: &Passthrough) {
        self.count -= 1;
        self.passthrough
            .take_if(|_| self.count == 0)
            .into_iter()
            .for_each(|it| mount.unregister(it));
    }
}
